"""longhaul deletes and overwrites only what it made, and shows only what the config gives."""

import itertools
import json
import shutil
from contextlib import suppress
from functools import partial, partialmethod
from pathlib import Path

import pytest

from longhaul.errors import LonghaulError
from longhaul.maintenance.project import STATE
from longhaul.store.ownership import MARKER
from longhaul.store.results import results_lease
from tests.maintenance.site import Site
from tests.project import LONGHAUL, finish

KEY = "0123456789abcdef"
# Each lies where longhaul keeps something, under a name like its own.
USERS = [
    f"code/{KEY}/solver.py",
    f"train/run-{KEY}/weights.pt",
    f"other/run-{KEY}/receipt.json",
    f"damaged/train/run-{KEY}/a.h5",
    f"superseded/train/run-{KEY}/a.h5",
    f"locks/{KEY}/door.txt",
    "names/people.json",
    "parts/ab/a.h5",
    "parts/ab/a.json",
    "parts/ab/.thesis.unfinished",
    "trash/20240115/1-intro.tex",
    "trash/a.tex",
]


def stages(n=1, **rest):
    command = "echo {params.n} > n.txt; echo same > other.txt; test {params.n} != 0"
    return {"experiments.e.run": [{"name": "a", "command": command, "params": {"n": n}, **rest}]}


@pytest.fixture
def small(tmp_path):
    site = Site.create(tmp_path, {})
    site.edit(stages())
    site.make("run_e")
    return site


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def shown(site):
    files = (path for path in site.results.rglob("[!.]*") if path.is_file())
    return {path.relative_to(site.results).as_posix(): path.read_text() for path in files}


def test_gc_and_verify_leave_all_else_in_the_stores_folder(small):
    mine = [put(small.store / name) for name in USERS]
    small.edit(stages(2))
    small.make("run_e")
    assert "Nothing is damaged" in small.says("verify")
    small.says("gc", "--yes", "--unfinished")
    assert [path.read_text() for path in mine] == ["mine"] * len(mine)
    assert small.count("run") == 1


@pytest.mark.parametrize("name", ["notes.txt", "files/notes.txt"])
def test_a_task_stays_while_a_file_of_the_users_lies_in_it(small, name):
    mine = put(small.task("run") / name)
    small.edit(stages(2))
    assert f"longhaul did not create {mine.relative_to(small.folder)}" in small.says("gc", "--yes")
    mine.unlink()
    small.says("gc", "--yes")
    assert not small.count("run")


def test_what_a_store_without_markers_holds_is_cleaned(small):
    task = small.task("run")
    (task / MARKER).unlink()
    put(small.store / "damaged/run" / task.name / "files/n.txt")
    put(small.store / f"trash/0a1b2c3d/0-e.a-{KEY}/files/n.txt")
    small.edit(stages(2))
    small.says("gc", "--yes")
    assert not [*small.store.rglob("n.txt")]


def test_a_file_of_the_users_keeps_its_name_in_results(small):
    mine = put(small.results / "e/b/n.txt")
    small.edit(stages(2, name="b"))
    with pytest.raises(LonghaulError, match=r"results/e/b/n\.txt was not made by longhaul"):
        small.make("run_e")
    assert shown(small) == {"e/b/n.txt": "mine"}
    mine.unlink()
    assert small.make("run_e") == []
    assert shown(small) == {"e/b/n.txt": "2\n", "e/b/other.txt": "same\n"}


@pytest.mark.parametrize("edit", ["7\n", "of another size"])
def test_a_copy_that_was_edited_is_kept_under_another_name(small, edit):
    for n in (2, 3):
        put(small.results / "e/a/n.txt", edit)
        small.edit(stages(n))
        small.make("run_e")
    kept = {"e/a/n.txt.edited": edit, "e/a/n.txt.2.edited": edit}
    assert shown(small) == kept | {"e/a/n.txt": "3\n", "e/a/other.txt": "same\n"}


@pytest.mark.parametrize(
    "broken",
    [
        stages(0),
        stages(2, code="absent.py", command="python {code}/absent.py"),
        stages(success={"exists": "x"}),
    ],
    ids=["command", "planning", "condition"],
)
def test_after_a_failure_the_last_copy_is_neither_shown_nor_lost(small, broken):
    before = shown(small)
    shutil.rmtree(small.store)
    small.edit(broken)
    with pytest.raises(LonghaulError):
        small.make("run_e")
    assert shown(small) == {}
    small.edit(stages())
    assert small.make("run_e") == []
    assert shown(small) == before


def test_a_last_copy_that_is_not_whole_is_kept_until_gc(small):
    shutil.rmtree(small.store)
    (small.results / "e/a/other.txt").unlink()
    small.edit(stages(2))
    small.make("run_e")
    (kept,) = small.store.glob("superseded/run/*/files/n.txt")
    mine = put(kept.with_name("notes.md"))
    small.says("gc", "--yes")
    assert kept.read_text() == "1\n"
    mine.unlink()
    small.says("gc", "--yes")
    assert not kept.exists()


def test_a_result_stays_while_the_new_config_reads_it(small):
    again = stages(
        name="b", command="cp {code}/results/e/a/n.txt .; false", code="results/e/a/n.txt"
    )
    small.edit(again)
    with pytest.raises(LonghaulError, match="exited with 1"):
        small.make("run_e")
    assert shown(small)["e/a/n.txt"] == "1\n"


def test_an_experiment_that_becomes_a_sweep_leaves_no_results_under_its_name(small):
    small.edit({"experiments.e.matrix": {"run.a.params.n": [2]}})
    small.make("run_e")
    assert sorted(shown(small)) == ["e-n_2/a/n.txt", "e-n_2/a/other.txt"]


def test_gc_in_another_shell_keeps_what_a_variable_decided(small, monkeypatch):
    small.edit(stages(env={"G": "$GAIN"}))
    monkeypatch.setenv("GAIN", "2")
    small.make("run_e")
    monkeypatch.delenv("GAIN")
    small.says("gc", "--yes")
    assert ["environment" in each["settings"] for each in small.receipts()] == [True]


def test_with_snakemake_a_failure_is_told_at_once_and_the_earlier_report_goes(small):
    mine = put(small.results / "timings.csv")
    assert "timings.csv was not made by longhaul" in small.attempt("report").error
    mine.unlink()
    small.run("report")
    small.edit(stages(0))
    output = small.attempt("report", "--keep-going").output
    assert output.index("[run e.a] Failed: experiments.e.run[0] (a)") < output.index(
        "Error in rule"
    )
    assert all(name.endswith(".earlier") for name in shown(small))
    assert "report.html.earlier" in shown(small)


def test_each_snakefile_has_its_own_record(small):
    module = "module m:\n    snakefile: SNAKEFILE\n    config: {}\nuse rule * from m as m_*\n"
    for name in "xy":
        config = {
            "results": name,
            "experiments": {"e": {"run": [{"name": name, "command": f"touch {name}"}]}},
        }
        put(
            small.folder / f"{name}.smk",
            f"from longhaul import SNAKEFILE\n{module.format(json.dumps(config))}",
        )
        small.run("m_run_e", "-s", f"{name}.smk")
    assert "--snakefile x.smk" in small.run("gc", "--yes", program=LONGHAUL).output
    assert small.count("run") == 3


def test_experiments_in_a_snakefiles_own_config_are_not_passed_over(small):
    put(small.folder / "mine.yaml", "experiments: {e: null}")
    put(
        small.folder / "a.smk",
        'from longhaul import SNAKEFILE\nconfigfile: "mine.yaml"\ninclude: SNAKEFILE\n',
    )
    assert (
        "mine.yaml is named by `configfile:`" in small.attempt("-n", "run_e", "-s", "a.smk").error
    )


def test_a_stop_at_any_rename_or_deletion_loses_no_last_copy(small, tmp_path_factory, monkeypatch):
    before, (receipt,) = shown(small), small.receipts()
    shutil.rmtree(small.store)
    for allowed in itertools.count():
        site, calls = small.linked_copy(tmp_path_factory.mktemp("stopped") / "site"), []

        def stopping(real, path, *others, calls=calls, allowed=allowed, **options):
            calls += [path] * ("locks" not in path.parts)
            if len(calls) > allowed and "locks" not in path.parts:
                raise KeyboardInterrupt
            return real(path, *others, **options)

        site.edit(stages(2))
        with site.planned("run_e") as run, monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(Path, name, partialmethod(partial(stopping, getattr(Path, name))))
            with suppress(KeyboardInterrupt):
                run()
        is_over = len(calls) <= allowed
        site.edit(stages())
        site.make("run_e")
        assert (shown(site), receipt in site.receipts()) == (before, True)
        if is_over:
            break
    assert allowed > 10


def test_a_command_says_whom_it_waits_for_before_it_withdraws(small):
    small.edit(stages(2))
    with results_lease(Path("results/e"), small.folder / STATE):
        command = small.start("run_e")
        assert any("which is changing results/e" in line for line in command.stdout)
    assert finish(command).code == 0
