"""One stored array: how a box of it is read in bounded memory, and how its values are decoded."""

import mmap
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import Any, TypeAlias

import numpy as np

from streamscale.base.arrays import Array
from streamscale.base.storage import Location
from streamscale.errors import needing_extra
from streamscale.io.source import is_instance

Box: TypeAlias = tuple[slice, ...]

_PACKING = {"scale_factor", "add_offset", "_Unsigned", "dtype"}
_FILLS = ("_FillValue", "missing_value")
_LABELS = ("coordinates", "bounds", "climatology")
_TIME = re.compile(r"(?i)\s*(day|hour|minute|(milli|micro|nano)?second)s? since -?\d")
_REAL_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")
_RUN = 1 << 12  # Values in a row that repay a read of their own.
_STRETCH_BYTES = 1 << 16  # Up to this length, gaps are cheaper to read than to skip.
_PAGES_BYTES = 1 << 21  # A fault maps the pages around it too, up to a huge page.


@dataclass(frozen=True, eq=False)
class Variable:
    """An array that is read on demand.

    Attributes:
        values: Has a shape and a dtype, and takes a box as its index.
        dims: The name of each axis, or None.
        chunks: The shape of what is read at once. For dask, the length of each chunk on each axis.
        attrs: The stored attributes, which say how to decode the values.
        is_elsewhere: Whether its file only points to the values, and so shows no change to them.
    """

    values: Any
    dims: tuple[str | None, ...]
    chunks: tuple[Any, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    is_coordinate: bool = False
    is_elsewhere: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def decoded(self, stored: Any) -> Array:
        """Return a block of it unpacked, with NaN for each fill value and each masked one."""
        if is_dask(stored):
            stored = stored.compute(scheduler="synchronous")
        block, attrs = unmasked(stored), self.attrs
        if block.dtype.metadata == {"vlen": str}:  # h5py gives its text as bytes.
            return np.char.decode(block.astype(bytes), "utf-8").astype(object)
        is_time = bool(_TIME.match(str(attrs.get("units"))))
        fills = [np.asarray(attrs[name]) for name in _FILLS if name in attrs]
        fills = [fill for fill in fills if fill.dtype.kind in "iuf" and not np.isnan(fill).all()]
        # Integers become floats whether or not this block has a gap, so that all blocks agree.
        is_filled = any(block.dtype.kind != "f" or np.isin(block, fill).any() for fill in fills)
        if block.dtype.kind in "iuf" and (is_time or is_filled or _PACKING & attrs.keys()):
            with needing_extra("arrays", "Decoding an array"):
                import xarray as xr
            flat = xr.Dataset({"values": ("place", block.ravel(), attrs)})
            flat = xr.decode_cf(
                flat, decode_times=is_time and bool(block.size), decode_timedelta=False
            )
            block = flat["values"].to_numpy().reshape(block.shape)
            if is_time:  # Other calendars have days, such as 30 February, that only text can hold.
                is_real = str(attrs.get("calendar", "standard")).lower() in _REAL_CALENDARS
                return block.astype("datetime64[us]" if is_real else str)
        if block.dtype.kind == "f" and block.itemsize != 4:
            return block.astype("f4" if block.itemsize == 2 else "f8", copy=False)
        return block


def by_conventions(variables: Mapping[str, Variable]) -> dict[str, Variable]:
    """Mark the variables that others name as labels, and give each what its decoding needs."""
    notes = (x.attrs.get(name, "") for x in variables.values() for name in _LABELS)
    labels = {word for note in notes for word in str(note).split()}
    bounded = {str(x.attrs["bounds"]): x.attrs for x in variables.values() if "bounds" in x.attrs}
    result = {}
    for key, variable in variables.items():
        # The bounds of a time are stored in its units, and have none of their own.
        shared = {k: x for k, x in bounded.get(key, {}).items() if k in ("units", "calendar")}
        attrs = _in_stored_type({**shared, **variable.attrs}, np.dtype(variable.values.dtype))
        is_label = variable.is_coordinate or key in labels
        result[key] = replace(variable, attrs=attrs, is_coordinate=is_label)
    return result


def _in_stored_type(attrs: dict[str, Any], dtype: np.dtype[Any]) -> dict[str, Any]:
    """Mend packing that is given as text, and fill values that no stored value could equal."""
    for name in attrs.keys() & {"scale_factor", "add_offset", *_FILLS}:
        if dtype.kind in "iuf" and isinstance(attrs[name], str):
            with suppress(ValueError):
                attrs[name] = float(attrs[name])
        if name in _FILLS and (fill := np.asarray(attrs[name])).dtype.kind == "f":
            if dtype.kind == "f":
                with np.errstate(over="ignore"):
                    attrs[name] = fill.astype(dtype.type)[()]
            elif np.isnan(fill).all():
                del attrs[name]
    return attrs


def is_dask(values: object) -> bool:
    return is_instance(values, "dask.array", "Array")


def unmasked(block: Any) -> Array:
    """Return a plain array, with NaN where numbers were masked."""
    if not (isinstance(block, np.ma.MaskedArray) and block.dtype.kind in "biuf"):
        return np.asarray(block)
    return np.asarray(np.ma.filled(block.astype(np.result_type(block.dtype, "f4")), np.nan))


def runs(shape: tuple[int, ...], *, is_fortran: bool = False) -> tuple[int, ...]:
    """Return chunks for an array that has none: short runs of values that lie together."""
    chunks, room = [], _RUN
    for length in shape if is_fortran else shape[::-1]:
        chunks.append(max(min(length, room), 1))
        room //= chunks[-1]
    return tuple(chunks if is_fortran else chunks[::-1])


@dataclass(frozen=True, eq=False)
class Strided:
    """An array in a flat run of bytes. `fetch` takes an offset and a size, and copies them."""

    fetch: Callable[[int, int], Any]
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]

    def __getitem__(self, box: Box) -> Array:
        ranges = [range(*part.indices(n)) for part, n in zip(box, self.shape, strict=True)]
        shape = tuple(map(len, ranges))
        if not prod(shape):
            return np.empty(shape, self.dtype)
        start = sum(x.start * stride for x, stride in zip(ranges, self.strides, strict=True))
        return self._read(self.offset + start, shape)

    def _read(self, start: int, shape: tuple[int, ...], out: Array | None = None) -> Array:
        """Read a box at once if its bytes lie close together, and otherwise in two halves."""
        strides, item = self.strides, self.dtype.itemsize
        size = item + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        if size <= max(2 * item * prod(shape), _STRETCH_BYTES):
            block: Array = np.ndarray(shape, self.dtype, self.fetch(start, size), 0, strides)
            if out is not None:
                out[...] = block
            return block
        if out is None:
            out = np.empty(shape, self.dtype, "F" if strides[0] < strides[-1] else "C")
        axis = max((n for n in range(len(shape)) if shape[n] > 1), key=strides.__getitem__)
        half = shape[axis] // 2
        for skipped, part in zip((0, half), np.split(out, [half], axis), strict=True):
            self._read(start + skipped * strides[axis], part.shape, part)
        return out


def fetched(file: Location, start: int, size: int) -> Any:
    """Return some bytes of a file. A map of it would crash the process if it were cut short."""
    if file.remote is None:
        data = np.fromfile(file.path, np.uint8, size, offset=start)
    else:
        with file.open(cache_type="none") as opened:
            opened.seek(start)
            data = np.frombuffer(opened.read(size), np.uint8)
    if len(data) < size:
        raise ValueError("it is truncated")
    return data


def without_resident_pages(array: Array) -> Any:
    """Return a reader of a memory map that lets go of its pages, or any other array as it is."""
    owner: Any = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    # A private map holds the only copy of what was written to it.
    is_shared = isinstance(owner.base, mmap.mmap) and getattr(owner, "mode", "c") != "c"
    is_plain = not isinstance(array, np.ma.MaskedArray) and min(array.strides, default=-1) >= 0
    if not (is_shared and is_plain and hasattr(mmap, "MADV_DONTNEED")):
        return array
    offset = array.ctypes.data - np.frombuffer(owner.base, np.uint8).ctypes.data
    return Strided(partial(_copied, owner.base), offset, array.shape, array.dtype, array.strides)


def _copied(pages: mmap.mmap, start: int, size: int) -> Array:
    data = np.frombuffer(pages, np.uint8, size, start).copy()
    first = start - start % _PAGES_BYTES
    pages.madvise(mmap.MADV_DONTNEED, first, start - first + size + _PAGES_BYTES)
    return data
