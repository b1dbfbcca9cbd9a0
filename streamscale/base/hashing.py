"""Hashes and comparisons of records by their logical values, and hashes of users' code."""

import math
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import cache, cached_property
from hashlib import sha256
from itertools import zip_longest
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import polars as pl

from streamscale.base.arrays import Array

_TOLERANCE = 1e-9
_ATOMS = {str, int, float, bool, type(None)}


def content_hash(value: object, *, is_strict: bool = False) -> str:
    """Return a hash of a value's content, which no upgrade of a library can change.

    A strict hash also takes in whole types, and the fields that equality ignores.
    """
    hasher = sha256()
    for leaf in _leaves(value, is_strict):
        content = leaf.tobytes() if isinstance(leaf, np.ndarray) else repr(leaf).encode()
        hasher.update(b"%d:" % len(content))
        hasher.update(content)
    return hasher.hexdigest()[:32]


def code_hash(value: object, home: str) -> str:
    """Return a hash of any Python value, with the code and the globals that it refers to.

    Installed libraries count only by name, except for the package of the module `home`. The hash
    reads bytecode, because a source file may have been edited since it was imported.
    """
    return _CodeHasher(home.partition(".")[0]).hash(value)


def are_close(one: object, other: object) -> bool:
    """Return whether two records are equal, but for the rounding of another processor."""
    return all(
        _is_close(*pair) for pair in zip_longest(_leaves(one), _leaves(other), fillvalue=...)
    )


def _is_close(one: object, other: object) -> bool:
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray) and one.shape == other.shape:
        size = np.max(abs(one), where=np.isfinite(one), initial=0)
        return np.allclose(one, other, 0, _TOLERANCE * size, equal_nan=True)
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        return False
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=_TOLERANCE)
    return one == other


def _leaves(value: object, is_strict: bool = False) -> Iterator[Array | object]:
    match value:
        case _ if type(value) in _ATOMS:  # Most are, and the other cases take long to rule out.
            yield value
        case np.generic():
            yield value.item()
        case np.ndarray():
            yield from (value.shape, value.astype("<f8"))
        case pl.Series():
            yield from _of_series(value.alias("value"))
        case pl.DataFrame():
            yield from _leaves({column.name: column for column in value})
        case pl.DataType():
            yield repr(value) if is_strict else type(value).__name__
        case Mapping():
            yield from _leaves(list(value.items()), is_strict)
        case list() | tuple():
            yield len(value)
            for item in value:
                yield from _leaves(item, is_strict)
        case _ if is_dataclass(value):
            # Hashes are stored, so a class that is renamed keeps its old name as `stored_name`.
            yield vars(type(value)).get("stored_name", type(value).__name__)
            for field in fields(value):
                # Leaving out defaults lets a record gain a field, and keep its hash.
                held = getattr(value, field.name)
                is_default = type(held) is type(field.default) and held == field.default
                if (field.compare or is_strict) and not is_default:
                    yield field.name
                    yield from _leaves(held, is_strict)
        case _:
            yield value


def _of_series(values: pl.Series) -> Iterator[Array | object]:
    is_whole = values.dtype.is_integer() and (values.cast(pl.Float64).abs() < 2**53).all()
    if values.dtype.is_float() or is_whole:
        yield from _leaves((values.cast(pl.Float64).to_numpy(), values.is_null().to_numpy()))
        return
    if values.dtype == pl.Binary:
        texts = values.bin.encode("hex")
    else:
        texts = (values.to_physical() if values.dtype.is_temporal() else values).cast(pl.String)
    yield from _leaves(texts.str.len_bytes().cast(pl.Int64).fill_null(-1).to_numpy())
    yield texts.str.join("").item()


class _CodeHasher:
    def __init__(self, package: str) -> None:
        self._package = package
        self._seen: dict[int, tuple[object, str]] = {}  # Holding a value keeps its id unique.

    def hash(self, value: Any) -> str:
        if type(value) in (*_ATOMS, bytes):
            return content_hash(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "cycle"
            hashes = [self.hash(item) for item in self._contents(value)]
            if isinstance(value, set | frozenset):
                hashes.sort()
            self._seen[id(value)] = value, content_hash([type(value).__name__, *hashes])
        return self._seen[id(value)][1]

    def _contents(self, value: Any) -> list[Any]:
        match value:
            case tuple() | list() | set() | frozenset():
                return list(value)
            case dict():
                return list(value.items())
            case ModuleType():
                return [value.__name__]
            case CodeType():
                return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
            case FunctionType() if self._is_own(value.__module__):
                cells = [x.cell_contents for x in value.__closure__ or () if x != CellType()]
                used = self._named(value.__globals__, _names_in(value.__code__))
                return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, used]
            case type() if self._is_own(value.__module__):
                members = sorted(item for item in vars(value).items() if _is_written(*item))
                return [value.__name__, value.__bases__, members]
            case type() | FunctionType():
                return [value.__qualname__, vars(value).get("__wrapped__")]
            case property():
                return [value.fget]
            case cached_property():
                return [value.func]
        try:
            if hasattr(type(value), "__get__") and hasattr(value, "__wrapped__"):
                return [value.__wrapped__]  # A static, class or cached method.
            reduced = value.__reduce_ex__(4)
            return [list(item) if isinstance(item, Iterator) else item for item in reduced]
        except Exception:  # What cannot be pickled, such as a lock, counts by its type alone.
            return []

    def _named(self, namespace: Mapping[str, Any], names: set[str]) -> list[Any]:
        """Return the globals of these names, and the like-named members of the user's modules."""
        found = []
        for name in sorted(names & namespace.keys()):
            found.append(member := namespace[name])
            if isinstance(member, ModuleType) and self._is_own(member.__name__):
                found.append(self._named(vars(member), names - {name}))
        return found

    def _is_own(self, module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        return package == self._package or not _is_library(package)


@cache
def _is_library(package: str) -> bool:
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = file.startswith(sysconfig.get_path("purelib")) or "site-packages" in file
    is_standard = package in sys.stdlib_module_names or package == "streamscale"
    return package != "__main__" and (is_installed or is_standard)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _is_written(name: str, member: object) -> bool:
    """Return whether a class's member is its author's, and not a record that Python keeps."""
    return isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
