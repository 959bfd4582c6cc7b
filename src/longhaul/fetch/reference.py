"""A reference dataset's index: its files' checksums, and where its samples came from."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit, urlunsplit

from longhaul.errors import LonghaulError
from longhaul.fetch.checksums import Expected
from longhaul.store.versions import stamp, unstamp

INDEX = "reference.json"
KIND, VERSION = "reference", 1
# The index comes from elsewhere. It can name nothing outside a task's folder, nor its receipt.
_FILE_NAME = re.compile(r"manifest\.json|shard-[0-9]{1,12}\.h5|splits-[0-9a-f]{16}\.npy")
LONGEST_INDEX_BYTES = 64 << 20


@dataclass(frozen=True)
class Reference:
    files: dict[str, Expected]
    provenance: dict[str, Any]

    def document(self) -> dict[str, Any]:
        files = {name: {"size": f.size, "sha256": f.sha256} for name, f in self.files.items()}
        return stamp(KIND, VERSION) | {"files": files, "provenance": self.provenance}


def read_reference(path: Path, label: str) -> Reference:
    try:
        with path.open("rb") as stream:
            stored = json.loads(stream.read(LONGEST_INDEX_BYTES), parse_constant=_refuse)
        if stored["format"] != stamp(KIND, VERSION)["format"]:
            raise ValueError
        record = unstamp(stored, KIND, VERSION, Path(label))
        files = {name: _expected(name, entry, label) for name, entry in record["files"].items()}
        return Reference(files, dict(record["provenance"]))
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise LonghaulError(
            f"{label} is not the {INDEX} of an exported dataset. Name that file, or its folder."
        ) from None


def index_address(url: str) -> str:
    """Users may name the index, or the folder that it lies in."""
    parts = urlsplit(url)
    if parts.path.endswith(".json"):
        return url
    return urlunsplit(parts._replace(path=f"{parts.path.rstrip('/')}/{INDEX}"))


def beside(index_url: str, name: str) -> str:
    """The query stays, since it may hold a signature for the whole folder."""
    parts = urlsplit(index_url)
    return urlunsplit(parts._replace(path=f"{parts.path.rpartition('/')[0]}/{name}"))


def _expected(name: str, entry: dict[str, Any], label: str) -> Expected:
    if not _FILE_NAME.fullmatch(name):
        raise LonghaulError(
            f"{label} lists {name[:80]!r}, which is no file of a dataset. Export it again."
        )
    if not isinstance(entry["size"], int) or not re.fullmatch(r"[0-9a-f]{64}", entry["sha256"]):
        raise ValueError
    return Expected(size=entry["size"], sha256=entry["sha256"])


def _refuse(constant: str) -> None:
    raise ValueError(constant)
