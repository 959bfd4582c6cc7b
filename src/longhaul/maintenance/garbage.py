"""Decides what gc can remove from a store, and why the rest is kept. Nothing here writes."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from longhaul import durable, registry
from longhaul.maintenance.in_use import Usage, current_usage, key_in
from longhaul.store import gc_roots, ownership
from longhaul.store.allocations import FILE as ATTEMPTS
from longhaul.store.code import CODE
from longhaul.store.folders import KEY_CHARACTERS, Store, TaskFolder, entries
from longhaul.store.gc_roots import GcRoots
from longhaul.store.parts import PartPool

# A job's roots are recorded just before it is submitted, so keep them for a while.
JOB_RECORD_KEPT_S = 600.0

THIS_CONFIG = "used by this config"
UNREFERENCED, UNFINISHED = "unreferenced tasks", "unreferenced unfinished work"
SET_ASIDE = "damaged or superseded files that were set aside"
PARTS, OLD_CODE = "unused parts", "unused code"
LEFTOVERS, DEAD_LOCKS = "leftovers of killed jobs and clean-ups", "dead locks and records"


@dataclass(frozen=True)
class GcRequest:
    roots: GcRoots  # this config's current roots, which replace its stored record
    forgotten: frozenset[str] = frozenset()  # the ids of roots to drop
    unfinished: bool = False
    only: frozenset[tuple[str, str]] | None = None  # if set, the (stage, name) of removable tasks


@dataclass
class GcPlan:
    remove: dict[Path, str] = field(default_factory=dict)  # path → the kind of garbage
    keep: dict[Path, str] = field(default_factory=dict)  # path → why it is kept


def plan_gc(root: Path, request: GcRequest, now_s: float) -> GcPlan:
    store, plan = Store(root), GcPlan()
    usage = current_usage(store, now_s, request.forgotten | {request.roots.id})
    reasons = _reasons_to_keep(usage, request, root)
    referenced = {key_in(label): reason for label, reason in reversed(reasons.items())}
    in_use = {key_in(label) for record, _ in usage.alive for label in record.labels}
    in_use |= set(usage.running)
    reusable, busy = _reusable_tasks(store, reasons, in_use)
    busy |= {
        f.stage
        for stage in _reusing_stages()
        for f in store.folders(stage)
        if f.short_key in usage.running
    }

    # Only known stages: any other may belong to a newer release.
    for folder in (each for stage in registry.stages() for each in store.folders(stage)):
        if not ownership.is_ours(folder.path):
            continue
        if reason := referenced.get(folder.short_key) or _other_reason_to_keep(
            folder, usage, reusable, busy, request
        ):
            plan.keep[folder.path] = reason
            if folder.short_key not in in_use and folder.work.exists() and folder.finished():
                plan.remove[folder.work] = LEFTOVERS
        else:
            plan.remove[folder.path] = UNFINISHED if _is_unfinished(folder) else UNREFERENCED
    for name in entries(root / CODE):
        if reason := reasons.get(gc_roots.code_label(name)):
            plan.keep[root / CODE / name] = reason
        elif len(name) == KEY_CHARACTERS and ownership.is_ours(root / CODE / name):
            plan.remove[root / CODE / name] = OLD_CODE
    _plan_parts(store, plan, is_busy=any(registry.stage(name).writes_parts for name in busy))
    plan.remove |= dict.fromkeys(ownership.set_aside_in(root), SET_ASIDE)
    plan.remove |= dict.fromkeys(ownership.trash_in(root), LEFTOVERS)
    dead = [store.lock(name) for name in usage.dead_locks if name not in in_use]
    dead = list(filter(ownership.is_lock, dead))
    dead += [*_ended_records(store, usage, now_s)]
    dead += [gc_roots.roots_path(root, id) for id in sorted(request.forgotten)]
    plan.remove |= dict.fromkeys(dead, DEAD_LOCKS)
    return plan


def _reusing_stages() -> list[str]:
    return [name for name, stage in registry.stages().items() if stage.reuses_earlier_tasks]


def _reasons_to_keep(usage: Usage, request: GcRequest, root: Path) -> dict[str, str]:
    """Returns, for each referenced label, a description of the first root that references it."""
    referenced = [(request.roots, THIS_CONFIG)]
    referenced += [(record, f"in use by {text} [{record.id}]") for record, text in usage.alive]
    referenced += [
        (record, f"used by {_describe_config(record, root)} [{record.id}]")
        for record in usage.configs
    ]
    reasons: dict[str, str] = {}
    for record, reason in referenced:
        reasons |= {label: reason for label in record.labels if label not in reasons}
    return reasons


def _describe_config(record: GcRoots, root: Path) -> str:
    folder = record.folder(root)
    is_here = folder == Path.cwd()
    text = "this project" if is_here else f"{folder} ({record.user} on {record.host})"
    is_seen = os.path.isdir(folder)
    files = [
        name + " (gone)" * (is_seen and not os.path.exists(folder / name))
        for name in record.config_files
    ]
    options = [f"--snakefile {record.snakefile}"] if record.snakefile else []
    options += [f"--configfile {' '.join(files)}"] if files else []
    options += [f"--config {key}=…" for key in record.config_keys]
    text += f", module {record.module}" if record.module else ""
    text += f" with {' '.join(options)}" if options else ""
    return text if is_seen else f"{text}, which cannot be seen from here"


def _reusable_tasks(
    store: Store, reasons: dict[str, str], in_use: set[str]
) -> tuple[set[str], set[str]]:
    """Returns the keys of earlier versions that unfinished tasks may reuse, and the active
    stages."""
    reusable, busy = set(), set()
    for label in reasons:
        stage, _, name = label[: -KEY_CHARACTERS - 1].partition("/")
        if stage not in _reusing_stages() or store.folder(stage, name, key_in(label)).finished():
            continue
        older = [(r, each) for each in store.folders_named(stage, name) if (r := each.finished())]
        older.sort(key=lambda pair: pair[0].run["finished"])
        is_under_way = key_in(label) in in_use
        reusable |= {each.short_key for _, each in (older if is_under_way else older[-1:])}
        busy |= {stage} if is_under_way else set()
    return reusable, busy


def _other_reason_to_keep(
    folder: TaskFolder, usage: Usage, reusable: set[str], busy: set[str], request: GcRequest
) -> str | None:
    if folder.short_key in usage.running:
        return "in use by a running job"
    if request.only is not None and (folder.stage, folder.name) not in request.only:
        return "of other targets"
    # A URL list reuses files that any other list has downloaded.
    is_list = folder.stage == "download" and "download" in busy and any(folder.path.glob("pack-*"))
    if folder.short_key in reusable or is_list:
        return "earlier work that a task still to do may build on"
    if _is_unfinished(folder) and not request.unfinished:
        return f"{UNFINISHED}; --unfinished removes it"
    if name := ownership.users_file_in(folder):
        return f"unreferenced, but longhaul did not create {folder.path / name}"
    return None


def _is_unfinished(folder: TaskFolder) -> bool:
    """Returns whether a task has partial work.

    A damaged one that has not been restarted has none.
    """
    if folder.receipt_path.exists():
        return False
    return not folder.damage_path.exists() or (folder.work / ATTEMPTS).exists()


def _plan_parts(store: Store, plan: GcPlan, *, is_busy: bool) -> None:
    pool = PartPool(store.parts)
    if is_busy:
        plan.keep[store.parts] = "parts that a job may be about to use"
        return
    writers = {name for name, stage in registry.stages().items() if stage.writes_parts}
    users = [path for path in plan.keep if path.parent.name in writers]
    held = {inode for path in users for inode in _inodes(path)}
    used, unused = set(), []
    for file in pool.files():
        with suppress(FileNotFoundError):
            if file.stat().st_ino in held:
                used.add(pool.key_of(file))
            else:
                unused.append(file)
    for record in pool.notes():
        if pool.key_of(record) not in used and not (users and pool.is_fact(record)):
            unused.append(record)
    unused += store.parts.glob(f"??/{durable.UNFINISHED_PATTERN}")
    plan.remove |= dict.fromkeys(unused, PARTS)


def _inodes(folder: Path) -> Iterator[int]:
    with suppress(OSError), os.scandir(folder) as found:
        yield from (entry.stat().st_ino for entry in found)


def _ended_records(store: Store, usage: Usage, now_s: float) -> Iterator[Path]:
    for record in usage.ended:
        path = gc_roots.roots_path(store.root, record.id)
        with suppress(FileNotFoundError):
            if record.kind != gc_roots.JOB or now_s - path.stat().st_mtime > JOB_RECORD_KEPT_S:
                yield path
