"""Shares one file in shared memory among all of a node's processes that use the same key.

The file is anonymous, so the kernel frees it when its last user exits, even after a kill. Processes
meet at an abstract Unix socket, which leaves no file either. The process that binds it fills the
file, then sends the descriptor to each process of the same user that connects.

Existing libraries do not fit. `multiprocessing.shared_memory` has a name, which stays in /dev/shm
when a whole job is killed, and which Python unlinks as soon as any one rank exits. torch's shared
memory is anonymous, but reaches only child processes, not the ranks that srun starts.
"""

import errno
import mmap
import os
import socket
import struct
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import context, reduction
from pathlib import Path
from typing import Any

from longhaul.errors import LonghaulError

FOLDER = Path("/dev/shm")
POLL_EVERY_S = 0.2

_listeners: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class SharedFile:
    """A read-only mapping of the file, in `bytes`. Pickling passes the descriptor, not the data."""

    def __init__(self, descriptor: int, address: str | None) -> None:
        os.set_inheritable(descriptor, False)
        weakref.finalize(self, os.close, descriptor)
        self._descriptor, self._address = descriptor, address
        self.bytes = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)

    def __reduce__(self) -> tuple[Any, ...]:
        if context.get_spawning_popen():
            return _inherited, (reduction.DupFd(self._descriptor), self._address)
        return _request_again, (self._address,)

    def serve(self, listener: socket.socket) -> None:
        weakref.finalize(self, _stop_listening, listener)
        arguments = (listener, os.dup(self._descriptor))
        threading.Thread(target=_serve, args=arguments, name="longhaul-share", daemon=True).start()


def shared_file(key: str, fill: Callable[[int], None], guard: Callable[[], None]) -> SharedFile:
    """Return the shared file for `key`, creating it if no other process has.

    `fill(descriptor)` runs in one process only. `guard` is called while waiting, and can raise to
    cancel.
    """
    if sys.platform != "linux":
        raise LonghaulError("preload needs Linux. Leave it out on this system.")
    address = f"\0longhaul-{os.getuid()}-{key}"
    while (listener := _listen(address)) is None:
        try:
            return _request(address, guard)
        except PermissionError:
            return _create(fill, None)
        except ConnectionError:  # the process that was filling it failed or exited
            guard()
            time.sleep(POLL_EVERY_S)
    try:
        file = _create(fill, address)
    except BaseException:
        listener.close()
        raise
    file.serve(listener)
    return file


def _create(fill: Callable[[int], None], address: str | None) -> SharedFile:
    try:
        file = tempfile.TemporaryFile(dir=FOLDER)  # noqa: SIM115
    except OSError as error:
        raise LonghaulError(
            f"preload cannot write in {FOLDER} ({error.strerror}). Mount it, or leave preload out."
        ) from None
    with file:
        fill(file.fileno())
        return SharedFile(os.dup(file.fileno()), address)


def _listen(address: str) -> socket.socket | None:
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    listener.listen(socket.SOMAXCONN)
    listener.settimeout(None)
    _listeners.add(listener)
    return listener


def _serve(listener: socket.socket, descriptor: int) -> None:
    with listener, suppress(OSError):
        while True:
            with listener.accept()[0] as peer, suppress(OSError):
                if _is_own_user(peer):
                    socket.send_fds(peer, [b"."], [descriptor], socket.MSG_NOSIGNAL)
    os.close(descriptor)


def _stop_listening(listener: socket.socket) -> None:
    with suppress(OSError):
        listener.shutdown(socket.SHUT_RDWR)


def _request(address: str, guard: Callable[[], None]) -> SharedFile:
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        if not _is_own_user(server):
            raise PermissionError
        server.settimeout(POLL_EVERY_S)
        while True:
            with suppress(TimeoutError):
                if descriptors := socket.recv_fds(server, 1, 1)[1]:
                    return SharedFile(descriptors[0], address)
                raise ConnectionError
            guard()


def _is_own_user(connection: socket.socket) -> bool:
    layout = struct.Struct("iII")
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
    return bool(layout.unpack(credentials)[1] == os.geteuid())


def _inherited(descriptor: Any, address: str | None) -> SharedFile:
    return SharedFile(descriptor.detach(), address)


def _request_again(address: str | None) -> SharedFile:
    with suppress(ConnectionError, PermissionError):
        if address:
            return _request(address, lambda: None)
    raise LonghaulError(
        "A preloaded dataset was unpickled where its shared memory is not available. Call preload "
        "on each node, and keep its result alive until the workers have started."
    )


def _close_listeners() -> None:
    # An orphaned child that kept a listener open would make later runs wait for ever.
    for listener in list(_listeners):
        listener.close()


os.register_at_fork(after_in_child=_close_listeners)
