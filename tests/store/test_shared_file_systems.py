"""What NFS, Lustre and GPFS are known to do, acted out on a local disk."""

import errno
import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from longhaul import durable
from longhaul.preemption import Paused
from longhaul.store.folders import entries
from longhaul.store.lease import holder, leased


def refusal(number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    return refuse


def ask_twice(monkeypatch, name):
    """As a client does whose first answer was lost."""
    real = getattr(os, name)
    monkeypatch.setattr(os, name, lambda *paths: (real(*paths), real(*paths)))


def test_a_rename_that_is_asked_twice_has_happened(tmp_path, monkeypatch):
    ask_twice(monkeypatch, "replace")
    for number in range(2):
        durable.write_json(tmp_path / "a", {"n": number})
        assert durable.read_json(tmp_path / "a") == {"n": number}


def test_a_rename_whose_file_was_taken_away_has_not(tmp_path, monkeypatch):
    durable.write_json(tmp_path / "a", {"n": 0})
    real = os.replace
    monkeypatch.setattr(os, "replace", lambda old, new: (os.unlink(old), real(old, new)))
    with pytest.raises(FileNotFoundError):
        durable.write_json(tmp_path / "a", {"n": 1})


def test_a_link_that_is_asked_twice_is_made(tmp_path, monkeypatch):
    ask_twice(monkeypatch, "link")
    (tmp_path / "a").write_text("part")
    durable.link_or_copy(tmp_path / "a", tmp_path / "b")
    assert (tmp_path / "b").samefile(tmp_path / "a")
    with leased(tmp_path / "lock", should_stop=lambda: True) as lease:
        assert lease.attempt == 1


def test_a_link_between_filesets_becomes_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", refusal(errno.EXDEV))
    (tmp_path / "a").write_text("part")
    durable.link_or_copy(tmp_path / "a", tmp_path / "b")
    assert (tmp_path / "b").read_text() == "part"


def test_only_a_folder_may_lack_a_flush(tmp_path, monkeypatch):
    (tmp_path / "a").touch()
    monkeypatch.setattr(os, "fsync", refusal(errno.EINVAL))
    durable.flush(tmp_path)
    with pytest.raises(OSError, match="Invalid argument"):
        durable.flush(tmp_path / "a")
    monkeypatch.setattr(os, "fsync", refusal(errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        durable.flush(tmp_path)


@pytest.mark.parametrize("absent", ["train", "train/task", "train/task/receipt.json"])
def test_a_name_that_was_absent_is_seen_once_another_node_has_made_it(
    tmp_path, monkeypatch, absent
):
    receipt, remembered = tmp_path / "train" / "task" / "receipt.json", set()
    durable.write_json(receipt, {"done": True})
    size = receipt.stat().st_size

    def through_the_cache(owner, name):
        real = getattr(owner, name)

        def call(path, *rest, **options):
            if remembered & {Path(path), *Path(path).parents}:
                raise FileNotFoundError(errno.ENOENT, "remembered as absent")
            if name in ("open", "listdir"):
                remembered.difference_update({p for p in remembered if p.parent == Path(path)})
            return real(path, *rest, **options)

        monkeypatch.setattr(owner, name, call)

    for owner, name in ((os, "open"), (os, "stat"), (os, "listdir"), (Path, "read_bytes")):
        through_the_cache(owner, name)
    for look, expected in (
        (lambda: durable.read_json(receipt), {"done": True}),
        (lambda: durable.has_size(receipt, size), True),
        (lambda: entries(receipt.parent), [receipt.name]),
    ):
        remembered.add(tmp_path / absent)
        assert look() == expected


def test_a_record_that_is_replaced_as_it_is_read_is_read_again(tmp_path, monkeypatch):
    durable.write_json(tmp_path / "a", {"n": 1})
    reads = iter([refusal(errno.ESTALE)] * 2 + [Path.read_bytes] + [refusal(errno.ESTALE)] * 9)
    monkeypatch.setattr(Path, "read_bytes", lambda path: next(reads)(path))
    assert durable.read_json(tmp_path / "a") == {"n": 1}
    # A file system that has gone is not taken for a purge.
    with pytest.raises(OSError, match="Stale"):
        durable.read_json(tmp_path / "a")


@pytest.fixture
def elsewhere(tmp_path):
    """The claim of an owner on another node."""
    with leased(tmp_path):
        claim = tmp_path / "1.claim"
    claim.write_text(json.dumps(json.loads(claim.read_text()) | {"machine": "another"}))
    return claim


@pytest.fixture
def waited(monkeypatch):
    """The contender's own clock, which only its sleeping moves."""
    naps = []
    clock = SimpleNamespace(monotonic=lambda: sum(naps), sleep=naps.append)
    monkeypatch.setattr("longhaul.store.lease.time", clock)
    return clock.monotonic


def test_an_owner_whose_clock_is_behind_keeps_its_lease_while_it_renews(
    tmp_path, elsewhere, waited
):
    def renew():
        if waited() % 10 == 0:
            os.utime(elsewhere, (time.time() - 300,) * 2)
        return waited() > 200

    renew()
    with pytest.raises(Paused), leased(tmp_path, should_stop=renew):
        pass


@pytest.mark.parametrize(("ahead_s", "wait_s"), [(300, 120), (-300, 30), (-3000, 0)])
def test_a_dead_owner_loses_it_whatever_its_clock_said(
    tmp_path, elsewhere, waited, ahead_s, wait_s
):
    os.utime(elsewhere, (time.time() + ahead_s,) * 2)
    with leased(tmp_path, should_stop=lambda: waited() > 200):
        assert waited() == pytest.approx(wait_s, abs=1)


def test_what_other_programs_leave_among_the_claims_is_none(tmp_path):
    for name in (".nfs00000000000000a100000001", "._7.claim"):
        (tmp_path / name).touch()
    with leased(tmp_path) as lease:
        assert lease.attempt == 1


def test_a_claim_that_a_full_disk_left_empty_holds_nothing(tmp_path, monkeypatch):
    real = Path.write_bytes
    monkeypatch.setattr(os, "link", refusal(errno.EPERM))
    monkeypatch.setattr(
        Path,
        "write_bytes",
        lambda path, data: (refusal(errno.ENOSPC) if path.suffix else real)(path, data),
    )
    with pytest.raises(OSError, match="No space"), leased(tmp_path):
        pass
    assert (entries(tmp_path), holder(tmp_path)) == (["1.claim"], None)
