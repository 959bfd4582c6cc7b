"""A job uses only the cores that it is allowed, and shares them with other programs."""

import os

import pytest

from longhaul import cgroups, cpus
from tests.project import LONGHAUL, Project


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, 4),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "5 100000"}, 1),
        ("0::/hidden/from/the/container", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/", {}, 16),
        ("2:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": 100, "cpu/a/cpu.cfs_period_us": 50}, 2),
        ("2:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": -1, "cpu/a/cpu.cfs_period_us": 50}, 16),
        ("3:cpuset:/a", {"cpu/a/cpu.cfs_quota_us": 100, "cpu/a/cpu.cfs_period_us": 50}, 16),
    ],
)
def test_the_tightest_of_affinity_and_quotas_counts(tmp_path, monkeypatch, own, files, expected):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(cgroups, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    assert cpus.available() == expected


@pytest.mark.parametrize("chosen", [{"OMP_WAIT_POLICY": "active"}, {"GOMP_SPINCOUNT": "7"}])
def test_a_users_choice_of_how_threads_wait_stands(monkeypatch, chosen):
    monkeypatch.setattr(os, "environ", dict(chosen))
    cpus.limit_spinning()
    assert os.environ.items() >= chosen.items()
    assert os.environ.get("GOMP_SPINCOUNT") == chosen.get("GOMP_SPINCOUNT")


@pytest.mark.slow
def test_a_job_gets_no_more_threads_than_cores_unless_its_config_says_so(tmp_path, monkeypatch):
    many = os.cpu_count() + 1
    command = "echo {threads} $(printenv GOMP_SPINCOUNT) > seen.txt"
    stages = [
        {"name": "default", "command": command},
        {"name": "stated", "command": f"{command}; true", "resources": {"threads": many}},
    ]
    project = Project.create(tmp_path, {"experiments": {"a": {"run": stages}}})
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    project.run("run_a", "--cores", str(many))
    assert project.result("a/default/seen.txt").decode() == f"{cpus.available()}\n"
    assert project.result("a/stated/seen.txt").decode() == f"{many}\n"


@pytest.mark.slow
def test_torchs_openmp_gets_the_limit_on_spinning(tmp_path, monkeypatch):
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "empty.pt").touch()
    run = Project(tmp_path).attempt(
        "onnx", "empty.pt", program=LONGHAUL, env={"OMP_DISPLAY_ENV": "verbose"}
    )
    assert f"GOMP_SPINCOUNT = '{cpus.SPIN_COUNT}'" in run.output
