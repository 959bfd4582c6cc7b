"""How the contents of a dataset's files affect the key of its `prepare` task.

A key must be known before a file is downloaded or unpacked, and must not change when the file is
archived. So a local file is inspected and the answer cached; any other is judged by its name.
"""

import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from longhaul.config.dataset import FileSettings
from longhaul.errors import LonghaulError
from longhaul.fetch.settings import SINGLE_MEMBER
from longhaul.formats.members import ArrayRef, Files, Member, members_of
from longhaul.formats.signatures import format_of
from longhaul.formats.spans import Span
from longhaul.formats.traits import needs_geometry, was_misread
from longhaul.plan.sources import SourceTasks, name_of
from longhaul.plan.task import LocalFile
from longhaul.prepare.fields import ArrayField, FieldSource, MembersField
from longhaul.prepare.samples import DIFFRACTION, FRAMES, LABELS, OBJECT, POSITIONS
from longhaul.schema import checksum, key_settings
from longhaul.store.digests import read_cache_entry, write_cache_entry

KIND, VERSION = "traits", 1
_TABLE = re.compile(r"(?i)\.(csv|tsv|txt|dat|pos)(\.(gz|bz2|xz|zst))?$")
_NO_TIFF_OR_PNG = re.compile(
    r"(?i)\.npz\b|\.(npy|h5|hdf5?|nxs?|cxi|mat|jpe?g|csv|tsv|txt|dat)(\.(gz|bz2|xz|zst))?$"
)


@dataclass(frozen=True)
class FieldFiles:
    files: Mapping[str, FileSettings]
    source: Callable[[str], SourceTasks]
    cache_folder: Path

    def without_unused_geometry(self, fields: dict[str, FieldSource]) -> dict[str, FieldSource]:
        """Drop the geometry if the positions do not need it, so that a change retrains nothing."""
        field = fields.get(POSITIONS)
        if (
            not isinstance(field, ArrayField)
            or field.unit
            or not (field.scale and field.scale.geometry)
        ):
            return fields
        found = self._inspect(field, "geometry", _needs_geometry)
        if self._is_table(field) if found is None else found:
            return fields
        scale = field.scale.model_copy(update={"geometry": None})
        return fields | {
            POSITIONS: field.model_copy(update={"scale": scale if key_settings(scale) else None})
        }

    def were_misread(self, fields: Mapping[str, FieldSource]) -> bool:
        """Whether version 4 of the prepare stage may have read these fields wrongly."""
        for name, field in fields.items():
            # These fields are complex, so they cannot come from a TIFF or a PNG.
            if not isinstance(field, ArrayField | MembersField) or name in (DIFFRACTION, OBJECT):
                continue
            if (settings := self.files.get(field.file)) and settings.simulate:
                continue
            is_stack = isinstance(field, ArrayField) and field.sample_axes is None
            if (is_stack and list(fields) == [FRAMES]) or (
                name == POSITIONS and self._is_table(field)
            ):
                return True
            as_frames = is_stack and name in (FRAMES, LABELS)
            question = partial(was_misread, as_frames=as_frames)
            found = not field.array and self._inspect(field, f"misread {as_frames}", question)
            if self._may_be_picture(field) if found is None else found:
                return True
        return False

    def _names(self, field: ArrayField | MembersField) -> tuple[str, str]:
        """The name of the field's file, and the name or pattern of its members."""
        settings = self.files.get(field.file)
        inner = field.members if isinstance(field, MembersField) else field.member
        return (settings and not settings.list and name_of(settings)) or "", inner or ""

    def _is_table(self, field: ArrayField | MembersField) -> bool:
        file, member = self._names(field)
        return bool(_TABLE.search(member or file))

    def _may_be_picture(self, field: ArrayField | MembersField) -> bool:
        file, member = self._names(field)
        # A .npy member is named without its extension.
        is_npy = re.search(r"(^|/)[^./]*[^./*?\]]$", member)
        return not (is_npy or _NO_TIFF_OR_PNG.search(file) or _NO_TIFF_OR_PNG.search(member))

    def _inspect(
        self, field: ArrayField | MembersField, topic: str, question: Callable[[Span], bool]
    ) -> bool | None:
        """Whether `question` is true of any of the field's files. None if they cannot be read."""
        tasks = self.source(field.file) if field.file in self.files else None
        if not tasks or not isinstance(local := tasks.fetched, LocalFile):
            return None
        whole = self._cache_path(topic, local.sha256, self._names(field)[1])
        if known := read_cache_entry(whole, KIND, VERSION):
            return bool(known["answer"])
        if local.absence or not isinstance(tasks.unpacked, LocalFile):
            return None
        # Answers are also cached per file, so that only the new files of a folder are read.
        each = self._cache_path(topic, str(local.path), self._names(field)[1])
        before, answers = (read_cache_entry(each, KIND, VERSION) or {}).get("answers", {}), {}
        try:
            for member in _members(field, local):
                key = member.sha256[:32]
                answers[key] = before[key] if key in before else question(Span(member.path))
        except OSError:
            return None
        write_cache_entry(each, KIND, VERSION, {"answers": answers})
        write_cache_entry(whole, KIND, VERSION, {"answer": any(answers.values())})
        return any(answers.values())

    def _cache_path(self, *about: str) -> Path:
        return self.cache_folder / f"{KIND}-{checksum(about)[:32]}.json"


def _members(field: ArrayField | MembersField, local: LocalFile) -> list[Member]:
    single = {SINGLE_MEMBER: Member(local.path, local.sha256)}
    files = Files("", {field.file: members_of(local.listing) if local.listing else single})
    try:
        if isinstance(field, MembersField):
            return [member for _, member in files.matching(field.file, field.members)]
        return [files.find(ArrayRef(file=field.file, member=field.member))]
    except LonghaulError:
        return []  # The preflight check reports the error.


def _needs_geometry(span: Span) -> bool:
    if format_of(span) != "HDF5":
        return needs_geometry(span)
    command = [sys.executable, "-P", "-m", "longhaul.formats.traits", str(span.path)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise LonghaulError(f"The units in {span.path} cannot be read ({cause}). Check the file.")
    return done.stdout.strip() == "True"
