"""Distributed data-parallel training: the process group, and its collective operations.

Every collective starts with a vote, a small all-reduce over gloo. A rank that raises an error goes
straight to the next vote and reports it, so the others raise it too and never hang in a reduction.
Votes are on the CPU, so they do not wait for a GPU.
"""

import io
import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from longhaul.errors import LonghaulError
from longhaul.preemption import Paused, RankLostError

TIMEOUT = timedelta(minutes=10)


class ProcessGroup:
    """With the defaults, it is a single process, and every collective does nothing."""

    def __init__(self, rank: int = 0, count: int = 1, local_rank: int = 0) -> None:
        self.rank, self.count, self.local_rank = rank, count, local_rank
        self._nccl_group: Any = None
        self._error_is_shared = False

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def any(self, flag: bool = False) -> bool:
        """A barrier that returns whether any rank passed True. Raises another rank's error."""
        return self._vote(flag, None) if self.count > 1 else flag

    def sum(self, values: torch.Tensor) -> None:
        """All-reduce in place. The same values on the same number of ranks give the same bits."""
        if self.count == 1:
            return
        self.any()
        if values.is_cuda and self._nccl_group is None:
            self._nccl_group = dist.new_group(backend="nccl", timeout=TIMEOUT)
        with _collective():
            dist.all_reduce(values, group=self._nccl_group if values.is_cuda else None)

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value, made of tensors and plain types."""
        if self.count == 1:
            return value
        stream = io.BytesIO()
        torch.save(value, stream)
        self.any()
        data = self._broadcast(stream.getvalue(), 0)
        return value if self.is_main else torch.load(io.BytesIO(data), "cpu", weights_only=True)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value in order on rank 0, and an empty list on the others."""
        if self.count == 1:
            return [value]
        self.any()
        values = [None] * self.count if self.is_main else None
        with _collective():
            dist.gather_object(value, values)
        return values or []

    def share_error(self, error: Exception) -> None:
        if not self._error_is_shared:
            message = f"Rank {self.rank} failed with {type(error).__name__}: {error}"
            with suppress(LonghaulError, RankLostError):
                self._vote(False, str(error) if isinstance(error, LonghaulError) else message)

    def _vote(self, flag: bool, fault: str | None) -> bool:
        votes = torch.tensor([flag, -1 if fault is None else self.rank])
        with _collective():
            dist.all_reduce(votes, dist.ReduceOp.MAX)
        flagged, faulty = votes.tolist()
        if faulty >= 0:
            self._error_is_shared = True
            message = f"{fault}\n".encode(errors="backslashreplace")
            raise LonghaulError(self._broadcast(message, faulty).decode().rstrip())
        return bool(flagged)

    def _broadcast(self, data: bytes, source: int) -> bytes:
        size = torch.tensor(len(data))
        with _collective():
            dist.broadcast(size, source)
            buffer = bytearray(data if self.rank == source else int(size))
            dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source)
        return bytes(buffer)


@contextmanager
def process_group() -> Iterator[ProcessGroup]:
    """Joins the process group that WORLD_SIZE, RANK and MASTER_ADDR describe, if they are set."""
    count = int(os.environ.get("WORLD_SIZE", "1"))
    if count == 1:
        yield ProcessGroup()
        return
    ranks = ProcessGroup(int(os.environ["RANK"]), count, int(os.environ.get("LOCAL_RANK", "0")))
    with _collective():
        store = _store_on_loopback(ranks)
        dist.init_process_group(
            "gloo", store=store, rank=ranks.rank, world_size=count, timeout=TIMEOUT
        )
    try:
        yield ranks
        ranks.any()
    except (Paused, RankLostError):
        raise
    except Exception as error:
        ranks.share_error(error)
        raise
    finally:
        dist.destroy_process_group()


def _store_on_loopback(ranks: ProcessGroup) -> Any:
    """If MASTER_ADDR is loopback, listens only there. Torch would listen on every interface."""
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    # A name is not looked up, since a node's own name often leads to loopback on that node alone.
    try:
        host = ipaddress.ip_address("127.0.0.1" if address == "localhost" else address)
    except ValueError:
        return None
    if not host.is_loopback:
        return None
    interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = interface
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return None  # torchrun has the port
    listener = None
    if ranks.is_main:
        family = socket.AF_INET6 if host.version == 6 else socket.AF_INET
        listener = socket.create_server((str(host), port), family=family).detach()
    return dist.TCPStore(  # type: ignore[attr-defined]
        str(host), port, ranks.count, ranks.is_main, TIMEOUT, master_listen_fd=listener
    )


@contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLostError(f"Another rank has died or gone silent: {error}") from None
