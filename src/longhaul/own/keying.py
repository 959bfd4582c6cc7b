"""The user's Python in a task: its files' digests for the key, and the files to freeze."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from longhaul.errors import LonghaulError
from longhaul.own.finding import add_once, find
from longhaul.own.packages import package_version
from longhaul.own.settings import OwnCode, split, with_each
from longhaul.schema import checksum
from longhaul.store.code import Code
from longhaul.store.variables import variable_digests, worth_keying

# Among the digests of a piece of code.
ORDER = "the order of a mapping in its params"


class TaskCode:
    """All that one job runs. It is one copy, in which each piece is keyed by its own files."""

    def __init__(self, label: str) -> None:
        """`label` is the dataset or experiment, for errors."""
        self._label = label
        self._paths: dict[str, Path] = {}
        self._modules: dict[str, Path] = {}
        self._sha256s: dict[str, str] = {}

    def keyed(self, settings: Any) -> Any:
        """The settings, with the digests of each piece of code that they name."""
        try:
            return with_each(settings, self._add)
        except LonghaulError as error:
            raise LonghaulError(f"{self._label}: {error}") from None

    @property
    def copies(self) -> tuple[Code, ...]:
        return (Code(self._paths, self._sha256s),) if self._paths else ()

    def _add(self, own: OwnCode) -> OwnCode:
        found = find(own, Path())
        for known, new in ((self._paths, found.files), (self._modules, found.modules)):
            for name, path in new.items():
                add_once(known, name, path)
        self._sha256s = dict(Code.of(own.reference, found.files).sha256s) | self._sha256s
        digests = {name: self._sha256s[name] for name in sorted(found.files)}
        listed = [name[1:] for name in own.code if name.startswith("$")]
        variables = variable_digests([*worth_keying(found.variables), *listed])
        digests |= {f"${name}": digest for name, digest in variables.items()}
        if orders := list(_orders(list(own.params.values()))):
            digests[ORDER] = checksum(orders)
        if found.is_installed and not own.version:
            own = own.model_copy(update={"version": package_version(split(own.reference)[0])})
        return own.planned_as(found.reference, digests)


def _orders(value: Any) -> Iterator[list[str]]:
    """Of the mappings in `params` that are not sorted, as a key has all mappings."""
    if isinstance(value, dict) and list(value) != sorted(value):
        yield list(value)
    for item in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    ):
        yield from _orders(item)
