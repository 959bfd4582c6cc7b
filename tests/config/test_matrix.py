import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from longhaul.config.load import load_config
from longhaul.config.points import point_name
from longhaul.errors import LonghaulError
from longhaul.schema import NAME_PATTERN
from tests import scans
from tests.planned import Planned
from tests.project import Project

BASE = scans.miniature({"url": "https://example.org/scan.npz"})
MATRIX = "experiments.star.matrix"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Each argument is a file, with the experiment's further lines."""
    monkeypatch.chdir(tmp_path)

    def load(*texts):
        (tmp_path / "base.yaml").write_text(yaml.safe_dump(BASE))
        for number, text in enumerate(texts, 1):
            (tmp_path / f"{number}.yaml").write_text(f"experiments: {{star: {{{text}}}}}")
        return load_config(["base.yaml", *(f"{n + 1}.yaml" for n in range(len(texts)))])

    return load


def test_each_choice_of_values_is_an_experiment(load):
    config = load("matrix: {train.lr: [1e-3, 0.03], model: {width: [4, 8]}}")
    found = {name: (e.train.lr, e.model.width) for name, e in config.experiments.items()}
    assert found == {
        "star-lr_0p001-width_4": (0.001, 4),
        "star-lr_0p001-width_8": (0.001, 8),
        "star-lr_0p03-width_4": (0.03, 4),
        "star-lr_0p03-width_8": (0.03, 8),
    }
    assert config.sweeps == {"star": list(found)}
    first = config.experiments["star-lr_0p001-width_4"]
    assert (first.matrix.values, first.train.epochs) == ({"train.lr": 0.001, "model.width": 4}, 3)


def test_a_datasets_settings_change_a_copy_that_points_share(load):
    config = load(
        "matrix: {dataset.prepare.patches.size: [8], dataset.split.test: [0.3], train.seed: [1, 2]}"
    )
    assert {e.dataset for e in config.experiments.values()} == {"star-size_8-test_0p3"}
    original, copy = config.datasets.values()
    assert [(d.prepare[2].size[0], d.split.test) for d in (original, copy)] == [(16, 0.4), (8, 0.3)]
    assert copy.prepare[3:] == original.prepare[3:]


def test_a_step_goes_by_its_name_or_place_and_null_leaves_it_out(load):
    config = load(
        "prepare: [fftshift, {bin: {factor: 2}}], "
        "matrix: {prepare.fftshift: [null, {}], 'prepare[1].bin.factor': [4]}"
    )
    steps = [[step.step for step in e.prepare] for e in config.experiments.values()]
    assert steps == [["bin"], ["fftshift", "bin"]]
    assert {e.prepare[-1].factor for e in config.experiments.values()} == {(4, 4)}
    assert list(config.experiments) == ["star-factor_4-fftshift_none", "star-factor_4-fftshift_on"]


def test_a_models_kind_is_set_before_its_settings(load):
    config = load("matrix: {model.width: [4], model.name: [unet, ptychonn]}")
    models = {name: (e.model.name, e.model.width) for name, e in config.experiments.items()}
    assert models == {
        "star-model_unet-width_4": ("unet", 4),
        "star-model_ptychonn-width_4": ("ptychonn", 4),
    }


def test_later_files_replace_and_remove_keys_however_they_are_written(load):
    first = "matrix: {train: {lr: [1, 2], seed: [3]}}"
    assert list(load(first, "matrix: {train.lr: [5], train.seed: null}").experiments) == [
        "star-lr_5"
    ]
    assert load(first, "matrix: null") == load()


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ({"train.lr": "1e-5", "a.on": True}, "s-lr_1e-05-on_true"),
        ({"train.seed": 3.0, "dataset.split.seed": "3"}, "s-split_seed_3-train_seed_3"),
        (
            {"model.image_shape": [64, 128], "train.patience": None},
            "s-image_shape_64x128-patience_none",
        ),
        ({"run.fit.params.version": "1.10"}, "s-version_1p10"),
        ({"dataset": "007"}, "s-dataset_007"),
        ({"model": {"width": 8, "name": "unet"}}, "s-model_unet-width-8-TAG"),
        ({"dataset.files.a.url": "https://me:pw@example.org/a.h5?sig=x"}, "s-url_a-h5-TAG"),
    ],
)
def test_names_are_readable(values, name):
    assert re.fullmatch(name.replace("TAG", "[0-9a-f]{6}"), point_name("s", values))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(["a.b", "c.b", "a.name", "a", "d[0]", "é"]), VALUES))
def test_any_values_give_a_valid_name_whatever_the_order_of_their_keys(values):
    name = point_name("sweep", values)
    assert re.fullmatch(NAME_PATTERN, name)
    assert name == point_name("sweep", dict(reversed(values.items())))


def test_names_that_are_cut_still_differ():
    long, other = ({f"key{n}": "x" * 20 for n in range(5)} | {"z": last} for last in (1, 2))
    assert point_name("s", long) != point_name("s", other)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ("{train.lr: [0.1, -1]}", f"{MATRIX}.train.lr must be greater than 0, not -1."),
        ("{train.rl: [1]}", f"{MATRIX}.train.rl is not a setting."),
        ("{trian.lr: [1]}", "sets trian.lr: 1, and then experiments.star.trian is not a setting"),
        ("{model: [{widht: 2}]}", f"{MATRIX}.model.widht is not a setting. Did you mean width?"),
        ("{model.name: [unte]}", "sets model.name: unte, and then experiments.star.model cannot"),
        ("{dataset: [star, stra]}", f"{MATRIX}.dataset names stra, which is no dataset."),
        ("{dataset: [x], dataset.workers: [1]}", f"{MATRIX}.dataset names x, which is no dataset."),
        ("{dataset.split.test: [x]}", f"{MATRIX}.dataset.split.test must be a number, not 'x'."),
        ("{dataset.prepare.bin.factor: [0]}", f"{MATRIX}.dataset.prepare.bin.factor[0] must"),
        ("{dataset.prepare.bni.factor: [2]}", "names bni, which is not in that list. Did you mean"),
        ("{'dataset.prepare[9]': [fftshift]}", "names item [9] of a list of 5."),
        ("{dataset.shards.level: [1]}", "sets dataset.shards.level: 1, and then datasets.star.sh"),
        ("{train.lr: 0.1}", f"{MATRIX}.train.lr must be a list of values"),
        ("{train.lr: []}", f"{MATRIX}.train.lr must be a list of values"),
        ("{train.lr: [1e-3, 0.001]}", f"{MATRIX}.train.lr has 0.001 twice."),
        ("{train.lr: [1], train: {lr: [2]}}", f"{MATRIX}.train.lr is given twice."),
        ("{train..lr: [1]}", f"{MATRIX}.train..lr is no setting's name."),
        ("[1, 2]", f"{MATRIX} must give settings their values"),
        ("{train.init_from: [star]}", "names star, which is a sweep. Name one of its points"),
        (str({f"k{n}": list(range(10)) for n in range(5)}), "has 100,000 points."),
    ],
)
def test_a_fault_names_the_matrix_key_and_its_file(load, matrix, message):
    with pytest.raises(LonghaulError, match=r"^1\.yaml: experiments\.star\.matrix") as error:
        load(f"matrix: {matrix}", "train: {lr: 1}")
    assert message in str(error.value)


def test_a_fault_at_every_point_is_not_blamed_on_the_matrix(load):
    with pytest.raises(LonghaulError, match=r"^2\.yaml: experiments\.star\.train\.epochs must be"):
        load("matrix: {train.lr: [1, 2]}", "train: {epochs: 0}")
    with pytest.raises(LonghaulError, match="Did you mean matrix"):
        load("matirx: {train.lr: [1, 2]}")


def test_a_point_does_not_take_the_place_of_an_experiment(load, tmp_path):
    load("matrix: {train.lr: [1]}")
    other = {"experiments": {"star-lr_1": BASE["experiments"]["star"]}}
    with pytest.raises(LonghaulError, match="makes star-lr_1, which is there already"):
        load_config(["base.yaml", "1.yaml"], other)


def test_points_share_their_work_and_a_new_value_runs_only_what_is_new(tmp_path):
    (tmp_path / "scan.npz").write_bytes(scans.npz(scans.members()))
    config = scans.miniature({"path": str(tmp_path / "scan.npz")})
    config["experiments"]["star"]["train"]["epochs"] = 1
    project = Planned(tmp_path, config)

    def stages(matrix):
        over = {MATRIX: matrix}
        ran = [project.run("train", point, over) for point in project.plan(over).experiments]
        return [[receipt.stage for receipt in receipts] for receipts in ran]

    first = ["decompress", "reconstruct", "prepare", "shard", "train"]
    assert stages({"train.lr": [1e-3, 1e-2]}) == [first, ["train"]]
    assert stages({"train.lr": ["1e-2", 3e-3, 1e-3]}) == [[], ["train"], []]
    assert stages({"dataset.split.val": [0.2, 0.3]}) == [[], ["shard", "train"]]
    models = {path.read_bytes() for path in tmp_path.glob("results/star-lr_*/model.pt")}
    assert len(models) == 3


def test_a_sweep_of_commands_has_targets_for_all_its_points(tmp_path):
    stage = {"name": "say", "command": "echo {params.word} > said.txt", "params": {"word": "no"}}
    matrix = {"run.say.params.word": ["1.10", "1.1"]}
    config = {"experiments": {"e": {"run": [stage], "matrix": matrix}}}
    project = Project.create(tmp_path, config)
    Planned(tmp_path, config).run("run", "e")
    said = [project.result(f"e-word_{word}/say/said.txt") for word in ("1p10", "1p1")]
    assert said == [b"1.10\n", b"1.1\n"]
    matrix = {"experiments.e.matrix": {"run.say.params.word": ["1.1", "new"]}}
    jobs = project.run("-n", "infer_e", "run_e", "train_e-word_1p1", over=matrix).jobs
    assert [job for job in jobs if not job.startswith("publish")] == ["run e-word_new.say"]
