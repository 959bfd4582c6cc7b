import copy

import pytest
import yaml

from longhaul.config.load import load_config
from longhaul.errors import LonghaulError
from tests import scans
from tests.project import REPOSITORY, nested

BASE = scans.miniature({"url": "https://example.org/scan.npz"})
TRAIN, STAR = "experiments.star.train", "datasets.star"
MODEL, INFER = "experiments.star.model", "experiments.star.infer"
PROBE = {"probe": {"file": "scan"}}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(over, base=BASE):
        text = yaml.safe_dump(nested(over)) if isinstance(over, dict) else over
        (tmp_path / "base.yaml").write_text(yaml.safe_dump(base))
        (tmp_path / "over.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(["base.yaml", "over.yaml"])

    return load


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ({"stroe": "x"}, "stroe is not a setting. Did you mean store?"),
        ({f"{TRAIN}.LR": 1}, f"{TRAIN}.LR is not a setting. Did you mean lr?"),
        ({f"{TRAIN}.epochs": 2.5}, f"{TRAIN}.epochs must be a whole number, not 2.5."),
        ({f"{TRAIN}.epochs": 0}, f"{TRAIN}.epochs must be greater than 0, not 0."),
        ({f"{TRAIN}.epochs": True}, f"{TRAIN}.epochs is not a switch"),
        ({f"{TRAIN}.lr": float("nan")}, f"{TRAIN}.lr must be a finite number"),
        ({f"{TRAIN}.device": "gpu"}, "must be 'auto', 'cpu' or 'cuda', not 'gpu'."),
        ({f"{TRAIN}.init_from": "base"}, "init_from names base, which is no experiment"),
        ({f"{TRAIN}.init_from": "star"}, "init_from goes round in a circle: star → star."),
        (
            {
                "experiments.a": BASE["experiments"]["star"] | {"train": {"init_from": "star"}},
                f"{TRAIN}.init_from": "a",
            },
            "circle: star → a → star.",
        ),
        ({TRAIN: 5}, f"{TRAIN} must be a group of keys and values, not 5."),
        ({"experiments.star.dataset": "stra"}, "which is no dataset. Did you mean star?"),
        ({"experiments.star.infer.datasets": ["x"]}, "infer.datasets names x, which is no dataset"),
        ({"experiments.a b": {"dataset": "star"}}, "cannot be named 'a b'"),
        ({"experiments.new": {"dataset": "star"}}, "experiments.new.model is missing"),
        ({f"{STAR}.files.scan.sha265": "a"}, "scan.sha265 is not a setting. Did you mean sha256?"),
        ({f"{STAR}.files.scan.md5": "abc"}, "md5 must be 32 hexadecimal digits"),
        ({f"{STAR}.files.scan.url": "data/scan.npz"}, "For a local file, use path."),
        ({f"{STAR}.files.more": {"size": 1}}, "needs exactly one of url, path and simulate"),
        ({f"{STAR}.fields.frames.file": "scn"}, "reads the file scn, which is not among its files"),
        (
            {f"{STAR}.fields.frames.membr": "a"},
            "frames.membr is not a setting. Did you mean member",
        ),
        (
            {f"{STAR}.prepare": ["fftshfit"]},
            "prepare[0] cannot be fftshfit. Did you mean fftshift?",
        ),
        (
            {f"{STAR}.prepare": [{"bin": {"factr": 2}}]},
            "bin.factr is not a setting. Did you mean factor?",
        ),
        ({f"{STAR}.prepare": [{"bin": 2}]}, "must be one step with its settings under it"),
        ({f"{STAR}.prepare": [{"bin": {"factor": "x"}}]}, "must be a whole number, not 'x'"),
        ({f"{STAR}.prepare": ["crop"]}, "takes either size"),
        ({f"{STAR}.prepare": [{"patches": {"size": 8}}]}, "no reconstruct step before it"),
        (
            {f"{STAR}.prepare": [{"reconstruct": PROBE}, {"synthesise": {"count": 1}}]},
            "in that order",
        ),
        ({"experiments.star.infer.datasets": ["star"]}, "which the model trains on"),
        (
            {f"{STAR}.prepare": [*scans.steps(), {"bin": {"factor": 2, "field": "labels"}}]},
            "would not stitch",
        ),
        ({f"{STAR}.split.gap": 3}, f"{STAR}.split.gap is not a setting. Did you mean gap_px?"),
        ({f"{STAR}.split.by": "regoin"}, "Did you mean region?"),
        ({f"{STAR}.split": None}, f"{STAR}.split is missing, and experiments.star trains on it"),
        ({f"{STAR}.shards.level": 3}, "only gzip takes"),
        ({f"{STAR}.files.scan.limit": 5}, "has limit, which only a list takes. Add list: true."),
        ({f"{STAR}.files": None}, "needs files, run, or the reference of an exported dataset"),
        ({f"{STAR}.fields.positions.members": "*"}, "Give members to all"),
        ({f"{STAR}.allow_missing": 1}, "no list and no field with members"),
        ({f"{STAR}.reference.sha256": "0" * 64}, "reference needs exactly one of url and path"),
        ({f"{STAR}.prepare": [{"upsample": {"recipe": "nosy"}}]}, "must be 'noisy' or"),
        ({f"{STAR}.prepare": [{"upsample": {"crop": 65}}]}, "Lower crop, or raise size"),
        (
            {"experiments.star.while_loading": [{"upsample": {"treshold": 1}}]},
            "while_loading[0].upsample.treshold is not a setting. Did you mean threshold?",
        ),
        ({"experiments.star.prepare": [{"patches": {"size": 8}}]}, "prepare[0] cannot be patches"),
        ("datasets: {star: {fields: {frames: {members: *.npy}}}}", 'in quotes, as "*"'),
        (
            {f"{MODEL}.name": "autophasen"},
            f"{MODEL} cannot be autophasen. Did you mean autophasenn?",
        ),
        ({f"{MODEL}.name": None}, f"{MODEL} does not say which kind it is. Add 'name'"),
        ({f"{MODEL}.widht": 2}, f"{MODEL}.widht is not a setting. Did you mean width?"),
        ({MODEL: {"name": "autophasenn", "size": 40}}, f"{MODEL}.size must be a multiple of 16"),
        ({f"{INFER}.overlap": 0.5}, f"{INFER} has overlap, which ptychonn does not take"),
        ({f"{INFER}.stitch": 3}, f"{INFER}.stitch is not a setting. Did you mean stitch_px?"),
        ({INFER: 3}, f"{INFER} must be a group of keys and values, not 3"),
        (
            {f"{MODEL}.name": "autophasenn", f"{INFER}.refine.cycle": 3},
            f"{INFER}.refine.cycle is not a setting. Did you mean cycles?",
        ),
        (
            {f"{STAR}.files.scan.simulate": {"name": "crystals", "cuont": 1}},
            "scan.simulate.cuont is not a setting. Did you mean count?",
        ),
        ("store: a\nstore: b\n", "line 2: store is given twice"),
        ("experiments:\n\tstar: 1\n", "line 2"),
        ("store:\u00a0here\nresults: there\n", "line 1 has a no-break space"),
        ("experiments:\n  star:\n    train:\n      lr:\n", "train.lr is blank"),
        ("experiments: {star: {model: {name: }}}", "star.model has a blank name."),
        ({f"{TRAIN}.patience": "None"}, "patience cannot be None. To leave it unset, write null."),
        ("- a list", "must hold keys and values"),
        (b"store: caf\xe9\n", "Save it as UTF-8"),
    ],
)
def test_a_fault_is_one_line_that_names_its_file_and_key(load, over, message):
    with pytest.raises(LonghaulError) as error:
        load(over)
    assert message in str(error.value)
    assert str(error.value).startswith("over.yaml")
    assert "\n" not in str(error.value)


def test_a_fault_in_an_earlier_file_is_blamed_on_that_file(load):
    base = copy.deepcopy(BASE)
    base["experiments"]["star"]["train"]["epoch"] = 1
    with pytest.raises(LonghaulError, match=r"^base\.yaml: "):
        load({f"{TRAIN}.lr": 0.1}, base)


def test_later_files_merge_and_null_removes(load):
    config = load({f"{TRAIN}.lr": 0.5, f"{TRAIN}.epochs": None})
    train = config.experiments["star"].train
    assert (train.lr, train.batch_size, train.epochs) == (0.5, 16, 60)
    assert load({"experiments.star": None}).experiments == {}


def test_a_group_with_every_line_commented_out_changes_nothing(load):
    assert load("datasets:\nexperiments:\n  star:\n    train:\n      # lr: 1\n") == load("")


def test_another_kind_of_source_or_split_replaces_the_old_kind(load):
    star = load({f"{STAR}.files.scan.path": "x", f"{STAR}.split.by": "random"}).datasets["star"]
    assert (star.files["scan"].url, star.split.test) == (None, 0.1)


def test_another_model_takes_none_of_the_old_ones_settings(load):
    assert load({f"{MODEL}.name": "ptychonn"}).experiments["star"].model.width != 32
    star = load({f"{MODEL}.name": "autophasenn"}).experiments["star"]
    assert (star.model.width, star.infer.refine) == (32, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_that_yaml_would_misread_keeps_its_meaning(load, encoding):
    text = (
        f"datasets:\r\n  2024: {{files: {{no: {{path: 010, md5: {'0' * 32}}}}}}}\r\n"
        "experiments: {star: {train: {lr: 3e-4, epochs: 010}, infer: {datasets: [2024]}}}\r\n"
    )
    config = load(text.encode(encoding))
    source, star = config.datasets["2024"].files["no"], config.experiments["star"]
    assert (source.path, source.md5) == ("010", "0" * 32)
    assert (star.train.lr, star.train.epochs, star.infer.datasets) == (0.0003, 10, ("2024",))


def test_a_token_does_not_follow_an_overridden_address_to_another_host(load):
    base = scans.miniature({"url": "https://example.org/a", "token_env": "TOKEN"})
    for url, token_env in [("https://example.org/b", "TOKEN"), ("https://example.com/a", None)]:
        config = load({f"{STAR}.files.scan.url": [url, "https://example.org/a"]}, base)
        assert config.datasets["star"].files["scan"].token_env == token_env


def test_a_password_in_a_bad_address_stays_out_of_the_message(load):
    with pytest.raises(LonghaulError) as error:
        load({f"{STAR}.files.scan.url": "htp://me:hunter2@example.org/scan"})
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("example", sorted((REPOSITORY / "config" / "examples").glob("*.yaml")))
def test_an_example_names_its_dataset_and_experiment_after_its_file(example):
    config = load_config([REPOSITORY / "config" / "config.yaml", example])
    experiment = config.experiments[example.stem]
    assert example.stem in (experiment.dataset, *experiment.infer.datasets)
