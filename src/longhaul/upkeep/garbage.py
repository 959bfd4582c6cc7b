"""Deciding what in a store can go, and why the rest stays. Nothing here writes."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from longhaul import durable
from longhaul.plan.task import STAGE_VERSIONS
from longhaul.store import names, ownership
from longhaul.store.allocations import FILE as ATTEMPTS
from longhaul.store.code import CODE
from longhaul.store.folders import KEY_CHARACTERS, Store, TaskFolder, entries
from longhaul.store.names import Names
from longhaul.store.parts import PartPool
from longhaul.upkeep.use import Use, key_in, look_at_use

# A new version of such a task takes over from an old one: its packs, parts, weights or state.
LENDERS = ("download", "prepare", "shard", "join", "train")
MAKE_PARTS = ("prepare", "shard", "join")
# A job is recorded a moment before it is submitted.
JOB_RECORD_KEPT_S = 600.0

OWN = "named by this config"
UNNAMED, UNFINISHED = "tasks that nothing names", "unfinished work that nothing names"
SET_ASIDE = "damaged or superseded files that were set aside"
PARTS, OLD_CODE = "unused parts", "unused code"
LEFTOVERS, DEAD_LOCKS = "what killed jobs and clean-ups left", "dead locks and records"


@dataclass(frozen=True)
class Wish:
    own: Names  # what this config names now; it takes the place of its record
    forgotten: frozenset[str] = frozenset()  # records' ids
    unfinished: bool = False
    only: frozenset[tuple[str, str]] | None = None  # the stages and names of tasks that may go


@dataclass
class Verdict:
    goes: dict[Path, str] = field(default_factory=dict)  # with its kind
    stays: dict[Path, str] = field(default_factory=dict)  # with the reason


def judge(root: Path, wish: Wish, now_s: float) -> Verdict:
    store, verdict = Store(root), Verdict()
    use = look_at_use(store, now_s, wish.forgotten | {wish.own.id})
    keepers = _keepers(use, wish, root)
    named = {key_in(label): keeper for label, keeper in reversed(keepers.items())}
    in_use = {key_in(label) for record, _ in use.alive for label in record.labels}
    in_use |= set(use.running)
    lenders, busy = _lenders(store, keepers, in_use)
    busy |= {
        f.stage for stage in LENDERS for f in store.folders(stage) if f.short_key in use.running
    }

    # A stage that this release does not know may be a newer one's.
    for folder in (each for stage in STAGE_VERSIONS for each in store.folders(stage)):
        if not ownership.is_ours(folder.path):
            continue
        if keeper := named.get(folder.short_key) or _other_keeper(folder, use, lenders, busy, wish):
            verdict.stays[folder.path] = keeper
            if folder.short_key not in in_use and folder.work.exists() and folder.finished():
                verdict.goes[folder.work] = LEFTOVERS
        else:
            verdict.goes[folder.path] = UNFINISHED if _is_unfinished(folder) else UNNAMED
    for name in entries(root / CODE):
        if keeper := keepers.get(names.code_label(name)):
            verdict.stays[root / CODE / name] = keeper
        elif len(name) == KEY_CHARACTERS and ownership.is_ours(root / CODE / name):
            verdict.goes[root / CODE / name] = OLD_CODE
    _judge_parts(store, verdict, is_busy=bool(busy & set(MAKE_PARTS)))
    verdict.goes |= dict.fromkeys(ownership.set_aside_in(root), SET_ASIDE)
    verdict.goes |= dict.fromkeys(ownership.trash_in(root), LEFTOVERS)
    dead = [store.lock(name) for name in use.dead_locks if name not in in_use]
    dead = list(filter(ownership.is_lock, dead))
    dead += [*_ended_records(store, use, now_s)]
    dead += [names.names_path(root, id) for id in sorted(wish.forgotten)]
    verdict.goes |= dict.fromkeys(dead, DEAD_LOCKS)
    return verdict


def _keepers(use: Use, wish: Wish, root: Path) -> dict[str, str]:
    """By label, the first that names it."""
    named = [(wish.own, OWN)]
    named += [(record, f"in use by {words} [{record.id}]") for record, words in use.alive]
    named += [(record, f"named by {_whose(record, root)} [{record.id}]") for record in use.configs]
    keepers: dict[str, str] = {}
    for record, keeper in named:
        keepers |= {label: keeper for label in record.labels if label not in keepers}
    return keepers


def _whose(record: Names, root: Path) -> str:
    folder = record.folder(root)
    is_here = folder == Path.cwd()
    words = "this project" if is_here else f"{folder} ({record.user} on {record.host})"
    is_seen = os.path.isdir(folder)
    files = [
        name + " (gone)" * (is_seen and not os.path.exists(folder / name))
        for name in record.config_files
    ]
    options = [f"--snakefile {record.snakefile}"] if record.snakefile else []
    options += [f"--configfile {' '.join(files)}"] if files else []
    options += [f"--config {key}=…" for key in record.config_keys]
    words += f", module {record.module}" if record.module else ""
    words += f" with {' '.join(options)}" if options else ""
    return words if is_seen else f"{words}, which cannot be seen from here"


def _lenders(store: Store, keepers: dict[str, str], in_use: set[str]) -> tuple[set[str], set[str]]:
    """The keys of old versions that unfinished tasks may draw on; and the stages under way."""
    lenders, busy = set(), set()
    for label in keepers:
        stage, _, name = label[: -KEY_CHARACTERS - 1].partition("/")
        if stage not in LENDERS or store.folder(stage, name, key_in(label)).finished():
            continue
        older = [(r, each) for each in store.namesakes(stage, name) if (r := each.finished())]
        older.sort(key=lambda pair: pair[0].run["finished"])
        is_under_way = key_in(label) in in_use
        lenders |= {each.short_key for _, each in (older if is_under_way else older[-1:])}
        busy |= {stage} if is_under_way else set()
    return lenders, busy


def _other_keeper(
    folder: TaskFolder, use: Use, lenders: set[str], busy: set[str], wish: Wish
) -> str | None:
    if folder.short_key in use.running:
        return "in use by a running job"
    if wish.only is not None and (folder.stage, folder.name) not in wish.only:
        return "of other targets"
    # A list takes files from any other list.
    is_list = folder.stage == "download" and "download" in busy and any(folder.path.glob("pack-*"))
    if folder.short_key in lenders or is_list:
        return "earlier work that a task still to do may build on"
    if _is_unfinished(folder) and not wish.unfinished:
        return f"{UNFINISHED}; --unfinished removes it"
    if name := ownership.users_file_in(folder):
        return f"named by nothing, but longhaul did not make {folder.path / name}"
    return None


def _is_unfinished(folder: TaskFolder) -> bool:
    """One that was set aside, and not begun again, holds no work that a kill has cut short."""
    if folder.receipt_path.exists():
        return False
    return not folder.damage_path.exists() or (folder.work / ATTEMPTS).exists()


def _judge_parts(store: Store, verdict: Verdict, *, is_busy: bool) -> None:
    pool = PartPool(store.parts)
    if is_busy:
        verdict.stays[store.parts] = "parts that a job may be about to use"
        return
    users = [path for path in verdict.stays if path.parent.name in MAKE_PARTS]
    held = {inode for path in users for inode in _inodes(path)}
    used, unused = set(), []
    for file in pool.files():
        with suppress(FileNotFoundError):
            if file.stat().st_ino in held:
                used.add(pool.key_of(file))
            else:
                unused.append(file)
    for note in pool.notes():
        if pool.key_of(note) not in used and not (users and pool.is_fact(note)):
            unused.append(note)
    unused += store.parts.glob(f"??/{durable.UNFINISHED_PATTERN}")
    verdict.goes |= dict.fromkeys(unused, PARTS)


def _inodes(folder: Path) -> Iterator[int]:
    with suppress(OSError), os.scandir(folder) as found:
        yield from (entry.stat().st_ino for entry in found)


def _ended_records(store: Store, use: Use, now_s: float) -> Iterator[Path]:
    for record in use.ended:
        path = names.names_path(store.root, record.id)
        with suppress(FileNotFoundError):
            if record.kind != names.JOB or now_s - path.stat().st_mtime > JOB_RECORD_KEPT_S:
                yield path
