import hashlib
import io
import json
import re
import subprocess
import tarfile
from pathlib import Path

import pytest

from longhaul.config.layers import layer_of
from longhaul.config.load import config_of
from longhaul.errors import LonghaulError
from tests import scans
from tests.planned import Planned
from tests.project import REPOSITORY, Project, nested
from tests.server import Server

COSMO = "cosmoUniverse_2019_05_4parE_tf_v2"
WEATHER = ["community_benchmark", "simple_city", "supercell_example", "supercell_kessler_surrogate"]
# Each dataset, its model, and the labels that fit.
PUBLISHED = {
    COSMO: ("cosmoflow", [COSMO]),
    f"{COSMO}_mini": ("cosmoflow", [f"{COSMO}_mini"]),
    "autoPhaseNN_aicdi": ("autophasenn", ["autophasenn"]),
    "autoPhaseNN_aicdi_sample": ("autophasenn", ["autophasenn"]),
    "miniWeatherML": ("miniWeatherML", WEATHER),
    "nanoconfinement": ("nanoconfinement", ["autophasenn"]),
    "ptychonn_20191008_39": ("ptychonn", ["ptychonn_20191008_39"]),
}


@pytest.fixture
def published(real_data):
    """A config of them all. It is only ever planned."""
    folder = real_data / "sabath"
    datasets = {name: {"sabath": f"{folder}/datasets/{name}.json"} for name in PUBLISHED}
    experiments = {
        f"on_{name}": {"dataset": name, "sabath": f"{folder}/models/{model}.json"}
        for name, (model, _) in PUBLISHED.items()
    }
    named = {each["sabath"] for each in (*datasets.values(), *experiments.values())}
    assert named == set(map(str, folder.glob("*/*.json")))
    assert len(named) == 12
    return {"datasets": datasets, "experiments": experiments}


def test_the_published_manifests_plan_with_no_network(published, tmp_path):
    project = Project.create(tmp_path, published)
    run = project.run("-n", env={"PYTHONPATH": str(REPOSITORY / "tests" / "offline")})
    for name, (_, labels) in PUBLISHED.items():
        planned = [job.partition(".")[2] for job in run.jobs if job.startswith(f"run on_{name}.")]
        assert sorted(planned) == labels
    assert "download ptychonn_20191008_39.labels" in run.jobs
    assert run.output.count("cosmoflow.json, longhaul ignores requirements, forks.") == 1
    assert "miniWeatherML.json, longhaul ignores requirements, git.PnetCDF." in run.output
    assert not project.store.exists()


def test_the_published_manifests_lose_no_command_and_no_checksum(published, tmp_path):
    config = config_of([layer_of("c", published)])
    for name, (_, labels) in PUBLISHED.items():
        manifest = json.loads(Path(published["experiments"][f"on_{name}"]["sabath"]).read_text())
        for label, stage in zip(labels, config.experiments[f"on_{name}"].run, strict=True):
            bare = [re.sub(r"\{[\w.]+\}(/\{params[\w.]+\})?", "", c) for c in stage.command]
            assert bare == [re.sub(r"\{[\w.]+\}", "", c) for c in manifest["run"][label]]
            assert stage.git.url == manifest["git"]["origin"]
            assert stage.env == manifest.get("env_vars", {})
        for fragment in json.loads(Path(published["datasets"][name]["sabath"]).read_text())[
            "fragments"
        ]:
            file = config.datasets[name].files[fragment["id"]]
            assert (file.url, file.pins) == ((fragment["url"],), fragment.get("checksum", {}))
            assert (file.size, file.limit) == (fragment.get("size"), fragment.get("limit"))
            assert file.list == (fragment["type"] == "file_list")


def digests(content):
    return {name: hashlib.new(name, content).hexdigest() for name in ("md5", "sha1", "sha256")}


def tar_of(name, content):
    stream, member = io.BytesIO(), tarfile.TarInfo(name)
    member.size = len(content)
    with tarfile.open(fileobj=stream, mode="w") as archive:
        archive.addfile(member, io.BytesIO(content))
    return stream.getvalue()


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        yield server


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")

    def git(*words):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        subprocess.run(["git", *who, *words], cwd=folder, check=True, capture_output=True)

    git("init")
    for script in ('data=UNSET\ncat "$data"\n', "exit 1\n"):
        (folder / "train.sh").write_text(script)
        git("add", "train.sh")
        git("commit", "-m", "Change the script")
    git("tag", "v1", "HEAD~")
    return folder


@pytest.fixture
def manifests(server, repository):
    packed, numbers = tar_of("set/a.txt", b"from the archive\n"), scans.npz({"a": [1]})
    listed = "\n".join(server.serve(f"{n}.txt", f"listed {n}\n".encode()) for n in range(3))
    fragments = [
        {"id": "main", "url": server.serve("set.tar", packed), "type": "archive"},
        {"id": "raw data", "url": server.serve("n.npz", numbers), "type": "odd"},
        {
            "id": "more",
            "url": server.serve("l.txt", listed.encode()),
            "type": "file_list",
            "limit": 2,
        },
    ]
    fragments[0] |= {"size": len(packed), "checksum": digests(packed)}
    model = {
        "name": "It's; a model",
        "git": {"origin": str(repository), "tag": "v1"},
        "env_vars": {"WHERE": "$HOME/x", "COUNT": 2},
        "run": {
            "another_dataset": ["touch wrong"],
            "toys": [
                "sed -i 's!data=.*!data=\"{dataset.main}/a.txt\"!' {source}/train.sh",
                "sh {source}/train.sh > out.txt",
                "cat {dataset}/set/a.txt {dataset.more.dir}/* >> out.txt",
                "cmp {dataset.raw data} {dataset}/n.npz && cp {dataset.raw data.dir}/n.npz .",
                'echo {config.model_name} "{config.dataset_name}" $WHERE ${COUNT} {x} >> out.txt',
            ],
        },
        "success": [{"sh": "grep -q listed out.txt"}, "python: 1 < 2"],
    }
    return {"model": model, "data": {"name": "toys", "fragments": fragments}}


@pytest.fixture
def config(manifests, tmp_path):
    """Writes the manifests as they are when it is called."""

    def config():
        for name, manifest in manifests.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(manifest), encoding="utf-8-sig")
        return {
            "datasets": {"d": {"sabath": str(tmp_path / "data.json")}},
            "experiments": {"e": {"dataset": "d", "sabath": str(tmp_path / "model.json")}},
        }

    return config


def load(config, over=None):
    return config_of([layer_of("c.yaml", config), layer_of("over.yaml", nested(over or {}))])


@pytest.mark.parametrize("by", ["plan", pytest.param("snakemake", marks=pytest.mark.acceptance)])
@pytest.mark.slow
def test_a_model_runs_to_the_end_on_its_dataset(config, repository, tmp_path, by):
    project = Project.create(tmp_path / "my study", config())
    planned = Planned(project.folder, config())
    if by == "snakemake":
        project.run("run_e")
    else:
        planned.run("run", "e")
    assert project.result("e/toys/out.txt").decode().splitlines() == [
        "from the archive",
        "from the archive",
        "listed 0",
        "listed 1",
        f"It's; a model toys {Path.home()}/x 2 {{x}}",
    ]
    assert project.result("e/toys/n.npz").startswith(b"PK")
    assert not list(project.results.rglob("wrong"))
    assert (repository / "train.sh").read_text() == "exit 1\n"
    assert planned.run("run", "e") == []


@pytest.mark.parametrize("algorithm", ["md5", "sha1", "sha256"])
def test_each_checksum_is_checked(manifests, config, tmp_path, algorithm):
    manifests["data"]["fragments"][0]["checksum"][algorithm] = digests(b"other")[algorithm]
    with pytest.raises(LonghaulError, match=algorithm):
        Planned(tmp_path, config()).run("download", "d")


def labels(config, over=None):
    return [[stage.name for stage in e.run] for e in load(config, over).experiments.values()]


def test_the_label_is_the_chosen_one_or_those_that_fit(manifests, config):
    assert labels(config()) == [["toys"]]
    assert labels(config(), {"experiments.e.sabath.label": "another_dataset"}) == [
        ["another_dataset"]
    ]
    manifests["model"]["run"] = {"main": "a", "more": "b", "else": "c"}
    assert labels(config()) == [["main", "more"]]
    matrix = {"experiments.e.matrix": {"sabath.label": ["else", "main"]}}
    assert labels(config(), matrix) == [["else"], ["main"]]
    manifests["model"]["run"] = {"a": "cat {dataset.nothing}", "b": "cat {dataset.main}"}
    assert labels(config()) == [["b"]]
    manifests["model"]["run"] = [{"name": "one", "command": "a"}, {"name": "two", "command": "b"}]
    assert load(config()).experiments["e"].run[0].command == ("a", "b")


def test_the_config_is_laid_over_the_manifests(manifests, config):
    over = {
        "datasets.d.files.main.path": "here.tar",
        "datasets.d.files.more.limit": None,
        "experiments.e.sabath": {"git": {"commit": "a" * 40}, "env": {"COUNT": "3"}},
        "experiments.e.run": [{"name": "mine", "command": "true"}],
    }
    loaded = load(config(), over)
    files, (theirs, mine) = loaded.datasets["d"].files, loaded.experiments["e"].run
    assert (files["main"].url, files["more"].limit) == (None, None)
    assert files["main"].pins == manifests["data"]["fragments"][0]["checksum"]
    assert (theirs.git.ref, theirs.git.commit, theirs.env["COUNT"]) == (None, "a" * 40, "3")
    assert mine.name == "mine"


@pytest.mark.parametrize(
    ("change", "over", "message"),
    [
        ({}, {"sabath.label": "tyos"}, "e.sabath.label cannot be tyos. Did you mean toys?"),
        ({}, {"sabath.lable": "toys"}, "e.sabath.lable is not a setting. Did you mean label?"),
        ({}, {"sabath": "gone.json"}, "over.yaml: experiments.e.sabath names gone.json, which"),
        ({}, {"dataset": "x"}, "e.dataset names x, which is no dataset"),
        ({}, {"model.name": "unet"}, "stands in place of model"),
        ({}, {"sabth": "x"}, "Did you mean sabath?"),
        ({"model.run": {"a": "x", "b": "y"}}, {}, "fits the dataset toys. Choose from: a, b."),
        ({"model.run": {"a": "{dataset.x}"}}, {}, "reads the fragment x, and the dataset has main"),
        ({"model.run": {"a": []}}, {}, "model.json: run.a is empty"),
        ({"model.run": None}, {}, "which has no run. Name a model's manifest."),
        ({"model.git": {"tag": "v1"}}, {}, "model.json: git.origin is missing"),
        ({"model.git": "~no-such-user/a"}, {}, "model.json: git.url starts in the home"),
        ({"model.run": "ls {source} \0"}, {}, "model.json: command[0] has a NUL"),
        ({"model.success": ["ok"]}, {}, "model.json: success has a condition that is neither"),
        ({"data.fragments": [{"url": "here"}]}, {}, "data.json: fragments[0] is at fault: its url"),
        ({"data.fragments": [{"url": "file:///a"}] * 2}, {}, "two fragments have the same id"),
        (
            {"data.fragments": [{"url": "file:///a", "checksum": {"crc": "1"}}]},
            {},
            "has no checksum that can be checked",
        ),
    ],
)
def test_a_fault_names_its_file_and_key(manifests, config, change, over, message):
    for place, value in change.items():
        manifest, key = place.split(".")
        manifests[manifest][key] = value
    with pytest.raises(LonghaulError) as error:
        load(config(), {f"experiments.e.{key}": value for key, value in over.items()})
    assert message in str(error.value)


def test_broken_json_is_named_by_its_line(config, tmp_path):
    values = config()
    (tmp_path / "data.json").write_text('{\n"name": "toys",\n}')
    with pytest.raises(LonghaulError, match=r"data\.json, line \d: .* Correct the JSON"):
        load(values)
