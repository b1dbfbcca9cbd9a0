"""The variables in a `.npy` file, a Zarr store, an HDF5 file or a NetCDF file."""

import base64
import os
import struct
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, TypeAlias

import numpy as np

from streamscale.base.arrays import Array
from streamscale.base.storage import Location
from streamscale.errors import DataError, SourceError, needing_extra
from streamscale.io.arrays.layout import BARE
from streamscale.io.arrays.variables import Box, Strided, Variable, fetched, runs

Contents: TypeAlias = tuple[dict[str, Variable], Mapping[str, Any]]  # And the root's attributes.

_NO_VARIABLE = "This is a netCDF dimension but not a netCDF variable"
_UNWRITTEN = 9.969209968386869e36  # What NetCDF puts in floats that were never written.
_PICKLED = "has a pickle codec, and nothing is unpickled. Save it with another."
_INTERNAL = {"CLASS", "NAME", "DIMENSION_LIST", "REFERENCE_LIST", "DIMENSION_LABELS"}


def contents(place: Location, format: str) -> Contents:
    """Describe the arrays in a file. No value is read yet."""
    variables, attrs = _READERS[format](place)
    listed = str(attrs.get("coordinates", "")).split()
    return {k: replace(x, is_coordinate=k in listed) for k, x in variables.items()}, attrs


def _npy(place: Location) -> Contents:
    with place.open(cache_type="none") as file:
        version = np.lib.format.read_magic(file)
        # Version 3 differs from 2 only in that the names of fields are UTF-8.
        read = np.lib.format.read_array_header_1_0
        shape, is_fortran, dtype = (
            read if version == (1, 0) else np.lib.format.read_array_header_2_0
        )(file)
        offset, size = file.tell(), file.seek(0, os.SEEK_END)
    if dtype.hasobject:
        raise DataError(f"{place} holds Python objects, which are never unpickled. Save numbers.")
    if version >= (3, 0) and dtype.names:
        dtype.names = tuple(name.encode("latin-1").decode() for name in dtype.names)
    if size != (whole := offset + prod(shape) * dtype.itemsize):
        fault = "is truncated" if size < whole else "holds more than one array"
        raise ValueError(f"it {fault}: the shape {shape} takes {whole:,} bytes, not {size:,}")
    inner = (shape[:n] if is_fortran else shape[n + 1 :] for n in range(len(shape)))
    strides = tuple(dtype.itemsize * prod(lengths) for lengths in inner)
    values = Strided(partial(fetched, place), offset, shape, dtype, strides)
    return {BARE: Variable(values, (None,) * len(shape), runs(shape, is_fortran=is_fortran))}, {}


def _zarr(place: Location) -> Contents:
    with needing_extra("arrays", "Reading Zarr"):
        import zarr
    store: Any = place.path
    if place.remote is not None:
        store = zarr.storage.FsspecStore.from_mapper(place.fs.get_mapper(place.path), True)
    with warnings.catch_warnings(), _naming_pickles(place):
        warnings.filterwarnings("ignore", "Object at .* is not recognized")
        # Consolidated metadata may be older than the arrays.
        if isinstance(root := zarr.open(store, mode="r"), zarr.Array):
            return {BARE: of_zarr(root)}, {}
        root = zarr.open_group(store, mode="r", use_consolidated=False)
        return of_zarr_group(root), dict(root.attrs)


@contextmanager
def _naming_pickles(place: Location) -> Iterator[None]:
    """Zarr refuses pickled arrays of format 2 itself, but as an unknown type."""
    try:
        yield
    except ValueError as error:
        if "'pickle'" in str(error):
            raise DataError(f"{place} {_PICKLED}") from None
        raise


def of_zarr_group(group: Any) -> dict[str, Variable]:
    members = dict(group.members(max_depth=None))
    return {key: of_zarr(members[key]) for key in sorted(members) if hasattr(members[key], "shape")}


def of_zarr(array: Any) -> Variable:
    """Return a Zarr array as a variable, with the fill value that xarray would find in it."""
    stored, attrs = array.metadata.to_dict(), dict(array.attrs)
    if "pickle" in repr([stored.get(name) for name in ("codecs", "filters", "compressor")]).lower():
        raise DataError(f"The Zarr array {array.name!r} {_PICKLED}")
    dims = attrs.pop("_ARRAY_DIMENSIONS", None) or stored.get("dimension_names")
    if isinstance(fill := attrs.get("_FillValue"), str) and array.dtype.kind == "f":
        is_coded = fill.endswith("=")
        attrs["_FillValue"] = struct.unpack("<d", base64.b64decode(fill))[0] if is_coded else np.nan
    elif stored["zarr_format"] == 2 and dims and array.dtype.kind in "iuf":
        # Zero is what Zarr gives an array that asks for no fill value, so it is data.
        is_fill = array.fill_value or ("scale_factor" in attrs and array.fill_value is not None)
        attrs = {"_FillValue": array.fill_value, **attrs} if is_fill else attrs
    return Variable(array, tuple(dims or [None] * array.ndim), array.chunks, attrs)


@dataclass(frozen=True, eq=False)
class _Reopened:
    """A variable whose file is opened for each read, so that workers can be sent it."""

    read: Callable[[Box], Array]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __getitem__(self, box: Box) -> Array:
        return self.read(box)


@contextmanager
def _opened_hdf5(place: Location) -> Iterator[Any]:
    with needing_extra("arrays", "Reading HDF5 and NetCDF"):
        import h5py
    if place.remote is None:
        with h5py.File(place.path, "r") as file:
            yield file
    else:
        with place.open(cache_type="blockcache", block_size=1 << 20) as raw, h5py.File(raw) as file:
            yield file


def _hdf5(place: Location) -> Contents:
    def reopened(key: str, variable: Variable) -> Variable:
        read = partial(_read_hdf5, place, key)
        return replace(variable, values=_Reopened(read, variable.shape, variable.values.dtype))

    with _opened_hdf5(place) as file:
        return {k: reopened(k, x) for k, x in of_hdf5_group(file).items()}, _attributes(file.attrs)


def of_hdf5_group(group: Any) -> dict[str, Variable]:
    variables = {}

    def visit(key: str, item: Any) -> None:
        if getattr(item, "shape", None) is None:
            return
        if not str(_plain(item.attrs.get("NAME", ""))).startswith(_NO_VARIABLE):
            variables[key] = of_hdf5(item)

    links: dict[str, Any] = {}
    group.visititems(visit)
    group.visititems_links(links.__setitem__)  # The first visit passes over links to other files.
    for key, link in links.items():
        if not hasattr(link, "filename"):
            continue
        if (item := group.get(key)) is None:
            raise DataError(f"{key!r} is a link into {link.filename}, which cannot be opened.")
        if hasattr(item, "shape"):
            variables[key] = replace(of_hdf5(item), is_elsewhere=True)
        else:
            for name, variable in of_hdf5_group(item).items():
                variables[f"{key}/{name}"] = replace(variable, is_elsewhere=True)
    return variables


def of_hdf5(data: Any) -> Variable:
    """Return an h5py data set as a variable. Its labels or dimension scales name its axes."""
    dims = [x.label or (x[0].name.rpartition("/")[2] if len(x) else None) for x in data.dims]
    if data.is_scale and data.ndim == 1:
        dims = [data.name.rpartition("/")[2]]
    chunks, attrs = data.chunks or runs(data.shape), _attributes(data.attrs)
    if data.dtype.kind == "f" and float(data.fillvalue) == _UNWRITTEN:
        attrs = _with_default_fill(attrs)
    is_elsewhere = bool(data.is_virtual or data.external)
    return Variable(data, tuple(dims), chunks, attrs, is_elsewhere=is_elsewhere)


def _read_hdf5(place: Location, key: str, box: Box) -> Array:
    with _opened_hdf5(place) as file:
        return np.asarray(file[key][box])


@contextmanager
def _opened_netcdf3(place: Location) -> Iterator[Any]:
    with needing_extra("arrays", "Reading NetCDF"):
        from scipy.io import netcdf_file
    if place.remote is not None or place.head(4) == b"CDF\x05":
        raise SourceError(
            f"{place} is a classic NetCDF file that is remote or in the CDF-5 format, and cannot "
            "be read in parts. Copy it here, or convert it to NetCDF 4."
        )
    with place.open() as raw:
        try:
            file = netcdf_file(raw, mmap=True)
        except (ValueError, IndexError) as error:
            raise ValueError(f"it is truncated or damaged ({error})") from None
        with file:
            yield file


def _netcdf3(place: Location) -> Contents:
    def described(key: str, x: Any) -> Variable:
        values = _Reopened(partial(_read_netcdf3, place, key), x.shape, x.data.dtype)
        attrs = _attributes(x._attributes)
        attrs = _with_default_fill(attrs) if x.data.dtype.kind == "f" else attrs
        return Variable(values, x.dimensions, runs(x.shape), attrs)

    with _opened_netcdf3(place) as file:
        variables = {key: described(key, x) for key, x in file.variables.items()}
        return variables, _attributes(file._attributes)


def _read_netcdf3(place: Location, key: str, box: Box) -> Array:
    with _opened_netcdf3(place) as file:
        return np.array(file.variables[key].data[box])


def _with_default_fill(attrs: dict[str, Any]) -> dict[str, Any]:
    is_given = "_FillValue" in attrs or "missing_value" in attrs
    return attrs if is_given else {**attrs, "_FillValue": _UNWRITTEN}


def _attributes(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes that are plain numbers or text, without the formats' own."""
    names = (x for x in stored if x not in _INTERNAL and not x.startswith(("_Netcdf4", "_NC")))
    values = {name: _plain(stored[name]) for name in names}
    return {name: x for name, x in values.items() if np.asarray(x).dtype.kind in "biufU"}


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.ravel()[0]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


_READERS = {"npy": _npy, "zarr": _zarr, "hdf5": _hdf5, "netcdf3": _netcdf3}
