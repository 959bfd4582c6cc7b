"""Who is using a store just now: running tasks, living commands, and queued jobs."""

import re
from dataclasses import dataclass, field

from longhaul.store import names
from longhaul.store.folders import KEY_CHARACTERS, LOCKS, Store, entries
from longhaul.store.lease import Owner, living_owner
from longhaul.store.names import Names
from longhaul.upkeep.queue import Queue

# A command or a job that has been silent for less may be suspended, and wake.
GIVEN_UP_AFTER_S = 24 * 3600.0
LOCK_NAME = re.compile(rf"[0-9a-f]{{{KEY_CHARACTERS}}}|{names.COMMAND}-[0-9a-f]+")


def key_in(label: str) -> str:
    return label[-KEY_CHARACTERS:]


@dataclass
class Use:
    running: dict[str, Owner] = field(default_factory=dict)  # by short key
    configs: list[Names] = field(default_factory=list)
    # Commands and jobs, each with a few words on it. One that cannot be seen counts as alive.
    alive: list[tuple[Names, str]] = field(default_factory=list)
    ended: list[Names] = field(default_factory=list)
    dead_locks: list[str] = field(default_factory=list)

    def reader_of(self, short_key: str) -> Owner | None:
        """A running job that has this task as an input."""
        for record, _ in self.alive:
            for own, *inputs in record.asked.values():
                if key_in(own) in self.running and short_key in map(key_in, inputs):
                    return self.running[key_in(own)]
        return None


def look_at_use(store: Store, now_s: float, forgotten: frozenset[str] = frozenset()) -> Use:
    """`now_s` is by the clock that dates the leases."""
    use, commands = Use(), {}
    records = names.read_all_names(
        store.root, sorted(set(names.recorded_ids(store.root)) - forgotten)
    )
    for name in filter(LOCK_NAME.fullmatch, entries(store.root / LOCKS)):
        if not (owner := living_owner(store.lock(name), now_s, GIVEN_UP_AFTER_S)):
            use.dead_locks.append(name)
        elif name.startswith(names.COMMAND):
            commands[name] = owner
        elif living_owner(store.lock(name), now_s):
            use.running[name] = owner

    unfinished = [r for r in records if r.kind == names.JOB and not _is_finished(r, store)]
    queue, may_wait = Queue(unfinished), {record.id for record in unfinished}
    for record in records:
        if record.kind == names.CONFIG:
            use.configs.append(record)
        elif record.id in commands:
            use.alive.append((record, f"the command that is {commands[record.id]}"))
        elif record.id in may_wait and (job := queue.job(record)):
            use.alive.append((record, f"job {job.id}"))
        elif record.id in may_wait and not queue.would_show(record):
            use.alive.append((record, f"a job of {record.user}'s that cannot be seen from here"))
        # A job outlives a command that is killed.
        elif any(key_in(labels[0]) in use.running for labels in record.asked.values()):
            use.alive.append((record, "a running job"))
        else:
            use.ended.append(record)
    return use


def _is_finished(record: Names, store: Store) -> bool:
    """Of one task's job. A submitted command may have results to copy when its tasks are done."""
    if len(record.asked) != 1:
        return False
    ((own, *_),) = record.asked.values()
    return store.folder(own.partition("/")[0], "", key_in(own)).finished() is not None
