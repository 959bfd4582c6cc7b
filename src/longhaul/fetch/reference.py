"""The index of an exported (reference) dataset: its files' checksums and its provenance."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit, urlunsplit

from longhaul.errors import LonghaulError
from longhaul.fetch.checksums import Expected
from longhaul.fetch.settings import MAX_FILE_BYTES
from longhaul.store.versions import stamp, unstamp

INDEX = "reference.json"
KIND, VERSION = "reference", 1
# The index is untrusted, so it must not name the task's receipt or a path outside its folder.
_FILE_NAME = re.compile(r"manifest\.json|shard-[0-9]{1,12}\.h5|splits-[0-9a-f]{16}\.npy")
# Each shard takes about 130 bytes and 3 JSON values. A parsed value takes up to 100 bytes.
MAX_INDEX_BYTES = 64 << 20
MAX_VALUES = 4_000_000
# Each re-export nests the earlier provenance 4 levels deeper.
MAX_PROVENANCE_DEPTH = 100


@dataclass(frozen=True)
class Reference:
    files: dict[str, Expected]
    provenance: dict[str, Any]

    def document(self) -> dict[str, Any]:
        files = {name: {"size": f.size, "sha256": f.sha256} for name, f in self.files.items()}
        return stamp(KIND, VERSION) | {"files": files, "provenance": self.provenance}


def read_reference(path: Path, label: str) -> Reference:
    with path.open("rb") as stream:
        content = stream.read(MAX_INDEX_BYTES + 1)
    if len(content) > MAX_INDEX_BYTES or sum(map(content.count, b",[{")) > MAX_VALUES:
        raise LonghaulError(
            f"{label} has more than {MAX_INDEX_BYTES >> 20} MiB or {MAX_VALUES:,} values. "
            f"Name the {INDEX} of an exported dataset; or export it again, in larger shards."
        )
    try:
        stored = json.loads(content)
        if stored["format"] != stamp(KIND, VERSION)["format"]:
            raise ValueError
        record = unstamp(stored, KIND, VERSION, Path(label))
        files = {name: _expected(name, entry, label) for name, entry in record["files"].items()}
        return Reference(files, _provenance(record["provenance"], label))
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise LonghaulError(
            f"{label} is not the {INDEX} of an exported dataset. Name that file, or its folder."
        ) from None


def index_address(url: str) -> str:
    """Return the index's URL. Users may give that or the URL of its folder."""
    parts = urlsplit(url)
    if parts.path.endswith(".json"):
        return url
    return urlunsplit(parts._replace(path=f"{parts.path.rstrip('/')}/{INDEX}"))


def sibling_url(index_url: str, name: str) -> str:
    """Return the URL of a file beside the index. The query stays: it may sign the whole folder."""
    parts = urlsplit(index_url)
    return urlunsplit(parts._replace(path=f"{parts.path.rpartition('/')[0]}/{name}"))


def _expected(name: str, entry: dict[str, Any], label: str) -> Expected:
    if not _FILE_NAME.fullmatch(name):
        raise LonghaulError(
            f"{label} lists {name[:80]!r}, which is not a dataset's file. Export it again."
        )
    size, sha256 = entry["size"], entry["sha256"]
    is_size = type(size) is int and 0 <= size <= MAX_FILE_BYTES
    if not is_size or not re.fullmatch(r"[0-9a-f]{64}", sha256):
        raise ValueError
    return Expected(size=size, sha256=sha256)


def _provenance(stated: Any, label: str) -> dict[str, Any]:
    """Check that the provenance is shallow, finite JSON: it goes into receipts and the report."""
    if not isinstance(stated, dict):
        raise TypeError
    level: list[Any] = [stated]
    for _ in range(MAX_PROVENANCE_DEPTH):
        inner = (v for each in level for v in (each.values() if isinstance(each, dict) else each))
        level = [value for value in inner if isinstance(value, dict | list)]
    if level:
        raise LonghaulError(
            f"{label} nests its provenance more than {MAX_PROVENANCE_DEPTH} levels deep. Export "
            "the dataset from the project that first made it."
        )
    # json.loads accepts NaN and 1e999, but we could not write them back.
    json.dumps(stated, allow_nan=False)
    return stated
