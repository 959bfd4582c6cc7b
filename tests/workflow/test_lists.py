"""Lists through real Snakemake, in miniature. `make acceptance` runs them at full size."""

import numpy as np
import pytest
import yaml

from longhaul import durable
from longhaul.shards import Dataset
from tests import volumes
from tests.list_server import ListServer, packed_files, through_kills
from tests.planned import Planned
from tests.project import REPOSITORY, Project
from tests.server import Server

NAME = "autophasenn_published"
EXAMPLE = f"config/examples/{NAME}.yaml"
OFFLINE = {"PYTHONPATH": str(REPOSITORY / "tests" / "offline")}


def test_the_published_list_is_planned_offline_as_a_few_jobs(tmp_path, real_data):
    listing = real_data / "autophasenn" / "aicdi_data.txt"
    source = yaml.safe_load((REPOSITORY / EXAMPLE).read_text())["datasets"][NAME]["files"][
        "volumes"
    ]
    assert source["sha256"] == durable.file_digest(listing)
    project, over = Project.create(tmp_path), {f"datasets.{NAME}.files.volumes.path": str(listing)}
    run = project.run("-n", f"train_{NAME}", files=[EXAMPLE], over=over, env=OFFLINE)
    assert sorted(job.split()[0] for job in run.jobs) == [
        "download",
        "prepare",
        "publish",
        "shard",
        "train",
    ]
    assert not project.store.exists()


# In `make test`, tests/crash kills a list's job, and takes its export.
@pytest.mark.acceptance
def test_a_list_goes_through_faults_and_a_kill_to_an_export_that_another_project_takes(tmp_path):
    files = [volumes.saved(volumes.diffraction(number, 6)) for number in range(80)]
    with ListServer(files.__getitem__, latency_s=0.02, faults=0.02) as server, Server() as home:
        listing = home.serve("list.txt", server.listing(len(files)).encode())
        dataset = {
            "files": {"all": {"url": listing, "list": True, "connections": 4}},
            "fields": {"diffraction": {"file": "all", "members": "*"}},
            "prepare": [{"upsample": {"size": 8}}],
            "split": {"by": "random"},
        }
        project = Project.create(tmp_path / "a", {"datasets": {"d": dataset}})
        finished, again = through_kills(project, server, "download_d", [40])
        assert 0 < finished[0] < len(files)
        assert again == []
        assert list(packed_files(project.task("download", "d.all"))) == files

        exporter = Planned(tmp_path / "a", {"datasets": {"d": dataset}})
        assert "download" not in [receipt.stage for receipt in exporter.run("export", "d")]
        for path in (project.results / "d.export").iterdir():
            home.serve(f"d/{path.name}", path.read_bytes())
        other = Planned(tmp_path / "b", {"datasets": {"d": dataset}})
        ran = other.run("shard", "d", {"datasets.d.reference.url": home.url("d/")})
    assert [receipt.stage for receipt in ran] == ["download", "download", "shard"]
    folders = project.task("shard"), *other.store.glob("shard/*")
    np.testing.assert_equal(*(Dataset(each, "val").read(slice(None)) for each in folders))
