"""Finds who is using a store right now: running tasks, live commands, and queued jobs."""

import re
from dataclasses import dataclass, field

from longhaul.maintenance.queue import Queue
from longhaul.store import gc_roots
from longhaul.store.folders import KEY_CHARACTERS, LOCKS, Store, entries
from longhaul.store.gc_roots import GcRoots
from longhaul.store.lease import Owner, living_owner

# A command or job whose lease expired more recently than this may only be suspended.
GIVEN_UP_AFTER_S = 24 * 3600.0
LOCK_NAME = re.compile(rf"[0-9a-f]{{{KEY_CHARACTERS}}}|{gc_roots.COMMAND}-[0-9a-f]+")


def key_in(label: str) -> str:
    return label[-KEY_CHARACTERS:]


@dataclass
class Usage:
    running: dict[str, Owner] = field(default_factory=dict)  # by short key
    configs: list[GcRoots] = field(default_factory=list)
    # Commands and jobs, each with a description. One that cannot be checked counts as alive.
    alive: list[tuple[GcRoots, str]] = field(default_factory=list)
    ended: list[GcRoots] = field(default_factory=list)
    dead_locks: list[str] = field(default_factory=list)

    def reader_of(self, short_key: str) -> Owner | None:
        """Returns a running job that has this task as an input, if any."""
        for record, _ in self.alive:
            for label, *inputs in record.asked.values():
                if key_in(label) in self.running and short_key in map(key_in, inputs):
                    return self.running[key_in(label)]
        return None


def current_usage(store: Store, now_s: float, forgotten: frozenset[str] = frozenset()) -> Usage:
    """`now_s` is the time by the file system's clock, which timestamps the leases."""
    usage, commands = Usage(), {}
    records = gc_roots.read_all_roots(
        store.root, sorted(set(gc_roots.recorded_ids(store.root)) - forgotten)
    )
    for name in filter(LOCK_NAME.fullmatch, entries(store.root / LOCKS)):
        if not (owner := living_owner(store.lock(name), now_s, GIVEN_UP_AFTER_S)):
            usage.dead_locks.append(name)
        elif name.startswith(gc_roots.COMMAND):
            commands[name] = owner
        elif living_owner(store.lock(name), now_s):
            usage.running[name] = owner

    unfinished = [r for r in records if r.kind == gc_roots.JOB and not _is_finished(r, store)]
    queue, may_wait = Queue(unfinished), {record.id for record in unfinished}
    for record in records:
        if record.kind == gc_roots.CONFIG:
            usage.configs.append(record)
        elif record.id in commands:
            usage.alive.append((record, f"the command that is {commands[record.id]}"))
        elif record.id in may_wait and (job := queue.job(record)):
            usage.alive.append((record, f"job {job.id}"))
        elif record.id in may_wait and not queue.would_show(record):
            usage.alive.append((record, f"a job of {record.user}'s that cannot be seen from here"))
        # A job keeps running after its command is killed.
        elif any(key_in(labels[0]) in usage.running for labels in record.asked.values()):
            usage.alive.append((record, "a running job"))
        else:
            usage.ended.append(record)
    return usage


def _is_finished(record: GcRoots, store: Store) -> bool:
    """Returns whether a single task's job is done.

    A submitted command never counts as done here, since it may still have results to publish.
    """
    if len(record.asked) != 1:
        return False
    ((label, *_),) = record.asked.values()
    return store.folder(label.partition("/")[0], "", key_in(label)).finished() is not None
