"""Variables in a stage's key, and secrets in no record."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longhaul.config.points import point_name
from longhaul.errors import LonghaulError
from longhaul.stages.commands import secrets
from longhaul.store.redaction import redacted, redacted_command
from tests.project import Project
from tests.stages.bench import stage


def holding(word, *folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return [path for path in files if word.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    "reading",
    [
        {"command": 'echo "$G" > g', "env": {"G": "$GAIN"}},
        {"command": 'echo "$GAIN" > g', "env": {"GAIN": "${GAIN}"}},
        {"command": 'echo "${GAIN:-0}" > g'},
        {"command": "echo $((GAIN * 1)) > g"},
        {"command": "python {code}/gain.py > g", "code": "gain.py"},
    ],
)
def test_a_variable_is_in_the_key_unless_it_is_a_secret(bench, monkeypatch, reading):
    (bench.folder / "gain.py").write_text("import os; print(os.environ['GAIN'])")
    for declared, seen in (([], ["1", "2"]), (["GAIN"], ["1", "1"])):
        bench.stages(stage("s", **reading, secrets=declared))
        for gain, expected in zip("12", seen, strict=True):
            monkeypatch.setenv("GAIN", gain)
            bench.run()
            assert bench.result("s/g") == f"{expected}\n"


def test_a_token_and_what_places_a_job_are_in_no_key(bench, monkeypatch):
    env = {"LOGIN": "$MINE", "JOB": "$SLURM_JOB_NAME", "PATH": "/a:$PATH", "AT": "$SCRATCH"}
    bench.stages(
        stage("s", ': "$HF_TOKEN" "$PATH" "$TMPDIR"', env=env, secrets="LOGIN", untracked="SCRATCH")
    ).run()
    for name in ("MINE", "SLURM_JOB_NAME", "HF_TOKEN", "TMPDIR", "SCRATCH"):
        monkeypatch.setenv(name, "other")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/other")
    assert bench.run() == []


def test_a_variable_that_setup_sets_is_in_the_key(bench):
    def key(*setup):
        bench.stages(stage("s", "echo $GAIN"))
        return bench.plan({"resources.setup": list(setup)}).runs["e"].task("s").key

    assert key("export GAIN=1") == key("module load x", "export GAIN=1") != key("export GAIN=2")


def test_a_job_that_finds_another_value_stops(bench, monkeypatch):
    monkeypatch.setenv("GAIN", "1")
    plan = bench.stages(stage("s", "echo $GAIN")).plan()
    needs = plan.run("e")
    monkeypatch.setenv("GAIN", "2")
    with pytest.raises(
        LonghaulError, match=r"reads \$GAIN, which has a different value in the job"
    ):
        bench._run(plan, needs)


def test_no_secret_reaches_the_store_the_results_or_snakemakes_log(tmp_path):
    run = stage(
        "s",
        "set -x; : {params.api_token} --password Zq1pass; env; set +x; echo 1 > x; : Zq3 -pZq2",
        env={"WANDB_KEY": "Zq4value", "DB_PWD": "$MINE", "ID": "Zq5 any text"},
        params={"api_token": "Zq6value", "method": "shown", "other": "Zq7", "lr": 0.25},
        success=[{"sh": "echo Zq8; : Zq9"}],
        secrets=["MINE"],
    )
    project = Project.create(tmp_path, {"public": ["method"], "experiments": {"e": {"run": [run]}}})
    project.run("report", env={"MINE": "Zq0value", "TOKEN_GITHUB": "ZqAvalue"})
    # What a command prints is its own affair, unless that is known to be a secret.
    (printed,) = project.store.glob("success/*/log.txt")
    found = holding("Zq", project.store, project.results, tmp_path / ".snakemake")
    assert {path.resolve() for path in found} == {printed}  # The rule's log is a link to it.
    page = project.result("report.html").decode()
    assert all(word in page for word in ("<dd>shown</dd>", "<dd>0.25</dd>", "--password"))
    assert "WANDB_KEY=********\n" in (project.task("run") / "log.txt").read_text()


def test_values_are_not_among_a_commands_arguments(bench):
    bench.stages(stage("s", "cat /proc/$$/cmdline > x; : {params.a}", params={"a": "Zq"})).run()
    assert "Zq" not in bench.result("s/x")


def test_the_index_of_an_earlier_release_loses_its_secrets(bench):
    bench.stages(stage("s", "touch x", env={"A": "Zq"})).run()
    path = bench.folder / "results/e/.longhaul.json"
    index = json.loads(path.read_text())
    index["shown"][0]["task"]["settings"]["env"] = {"A": "Zq"}
    path.write_text(json.dumps(index))
    assert (bench.run(), holding("Zq", path.parent)) == ([], [])


SECRET = st.from_regex(r"Zq[A-Za-z0-9_%+=/.-]{1,20}", fullmatch=True)
PLACES = ["{}", "a {}", "a -p{}", "a --b={}", "A={} b", "a <<E\n{}\nE", "a '{}'", "{{code}}{}"]


@given(SECRET, st.sampled_from(PLACES))
def test_only_what_is_known_to_be_safe_is_shown(secret, place):
    text = place.format(secret)
    settings = {"run": [{"command": [text], "env": {"A": text}, "params": {"a": [{"b": text}]}}]}
    shown = redacted(settings)
    assert "Zq" not in json.dumps(shown)
    assert redacted(shown) == shown
    assert redacted(settings, ["command", "A", "a"]) == settings


def test_a_command_keeps_its_outline():
    shown = redacted_command("python {code}/fit.py --lr={params.lr} --login me secret -v > out")
    assert shown.startswith("python {code}/fit.py --lr= {params.lr} --login … -v > … [hidden ")


@pytest.mark.parametrize(
    "values",
    [
        {"run.s.env.LOGIN": "Zq"},
        {"run.s.params.db_pwd": "Zq"},
        {"run.s.command": "a Zq"},
        {"run.s.env": {"KEY": "Zq"}},
    ],
)
def test_a_points_name_holds_no_command_or_credential(values):
    assert "Zq" not in point_name("e", values)


@given(st.lists(st.sampled_from([b"Zq1234", b"Zq", b"1234", b"\n"]), max_size=12))
def test_a_secret_is_masked_however_it_arrives(tmp_path_factory, pieces):
    log = tmp_path_factory.mktemp("log") / "log"
    mask = secrets.LogMask(log, ["Zq1234"])
    for piece in pieces:
        with log.open("ab") as stream:
            stream.write(piece)
        mask.apply()
    assert not pieces or log.read_bytes() == b"".join(pieces).replace(b"Zq1234", b"******")
