"""The rules that docs/development.md sets for the tests themselves."""

import re
import subprocess
from pathlib import Path

import pytest

from tests import slow
from tests.cluster.slurm import wait_for
from tests.processes import SUBREAPER, children, has_ended, kill_tree
from tests.project import REPOSITORY, Project

PROCESS_SEARCH = re.compile(
    r"process_iter|psutil\.(pids|net_connections)|\.children\(|\.parents?\(\)"
    r"|\b(pgrep|pkill|killall|pidof)\b|[\"']/proc/?(\*[^\"']*)?[\"']"
)


def test_no_test_or_benchmark_searches_the_machine_for_processes():
    paths = {*REPOSITORY.glob("tests/**/*.py"), *REPOSITORY.glob("benchmarks/**/*.py")}
    paths.remove(Path(__file__))
    assert not [path for path in paths if PROCESS_SEARCH.search(path.read_text())]


def test_a_daemon_that_detaches_is_killed_with_the_tree_that_started_it():
    """As SLURM's step managers do, which the test cluster has to end."""
    script = "(setsid sh -c 'echo $$; exec sleep 60' &); exec sleep 60"
    with subprocess.Popen([*SUBREAPER, "sh", "-c", script], stdout=subprocess.PIPE) as process:
        try:
            daemon = int(process.stdout.readline())
            wait_for(lambda: daemon in children(process.pid), 30)
        finally:
            kill_tree(process)
    wait_for(lambda: has_ended(daemon), 30)


def test_a_unit_test_that_starts_snakemake_fails(tmp_path):
    with pytest.raises(pytest.fail.Exception, match="may not start Snakemake"):
        Project(tmp_path).attempt("--version")


def test_each_pattern_of_slow_files_matches_some():
    assert [each for each in slow.FILES if not any(REPOSITORY.glob(f"tests/{each}"))] == []
