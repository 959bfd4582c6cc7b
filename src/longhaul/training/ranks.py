"""The processes that share one training, and all that they say to each other.

Ranks vote over gloo before anything else that they do together. A rank that meets a fault goes
straight to the next vote, so the others hear of it and never wait for it in a reduction. Votes
are on the CPU, and so do not wait for a GPU.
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
from longhaul.pacing import Paused, RankLostError

TIMEOUT = timedelta(minutes=10)


class Ranks:
    """With the defaults, this process is alone."""

    def __init__(self, rank: int = 0, count: int = 1, local_rank: int = 0) -> None:
        self.rank, self.count, self.local_rank = rank, count, local_rank
        self._on_gpus: Any = None
        self._all_know_of_a_fault = False

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def any(self, wish: bool = False) -> bool:
        """Wait for all ranks, and say whether any has the wish. Raises another's fault."""
        return self._vote(wish, None) if self.count > 1 else wish

    def sum(self, values: torch.Tensor) -> None:
        """In place. Equal terms on as many ranks always give the same bits."""
        if self.count == 1:
            return
        self.any()
        if values.is_cuda and self._on_gpus is None:
            self._on_gpus = dist.new_group(backend="nccl", timeout=TIMEOUT)
        with _talking():
            dist.all_reduce(values, group=self._on_gpus if values.is_cuda else None)

    def from_lead(self, value: Any) -> Any:
        """Rank 0's value, made of tensors and plain types."""
        if self.count == 1:
            return value
        stream = io.BytesIO()
        torch.save(value, stream)
        self.any()
        data = self._broadcast(stream.getvalue(), 0)
        return value if self.leads else torch.load(io.BytesIO(data), "cpu", weights_only=True)

    def confess(self, error: Exception) -> None:
        if not self._all_know_of_a_fault:
            message = f"Rank {self.rank} failed with {type(error).__name__}: {error}"
            with suppress(LonghaulError, RankLostError):
                self._vote(False, str(error) if isinstance(error, LonghaulError) else message)

    def _vote(self, wish: bool, fault: str | None) -> bool:
        votes = torch.tensor([wish, -1 if fault is None else self.rank])
        with _talking():
            dist.all_reduce(votes, dist.ReduceOp.MAX)
        wished, faulty = votes.tolist()
        if faulty >= 0:
            self._all_know_of_a_fault = True
            message = f"{fault}\n".encode(errors="backslashreplace")
            raise LonghaulError(self._broadcast(message, faulty).decode().rstrip())
        return bool(wished)

    def _broadcast(self, data: bytes, source: int) -> bytes:
        size = torch.tensor(len(data))
        with _talking():
            dist.broadcast(size, source)
            buffer = bytearray(data if self.rank == source else int(size))
            dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source)
        return bytes(buffer)


@contextmanager
def joined() -> Iterator[Ranks]:
    """Join the ranks that torch's standard variables describe, if there are any."""
    count = int(os.environ.get("WORLD_SIZE", "1"))
    if count == 1:
        yield Ranks()
        return
    ranks = Ranks(int(os.environ["RANK"]), count, int(os.environ.get("LOCAL_RANK", "0")))
    with _talking():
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
        ranks.confess(error)
        raise
    finally:
        dist.destroy_process_group()


def _store_on_loopback(ranks: Ranks) -> Any:
    """Where ranks meet on loopback, listen there alone: torch would on every interface."""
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
    if ranks.leads:
        family = socket.AF_INET6 if host.version == 6 else socket.AF_INET
        listener = socket.create_server((str(host), port), family=family).detach()
    return dist.TCPStore(  # type: ignore[attr-defined]
        str(host), port, ranks.count, ranks.leads, TIMEOUT, master_listen_fd=listener
    )


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLostError(f"Another rank has died or gone silent: {error}") from None
