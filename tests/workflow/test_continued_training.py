import csv
import shutil

import torch

from tests.maintenance.site import Site


def losses(project):
    rows = csv.DictReader(project.result("star/history.csv").decode().splitlines())
    return [row | {"seconds": None} for row in rows]


def test_more_epochs_continue_a_finished_run_of_any_name_to_a_fresh_runs_bits(
    finished, unbroken, config, caplog
):
    shutil.rmtree(finished.store / "train")
    shutil.rmtree(finished.results)
    star = config["experiments"]["star"]
    short = star | {"train": star["train"] | {"epochs": 2}}
    site = Site(finished.folder)
    site.edit({"experiments.short": short})
    site.make("train_short")
    caplog.set_level("INFO", "longhaul")
    caplog.clear()
    site.make("train_star")
    assert "Resuming after 2 epochs and 0 steps" in caplog.text
    assert "epoch 2 of" not in caplog.text
    for name in ("star/model.pt", "star/last.pt"):
        assert finished.result(name) == unbroken.result(name)
    assert losses(finished) == losses(unbroken)
    assert finished.receipts("train")[1]["run"]["continued_from"].startswith("short-")

    assert not list(finished.results.rglob("state.pt"))
    (finished.task("train", "star") / "state.pt").unlink()
    assert finished.run("train_star", "-n").did_nothing


def test_fine_tuning_starts_from_an_experiment_or_a_file(finished, config):
    shutil.copy(finished.results / "star" / "model.pt", finished.folder / "given.pt")
    star, slow = config["experiments"]["star"], {"epochs": 1, "lr": 1e-7, "seed": 1}
    over = {
        f"experiments.{name}": star | {"train": slow | {"init_from": source}}
        for name, source in {"named": "star", "filed": "given.pt"}.items()
    }
    site = Site(finished.folder)
    site.edit(over)
    assert site.states("train_named") == {"train named": "to do"}
    site.make("train_named")
    site.make("train_filed")
    parent, named, filed = (
        torch.load(finished.results / name / "model.pt")["weights"]
        for name in ("star", "named", "filed")
    )
    torch.testing.assert_close(named, parent, rtol=0, atol=1e-5)
    torch.testing.assert_close(named, filed, rtol=0, atol=0)
