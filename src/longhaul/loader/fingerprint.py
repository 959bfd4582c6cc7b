"""Hashes a dataset object, to tell whether two processes hold the same one."""

import hashlib
import pickle
from contextlib import suppress
from functools import partial
from operator import attrgetter
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from longhaul.loader.pytree import as_numbers, is_tensor


def digest(value: Any) -> str:
    """Return a SHA-256 of the inspectable state of `value`, which need not be picklable."""
    return digest_with_coverage(value)[0]


def digest_with_coverage(value: Any) -> tuple[str, bool]:
    """Return the digest of `value`, and whether it covers all of the value's state."""
    sha256 = hashlib.sha256()
    pickler = _HashingPickler(SimpleNamespace(write=partial(_add, sha256)), protocol=5)
    pickler.dump(value)
    return sha256.hexdigest(), pickler.is_complete


def _add(sha256: Any, data: Any) -> None:
    sha256.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


class _HashingPickler(pickle.Pickler):
    """Substitutes a placeholder for objects whose pickle fails or differs between processes."""

    is_complete = True

    def persistent_id(self, value: Any) -> Any:
        if type(value) in (set, frozenset):
            return ["set", sorted(map(digest, value))]
        return None

    def reducer_override(self, value: Any) -> Any:
        if value is _placeholder:
            return NotImplemented
        if isinstance(value, type | ModuleType):
            return _placeholder, (value.__name__,)
        if isinstance(value, FunctionType):
            # Passed as pickle state, which allows cycles: a function may be in its own closure.
            return _placeholder, (value.__code__,), [value.__defaults__, *_closure_values(value)]
        if isinstance(value, CodeType):
            return _placeholder, (value.co_qualname, value.co_code, value.co_consts, value.co_names)
        if is_tensor(value):
            numbers = as_numbers(value)
            if numbers is None:
                numbers = np.array(value.detach().cpu().to_dense().tolist())
            return _placeholder, (str(value.dtype), numbers)
        with suppress(Exception):
            reduced = value.__reduce_ex__(5)
            return (_placeholder, (reduced,)) if isinstance(reduced, str) else reduced
        # An open file, a lock or the like.
        self.is_complete = False
        return _placeholder, (type(value), *_names(value))


def _names(value: Any) -> list[str]:
    """Return the names of an unpicklable object, such as an h5py dataset's and its file's."""
    found = []
    for path in ("name", "filename", "file.filename"):
        with suppress(Exception):
            found.append(attrgetter(path)(value))
    return [name for name in found if isinstance(name, str)]


def _closure_values(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            values.append(cell.cell_contents)
    return values


def _placeholder(*_: Any) -> None:
    """Never called. Only its name is pickled, and the pickle is hashed but never loaded."""
