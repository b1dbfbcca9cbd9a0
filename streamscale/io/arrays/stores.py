"""A `.npy` file or a Zarr store as a destination, which appears whole or not at all.

A job holds the claim on the place, fills arrays in a hidden folder box by box, and then
moves the result into place.
"""

import os
import shutil
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from math import prod
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
from numpy.lib import format as npy

from streamscale.base import storage
from streamscale.base.arrays import Array
from streamscale.base.storage import UNFINISHED, Location, files_in, remove, remove_tree
from streamscale.errors import UsageError, WriteError, needing_extra
from streamscale.io.arrays.dataset import PACKING
from streamscale.io.arrays.variables import Box, Variable
from streamscale.io.claims import LOCK, Claim, claiming, displaced, set_aside_for, staging_for
from streamscale.io.parquet.write import Compression
from streamscale.io.writer.sink import Mode, check_disjoint, check_mode

_METADATA = ("zarr.json", ".zmetadata", ".zgroup", ".zarray")
_REPLACING = f".replacing{UNFINISHED}"  # It marks a store that has no metadata for the moment.
_MEANING = *PACKING, "units", "calendar", "coordinates", "grid_mapping", "bounds"
_REQUESTS = 16  # To an object store, at once.


def store_at(place: Location, mode: Mode, compression: str | None) -> "Store":
    """Return the destination that a name ending in `.npy` or `.zarr` means."""
    kind = NpyFile if place.name.lower().endswith(".npy") else ZarrStore
    return kind(place.real, mode, Compression.parse(compression))


@dataclass(frozen=True)
class NpyArray:
    """An array in a local file, whose values begin at `offset`."""

    path: str
    offset: int
    shape: tuple[int, ...]

    def put(self, box: Box, block: Array) -> None:
        # A memory map would hold every page that a thin box touches, and crash on a full disk.
        cut = max((n for n, size in enumerate(self.shape) if block.shape[n] < size), default=0)
        corners = np.ix_(*(np.arange(x.start, x.stop) for x in box[:cut]))
        starts = np.ravel_multi_index((*corners, *(x.start for x in box[cut:])), self.shape)
        runs = np.ascontiguousarray(block).reshape(starts.size, -1).view(np.uint8)
        with open(self.path, "r+b") as file:
            for start, run in zip(np.ravel(starts).tolist(), runs, strict=True):
                file.seek(self.offset + start * block.itemsize)
                file.write(run.data)


@dataclass(frozen=True)
class ZarrArray:
    """An array of a store. `packing` says how xarray stores its values."""

    array: Any
    packing: Mapping[str, Any] = field(default_factory=dict)

    def put(self, box: Box, block: Array) -> None:
        if self.packing:
            import xarray as xr

            variable = xr.Variable(self.array.metadata.dimension_names, block, {}, self.packing)
            block = xr.conventions.encode_cf_variable(variable).values
        self.array[box] = block


class Staging(NamedTuple):
    """A job's own hidden folder, and its claim on the destination."""

    store: "Store"
    folder: Location
    claim: Claim


@dataclass(frozen=True)
class Store(ABC):
    """A destination. A resume writes it anew, since a job that fails leaves nothing of it."""

    place: Location
    mode: Mode
    compression: Compression

    def check(self, sources: Sequence[Location]) -> None:
        """Make the checks that need no data, so that they can come before a long fit."""
        check_mode(self.mode)
        check_disjoint(self.place, sources)
        self._check_options()
        with self.place.reporting(WriteError, "write to"):
            self.place.fs.invalidate_cache()
            if self._is_taken() and self.mode == "error":
                raise WriteError(
                    f"The destination {self.place} already exists. Choose another, or replace it "
                    "with mode='overwrite' (--overwrite)."
                )

    def check_expendable(self) -> None:
        """Refuse to replace an earlier output by one with no rows."""
        if self._is_taken():
            raise WriteError(
                f"There are no rows to write, so {self.place} was left as it is. Check the source "
                "and the filter. To empty the output on purpose, remove it first."
            )

    @contextmanager
    def staging(self) -> Iterator[Staging]:
        """Claim the place, and yield a hidden folder of this job's own."""
        with claiming(self.place) as claim, self.place.reporting(WriteError, "write to"):
            self.check(())  # Another job may have ended since the first check.
            remove_tree(staging := staging_for(self.place))  # What dead jobs have left.
            folder = staging / uuid4().hex
            try:
                (folder / "any").make_parent()
                yield Staging(self, folder, claim)
            finally:
                with suppress(Exception):
                    remove_tree(folder)
                    storage.prune(staging, keep_top=False)

    def _foreign(self, kind: str) -> WriteError:
        return WriteError(
            f"The destination {self.place} exists and is not {kind}. Nothing was changed. Choose "
            "another, or remove it yourself."
        )

    @abstractmethod
    def _check_options(self) -> None: ...

    @abstractmethod
    def _is_taken(self) -> bool:
        """Return whether there is an earlier output, and refuse anything else that is there."""

    @abstractmethod
    def creating(self, staging: Staging, variables: Mapping[str, Variable], dataset: Any) -> Any:
        """Yield the folder that tasks write in, and the empty arrays. Then publish them.

        `dataset` has the names, coordinates and attributes. It is None for one bare array.
        """


class NpyFile(Store):
    def _check_options(self) -> None:
        if self.compression not in (Compression.parse("zstd"), Compression.parse(None)):
            raise UsageError("A .npy file has no compression. Leave it out, or write a .zarr.")

    def _is_taken(self) -> bool:
        place = self.place
        if not place.fs.exists(place.path):
            return False
        if place.fs.isdir(place.path) or place.head(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
            raise self._foreign("a .npy file")
        return True

    @contextmanager
    def creating(
        self, staging: Staging, variables: Mapping[str, Variable], dataset: Any
    ) -> Iterator[tuple[Location, dict[str, NpyArray]]]:
        [(name, variable)], (_, folder, claim) = variables.items(), staging
        shape, dtype, is_local = variable.shape, variable.values.dtype, folder.remote is None
        header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
        # Boxes come in any order, which an upload cannot take.
        with TemporaryDirectory(prefix="streamscale-") as temporary:
            folder = folder if is_local else Location.of(temporary)
            with open(path := (folder / "array").path, "wb") as file:
                npy.write_array_header_1_0(file, header)
                file.truncate((offset := file.tell()) + prod(shape) * dtype.itemsize)
            yield folder, {name: NpyArray(path, offset, shape)}
            if is_local:
                storage.sync([path])
                claim.confirm()
                os.replace(path, self.place.path)
                storage.sync([self.place.parent.path])
                return
            with open(path, "rb") as file, self.place.create(last_check=claim.confirm) as upload:
                shutil.copyfileobj(file, upload)


class ZarrStore(Store):
    def _check_options(self) -> None:
        self._compressor()

    def _compressor(self) -> Any:
        with needing_extra("arrays", "Writing Zarr"):
            from zarr import codecs
        match self.compression:
            case "none", _:
                return None
            case "zstd", int(level):
                return codecs.ZstdCodec(level=level)
            case "gzip", level:
                return codecs.GzipCodec(level=level or 5)
        raise UsageError(
            f"A Zarr store takes the compression zstd, gzip or uncompressed, not "
            f"{self.compression.codec}."
        )

    def _is_taken(self) -> bool:
        place = self.place
        if any(place.fs.isfile((place / name).path) for name in (*_METADATA, _REPLACING)):
            return True
        if place.fs.isfile(place.path) or storage.holds_files(place):
            raise self._foreign("a Zarr store")
        return False

    @contextmanager
    def creating(
        self, staging: Staging, variables: Mapping[str, Variable], dataset: Any
    ) -> Iterator[tuple[Location, dict[str, ZarrArray]]]:
        _, folder, claim = staging
        staged = folder / "store"
        store = staged.path if staged.remote is None else staged.fs.get_mapper(staged.path)
        yield folder, self._arrays(store, variables, dataset)
        names, place = list(files_in(staged)), self.place
        if _METADATA[0] not in names:  # Zarr would have made the folders of later chunks anew.
            raise displaced(place)
        storage.sync_folder(staged, names)
        claim.confirm()
        if place.remote is not None or place.holds(staged) or place.holds(place.at(os.getcwd())):
            self._move_in(staged, names, claim)
        elif os.path.exists(place.path):
            storage.swap_in(staged, place, set_aside_for(place))
        else:
            os.rename(staged.path, place.path)
            storage.sync([place.parent.path])
        if place.remote is None:
            remove_tree(set_aside_for(place))

    def _arrays(
        self, store: Any, variables: Mapping[str, Variable], dataset: Any
    ) -> dict[str, ZarrArray]:
        """Write the metadata, and those of the dataset's variables that no task writes."""
        import dask.array as da
        import zarr

        options = {"compressors": self._compressor()}
        if dataset is None:
            [(name, x)] = variables.items()
            options |= {"shape": x.shape, "dtype": x.values.dtype, "chunks": x.chunks}
            gap = np.nan if x.values.dtype.kind == "f" else None
            made = zarr.create_array(store, fill_value=gap, zarr_format=3, **options)
            return {name: ZarrArray(made)}
        dataset, packings = dataset.copy(), {}
        for name, variable in dataset.variables.items():
            variable.encoding = {k: v for k, v in variable.encoding.items() if k in _MEANING}
            if name in variables:
                packings[name] = {k: v for k, v in variable.encoding.items() if k in PACKING}
                variable.encoding |= options | {"chunks": variables[name].chunks}
                variable.data = da.empty(variable.shape, dtype=variable.dtype, chunks=-1)
            else:
                variable.load()
        with warnings.catch_warnings():
            # xarray looks for consolidated metadata first, and warns its user if there is none.
            warnings.filterwarnings("ignore", "Consolidated metadata")
            dataset.to_zarr(store, compute=False, zarr_format=3)
        group = zarr.open_group(store, mode="r+")
        return {name: ZarrArray(group[name], packings[name]) for name in variables}

    def _move_in(self, staged: Location, names: Sequence[str], claim: Claim) -> None:
        """Replace the store file by file. It has metadata only while it has all its chunks."""
        place = self.place

        def stage(name: str) -> int:
            return (name.rpartition("/")[2] in _METADATA) + (name in _METADATA)

        def drop(name: str) -> None:
            claim.confirm()
            remove(place, [name])

        def bring(name: str) -> None:
            claim.confirm()
            storage.bring(staged / name, place / name)

        old = [x for x in files_in(place) if UNFINISHED not in x and x != LOCK]
        with (place / _REPLACING).create():
            pass
        with ThreadPoolExecutor(_REQUESTS, "streamscale-move") as pool:
            for move, files, order in (drop, old, (2, 1, 0)), (bring, names, (0, 1, 2)):
                for now in order:
                    list(pool.map(move, [name for name in files if stage(name) == now]))
        remove(place, [_REPLACING])
        storage.prune(place, keep_top=True)
        storage.sync_folder(place)
