"""A job that is forked from a server behaves as one that a shell has started."""

import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import longhaul
from longhaul import registry
from longhaul.stages.forks import NOT_FORK_SAFE
from longhaul.workflow.fork_servers import SHELL_PREFIX, THREAD_VARIABLES, ForkServers, LocalJob
from tests import processes, scans
from tests.processes import children, has_ended
from tests.project import REPOSITORY, Project
from tests.stages.bench import Bench, stage, until

WORDS = [sys.executable, str(REPOSITORY / "scripts/job.py"), str(Path(longhaul.__file__).parent)]
ENV = os.environ | dict.fromkeys(THREAD_VARIABLES, "1")
OPTIONS = {"shell": True, "executable": "bash", "env": ENV}
# What the job's process is, and has, as its own command sees it.
LOOK = (
    "cd /proc/$PPID; (tr '\\0' '\\n' < cmdline | grep -c -e --serve || true; "
    "cut -d ' ' -f 3,4 <<< $(sed 's/.*) //' stat); grep -E '^(SigBlk|SigIgn|Umask)' status; "
    "ls /proc/self/fd; readlink cwd; env | grep -E '_NUM_THREADS=|^TMPDIR' | sort) > $OLDPWD/seen"
)
IMPORT_TIMES = {"PYTHONPROFILEIMPORTTIME": "1"}
EVERY_FILE_IS_LARGE = f"""
import os, runpy, longhaul.store.digests
children = runpy.run_path({processes.__file__!r})["children"]
longhaul.store.digests.LONG_READ_BYTES = 0
onstart:
    # In one write, since the server's import times go to the same pipe.
    os.write(1, b"servers before the first job: %d" % len(children(os.getpid())))
"""


class Served:
    def __init__(self, folder, command, **rest):
        self.bench = Bench(folder).stages(stage("s", command, **rest))
        plan = self.bench.plan()
        output, self.invocation = plan.jobs.need(plan.runs["e"].task("s")), plan.jobs.invocation
        path = self.invocation.description_path(output)
        self.servers = ForkServers(WORDS)
        self.servers.expect([LocalJob(path, self.invocation.jobs[output], 1)])
        self.command = SHELL_PREFIX + shlex.join([*WORDS, str(path), "--log", f"{folder}/a log"])

    def start(self):
        return self.servers.start(self.command, OPTIONS)


@pytest.fixture
def served(tmp_path):
    served = Served(
        tmp_path, f"touch {tmp_path}/begun; until [ -e {tmp_path}/go ]; do sleep .05; done"
    )
    yield served
    (tmp_path / "go").touch()
    served.servers.stop()


def test_snakemake_forks_its_jobs_unless_a_shell_has_more_to_do(tmp_path):
    stages = [stage(name, f"{LOOK} # {name}") for name in "ab"]
    project = Project.create(tmp_path, {"experiments": {"e": {"run": stages}}})
    seen = []
    for name in "ab":
        process = project.start(f"results/e/{name}/seen")
        assert not process.wait(120), process.stdout.read()
        process.stdout.close()
        seen.append(project.result(f"e/{name}/seen").decode().replace(str(process.pid), "ours"))
        with pytest.raises(ProcessLookupError):
            os.killpg(process.pid, 0)
        with (tmp_path / "Snakefile").open("a") as rules:
            rules.write('shell.prefix("set -eu; ")\n')
    assert seen[0].startswith("1\nours ours\n")
    assert seen[1] == "0" + seen[0][1:]


def test_torch_is_imported_once_and_while_a_large_new_scan_is_hashed(finished):
    (finished.folder / "new.npz").write_bytes(scans.npz(scans.members(seed=1)))
    with (finished.folder / "Snakefile").open("a") as rules:
        rules.write(EVERY_FILE_IS_LARGE)
    over = {"datasets.new.files.scan.path": "new.npz", "experiments.star.infer.datasets": ["new"]}
    over |= {"experiments.star.infer.refine": False, "experiments.star.infer.max_misfit": 1}
    run = finished.run("results/star/new/metrics.json", "--cores=1", over=over, env=IMPORT_TIMES)
    assert run.stages == ["infer"]
    assert "servers before the first job: 1" in run.output
    assert len(re.findall(r"\| +torch$", run.output, re.MULTILINE)) == 1


def test_a_killed_job_gives_its_signal_and_a_killed_server_is_done_without(served, tmp_path):
    assert served.servers.start(f"{served.command} | cat", OPTIONS) is None
    job = served.start()
    server = psutil.Process(job.pid).ppid()
    until(lambda: psutil.Process(job.pid).name() == "run e.s")
    os.kill(job.pid, signal.SIGKILL)
    assert job.wait() == -signal.SIGKILL

    job = served.start()
    until((tmp_path / "begun").exists)
    os.kill(server, signal.SIGKILL)
    until(lambda: has_ended(server))
    assert served.start() is None
    (tmp_path / "go").touch()
    job.wait()
    assert (served.bench.task("run") / "receipt.json").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_the_servers_imports_reaches_the_job(served, monkeypatch, number):
    def start_and_signal(*arguments, real=subprocess.Popen, **options):
        process = real(*arguments, **options)
        process.send_signal(number)
        return process

    monkeypatch.setattr(subprocess, "Popen", start_and_signal)
    before = set(children(os.getpid()))
    assert served.start().wait() == 1
    assert f"was stopped by {number.name}" in served.invocation.errors()[0]
    served.servers.stop()
    assert set(children(os.getpid())) <= before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_job_with_setup_is_not_forked_and_a_signal_is_no_fault_of_its_lines(tmp_path, number):
    line = f"(: > {tmp_path}/begun; exec sleep 60)"
    served = Served(tmp_path, "true", resources={"setup": [line]})
    assert served.start() is None
    job = subprocess.Popen(served.command, **OPTIONS, start_new_session=True)
    until((tmp_path / "begun").exists)
    os.killpg(job.pid, number)
    assert job.wait(30) == 1
    assert f"was stopped by {number.name}" in served.invocation.errors()[0]


def test_the_server_of_prepare_imports_nothing_that_keeps_its_workers_from_being_forked():
    stages = registry.stages().values()
    names = {each.run.partition(":")[0] for each in stages if not each.uses_gpu}
    script = f"import sys, longhaul.stages.allocation, {', '.join(names)}\n"
    script += f"assert not sys.modules.keys() & {NOT_FORK_SAFE}"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
