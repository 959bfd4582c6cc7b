"""A scan that is only predicted is read from its own file, with the results that shards give."""

import json
import shutil
from collections import Counter

import h5py
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.formats.plain_npz import stored_arrays
from longhaul.models import resumable_batches
from longhaul.models.ptychonn import domain_shift
from longhaul.preemption import Preemption
from longhaul.prepare.samples import Samples
from longhaul.shards import Dataset
from longhaul.stages.in_place import open_in_place
from tests.microscope import OBJECT, OVERFLOW, dataset, patches, scan
from tests.planned import Planned, in_order
from tests.preemptions import in_attempts
from tests.undrawn import undrawn  # noqa: F401

pytestmark = pytest.mark.slow

STEPS = [{"threshold": {"above": 30_000}}, {"crop": {"size": 32}}, {"bin": {"factor": 2}}]
INFER = {"datasets": ["new"], "refine": False, "max_misfit": 100}
# A check on the shards needs them to be made.
SHARDED = {"datasets.new.success.prepare": [{"exists": "manifest.json"}]}


def spoiled():
    """Dimmer than in training, with a blank frame, a stuck column, an overflow and a mask."""
    arrays = scan(seed=1, photons=3e5)
    frames, mask = arrays["frames"], np.zeros((32, 32), bool)
    frames[:, :, 3], frames[9], frames[20, 15, 15], mask[8, 20] = 9000, 0, OVERFLOW, True
    return {"frames": frames, "positions": arrays["positions"], "mask": mask}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, arrays = tmp_path_factory.mktemp("trained"), scan()
    arrays["labels"] = patches(arrays["object"], arrays["positions"], 8).astype("complex64")
    data = dataset(folder / "d.npz", arrays, STEPS, split={"by": "random"})
    data["fields"]["labels"] = OBJECT | {"member": "labels"}
    model = {"model": {"name": "ptychonn", "width": 2}, "train": {"epochs": 1}}
    project = Planned(folder, {"datasets": {"d": data}})
    project.config["experiments"] = {"e": {"dataset": "d", **model}}
    project.run("train", "e")
    return project


class Further(Planned):
    def __init__(self, folder, trained):
        super().__init__(
            folder, {name: trained.config[name] for name in ("datasets", "experiments")}
        )
        shutil.copytree(trained.store, self.store)
        self.file = folder / "new.npz"
        self.over = {"datasets.new": dataset(self.file, spoiled()), "experiments.e.infer": INFER}

    def planned(self, over=None):
        plan = self.plan(json.loads(json.dumps(self.over)) | (over or {}))
        return plan, plan.experiments["e"].infer("new")

    def infer(self, over=None, **options):
        """The bytes of its results."""
        (plan, task), self.ran = self.planned(over), []
        self._run(plan, [plan.jobs.need(task)], **options)
        folder = plan.jobs.folder(task)
        return {name: (folder.path / name).read_bytes() for name in folder.receipt().outputs}

    def stages(self, over=None):
        plan, task = self.planned(over)
        return [job.stage for job in in_order(plan, [plan.jobs.need(task)])]


@pytest.fixture
def project(trained, tmp_path):
    return Further(tmp_path, trained)


def test_it_takes_one_job_and_gives_the_results_of_shards(project, caplog):
    found = project.infer()
    assert [receipt.stage for receipt in project.ran] == ["infer"]
    assert "datasets.new: 1 blank frames, and 8,416 pixels" in caplog.text
    assert json.loads(found["metrics.json"])["flux_ratio"] == pytest.approx(0.3, rel=0.2)
    assert project.infer(SHARDED) == found
    assert {"decompress", "prepare"} < {receipt.stage for receipt in project.ran}


def test_a_users_model_reads_a_scan_in_place_too(project):
    (code := project.folder / "net.py").write_text(
        "import torch\ndef net(): return torch.nn.Sequential(torch.nn.Flatten(), "
        "torch.nn.Linear(256, 2))"
    )
    model = {"name": f"{code}:net", "input": "frames", "target": "positions"}
    project.over |= {"experiments.e.model": model, "experiments.e.infer": {"datasets": ["new"]}}
    found = project.infer()
    assert [receipt.stage for receipt in project.ran] == ["train", "infer"]
    assert project.infer(SHARDED) == found


def test_a_refined_scan_is_sharded_and_a_compressed_one_only_unpacked(project):
    assert project.stages({"experiments.e.infer.refine": True}).count("prepare") == 2
    np.savez_compressed(project.file, **spoiled())
    assert project.stages() == ["decompress", "infer"]


def test_its_key_has_the_bytes_and_the_steps_and_outlasts_the_file(project):
    key = project.planned()[1].key
    assert project.planned({"datasets.new.prepare": STEPS[1:]})[1].key != key
    moved = project.file.rename(project.folder / "archived")
    assert project.planned()[1].key == key
    project.file.write_bytes(moved.read_bytes().replace(b"\xff\xff\xff\xff", b"\xff\xff\xff\xfe"))
    assert project.planned()[1].key != key


def test_a_long_scan_is_read_once_but_for_samples_of_it(project, monkeypatch):
    arrays, reads, read = spoiled(), Counter(), Samples.read
    arrays |= {name: np.concatenate([arrays[name]] * 16) for name in ("frames", "positions")}
    np.savez(project.file, **arrays)
    monkeypatch.setattr(domain_shift, "SAMPLED_FRAMES", 64)
    monkeypatch.setattr(Samples, "read", lambda *a: reads.update(range(*a[1:])) or read(*a))
    project.infer()
    assert len(reads) == 4096
    assert list(reads.values()).count(1) > 3400


def test_it_resumes_to_the_same_bytes(project, trained, tmp_path_factory, monkeypatch):
    whole = Further(tmp_path_factory.mktemp("whole"), trained).infer()
    monkeypatch.setattr(resumable_batches, "PART_BYTES", 40_000)
    found, attempts = in_attempts(lambda stop: project.infer(preemption=stop), [4, 9, 9])
    assert found == whole
    assert attempts[0].done < 256 < attempts[1].done < 512 < attempts[2].done


def test_a_file_that_changes_meanwhile_stops_the_job(project):
    class Overwriting(Preemption):
        def saved(self, done):
            np.savez(project.file, **spoiled() | {"mask": np.eye(32, dtype=bool)})

    with pytest.raises(LonghaulError, match=r"new\.npz has changed"):
        project.infer(preemption=Overwriting())


def test_a_damaged_array_is_refused_as_when_it_is_unpacked(project):
    span = stored_arrays(project.file)["frames.npy"].span
    with project.file.open("r+b") as file:
        file.seek(span.offset + span.size - 4)
        file.write(b"\x07")
    with pytest.raises(LonghaulError, match=r"files\.f \(member frames\) fails its CRC"):
        project.infer()
    assert not list(project.store.glob("infer/*/receipt.json"))


@given(st.data())
def test_a_spoiled_npz_gives_no_array_but_those_that_were_saved(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "spoiled.npz"
    np.savez(path, a=np.arange(9), b=np.eye(2))
    content = bytearray(path.read_bytes())
    saved = {each.span.head(10**4) for each in stored_arrays(path).values()}
    assert len(saved) == 2
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    path.write_bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])
    intact = (each for each in stored_arrays(path).values() if each.is_intact(lambda: None))
    assert {each.span.head(10**4) for each in intact} <= saved


def write_chunked(path, frames):
    with h5py.File(path, "w") as file:
        file.create_dataset("frames", data=frames, chunks=(50, 8, 8), compression="gzip")


def write_fortran(path, frames):
    with path.open("wb") as file:
        np.save(file, np.asfortranarray(frames))


def write_pages(path, frames):
    tifffile.imwrite(path, frames, compression="zlib")


@pytest.mark.parametrize(
    ("write", "blocks"), [(write_chunked, 6), (write_fortran, 1), (write_pages, 32)]
)
def test_any_rows_are_those_of_the_shards_and_no_chunk_is_decoded_for_each(
    project, monkeypatch, write, blocks
):
    write(project.folder / "frames", spoiled()["frames"])
    new = project.over["datasets.new"]
    new["files"]["g"], new["fields"]["frames"] = (
        {"path": str(project.folder / "frames")},
        {"file": "g"},
    )
    new |= {"prepare": ["fftshift", {"resize": {"size": 16}}], "workers": 1}
    reads, read = [], Samples.read
    monkeypatch.setattr(Samples, "read", lambda *a: reads.append(a) or read(*a))
    plan, task = project.planned()
    samples, _ = open_in_place(project._job(plan.jobs.invocation.jobs[plan.jobs.need(task)], 1))
    samples.read(np.arange(256)[::-2])
    assert 0 < len(reads) <= blocks
    plan, task = project.planned(SHARDED)
    project._run(plan, [plan.jobs.need(task.inputs["samples"])])
    shards = Dataset(plan.jobs.folder(task.inputs["samples"]).path)
    assert (samples.fields, samples.attributes) == (shards.fields, shards.attributes)

    @given(st.lists(st.integers(0, 255), max_size=9) | st.slices(80))
    def compare(rows):
        np.testing.assert_equal(samples.read(rows), shards.read(rows))

    compare()
