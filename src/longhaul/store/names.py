"""What configs, commands and queued jobs name in a store, so that no clean-up takes it from them.

Whoever is about to rely on a task records that first, and looks for the task afterwards. Records
are written under one lease, which a clean-up holds from its last look at them to its last rename.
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
from longhaul.store.ownership import NAMES_ID
from longhaul.store.versions import stamp, unstamp

KIND, VERSION = "names", 2
# A record's id starts with its kind.
CONFIG, COMMAND, JOB = "config", "command", "job"


@dataclass(frozen=True)
class Names:
    id: str
    project: str  # its folder; from the store, if that lies within it and so moves with it
    host: str
    user: str
    # A task's title → labels, as stage/name-key or code/digest. For a config, those of all that
    # it stands on. For a command or a job, its own and then those of what it reads.
    asked: dict[str, list[str]] = field(default_factory=dict)
    config_files: list[str] = field(default_factory=list)  # those given with --configfile
    config_keys: list[str] = field(default_factory=list)  # no values: they may hold passwords
    module: str | None = None  # the rules' name in someone's own Snakefile
    snakefile: str | None = None  # from the project's folder, unless it is the usual one
    # Of a job: its cluster, its user's id, and how its name in the queue ends.
    cluster: str | None = None
    uid: int | None = None
    job_name: str | None = None

    @classmethod
    def from_here(cls, id: str, store: Path) -> "Names":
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
        durable.write_json(names_path(store, self.id), stamp(KIND, VERSION) | asdict(self))


def task_label(stage: str, name: str, key: str) -> str:
    return f"{stage}/{folder_name(name, key)}"


def code_label(digest: str) -> str:
    return f"{CODE}/{digest[:KEY_CHARACTERS]}"


def project_place(store: Path) -> str:
    here, there = Path.cwd(), Path(os.path.realpath(store))
    return os.path.relpath(here, there) if there.is_relative_to(here) else str(here)


def names_path(store: Path, id: str) -> Path:
    return store / NAMES / f"{id}.json"


def recorded_ids(store: Path) -> list[str]:
    ids = (name.removesuffix(".json") for name in entries(store / NAMES) if name.endswith(".json"))
    return list(filter(NAMES_ID.fullmatch, ids))


def read_names(store: Path, id: str) -> Names | None:
    path = names_path(store, id)
    if record := durable.read_json(path):
        with suppress(KeyError, TypeError):
            return Names(**unstamp(record, KIND, VERSION, path))
    return None


def read_all_names(store: Path, ids: Iterable[str]) -> list[Names]:
    found = []
    for id in ids:
        if names := read_names(store, id):
            found.append(names)
        elif names_path(store, id).exists():
            raise LonghaulError(
                f"{names_path(store, id)} is damaged, so what it named is not known. Run "
                f"snakemake in each project on this store, and then longhaul gc --forget {id}."
            )
    return found


def naming(store: Path) -> AbstractContextManager[Lease]:
    """Whoever holds this sees no record gain a name, and no task taken away."""
    return leased(Store(store).lock(NAMES), owner_is="cleaning up the store")


def job_tag(store: Path, key: str) -> str:
    """How the name of a task's job ends. Any command can find the job by it."""
    return checksum([os.path.realpath(store), key])[:12]


def job_id_start(key: str) -> str:
    return f"{JOB}-{key[:KEY_CHARACTERS]}-"


def record_job(store: Path, id: str, job_name: str, asked: dict[str, list[str]]) -> None:
    """A queued job holds no lease, and may outlive the command that submits it."""
    cluster = None
    with suppress(slurm.NoAnswer):
        cluster = slurm.cluster_name()
    names = replace(Names.from_here(id, store), asked=asked)
    replace(names, cluster=cluster, uid=os.getuid(), job_name=job_name).write(store)


def record_submission(task: Description) -> None:
    """This needs no lease, since the submitting command has named it all."""
    store = Path(task.store)
    labels = [task_label(task.stage, task.name, task.key), *map(code_label, task.code)]
    labels += [
        task_label(s["stage"], s["name"], s["key"]) for s in task.inputs.values() if "key" in s
    ]
    id, asked = f"{job_id_start(task.key)}{os.getuid()}", {f"{task.stage} {task.name}": labels}
    record_job(store, id, f".{job_tag(store, task.key)}", asked)
