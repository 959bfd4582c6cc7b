"""The launcher, with shell commands in place of its workers."""

import logging
import socket
from pathlib import Path
from unittest.mock import Mock

import pytest

from longhaul.cluster.clock import Clock
from longhaul.errors import LonghaulError
from longhaul.preemption import RankLostError
from longhaul.stages import launch
from longhaul.stages.attempts import attempt
from longhaul.store.allocations import IDLE_LIMIT, Allocations

TWO = launch.Launch(Path("job.json"), ranks=2)
STARTED = "read -r start; echo '@longhaul {\"started\": 0}';"
TIMEOUT = "[PG ID 1 Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)"


def loss_of(monkeypatch, *scripts):
    commands = [["sh", "-c", f"{STARTED} {script}"] for script in scripts]
    monkeypatch.setattr(launch, "_commands", lambda _: commands)
    job = Mock(threads=1, options={}, lease=Mock(attempt=1))
    with pytest.raises(RankLostError) as caught:
        launch.run_ranks(job, TWO, Mock(clock=Clock()))
    return caught.value


@pytest.mark.slow
def test_nccls_words_reach_the_log_and_the_last_error(monkeypatch, caplog, tmp_path):
    caplog.set_level(logging.INFO, "longhaul")
    aborting = f"echo 'n1 NCCL WARN NET/IB : No device'; echo '  what():  {TIMEOUT}'; exit 134"
    loss = loss_of(monkeypatch, aborting, "read -r end")
    assert "NCCL WARN NET/IB : No device" in caplog.text

    def fail():
        with attempt("train e", "command", Allocations(tmp_path, lambda: None), Clock(), False):
            raise loss

    for _ in range(IDLE_LIMIT - 1):
        with pytest.raises(RankLostError):
            fail()
    with pytest.raises(LonghaulError) as caught:
        fail()
    assert f"killed by signal 6. {TIMEOUT}" in str(caught.value)
    assert "mem_mb" not in str(caught.value)


@pytest.mark.slow
def test_memory_is_suggested_only_for_a_rank_that_was_killed(monkeypatch):
    peer = 'echo \'@longhaul {"lost": "Connection closed by peer"}\''
    assert str(loss_of(monkeypatch, "kill -9 $$", peer)) == (
        "A rank was lost: it was killed by signal 9. Connection closed by peer. If it ran out of "
        "memory, raise resources.mem_mb."
    )


def test_a_sites_address_and_port_are_used_or_refused_at_once(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setenv("MASTER_ADDR", "localhost")
        monkeypatch.setenv("MASTER_PORT", str(port))
        with pytest.raises(LonghaulError, match=f"MASTER_PORT={port}: .*already in use"):
            launch._rendezvous(TWO)
    assert launch._rendezvous(TWO) == {"address": "localhost", "port": port}
    with pytest.raises(LonghaulError, match="other nodes cannot reach"):
        launch._rendezvous(launch.Launch(Path("job.json"), ranks=2, nodes=2))
    monkeypatch.setenv("MASTER_PORT", "high")
    with pytest.raises(LonghaulError, match="MASTER_PORT=high"):
        launch._rendezvous(TWO)
