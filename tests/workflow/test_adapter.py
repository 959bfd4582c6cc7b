"""Each use that longhaul/workflow/adapter.py makes of Snakemake's private parts, on the real thing.

A module's config, prefix and name are in tests/install/test_module.py; the default resources in
test_remote.py; the SLURM executor in tests/cluster/test_without_slurm.py.
"""

import json
import os
import shutil
import time

import pytest

from tests.maintenance.site import snapshot
from tests.project import Project, kill
from tests.stages.bench import until
from tests.studies import timings

# Each run of a stage adds a line to a file outside the store.
FIRST = {"name": "first", "command": 'echo first >> "$TRACE"; cat "$SEED" > a'}
SECOND = {"name": "second", "command": 'echo second >> "$TRACE"; cp {stages.first}/a b'}
STAGES = [stage | {"untracked": ["TRACE", "SEED"]} for stage in (FIRST, SECOND)]
USERS_RULES = """
rule copy:
    input: "results/e/second/b"
    output: "results/e/mine.txt"
    shell: "cp {input} {output}"

wildcard_constraints:
    task="one|two",
    name="one|two",

onstart:
    print("my own onstart; rate limiter:", workflow.scheduler.job_rate_limiter)
onerror:
    print("my own onerror")
"""


class Traced(Project):
    def start(self, *arguments, env=None, **options):
        own = {name: str(self.folder / name.lower()) for name in ("TRACE", "SEED")}
        return super().start(*arguments, env=own | (env or {}), **options)

    def ran(self):
        """The stages that have run since the last call."""
        lines = (self.folder / "trace").read_text().split()
        (self.folder / "trace").write_text("")
        return lines


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    project = Traced.create(tmp_path_factory.mktemp("e"), {"experiments": {"e": {"run": STAGES}}})
    with (project.folder / "Snakefile").open("a") as rules:
        rules.write(USERS_RULES)
    (project.folder / "seed").write_text("1")
    project.first_run = project.run("copy")
    assert project.ran() == ["first", "second"]
    return project


@pytest.fixture
def project(original, tmp_path):
    shutil.copytree(original.folder, tmp_path / "a{b}", symlinks=True)
    return Traced(tmp_path / "a{b}")


def test_a_users_rule_reads_one_file_in_results_and_writes_another(original):
    assert original.result("e/mine.txt") == b"1"


READERS = """
import os

for spelled, path in {
    "plain": "results/e/tree/sub/n",
    "dotted": "./results/e/tree/sub/n",
    "absolute": os.path.abspath("results/e/tree/sub/n"),
    "folder": "results/e/tree",
    "late": "results/e/tree",
    "whole": result("e"),
}.items():
    rule:
        name: spelled
        input: path
        output: spelled
        shell: "cat $(find {input:q} -name n) > {output}"
"""


def test_a_rule_reruns_just_when_its_input_changes_however_it_is_spelled(tmp_path):
    def stages(n, m):
        tree = {"name": "tree", "command": f"mkdir sub; touch sub/same; echo {n} > sub/n"}
        return {"experiments.e.run": [tree, {"name": "other", "command": f"echo {m} > m"}]}

    project, readers = Project.create(tmp_path, {}), ["plain", "dotted", "absolute", "folder"]
    with (tmp_path / "Snakefile").open("a") as rules:
        rules.write(READERS)
    assert "run e.other" not in project.run(*readers, over=stages(1, 1)).jobs
    project.run(*readers, "late", "whole", over=stages(2, 1))
    assert {(tmp_path / name).read_text() for name in (*readers, "late", "whole")} == {"2\n"}

    # Back to the old settings. By the second command, only the folder's time shows the change.
    project.run(*readers, over=stages(1, 1))
    project.run("late", over=stages(1, 1))
    assert {(tmp_path / name).read_text() for name in (*readers, "late")} == {"1\n"}
    assert project.run(*readers, "-n", over=stages(1, 2)).did_nothing


def test_a_forced_copy_is_followed_by_the_rule_that_reads_it(project):
    (project.results / "e" / "mine.txt").unlink()
    (project.results / "e/second/b").chmod(0o444)  # Snakemake takes that for protected().
    project.run("copy", "--forcerun", "publish")
    assert project.result("e/mine.txt") == b"1"
    assert project.ran() == []


def test_omit_from_a_finished_task_omits_what_follows(project):
    (project.results / "e" / "mine.txt").unlink()
    (first,) = project.folder.glob(".snakemake/longhaul/receipts/run/e.first-*")
    omit = ("--omit-from", str(first.relative_to(project.folder)))
    assert project.run("copy", *omit).did_nothing


def test_a_users_handler_runs_beside_ours_and_the_rate_limit_is_lifted(original):
    assert "my own onstart; rate limiter: None" in original.first_run.output
    assert not list(original.folder.glob(".snakemake/longhaul/runs/*"))


def test_neither_times_nor_snakemakes_metadata_rerun_a_job(project):
    for path in project.folder.glob(".snakemake/longhaul/receipts/run/e.first-*"):
        os.utime(path, (time.time() + 3600,) * 2)
    rules = project.folder / "rules" / "common.smk"
    rules.write_text(rules.read_text().replace("--log {log:q}", "--log={log:q}"))
    rows = [row.split("\t") for row in project.run("copy", "--summary").output.splitlines()]
    ours = [row[-2:] for row in rows if row[0].endswith((".json", ".done", "/b")) and row[1:]]
    assert ours == [["ok", "no update"]] * 4

    # As after a change of conda environment. A finished job's list of inputs has changed too.
    for path in project.folder.glob(".snakemake/metadata/*"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"software_stack_hash": "old"}))
    assert project.run("run_e", "-n").did_nothing


def test_work_that_only_the_store_knows_of_is_shown_as_done_and_nothing_is_written(project):
    shutil.rmtree(project.folder / ".snakemake")
    before = snapshot(project.store)
    graph = project.run("run_e", "--dag").output
    assert graph.count("own_stage") == 2
    assert graph.count("dashed") == graph.count("[label")
    dry_run = project.run("run_e", "-n")
    assert dry_run.did_nothing
    assert "metadata" not in dry_run.output
    assert snapshot(project.store) == before
    assert not (project.folder / ".snakemake" / "longhaul").exists()


def test_a_forced_task_runs_again_and_what_follows_only_if_its_bytes_differ(project):
    (first,) = project.folder.glob(".snakemake/longhaul/receipts/run/e.first-*")
    force = ("--forcerun", str(first.relative_to(project.folder)))
    project.run("run_e", *force)
    assert project.ran() == ["first"]

    # Snakemake has seen `second` as finished by the time that it comes to the forced file.
    (project.folder / "seed").write_text("2")
    project.run("copy", *force)
    assert project.ran() == ["first", "second"]
    assert project.result("e/mine.txt") == b"2"


def test_a_forced_job_that_fails_loses_nothing(project):
    (project.folder / "seed").unlink()
    failed = project.attempt("run_e", "--forcerun", "own_stage")
    assert "experiments.e.run[0] (first)" in failed.error
    assert "my own onerror" in failed.output
    assert project.ran() == ["first"]
    project.run("run_e")
    assert project.ran() == []
    assert project.result("e/second/b") == b"1"


def test_delete_all_output_puts_a_last_copy_back_in_the_store(project):
    shutil.rmtree(project.store)
    (project.results / "e" / "notes.txt").touch()
    listed = project.run("run_e", "--delete-all-output", "-n")
    assert "Would delete results/e/first/a" in listed.output
    assert not project.store.exists()
    deleted = project.run("run_e", "copy", "--delete-all-output")
    assert "Deleting results/e/first/a" in deleted.output
    assert [path.name for path in (project.results / "e").glob("[!.]*")] == ["notes.txt"]
    project.run("copy")
    assert project.ran() == []
    assert project.result("e/mine.txt") == b"1"


def test_delete_all_output_keeps_another_configs_last_copy_and_an_edited_report(project):
    (project.results / "report.html").write_text("mine")
    assert "report.html was not made by longhaul" in project.attempt("report").error
    shutil.rmtree(project.store)
    over = {"experiments.e.run": [STAGES[0], STAGES[1] | {"command": "echo 2 > b"}]}
    project.run("copy", "report", "--delete-all-output", over=over)
    assert project.result("report.html.edited") == b"mine"
    assert not (project.results / "e/second/b").exists()
    project.run("copy")
    assert project.ran() == []


def test_a_kill_leaves_no_lock_and_no_incomplete_output(project):
    hanging = 'echo hang >> "$TRACE"; while [ -e "$SEED" ]; do sleep 0.1; done; touch c'
    over = {"experiments.e.run": [STAGES[0] | {"command": hanging}]}
    process = project.start("run_e", over=over)
    try:
        until(lambda: (project.folder / "trace").read_text())
    finally:
        kill(process)
    # As if the job had ended just before Snakemake was killed.
    label = next(project.folder.glob(".snakemake/longhaul/runs/*/run/*.json")).name
    (project.folder / ".snakemake/longhaul/receipts/run" / label).touch()
    (project.folder / "seed").unlink()
    project.run("run_e", over=over)
    assert (project.results / "e/first/c").exists()


def test_a_killed_commands_remote_job_is_submitted_again_and_not_waited_for(project):
    over = {"experiments.e.run": [{"name": "new", "command": "touch c"}]}
    remote = ("run_e", "--executor", "cluster-generic", "--jobs", "1")
    remote += ("--seconds-between-status-checks", "1")
    submit, status = "--cluster-generic-submit-cmd", "--cluster-generic-status-cmd"
    process = project.start(*remote, submit, "echo 7 #", status, "echo running #", over=over)
    try:
        markers = project.folder / ".snakemake" / "incomplete"
        until(lambda: any('"7"' in path.read_text() for path in markers.glob("*")))
    finally:
        kill(process)
    run = project.attempt(*remote, submit, "touch again; false", status, "echo failed #", over=over)
    assert (project.folder / "again").exists(), run.output


def test_an_output_that_another_command_writes_meanwhile_draws_no_warning(project):
    flag = '"$(dirname "$TRACE")"/.snakemake/longhaul/receipts/publish/run/e/new.done'
    stage = STAGES[0] | {"name": "new", "command": f"touch c {flag}"}
    run = project.run("run_e", over={"experiments.e.run": [stage]})
    assert "not present when the DAG was created" not in run.output


def test_a_file_of_a_dropped_experiment_or_of_no_stage_is_refused(project):
    assert "results/e/second/c is not among" in project.attempt("results/e/second/c").error
    (project.folder / "config" / "config.yaml").write_text("experiments: {}")
    assert "this one has no experiment e" in project.attempt("copy", "-n").error


def test_the_report_tells_of_the_others_when_one_experiment_fails(tmp_path):
    """To Snakemake, this store's name is a wildcard and that of the results a path variable."""
    # The good one succeeds only when it is retried.
    commands = ('mkdir "$TRIED" && exit 2; echo 1 > a', "exit 3")
    good, bad = ({"run": [{"name": "a", "command": c, "untracked": ["TRIED"]}]} for c in commands)
    config = {"store": "{scratch}", "results": "<out>", "experiments": {"good": good, "bad": bad}}
    project = Project.create(tmp_path, config)
    # Under a site's modules, a job must not take whichever `python` comes first.
    (stranger := tmp_path / "bin" / "python").parent.mkdir()
    stranger.write_text("#!/bin/sh\nexit 1\n")
    stranger.chmod(0o755)
    env = {"PATH": f"{stranger.parent}:{os.environ['PATH']}", "TRIED": str(tmp_path / "tried")}
    run = project.attempt("--keep-going", "--retries", "1", "--sdm", "env-modules", env=env)
    assert "experiments.bad.run[0] (a)" in run.error
    assert [row["experiments"] for row in timings(tmp_path / "<out>").values()] == ["good"]
