"""A cache's entries: their keys, their bytes, and the folder that holds them.

The keys take in all that a result depends on. Each file appears whole or not at all, so fits can
share a folder without a lock.
"""

import io
import json
import re
import time
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from math import prod
from typing import IO, Any

import numpy as np
import polars as pl

from streamscale.base import options
from streamscale.base.hashing import content_hash
from streamscale.base.shapes import Tile
from streamscale.base.storage import UNFINISHED, Location, PathLike, StorageOptions
from streamscale.errors import UsageError, WriteError
from streamscale.fitting.scan.sizing import ColumnGroup
from streamscale.graph import Graph
from streamscale.io.lake.files import bundled, time_in
from streamscale.io.reading import Reading
from streamscale.io.source import FilePiece, Piece, Source
from streamscale.runtime.tuning import TUNING, even_size
from streamscale.saved import files
from streamscale.saved.decoding import Decoder
from streamscale.saved.encoding import RECORDS, Encoder
from streamscale.stats.distinct import LeastHashes
from streamscale.stats.quantiles import BracketCounts, Distances, Windows
from streamscale.stats.rhythm import Rhythm
from streamscale.stats.specimen import RowSample
from streamscale.stats.statistic import Statistic
from streamscale.stats.weights import Weights

Tiles = Sequence[tuple[Piece, Tile | None]]

_HEADER = {"format": "streamscale cache", "version": 1}
_NUMBERS = "numbers"

_ENTRY = re.compile(r"([0-9a-f]{32})-([0-9a-f]{32})\.entry")
_USE = re.compile(r"[0-9a-f]{32}\.used")
_LEFT_OVER = re.compile(rf"\.[0-9a-f]{{32}}{re.escape(UNFINISHED)}")
_DAY = 86_400

# A file that is not ours may make the decoders raise anything.
_DAMAGE = (Exception, pl.exceptions.PanicException)


def cached_pieces(lake: Source) -> Iterator[FilePiece]:
    """Yield what gets an entry: a file, some rows of a long one, or a partition's small files.

    No piece depends on what the rest of the lake holds.
    """
    files = (file for file in lake.files if file.rows)
    for _, together in groupby(files, lambda file: file.keys or file.number):
        spans = (span for file in together for span in file.spans(TUNING.bulk_rows))
        yield from map(lake.piece_of, bundled(spans, TUNING.piece_rows))


def row_keys(reading: Reading, lake: Source, cut: Sequence[FilePiece]) -> list[str | None]:
    """Return a key for the selected rows of each piece, or None if a change would not show."""
    left: Sequence[object] = [True] * len(cut)
    types = {} if reading.weight is None else {reading.weight: lake.schema[reading.weight]}
    columns: list[str] = []
    if (where := reading.where) is not None:
        left = where.remainders(lake.fixed_keys([piece.spans[0].file for piece in cut]))
        columns = [name for name in where.columns(lake.schema) if name not in lake.partition_keys]
    filtered = {name: lake.schema[name] for name in sorted(columns)}
    return [
        content_hash(
            ([(span.file.signature, span.start, span.rows) for span in piece.spans], types)
            + (() if remainder is True else (remainder, filtered))
            + ((past,) if (past := lake.past_mark(piece.spans)) else ()),
            is_strict=True,
        )
        if all(span.file.identity.revision for span in piece.spans)
        else None
        for piece, remainder in zip(cut, left, strict=True)
    ]


def tiles_of(lake: Source, cut: Sequence[FilePiece], group: ColumnGroup) -> Iterator[Tiles]:
    """Yield the tiles in which each piece is read, or none if it is read in whole cells."""
    by_file: dict[int, list[tuple[Piece, Tile | None]]] = {}
    for part, tile in group.pieces(lake) if group.tile_values else ():
        if tile is not None:  # Neighbouring tiles differ, so this part lies in one file.
            by_file.setdefault(part.spans[0].file.number, []).append((part, tile))
    for piece in cut:
        own = [by_file.get(x.file.number, []) if x.rows == x.file.rows else [] for x in piece.spans]
        yield [tile for tiles in own for tile in tiles] if all(own) else []


def piece_key(rows: str, piece: FilePiece, group: ColumnGroup, tiles: Tiles = ()) -> str:
    """Return a piece's key, with its cuts into batches, which decide the last bit of a sum."""
    if tiles:
        return content_hash((rows, [(p.rows, group.rows_of(tile), tile) for p, tile in tiles]))
    cuts = [(p.rows, even_size(p.rows, group.batch_rows)) for p in piece.cut(group.piece_rows)]
    is_pooled = group.pooled > 1 and any(whole > batch for whole, batch in cuts)
    return content_hash((rows, cuts, group.pooled) if is_pooled else (rows, cuts))


def statistic_keys(statistics: Sequence[Statistic], probe: Graph, lake: Source) -> list[str]:
    """Return a key for each statistic, which takes in the operations that make its columns."""
    inputs = {}
    for reads in dict.fromkeys(statistic.reads for statistic in statistics):
        graph = probe.upstream(reads)
        names = [*(column.name for column in reads if column.is_raw), *graph.inputs]
        types = [lake.schema[name] for name in names]
        inputs[reads] = content_hash((graph.nodes, types), is_strict=True)
    return [content_hash((s.cache_key, inputs[s.reads]), is_strict=True) for s in statistics]


@dataclass(frozen=True, eq=False)
class CacheEntry:
    """The results for one cached piece, by the keys of their statistics.

    `portion` is the piece's key. `taken` counts the rows that passed the filter in each file.
    """

    portion: str
    rows: int
    taken: tuple[int, ...]
    weights: Weights | None
    answers: dict[str, object]


_RECORDS = RECORDS | {
    "CacheEntry": CacheEntry,
    "CloseUp": BracketCounts,
    "Windows": Windows,
    "Distances": Distances,
    "Specimen": RowSample,
    "Rhythm": Rhythm,
    "LeastHashes": LeastHashes,
}


class _RawEncoder(Encoder):
    """An encoder that lays arrays end to end, as they lie in memory.

    A fit reads hundreds of entries, and this saves 63% of the time of decoding one from Parquet.
    """

    def __init__(self) -> None:
        super().__init__(_RECORDS)
        self.numbers = bytearray()

    def _array(self, array: np.ndarray) -> dict[str, Any]:
        kind, start = array.dtype.kind, len(self.numbers)
        self.numbers += array.astype(f"<{kind}8", copy=False).tobytes()
        return {"raw": [kind, start, *array.shape]}


class _RawDecoder(Decoder):
    @cached_property
    def _numbers(self) -> bytes:
        return self._read(_NUMBERS)

    def _bulk(self, encoded: dict[str, Any]) -> Any:
        match encoded:
            case {"raw": ["i" | "f" as kind, int(start), *shape]}:
                return np.frombuffer(self._numbers, f"<{kind}8", prod(shape), start).reshape(shape)
        return super()._bulk(encoded)


def packed(entry: CacheEntry) -> bytes:
    encoder = _RawEncoder()
    content = {"keys": list(entry.answers), "entry": encoder.encode(entry)} | encoder.finish()
    members = encoder.members | {_NUMBERS: bytes(encoder.numbers)}
    return files.packed(json.dumps(_HEADER | content).encode(), members)


def unpacked(content: bytes) -> CacheEntry:
    with zipfile.ZipFile(io.BytesIO(content)) as members:
        manifest = _manifest(members)
        decoder = _RawDecoder(manifest, _RECORDS, lambda name: files.member(members, name))
        entry: CacheEntry = decoder.decode(manifest["entry"], CacheEntry)
    return entry


def keys_in(file: IO[bytes]) -> frozenset[str]:
    with zipfile.ZipFile(file) as members:
        return frozenset(_manifest(members)["keys"])


class DamagedEntryError(Exception):
    pass


def entry_name(key: str, contents: str) -> str:
    return f"{key}-{contents}.entry"


@dataclass(frozen=True)
class CacheFolder:
    place: Location

    def index(self) -> dict[str, list[str]]:
        """Return, for each piece's key, the hashes of the sets of statistics that it has stored."""
        index: dict[str, list[str]] = {}
        for match in filter(None, map(_ENTRY.fullmatch, sorted(self._listing(detail=False)))):
            index.setdefault(match[1], []).append(match[2])
        return index

    def keys_in(self, name: str) -> frozenset[str]:
        """Return an entry's keys, or none if it is damaged or has just been pruned."""
        with suppress(*_DAMAGE), (self.place / name).open() as file:
            return keys_in(file)
        return frozenset()

    def read(self, key: str, contents: str) -> CacheEntry | None:
        file = self.place / entry_name(key, contents)
        try:
            entry = unpacked(file.fs.cat_file(file.path))
        except FileNotFoundError:
            return None
        except MemoryError:
            raise
        except _DAMAGE as error:
            raise DamagedEntryError from error
        is_as_named = content_hash(sorted(entry.answers)) == contents or not entry.rows
        if entry.portion != key or not is_as_named:
            raise DamagedEntryError
        return entry

    def write(self, entry: CacheEntry, contents: str) -> None:
        self._put(entry_name(entry.portion, contents), packed(entry))

    def note_use(self, names: Collection[str]) -> Location:
        """Write a list of the entries that a pass wants. An object store cannot touch a file."""
        listed = sorted(names)
        return self._put(f"{content_hash(listed)}.used", json.dumps(listed).encode())

    def prune(self, before: float) -> int:
        files = self._listing(detail=True)
        old = {name for name, info in files.items() if (time_in(info) or before) < before}
        with self.place.reporting(WriteError, "prune"):
            for name in filter(_USE.fullmatch, files.keys() - old):
                with suppress(FileNotFoundError, ValueError, TypeError):
                    old -= set(json.loads(self.place.fs.cat_file((self.place / name).path)))
            ours = [n for n in old if any(p.fullmatch(n) for p in (_ENTRY, _USE, _LEFT_OVER))]
            for name in ours:
                with suppress(FileNotFoundError):
                    self.place.fs.rm_file((self.place / name).path)
        return len(list(filter(_ENTRY.fullmatch, ours)))

    def _listing(self, *, detail: bool) -> dict[str, Any]:
        place = self.place
        with place.reporting(WriteError, "list the cache"), suppress(FileNotFoundError):
            place.fs.invalidate_cache()
            if place.fs.isfile(place.path):
                raise UsageError(f"A cache is a folder, but {place} is a file.")
            found = place.fs.ls(place.path, detail=detail)
            return {place.at(item["name"] if detail else item).name: item for item in found}
        return {}

    def _put(self, name: str, content: bytes) -> Location:
        """Write a file with no sync. What a power cut damages fails its checksum, and is redone."""
        place = self.place / name
        with self.place.reporting(WriteError, "write to the cache"), place.create(syncs=False) as f:
            f.write(content)
        return place


def prune_cache(
    folder: PathLike, days: float = 7, *, storage_options: StorageOptions = None
) -> int:
    """Remove the entries of a cache that no recent fit has used, and return their number.

    Args:
        folder: The cache, as a path or a URL.
        days: How long an unused entry is kept.
        storage_options: Options for fsspec, if the cache is remote.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     prune_cache(folder, days=30)
    0
    """
    if options.number("days", days) < 0:
        raise UsageError(f"days must be at least 0, not {days!r}.")
    place = Location.of(folder, storage_options)
    with place.reporting(WriteError, "prune"):
        if not place.fs.exists(place.path):
            raise UsageError(f"There is no cache at {place}.")
    return CacheFolder(place).prune(time.time() - days * _DAY)


def _manifest(members: zipfile.ZipFile) -> Any:
    manifest = json.loads(files.member(members, files.MANIFEST))
    if any(manifest[name] != value for name, value in _HEADER.items()):
        raise ValueError("its manifest is of another kind")
    return manifest
