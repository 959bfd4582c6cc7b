"""A job's description: all that the job reads. It is written to a file before the job is submitted,
so that a later edit to the config cannot reach a queued job."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.schema import checksum
from longhaul.store.folders import Store, TaskFolder
from longhaul.store.os_errors import writing_in
from longhaul.store.receipt import Receipt
from longhaul.store.versions import stamp, unstamp

VERSION = 1
# A job that fails leaves its error message beside its description, in a file with this suffix.
ERROR_SUFFIX = ".fault"
# Two kinds of job are not tasks: they have no key, and write to results/ and not to the store.
PUBLISH, REPORT = "publish", "report"


@dataclass(frozen=True)
class Description:
    store: str
    state: str  # the project's own folder for cached digests and locks
    stage: str
    name: str
    stage_version: int = 0
    scope: str = ""  # with the stage, it decides the version
    key: str = ""
    identity: str = ""
    settings: dict[str, Any] = field(default_factory=dict)  # in the key
    # Role → its identity, and a task's stage, name and key or a local file's path and sha256.
    inputs: dict[str, dict[str, str]] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)  # not in the key: mirrors, intervals
    code: list[str] = field(default_factory=list)  # digests of the code snapshots that it runs
    # A results folder and a subfolder of it, from which purged outputs are to be restored.
    copies: tuple[str, str] | None = None
    # With --forcerun: the `run_id` of the finished task that this job has to replace.
    replaces: str | None = None

    # What Snakemake is told.
    message: str = ""
    output: str = ""  # a copy of the task's receipt, or an empty flag file
    needs: dict[str, str] = field(default_factory=dict)  # role → another job's output
    schedule: dict[str, Any] = field(default_factory=dict)  # `resources`, and conda `environment`

    def folder(self, store: Store | None = None) -> TaskFolder:
        return (store or Store(Path(self.store))).folder(self.stage, self.name, self.key)

    def is_done(self, store: Store | None = None) -> bool:
        """Whether the store has what this job is to make."""
        receipt = self.folder(store).finished()
        return receipt is not None and run_id(receipt) != self.replaces

    def write_output(self) -> None:
        """Write the file that Snakemake knows the job by, once the job's work is done."""
        write_output(Path(self.output), self.folder() if self.key else None)


def run_id(receipt: Receipt) -> str:
    """Tells apart two runs of the same task."""
    return checksum(receipt.run)


def write_output(path: Path, task: TaskFolder | None) -> bool:
    """Copy a task's receipt to `path`, or create a flag file. Returns whether `path` changed."""
    content = durable.retry_stale(Path.read_bytes, task.receipt_path) if task else b""
    if path.is_file() and path.read_bytes() == content:
        return False
    with writing_in(path.parent), durable.replacing(path) as temporary:
        temporary.write_bytes(content)
    return True


def download_note(state: Path, key: str) -> Path:
    """The file in which a project records the checksum of a finished download."""
    return state / "downloads" / f"{key[:32]}.json"


def write_description(path: Path, description: Description) -> None:
    with writing_in(path.parent):
        # A URL may hold a password, so only the owner may read the folder.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        durable.write_json(path, stamp("job", VERSION) | asdict(description))


def read_description(path: Path) -> Description:
    record = durable.read_json(path)
    if record is None:
        raise LonghaulError(f"{path}, which describes this job, is gone. Run snakemake again.")
    return Description(**unstamp(record, "job", VERSION, path))
