"""Each stage, stopped or killed anywhere, carries on to the bytes of the unbroken run."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longhaul import durable, registry
from longhaul.importing import import_object
from longhaul.job import Job, open_inputs
from longhaul.models import parallel_batches, resumable_batches
from longhaul.models.ptychonn import simulation
from longhaul.models.ptychonn.labelling import Labelling
from longhaul.models.ptychonn.simulation import SimulatedScan
from longhaul.models.resumable_batches import ResumableBatches
from longhaul.preemption import Paused, Preemption
from longhaul.prepare import parts
from longhaul.shards import Dataset
from longhaul.stages import sharding
from longhaul.store.description import read_description
from longhaul.store.folders import Store, TaskFolder
from longhaul.store.lease import Lease
from tests.preemptions import StopAt, in_attempts
from tests.project import Project

KILLER = {"PYTHONPATH": str(Path(__file__).with_name("killer"))}


def stops(most):
    return st.lists(st.integers(1, most), min_size=1, max_size=4)


class Stage:
    """One job of the miniature, on the unbroken run's inputs, in a store of its own."""

    def __init__(self, description, unbroken):
        store = Store(unbroken.store)
        self.description, self.inputs = description, open_inputs(description, store)
        receipt = store.folder(description.stage, description.name, description.key).receipt()
        self.expected = {name: output["sha256"] for name, output in receipt.outputs.items()}

    def job(self, root, threads=1):
        root = Path(root)
        folder = TaskFolder(root / "task")
        folder.work.mkdir(parents=True, exist_ok=True)
        return Job(self.description, Store(root), folder, self.inputs, Lease(root, 0), threads)

    def run(self, job, preemption):
        run = import_object(registry.stage(self.description.stage).run)
        return {
            path.relative_to(job.folder.path).as_posix(): sha256 or durable.file_digest(path)
            for path, sha256 in run(replace(job, preemption=preemption)).outputs.items()
        }

    def in_attempts(self, stops, threads=1, **options):
        with tempfile.TemporaryDirectory() as root:
            job = self.job(root, threads)
            outputs, paces = in_attempts(
                lambda preemption: self.run(job, preemption), stops, **options
            )
        assert outputs == self.expected
        return paces

    def kill(self, job, moment, setup):
        """Run the job in a process of its own, which gets kill -9 at that rename."""
        stage = self.description.stage
        module = registry.stage(stage).run.partition(":")[0]
        code = (
            f"import pickle, sys; from {module} import run; {setup}; "
            "run(pickle.load(sys.stdin.buffer))"
        )
        child = subprocess.run(
            [sys.executable, "-c", code, f"/{stage}/"],
            input=pickle.dumps(job),
            env=os.environ | KILLER | {"KILL_AT": f"{stage} {moment}"},
            start_new_session=True,
        )
        assert child.returncode == -signal.SIGKILL


@pytest.fixture(scope="module")
def stages(tmp_path_factory, config, unbroken):
    project = Project.create(tmp_path_factory.mktemp("planned"), config)
    project.attempt("infer_star", env=KILLER | {"KILL_AT": "download * 1"})
    found = map(read_description, project.folder.glob(".snakemake/longhaul/runs/*/*/*.json"))
    return {
        each.stage: Stage(each, unbroken)
        for each in sorted(found, key=lambda each: each.name == "star")
        if each.stage != "publish"
    }


def spy(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.parametrize("stops", [[3, 12, 1], [9, 300, 200]])
def test_infer_stops_anywhere_and_repeats_no_batch_that_it_has_taken(stages, stops):
    with spy(Dataset, "read") as read, patch.object(parallel_batches, "BATCHES_AHEAD", 0):
        paces = stages["infer"].in_attempts(stops)
    rows = [call.args[1] for call in read.mock_calls if "frames" in call.args[2]]
    batches = [each.start for each in rows if isinstance(each, slice)]
    assert batches == list(range(0, 192, 32))
    assert len(paces) > 1


def test_infer_killed_between_two_parts_loses_one(stages, tmp_path, caplog):
    infer = stages["infer"]
    job = infer.job(tmp_path)
    setup = "from longhaul.models import resumable_batches; resumable_batches.PART_BYTES = 1"
    infer.kill(job, "*/predictions/*.npz 4", setup)
    caplog.set_level("INFO", "longhaul")
    assert infer.run(job, Preemption()) == infer.expected
    assert "Resuming predictions after 96 of 192 samples" in caplog.text
    assert not list(job.folder.work.rglob("*.unfinished"))


def test_infer_does_not_resume_on_other_inputs_or_batches(stages, tmp_path):
    infer = stages["infer"]
    job = infer.job(tmp_path)
    options = job.options | {"batch_size": 5}
    model = job.task("model")
    remade = replace(model, receipt=Mock(digest="another"))
    began = []
    for attempt in (
        job,
        replace(job, description=replace(job.description, options=options)),
        replace(job, inputs=job.inputs | {"model": remade}),
        job,
    ):
        with pytest.raises(Paused):
            infer.run(attempt, preemption := StopAt(3))
        began.append(preemption.began)
    assert began == [0, 0, 0, 64]


@settings(max_examples=8)
@given(stops=stops(4), threads=st.integers(1, 2))
def test_prepare_finishes_the_parts_that_it_begins_when_the_clock_runs_down(stages, stops, threads):
    with patch.object(parts, "BATCH_BYTES", 2**16), spy(sharding, "write_shard") as write:
        paces = stages["prepare"].in_attempts(stops, threads, by_clock=True)
    assert write.call_count == paces[-1].done == 4


@settings(max_examples=8)
@given(stops=stops(8))
def test_prepare_gives_up_a_part_between_its_batches_on_a_signal(stages, stops):
    with patch.object(parts, "BATCH_BYTES", 2**16), spy(sharding, "write_shard") as write:
        paces = stages["prepare"].in_attempts(stops)
    assert write.call_count <= 4 + len(stops)
    assert paces[0].done == (stops[0] - 1) // 3  # A part has three batches.


# Within the trials, the passes and the last passes.
@pytest.mark.parametrize("stops", [[1, 300, 400], [1100, 30, 45, 60]])
def test_reconstruct_stops_anywhere_and_repeats_no_pass_or_trial_that_was_finished(stages, stops):
    numbers, passes = [], Labelling.passes

    def counted(*arguments):
        for state in passes(*arguments):
            numbers.append(len(state.errors))
            yield state

    with patch.object(Labelling, "passes", counted), spy(resumable_batches, "save_arrays") as save:
        assert len(stages["reconstruct"].in_attempts(stops)) > 2
    assert numbers == [1, 2, 3, 4]
    trials = [call.args[0] for call in save.mock_calls]
    assert len(set(trials)) == len(trials) >= 8


@pytest.mark.parametrize("kept_bytes", [0, 3000])
def test_reconstruct_starts_again_from_a_damaged_checkpoint(stages, kept_bytes, tmp_path, caplog):
    stage = stages["reconstruct"]
    job = stage.job(tmp_path)
    with pytest.raises(Paused):
        stage.run(job, StopAt(1, by_clock=True))
    (checkpoint,) = job.folder.work.glob("*.npz")
    os.truncate(checkpoint, kept_bytes)
    assert stage.run(job, Preemption()) == stage.expected
    assert f"{checkpoint} is damaged" in caplog.text


@pytest.mark.parametrize("moment", ["*/unpacking.json 38", "*/unpacking.json 60", "*/files 1"])
def test_decompress_killed_anywhere_carries_on(stages, moment, tmp_path):
    stage = stages["decompress"]
    job = stage.job(tmp_path)
    setup = (
        "from longhaul.fetch import compression; compression.CHUNK_BYTES = 2**15; "
        "from longhaul.fetch.unpacking import checkpoints as c; "
        "c.SAVE_EVERY_S = c.WORK_PER_RECORD = 0"
    )
    stage.kill(job, moment, setup)
    assert stage.run(job, preemption := StopAt()) == stage.expected
    assert preemption.began > 0
    assert {
        name: durable.file_digest(job.folder.path / name) for name in stage.expected
    } == stage.expected


@settings(max_examples=5)
@given(stops=stops(4))
def test_simulate_stops_anywhere_and_makes_no_frame_twice(stops):
    scan = SimulatedScan(name="ptychography", grid=(16, 12), step_px=1, frame_px=8)

    def write(folder, sweeps=None):
        return [path.read_bytes() for path in scan.write(folder, lambda: None, sweeps)]

    with tempfile.TemporaryDirectory() as name, spy(simulation, "measure") as measure:
        folder = Path(name)
        files, _ = in_attempts(
            lambda preemption: write(
                folder, ResumableBatches(folder / "work", "test", preemption, lambda: None)
            ),
            stops,
        )
        assert measure.call_count == 16 * 12
        assert files == write(folder / "whole")
