"""GC roots: records of the tasks that configs, commands and queued jobs need, which gc must keep.

A process that is about to rely on a task records a root first, and only then checks that the task
exists. Roots are written under one lease, which gc holds from its last read of them to its last
rename.
"""

import getpass
import os
import socket
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from longhaul import durable, slurm
from longhaul.errors import LonghaulError
from longhaul.schema import checksum
from longhaul.store.code import CODE
from longhaul.store.description import Description
from longhaul.store.folders import KEY_CHARACTERS, NAMES, Store, entries, folder_name
from longhaul.store.lease import Lease, leased
from longhaul.store.ownership import ROOTS_ID
from longhaul.store.versions import stamp, unstamp

KIND, VERSION = "names", 2
# A record's id starts with its kind.
CONFIG, COMMAND, JOB = "config", "command", "job"


@dataclass(frozen=True)
class GcRoots:
    id: str
    project: str  # its folder; relative to the store if the store is inside it, and moves with it
    host: str
    user: str
    # A task's title → labels, as stage/name-key or code/digest. For a config: the task and all its
    # ancestors. For a command or a job: the task, and then its inputs.
    asked: dict[str, list[str]] = field(default_factory=dict)
    config_files: list[str] = field(default_factory=list)  # those given with --configfile
    config_keys: list[str] = field(default_factory=list)  # no values: they may hold passwords
    module: str | None = None  # the module name, if the rules are used from another Snakefile
    snakefile: str | None = None  # relative to the project; None for the default
    # For a job: its cluster, its user's id, and the suffix of its SLURM job name.
    cluster: str | None = None
    uid: int | None = None
    job_name: str | None = None

    @classmethod
    def from_here(cls, id: str, store: Path) -> "GcRoots":
        try:
            user = getpass.getuser()
        except (KeyError, OSError):
            user = str(os.getuid())
        return cls(id, project_place(store), socket.gethostname(), user)

    @property
    def kind(self) -> str:
        return self.id.partition("-")[0]

    @property
    def labels(self) -> set[str]:
        return {label for labels in self.asked.values() for label in labels}

    def folder(self, store: Path) -> Path:
        return Path(os.path.normpath(Path(os.path.realpath(store), self.project)))

    def write(self, store: Path) -> None:
        durable.write_json(roots_path(store, self.id), stamp(KIND, VERSION) | asdict(self))


def task_label(stage: str, name: str, key: str) -> str:
    return f"{stage}/{folder_name(name, key)}"


def code_label(digest: str) -> str:
    return f"{CODE}/{digest[:KEY_CHARACTERS]}"


def project_place(store: Path) -> str:
    here, there = Path.cwd(), Path(os.path.realpath(store))
    return os.path.relpath(here, there) if there.is_relative_to(here) else str(here)


def roots_path(store: Path, id: str) -> Path:
    return store / NAMES / f"{id}.json"


def recorded_ids(store: Path) -> list[str]:
    ids = (name.removesuffix(".json") for name in entries(store / NAMES) if name.endswith(".json"))
    return list(filter(ROOTS_ID.fullmatch, ids))


def read_roots(store: Path, id: str) -> GcRoots | None:
    path = roots_path(store, id)
    if record := durable.read_json(path):
        with suppress(KeyError, TypeError):
            return GcRoots(**unstamp(record, KIND, VERSION, path))
    return None


def read_all_roots(store: Path, ids: Iterable[str]) -> list[GcRoots]:
    found = []
    for id in ids:
        if roots := read_roots(store, id):
            found.append(roots)
        elif roots_path(store, id).exists():
            raise LonghaulError(
                f"{roots_path(store, id)} is damaged, so the tasks it protects are unknown. Run "
                f"snakemake in each project on this store, and then longhaul gc --forget {id}."
            )
    return found


def roots_lease(store: Path) -> AbstractContextManager[Lease]:
    """Takes the lease under which no root is added and gc removes no task."""
    return leased(Store(store).lock(NAMES), owner_is="cleaning up the store")


def job_tag(store: Path, key: str) -> str:
    """Returns the suffix of a task's SLURM job name, by which any command can find the job."""
    return checksum([os.path.realpath(store), key])[:12]


def job_id_prefix(key: str) -> str:
    return f"{JOB}-{key[:KEY_CHARACTERS]}-"


def record_job(store: Path, id: str, job_name: str, asked: dict[str, list[str]]) -> None:
    """Records a queued job's roots: it holds no lease, and may outlive its submitting command."""
    cluster = None
    with suppress(slurm.CommandError):
        cluster = slurm.cluster_name()
    roots = replace(GcRoots.from_here(id, store), asked=asked)
    replace(roots, cluster=cluster, uid=os.getuid(), job_name=job_name).write(store)


def record_submission(task: Description) -> None:
    """Records a submitted task's roots. The command already has them, so no lease is needed."""
    store = Path(task.store)
    labels = [task_label(task.stage, task.name, task.key), *map(code_label, task.code)]
    labels += [
        task_label(s["stage"], s["name"], s["key"]) for s in task.inputs.values() if "key" in s
    ]
    id, asked = f"{job_id_prefix(task.key)}{os.getuid()}", {f"{task.stage} {task.name}": labels}
    record_job(store, id, f".{job_tag(store, task.key)}", asked)
