import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from longhaul.errors import LonghaulError
from longhaul.store.lease import leased

OWNER = """
import pathlib, sys
from longhaul.store.lease import leased
with leased(pathlib.Path(sys.argv[1])) as lease:
    print("held", flush=True)
    input()
    lease.check()
"""
NEVER_S = 1e6


@pytest.fixture
def owner(tmp_path):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", OWNER, tmp_path], text=True, **pipes) as process:
        assert process.stdout.readline() == "held\n"
        yield process
        process.kill()


def edit_claim(folder, **changes):
    path = folder / "1.claim"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def contend(folder, silent_after_s):
    won = threading.Event()

    def take():
        with leased(folder, silent_after_s):
            won.set()

    threading.Thread(target=take, daemon=True).start()
    return won


def test_a_killed_owner_loses_the_lease_at_once_even_as_a_zombie(tmp_path, owner):
    won = contend(tmp_path, NEVER_S)
    assert not won.wait(0.7)
    owner.kill()
    assert won.wait(60)


def test_a_process_that_only_shares_the_owners_id_does_not_hold_it(tmp_path, owner):
    edit_claim(tmp_path, started_s=-100)
    assert contend(tmp_path, NEVER_S).wait(60)


def test_an_owner_on_another_host_holds_it_until_it_has_gone_silent(tmp_path, owner):
    owner.kill()
    edit_claim(tmp_path, machine="another")
    won = contend(tmp_path, 1000)
    assert not won.wait(0.7)
    os.utime(tmp_path / "1.claim", (time.time() - 2000,) * 2)
    assert won.wait(60)


def test_an_owner_that_comes_back_from_silence_may_rename_nothing(tmp_path, owner):
    owner.send_signal(signal.SIGSTOP)
    with leased(tmp_path, silent_after_s=0.2) as lease:
        owner.send_signal(signal.SIGCONT)
        assert "another took over" in owner.communicate("\n")[1]
        lease.check()


def test_a_living_owner_renews_its_claim(tmp_path):
    with leased(tmp_path, silent_after_s=0.12):
        os.utime(tmp_path / "1.claim", (1, 1))
        deadline = time.monotonic() + 60
        while (tmp_path / "1.claim").stat().st_mtime == 1:
            assert time.monotonic() < deadline


@pytest.mark.parametrize("hard_links", [True, False])
def test_contenders_take_turns_and_leave_one_file(tmp_path, monkeypatch, hard_links):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr("longhaul.store.lease.POLL_S", 0.001)
    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    total = [0]

    def add(_):
        with leased(tmp_path) as lease:
            seen = total[0]
            time.sleep(0.001)
            lease.check()
            total[0] = seen + 1

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(add, range(60)))
    assert total == [60]
    assert len(list(tmp_path.iterdir())) == 1


def test_a_claim_of_a_newer_format_is_refused_by_name(tmp_path, owner):
    edit_claim(tmp_path, format_version=99)
    with pytest.raises(LonghaulError, match=r"1\.claim is a claim of format 99"), leased(tmp_path):
        pass
