"""`longhaul table`, on stages of the user's that really run."""

import csv
import io
import re
import statistics
from contextlib import chdir
from pathlib import Path
from unittest import mock

import pytest

from longhaul import compare
from longhaul.config.load import load_config
from longhaul.errors import LonghaulError
from longhaul.maintenance.project import STATE
from longhaul.report.comparison import flat_settings
from longhaul.store import digests
from tests.maintenance.site import Site, snapshot
from tests.planned import Planned, plan_of
from tests.usercode.conftest import CONFIG, LINES, NET

SECRET = "Zq1-not-for-the-table"
FIT = """printf '{"score": %s.%s, "=cost": 1.5}' {params.x} {params.seed} > metrics.json"""


def experiment(**params):
    stage = {"name": "fit", "command": f"{FIT}; : {{code}}", "code": "fit.txt"}
    return {"run": [stage | {"params": {"x": 9, "seed": 0} | params}]}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    matrix = {"run.fit.params.x": [1, 2], "run.fit.params.seed": [1, 2, 6]}
    alone = experiment(note="=1+1;\x1b[2J\n@x", other=SECRET)
    experiments = {"sweep": experiment() | {"matrix": matrix}, "alone": alone}
    config = {"experiments": experiments, "public": ["note"]}
    site = Site.create(tmp_path_factory.mktemp("table"), config)
    (site.folder / "fit.txt").write_text("1")
    site.make("all")
    return site


@pytest.fixture
def site(finished, tmp_path):
    return finished.linked_copy(tmp_path / "site")


def rows(site, *arguments):
    text = site.says("table", "--csv", *arguments)
    return {row["experiment"]: row for row in csv.DictReader(io.StringIO(text))}


def frame(folder, *targets, **options):
    with chdir(folder), mock.patch.object(digests, "_in_memory", {}):
        return compare.table(*targets, **options)


def test_seeds_are_averaged_alike_in_text_csv_and_a_data_frame(finished):
    before = snapshot(finished.folder)
    found, scores = rows(finished), [2.1, 2.2, 2.6]
    assert {name: row["runs"] for name, row in found.items()} == {
        "sweep-x_1": "3",
        "sweep-x_2": "3",
        "alone": "1",
    }
    expected = [statistics.mean(scores), statistics.stdev(scores)]
    assert [float(found["sweep-x_2"][name]) for name in ("score", "score std")] == expected
    assert frame(finished.folder).loc["sweep-x_2", ["score", "score std"]].tolist() == expected
    assert (found["alone"]["score"], found["alone"]["score std"]) == ("9.0", "")
    assert re.search(r"^sweep-x_2 +3 .* 2\.300 ± 0\.2646 ", finished.says("table"), re.MULTILINE)
    each = rows(finished, "run_sweep", "--each")
    assert (len(each), each["sweep-seed_6-x_1"]["score"]) == (6, "1.6")
    assert snapshot(finished.folder) == before


def test_users_text_stays_text_and_secrets_stay_out(finished):
    text, alone = finished.says("table"), rows(finished)["alone"]
    assert alone["run.fit.params.note"] == "'=1+1;\x1b[2J @x"
    assert alone["'=cost"] == "1.5"
    assert r"=1+1;\x1b[2J\n@x" in text
    assert "hidden" in alone["run.fit.params.other"]
    assert SECRET not in text + str(alone) + frame(finished.folder).to_csv()


def test_the_report_shows_the_same_table(site):
    with chdir(site.folder):
        Planned(site.folder, {})._run(plan := site_plan(), plan.report())
    page = (site.results / "report.html").read_text().replace("<wbr>", "")
    for table, option in zip(
        re.findall("(?s)<table.*?</table>", page), ([], ["--each"]), strict=False
    ):
        lines = site.says("table", *option).splitlines()
        for html, line in zip(
            re.findall('(?s)<tr><th scope="row".*?</tr>', table), lines[1:], strict=True
        ):
            if "alone" not in line:
                assert re.sub("<[^>]*>", " ", html).split() == line.split()


def site_plan():
    return plan_of(load_config([Path("config/config.yaml")]), STATE)


def test_results_of_other_settings_or_code_or_that_fail_a_check_are_never_shown(site, caplog):
    site.edit({"experiments.sweep.matrix": {"run.fit.params.seed": [1, 2, 7]}})
    assert [row["runs"] for row in rows(site).values()] == ["1", "2", "2"]
    assert "current config: sweep-seed_7-x_1, sweep-seed_7-x_2." in caplog.text

    site.edit({"experiments.alone.success": [{"metric": "score", "max": 1}]})
    assert "alone" not in rows(site)
    with pytest.raises(LonghaulError):
        site.make("run_alone")
    assert "alone" not in rows(site)

    with chdir(site.folder), mock.patch.object(digests, "_in_memory", {}):
        assert len(compare.table()) == 2
        Path("fit.txt").write_text("2")
        assert compare.table().empty


def test_a_training_is_shown_before_its_inference_if_the_target_asks_for_no_more(tmp_path):
    sweep = CONFIG["experiments"]["e"] | {"matrix": {"train.seed": [0, 1]}}
    site = Site.create(tmp_path, CONFIG | {"experiments": {"e": sweep}})
    (tmp_path / "data.py").write_text(LINES)
    (tmp_path / "model.py").write_text(NET)
    site.make("train_e")
    assert rows(site) == {}
    assert "has no experiment" in site.says("table", "shard_d", code=1)
    losses = [receipt["facts"]["best_val_loss"] for receipt in site.receipts("train")]
    assert float(rows(site, "train_e")["e"]["best val_loss"]) == statistics.mean(losses)
    site.make("infer_e")
    errors = [site.metrics(f"e-seed_{seed}")["mse"] for seed in (0, 1)]
    assert frame(tmp_path).loc["e", "mse std"] == statistics.stdev(errors)


def test_a_setting_in_a_list_of_optimizers_has_its_name_in_the_config():
    settings = {"train": {"optimizer": [{"name": "a:b", "params": {"momentum": 0.9}}]}}
    assert [*flat_settings(settings)] == [
        "train.optimizer[0].name",
        "train.optimizer[0].params.momentum",
    ]


def test_folds_share_a_row_whose_time_to_target_is_empty_if_they_missed_it(tmp_path):
    matrix = {"dataset.split.fold": [0, 1], "train.target": [1e9, 1e-9]}
    dataset = CONFIG["datasets"]["d"] | {"split": {"by": "kfold", "folds": 2}}
    sweep = CONFIG["experiments"]["e"] | {"matrix": matrix}
    site = Site.create(tmp_path, {"datasets": {"d": dataset}, "experiments": {"e": sweep}})
    (tmp_path / "data.py").write_text(LINES)
    (tmp_path / "model.py").write_text(NET)
    site.make("train_e")
    found = frame(tmp_path, "train_e").set_index("train.target")
    assert found["runs"].tolist() == [2, 2]
    assert not {"dataset", "dataset.split.fold"} & {*found.columns}
    assert (found.loc[1e9, "epochs to target"], found["time to target"].count()) == (1, 1)
    assert len(found.filter(like="time to target").columns) == 2  # the mean, and its std
