"""Collects the user's Python code for a task: digests for its key, and the files to freeze."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from longhaul.errors import LonghaulError
from longhaul.schema import checksum
from longhaul.store.code import Code
from longhaul.store.variables import variable_digests, worth_keying
from longhaul.usercode.finding import add_once, find
from longhaul.usercode.packages import package_version
from longhaul.usercode.settings import UserCode, split, with_each

# The name under which dict order joins a piece of code's digests. It is hashed into keys.
ORDER = "the order of a mapping in its params"


class TaskCode:
    """All the user's code that one job runs.

    It is frozen together, but each function or class is keyed only by the files that it needs.
    """

    def __init__(self, label: str) -> None:
        """`label` names the dataset or experiment in errors."""
        self._label = label
        self._paths: dict[str, Path] = {}
        self._modules: dict[str, Path] = {}
        self._sha256s: dict[str, str] = {}

    def keyed(self, settings: Any) -> Any:
        """Returns the settings with the digests filled in for each `UserCode` in them."""
        try:
            return with_each(settings, self._add)
        except LonghaulError as error:
            raise LonghaulError(f"{self._label}: {error}") from None

    @property
    def copies(self) -> tuple[Code, ...]:
        return (Code(self._paths, self._sha256s),) if self._paths else ()

    def _add(self, spec: UserCode) -> UserCode:
        found = find(spec, Path())
        for known, new in ((self._paths, found.files), (self._modules, found.modules)):
            for name, path in new.items():
                add_once(known, name, path)
        self._sha256s = dict(Code.of(spec.reference, found.files).sha256s) | self._sha256s
        digests = {name: self._sha256s[name] for name in sorted(found.files)}
        listed = [name[1:] for name in spec.code if name.startswith("$")]
        variables = variable_digests([*worth_keying(found.variables), *listed])
        digests |= {f"${name}": digest for name, digest in variables.items()}
        if orders := list(_dict_orders(list(spec.params.values()))):
            digests[ORDER] = checksum(orders)
        if found.is_installed and not spec.version:
            spec = spec.model_copy(update={"version": package_version(split(spec.reference)[0])})
        return spec.planned_as(found.reference, digests)


def _dict_orders(value: Any) -> Iterator[list[str]]:
    """Yields the key order of each unsorted dict in `params`, which the checksum would lose."""
    if isinstance(value, dict) and list(value) != sorted(value):
        yield list(value)
    for item in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    ):
        yield from _dict_orders(item)
