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

    @property
    def uses_nccl(self) -> bool:
        return self._nccl_group is not None

    def any(self, flag: bool = False) -> bool:
        """A barrier that returns whether any rank passed True. Raises another rank's error."""
        return self._vote(flag, None) if self.count > 1 else flag

    def sum(self, values: torch.Tensor) -> None:
        """All-reduce in place. The same values on the same number of ranks give the same bits."""
        if self.count == 1:
            return
        self.any()
        if values.is_cuda and self._nccl_group is None:
            with _collective():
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

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value in order, on all ranks."""
        return list(self.broadcast(self.gather(value)))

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
def process_group(name: str = "") -> Iterator[ProcessGroup]:
    """Joins the process group that WORLD_SIZE, RANK and MASTER_ADDR describe, if they are set.

    Ranks with another `name` never join it, even if a site gives two jobs the same MASTER_PORT.
    """
    count = int(os.environ.get("WORLD_SIZE", "1"))
    if count == 1:
        yield ProcessGroup()
        return
    ranks = ProcessGroup(int(os.environ["RANK"]), count, int(os.environ.get("LOCAL_RANK", "0")))
    # Otherwise many of NCCL's errors say only to run again with this set.
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    with _collective():
        store = dist.PrefixStore(name, _store(ranks))  # type: ignore[attr-defined]
        dist.init_process_group(
            "gloo", store=store, rank=ranks.rank, world_size=count, timeout=TIMEOUT
        )
    is_lost = False
    try:
        yield ranks
        ranks.any()
    except Paused:
        raise
    except RankLostError:
        is_lost = True
        raise
    except Exception as error:
        ranks.share_error(error)
        raise
    finally:
        # NCCL would wait for a reduction that the lost rank never joins, and delay the report.
        if not (is_lost and ranks.uses_nccl):
            _destroy()


def _destroy() -> None:
    """Up to torch 2.7, a group that frees its backend keeps the GIL, and so may deadlock.

    It waits for gloo's threads, which need the GIL to free their last tensors. If our reference to
    the backend is the last, the GIL is released.
    """
    assert dist.group.WORLD
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    dist.destroy_process_group()
    del backend


def _store(ranks: ProcessGroup) -> Any:
    """If MASTER_ADDR is loopback, listens only there. Torch would listen on every interface."""
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    has_server = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"  # torchrun's
    serves, options = ranks.is_main and not has_server, dict[str, Any]()
    if host := _loopback(address):
        interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface)
        address = str(host)
        if serves:
            family = socket.AF_INET6 if host.version == 6 else socket.AF_INET
            listener = socket.create_server((address, port), family=family)
            # Up to torch 2.7, only the server without libuv takes a socket.
            options = {"master_listen_fd": listener.detach(), "use_libuv": False}
    return dist.TCPStore(address, port, ranks.count, serves, TIMEOUT, **options)  # type: ignore[attr-defined]


def _loopback(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    # A name is not looked up, since a node's own name often leads to loopback on that node alone.
    try:
        host = ipaddress.ip_address("127.0.0.1" if address == "localhost" else address)
    except ValueError:
        return None
    return host if host.is_loopback else None


@contextmanager
def _collective() -> Iterator[None]:
    """Keeps gloo's or NCCL's own words, without torch's C++ stack."""
    try:
        yield
    except (RuntimeError, OSError) as error:
        text = str(error).partition("Exception raised from")[0]
        raise RankLostError(" ".join(text.split())) from None
