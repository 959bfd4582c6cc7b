"""Traces the tasks that produced the results, as they actually ran.

The plan says which tasks a config implies. But a result may have been made from equivalent tasks
with another file layout, so the inputs in the receipts are followed where there are any.
"""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.fetch.settings import ALGORITHMS, SINGLE_MEMBER
from longhaul.report.outline import LOCAL, Outline, Planned
from longhaul.report.privacy import Censor, shown_address
from longhaul.store.description import download_note
from longhaul.store.folders import Store
from longhaul.store.receipt import Receipt
from longhaul.store.redaction import redacted_record
from longhaul.store.staleness import FILES_READ

OUTPUTS_LISTED = 12
CODE_LISTED = 8


@dataclass(frozen=True)
class Record:
    """What the report keeps of a receipt."""

    name: str
    digest: str
    settings: dict[str, Any]
    inputs: dict[str, dict[str, Any]]
    outputs: dict[str, dict[str, Any]]  # the first few
    files: int
    size: int
    facts: dict[str, Any]
    run: dict[str, Any]


@dataclass(frozen=True)
class Source:
    name: str
    addresses: list[str]
    checksums: dict[str, str]
    remark: str


@dataclass(eq=False)
class Entry:
    key: str
    planned: Planned
    record: Record | None
    is_stored: bool
    inputs: dict[str, "Entry"] = field(default_factory=dict)
    sources: list[Source] = field(default_factory=list)
    checks: list["Entry"] = field(default_factory=list)  # its success conditions' tasks
    # Whether it was rerun, with different output, after a later task read it.
    is_remade: bool = False
    is_as_planned: bool = True  # False if an equivalent task with another layout ran
    # For a training that reused another's weights unchanged: that other training.
    original: "Entry | None" = None

    @property
    def stage(self) -> str:
        return self.planned.stage

    @property
    def name(self) -> str:
        return self.planned.name

    @cached_property
    def depth(self) -> int:
        """The length of its longest chain of inputs."""
        return max((earlier.depth + 1 for earlier in self.inputs.values()), default=0)

    @property
    def kind(self) -> str:
        """Its stage, with the stage's name if it is user-defined."""
        return f"run {self.name.rpartition('.')[2]}" if self.stage == "run" else self.stage

    @property
    def conditions(self) -> list[dict[str, str]]:
        """The success conditions that it passed, each with what was observed."""
        return [each for check in self.checks for each in check.facts.get("conditions", ())]

    @property
    def settings(self) -> dict[str, Any]:
        """Prefers the planned settings, which show the `public` values that a receipt hides."""
        return (
            self.planned.settings if self.is_as_planned or not self.record else self.record.settings
        )

    @property
    def run(self) -> dict[str, Any]:
        """What ran where, and for how long, to give this result."""
        if self.original:
            return self.original.run
        return self.record.run if self.record else {}

    @property
    def facts(self) -> dict[str, Any]:
        return self.record.facts if self.record else {}


def behind(entries: Iterable[Entry]) -> list[Entry]:
    """Returns the entries and all their ancestors, in topological order."""
    found: dict[Entry, None] = {}

    def visit(entry: Entry) -> None:
        if entry not in found:
            for earlier in entry.inputs.values():
                visit(earlier)
            found[entry] = None

    for entry in entries:
        visit(entry)
    return sorted(found, key=lambda entry: entry.depth)


class Lineage:
    def __init__(
        self, outline: Outline, store: Store, state: Path, kept: dict[str, Any], censor: Censor
    ) -> None:
        """`kept` holds earlier reports' records by key.

        Records that are read now are added to it.
        """
        self._tasks, self._store, self._state = outline.tasks, store, state
        self._kept, self._censor = kept, censor
        self._entries: dict[str, Entry] = {}

    def entry(self, planned_key: str, read: dict[str, Any] | None = None) -> Entry:
        """Returns a task's entry.

        `read` is what a later task's receipt recorded about this input.
        """
        planned = self._tasks[planned_key]
        if planned.stage == LOCAL or read is None:
            read = {}
        key, digest = read.get("key", planned_key), read.get("digest")
        if key not in self._entries:
            self._entries[key] = entry = self._looked_up(planned, key, digest)
            entry.is_as_planned = key == planned_key
            inputs = entry.record.inputs if entry.record else {}
            entry.inputs = {r: self.entry(k, inputs.get(r)) for r, k in planned.inputs.items()}
            entry.checks = [self.entry(check) for check in planned.checks]
            entry.sources = list(self._sources(entry))
            if twin := entry.run.get("weights_from"):
                entry.original = self._original(planned, twin)
        entry = self._entries[key]
        entry.is_remade |= bool(digest and entry.record and entry.record.digest != digest)
        return entry

    def outputs(self, entry: Entry) -> dict[str, Path]:
        """Returns a result's files, by the names that they have in results/."""
        folder = self._store.folder(entry.stage, entry.name, entry.key)
        if not (receipt := folder.finished()):
            raise LonghaulError(
                f"{folder.path} has been purged since the report was planned. Run the same "
                "command again."
            )
        return {
            name.partition("/")[2] if entry.stage == "run" else name: folder.path / name
            for name in receipt.outputs
        }

    def _looked_up(self, planned: Planned, key: str, digest: str | None) -> Entry:
        if planned.stage == LOCAL:
            return Entry(key, planned, None, is_stored=False)
        folder = self._store.folder(planned.stage, planned.name, key)
        receipt = folder.receipt()
        records = [self._record(receipt)] if receipt else []
        records += [Record(**self._kept[key])] if key in self._kept else []
        # Prefer the record of the run whose output was actually read.
        record = min(records, key=lambda each: each.digest != digest, default=None)
        if record:
            self._kept[key] = asdict(record)
        is_whole = receipt is not None and not receipt.missing(folder.path)
        return Entry(key, planned, record, is_stored=is_whole and record is records[0])

    def _original(self, planned: Planned, key: str) -> Entry:
        seen: set[str] = set()
        while True:
            entry = self._looked_up(planned, key, None)
            seen.add(key)
            if (key := entry.run.get("weights_from", key)) in seen:
                return entry

    def _record(self, receipt: Receipt) -> Record:
        # These two contain local paths.
        run = {n: value for n, value in receipt.run.items() if n not in ("container", FILES_READ)}
        facts: dict[str, Any] = receipt.facts | _counted(receipt.facts, "missing")
        if str(facts.get("url")).startswith("/"):
            facts["url"] = shown_address(Path(facts["url"]).as_uri())
        record = {
            "name": receipt.name,
            "digest": receipt.digest,
            "settings": receipt.settings,
            "inputs": {
                role: {n: v for n, v in read.items() if n != FILES_READ}
                for role, read in receipt.inputs.items()
            },
            "outputs": dict(islice(receipt.outputs.items(), OUTPUTS_LISTED)),
            "files": len(receipt.outputs),
            "size": sum(output["size"] for output in receipt.outputs.values()),
            "facts": facts,
            "run": run,
        }
        return Record(**self._censor(redacted_record(record)))

    def _sources(self, entry: Entry) -> Iterator[Source]:
        planned, pins = entry.planned, _pins(entry.settings)
        if entry.stage == LOCAL:
            is_folder = "files" in planned.settings
            remark = "A local folder, with one checksum for all of it" if is_folder else "Local"
            yield Source(entry.name, [], pins, remark)
        elif entry.stage == "simulate":
            yield Source(entry.name, [], {}, "Simulated from its settings")
        elif planned.urls and not planned.inputs:
            pins |= _pins(entry.settings.get("git"))
            served = [entry.facts["url"]] if "url" in entry.facts else []
            stated = [url.removesuffix("?…") for url in planned.urls]
            # Another project may have fetched it from an address that this one does not know.
            addresses = planned.urls + [url for url in served if url not in stated]
            found = self._first_download(entry)
            remark = "Known by its checksum" if pins else "Not pinned: as it was first downloaded"
            if not (pins or found):
                remark = "Not pinned, and the record of its download is gone"
            yield Source(entry.name, addresses, found | pins, remark)
        yield from _exported_sources(entry.facts)
        for name, sha256 in islice(planned.code.items(), CODE_LISTED):
            yield Source(name, [], {"sha256": sha256}, "Code")
        if len(planned.code) > CODE_LISTED:
            more = f"{len(planned.code) - CODE_LISTED:,} more files"
            yield Source(more, [], {}, "Code, listed in its task's settings")

    def _first_download(self, entry: Entry) -> dict[str, str]:
        if entry.record:
            return _pins(entry.record.outputs.get(SINGLE_MEMBER, entry.facts))
        return _pins(durable.read_json(download_note(self._state, entry.key)))


def _counted(facts: dict[str, Any], name: str) -> dict[str, int]:
    return {name: len(facts[name])} if isinstance(facts.get(name), dict) else {}


def _pins(values: Any) -> dict[str, str]:
    known = values if isinstance(values, dict) else {}
    return {kind: str(known[kind]) for kind in (*ALGORITHMS, "commit") if kind in known}


def _exported_sources(facts: Any) -> Iterator[Source]:
    """Yields the sources that a reference dataset's index lists. The index is not trusted."""
    tasks = _within(_within(facts, "provenance", dict), "tasks", list)
    remark = "Behind the reference dataset, as its index states"
    for task in tasks:
        if urls := _within(task, "urls", list):
            pins = _pins(task.get("settings"))
            yield Source(str(task.get("name")), list(map(str, urls)), pins, remark)
        for name, sha256 in _within(task, "local_files", dict).items():
            yield Source(name, [], {"sha256": str(sha256)}, remark)
        yield from _exported_sources(_within(task, "facts", dict))


def _within(values: Any, name: str, kind: type) -> Any:
    found = values.get(name) if isinstance(values, dict) else None
    return found if isinstance(found, kind) else kind()
