"""Appending, refreshing and cleaning, beside readers, other writers and kills."""

import itertools
import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest

from longhaul.errors import LonghaulError
from longhaul.shards import Dataset, clean, write
from tests.processes import children, has_ended

FORK = multiprocessing.get_context("fork")


def add(folder, *numbers, mode="append", **options):
    return write(folder, {"id": numbers}, mode=mode, progress=False, **options)


def ids(folder, split=None):
    dataset = folder if isinstance(folder, Dataset) else Dataset(folder, split)
    return dataset.read(slice(None))["id"].tolist()


def strays(folder):
    return {*folder.iterdir()} - {*Dataset(folder).files, folder / "manifest.json"}


def before_call(monkeypatch, step, action):
    """Run `action` once, before this process's call of that number that changes or reads a file."""
    calls = itertools.count()

    def wrapped(original):
        def call(*arguments, **options):
            if next(calls) == step:
                action()
            return original(*arguments, **options)

        return call

    for name in ("touch", "replace", "unlink", "open", "exists"):
        monkeypatch.setattr(Path, name, wrapped(getattr(Path, name)))
    monkeypatch.setattr(os, "listdir", wrapped(os.listdir))


def test_an_append_extends_samples_splits_and_attributes(tmp_path):
    add(tmp_path, 0, 1, splits={"train": [1], "test": [0]}, attributes={"a": 1, "b": 1})
    add(tmp_path, 2)
    dataset = add(tmp_path, 3, 4, splits={"train": [1], "val": [0]}, attributes={"b": 2})
    assert (ids(dataset), dataset.attributes) == ([0, 1, 2, 3, 4], {"a": 1, "b": 2})
    assert [path.suffix for path in clean(tmp_path)] == [".npy"]
    assert [ids(tmp_path, split) for split in ("train", "val", "test")] == [[1, 4], [3], [0]]


def test_an_append_must_fit_and_a_create_replaces_nothing(tmp_path):
    add(tmp_path, 0)
    with pytest.raises(LonghaulError, match=r"sample 1, field 'id' holds 0\.5"):
        add(tmp_path, 1.0, 0.5)
    with pytest.raises(LonghaulError, match="sample 0 has the fields"):
        write(tmp_path, [{"id": 1, "more": 1}], mode="append")
    with pytest.raises(LonghaulError, match="already holds a dataset"):
        add(tmp_path, 1, mode="create")
    assert (ids(tmp_path), strays(tmp_path)) == ([0], set())


def test_replaced_shards_serve_their_readers_until_a_clean_up(tmp_path, build):
    build((1, 1))
    (tmp_path / "notes.h5").write_text("not ours")
    first, second = Dataset(tmp_path), add(tmp_path, 2.5, mode="refresh")
    add(tmp_path, 3, mode="refresh")
    assert (ids(first), ids(second), ids(tmp_path)) == ([0, 1], [2.5], [3])
    assert set(clean(tmp_path)) == {*first.files, *second.files}
    assert (ids(tmp_path), strays(tmp_path)) == ([3], {tmp_path / "notes.h5"})
    with pytest.raises(LonghaulError, match=r"0\.h5 is gone: .* refreshed .* Open it again"):
        ids(first)


def test_shards_that_lost_their_manifest_are_not_cleaned_up(tmp_path):
    (shard,) = add(tmp_path, 0).files
    (tmp_path / "manifest.json").unlink()
    with pytest.raises(LonghaulError, match="has no manifest"):
        clean(tmp_path)
    assert shard.exists()


def at_every_step(tmp_path, monkeypatch, first, second, start=(0,)):
    """Run `second` inside `first`, at each step in turn. Yield the folder and who was refused."""
    for step in itertools.count():
        folder, ran, refused = tmp_path / str(step), [], []
        if start:
            add(folder, *start)

        def run(action, folder=folder, ran=ran, refused=refused):
            ran.append(action)
            try:
                action(folder)
            except LonghaulError:
                refused.append(action)

        with monkeypatch.context() as patch:
            before_call(patch, step, lambda: run(second))
            run(first)
        if second not in ran:
            assert step > 5
            return
        yield folder, refused


def test_an_append_inside_another_at_any_step_loses_neither(tmp_path, monkeypatch):
    steps = at_every_step(tmp_path, monkeypatch, lambda f: add(f, 1), lambda f: add(f, 2))
    assert {(*ids(folder), *strays(folder)) for folder, _ in steps} == {(0, 1, 2), (0, 2, 1)}


@pytest.mark.parametrize(("mode", "other"), [("create", 2), ("append", 2.5)])
def test_of_two_first_writers_that_clash_one_is_refused(tmp_path, monkeypatch, mode, other):
    writers = [lambda f, n=n: write(f, {str(n): [n]}, mode=mode) for n in (1, other)]
    for folder, refused in at_every_step(tmp_path, monkeypatch, *writers, start=()):
        (loser,) = refused
        assert Dataset(folder)[0] == ({"1": 1} if loser is writers[1] else {str(other): other})
        assert not strays(folder)


@pytest.mark.parametrize("patience_s", [3600, 0])
@pytest.mark.parametrize("order", [1, -1])
def test_a_clean_up_beside_a_writer_never_harms_the_dataset(
    tmp_path, monkeypatch, patience_s, order
):
    actions = [lambda f: add(f, 1, 2, shards=2), lambda f: clean(f, abandoned_after_s=patience_s)]
    for folder, refused in at_every_step(tmp_path, monkeypatch, *actions[::order]):
        assert ids(folder) == ([0] if refused else [0, 1, 2])
        assert not (refused and patience_s)


@pytest.mark.parametrize(("mode", "new"), [("append", (0, 1, 2)), ("refresh", (1, 2))])
def test_a_kill_at_any_step_leaves_the_old_dataset_or_the_new(tmp_path, monkeypatch, mode, new):
    def doomed(folder, step):
        before_call(monkeypatch, step, lambda: os.kill(os.getpid(), signal.SIGKILL))
        add(folder, 1, 2, mode=mode, shards=2)

    outcomes = set()
    for step in itertools.count():
        folder = tmp_path / str(step)
        add(folder, 0)
        child = FORK.Process(target=doomed, args=(folder, step))
        child.start()
        child.join()
        if child.exitcode != -signal.SIGKILL:
            break
        outcomes.add(found := tuple(ids(folder)))
        add(folder, 3)
        clean(folder, abandoned_after_s=0)
        assert (ids(folder), strays(folder)) == ([*found, 3], set())
    assert (child.exitcode, outcomes) == (0, {(0,), new})


def test_processes_append_at_once_beside_a_reader(tmp_path):
    def appending(first):
        for number in range(first, first + 20, 2):
            add(tmp_path, number, number + 1, shards=2)

    seen = ids(add(tmp_path, 0, 1))
    children = [FORK.Process(target=appending, args=(first,)) for first in (2, 22, 42, 62)]
    for child in children:
        child.start()
    while any(child.is_alive() for child in children):
        found = ids(tmp_path)
        assert (found[: len(seen)], len(found) % 2) == (seen, 0)
        seen = found
        time.sleep(0.02)
    assert sorted(ids(tmp_path)) == list(range(82))


class Stuck:
    def __init__(self, reading):
        self.reading = reading

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.reading.set()
        time.sleep(60)


def test_the_processes_of_a_killed_writer_end_with_it(tmp_path):
    reading = FORK.Event()
    child = FORK.Process(target=write, args=(tmp_path, Stuck(reading)), kwargs={"processes": 2})
    child.start()
    assert reading.wait(30)
    workers = children(child.pid)
    child.kill()
    child.join()
    deadline = time.monotonic() + 20
    while not all(map(has_ended, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert workers
    assert all(map(has_ended, workers))


def test_only_a_refresh_replaces_a_damaged_manifest(tmp_path):
    add(tmp_path, 0)
    (tmp_path / "manifest.json").write_text("{")
    with pytest.raises(LonghaulError, match=r"manifest\.json is damaged"):
        add(tmp_path, 1)
    assert ids(add(tmp_path, 2, mode="refresh")) == [2]


@pytest.mark.parametrize("mode", ["create", "append", "refresh"])
@pytest.mark.parametrize(
    ("text", "message"),
    [('{"longhaul_format": 2}', "version 2"), ('{"name": "app"}', "another program's")],
)
def test_no_write_replaces_a_newer_manifest_or_another_programs(tmp_path, mode, text, message):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(LonghaulError, match=message):
        add(tmp_path, 1, mode=mode)
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]
