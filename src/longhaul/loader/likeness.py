"""Telling whether two processes hold the same dataset."""

import hashlib
import pickle
from contextlib import suppress
from functools import partial
from operator import attrgetter
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from longhaul.loader.nests import as_numbers, is_tensor


def digest(value: Any) -> str:
    """A checksum of all that can be seen of `value`, which need not be able to be pickled."""
    return described(value)[0]


def described(value: Any) -> tuple[str, bool]:
    """Its digest, and whether all of it could be seen."""
    sha256 = hashlib.sha256()
    describer = _Describer(SimpleNamespace(write=partial(_add, sha256)), protocol=5)
    describer.dump(value)
    return sha256.hexdigest(), describer.saw_all


def _add(sha256: Any, data: Any) -> None:
    sha256.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


class _Describer(pickle.Pickler):
    """It replaces what has no pickle, or one that differs between processes."""

    saw_all = True

    def persistent_id(self, value: Any) -> Any:
        if type(value) in (set, frozenset):
            return ["set", sorted(map(digest, value))]
        return None

    def reducer_override(self, value: Any) -> Any:
        if value is _stand_in:
            return NotImplemented
        if isinstance(value, type | ModuleType):
            return _stand_in, (value.__name__,)
        if isinstance(value, FunctionType):
            # As its state, since a function may be in its own closure.
            return _stand_in, (value.__code__,), [value.__defaults__, *_closed_over(value)]
        if isinstance(value, CodeType):
            return _stand_in, (value.co_qualname, value.co_code, value.co_consts, value.co_names)
        if is_tensor(value):
            numbers = as_numbers(value)
            if numbers is None:
                numbers = np.array(value.detach().cpu().to_dense().tolist())
            return _stand_in, (str(value.dtype), numbers)
        with suppress(Exception):
            reduced = value.__reduce_ex__(5)
            return (_stand_in, (reduced,)) if isinstance(reduced, str) else reduced
        # An open file, a lock or the like.
        self.saw_all = False
        return _stand_in, (type(value), *_names(value))


def _names(value: Any) -> list[str]:
    """An h5py array or group has a name within its file, which has another."""
    found = []
    for path in ("name", "filename", "file.filename"):
        with suppress(Exception):
            found.append(attrgetter(path)(value))
    return [name for name in found if isinstance(name, str)]


def _closed_over(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            values.append(cell.cell_contents)
    return values


def _stand_in(*_: Any) -> None:
    """Only its name is used: a description is never unpickled."""
