"""A lake of array files. A Zarr store counts as one file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import groupby
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128

from streamscale.base.shapes import Dimensions, Tile
from streamscale.base.storage import Location
from streamscale.errors import DataError, SourceError
from streamscale.io.arrays.formats import contents
from streamscale.io.arrays.layout import Choice, Layout, Window
from streamscale.io.arrays.variables import fetched
from streamscale.io.lake.files import Entry, File, Footer, Identity, Span, bundled, fingerprint
from streamscale.io.lake.lake import Lake, LakePiece
from streamscale.io.lake.listing import ZARR_METADATA, identities_in
from streamscale.io.source import Piece, Source

_SAMPLES, _SAMPLE_BYTES, _HASHED_BYTES = 32, 1 << 12, 1 << 23


class _Details(NamedTuple):
    """What a footer keeps of an array file. `grids` has what all the files must share.

    `identity` takes the place of the path's own, where that would miss a change. `watched` is then
    the one file that is checked during a job, since to list a store each time would cost too much.
    """

    layout: Layout
    grids: dict[str, dict[str, object]]
    identity: Identity | None
    watched: tuple[Location, Identity] | None


@dataclass(frozen=True)
class Arrays:
    """The reader of array files. Each has one row group, which `ArraySpan` cuts between chunks."""

    choice: Choice

    def inspect(self, entry: Entry) -> Footer:
        place, identity, watched = entry.location, None, None
        sizes = {place: entry.size}
        if entry.format == "zarr":
            found = identities_in(place)
            sizes = {place / name: identity.size for name, identity in found.items()}
            is_known = all(identity.revision for identity in found.values())
            revision = fingerprint(repr(found).encode()) if is_known else None
            identity = Identity(sum(sizes.values()), revision)
            watched = next((place / name, found[name]) for name in ZARR_METADATA if name in found)
        layout = Layout(contents(place, entry.format)[0], self.choice, place)
        keys = dict.fromkeys(column.key for column in layout.columns.values())
        if any(layout.variables[key].is_elsewhere for key in keys):
            identity, watched = Identity(entry.size, None), (place, Identity.of(place))
        details = _Details(layout, {key: _grid(layout, key) for key in keys}, identity, watched)
        # Files that are mostly one fixed grid differ at least in their first label, such as a time.
        first, labels = None, layout.variables.get(str(layout.row_dim))
        if labels is not None and len(labels.shape) == 1:
            first = labels.values[(slice(1),)].tolist(), str(labels.attrs.get("units"))
        mark = _fingerprint(sizes, ((self.choice.group or "").strip("/"), first))
        reading = layout.row_dim, self.choice.rows
        return Footer(layout.schema, (layout.rows,), mark, reading=reading, details=details)

    def read(
        self, entry: Entry, footer: Footer, groups: range, wanted: pa.Schema, rows: int
    ) -> Iterator[pa.Table]:
        layout = footer.details.layout
        blocks = layout.blocks(Window(0, layout.rows), wanted.names, rows)
        return (layout.read(block, wanted.names) for block in blocks)


class ArrayFile(File):
    """An array file, whose spans may start at any chunk."""

    @property
    def layout(self) -> Layout:
        layout: Layout = self.footer.details.layout
        return layout

    def spans(self, rows: int) -> Iterator[Span]:
        whole = self.span(Window(0, self.rows))
        return iter([whole]) if self.rows <= rows else whole.cut(rows)

    def span(self, window: Window) -> "ArraySpan":
        return ArraySpan(self, range(1), window.start, window.stop - window.start, window.tile)

    def own(self, columns: Sequence[str]) -> list[str]:
        return [name for name in columns if name in self.layout.columns]

    def check_unchanged(self) -> None:
        if (watched := self.footer.details.watched) is None:
            return super().check_unchanged()
        with (place := self.entry.location).reporting(SourceError, "read"):
            now = Identity.now(watched[0])
        if now[:2] != watched[1][:2] and not now.differs_only_in_status(watched[1]):
            raise SourceError(
                f"{place} changed while the job was running. Run it again once nothing is writing "
                "to the source."
            )
        return None


@dataclass(frozen=True, eq=False)
class ArraySpan(Span):
    """Consecutive rows of an array file, or a tile of them."""

    file: ArrayFile
    tile: Tile | None = None

    @property
    def window(self) -> Window:
        return Window(self.start, self.start + self.rows, self.tile)

    def cut(self, rows: int) -> Iterator[Span]:
        layout = self.file.layout
        return map(self.file.span, layout.cut(self.window, list(layout.columns), rows))

    def stored_tables(self, wanted: pa.Schema, rows: int) -> Iterator[pa.Table]:
        layout, names = self.file.layout, wanted.names
        return (layout.read(block, names) for block in layout.blocks(self.window, names, rows))


class ArrayPiece(LakePiece):
    """A piece whose array columns take the shape of its tile, as its weights take theirs."""

    def cut(self, rows: int) -> Iterator[LakePiece]:
        return (ArrayPiece(piece.spans, piece.schema) for piece in super().cut(rows))

    def schema_of(self, columns: Sequence[str]) -> pa.Schema:
        span: Any = self.spans[0]
        read = span.file.layout.schema_of(span.file.own(columns), span.tile)
        return pa.schema(
            x.with_type(_shaped(x.type, read.field(x.name).type)) if x.name in read.names else x
            for x in super().schema_of(columns)
        )


class ArrayLake(Lake):
    """Array files that are read as one table."""

    files: Sequence[ArrayFile]
    holds_arrays = has_tiles = True

    @classmethod
    def checked(cls, files: list[File]) -> list[File]:
        """Refuse files whose cells differ in shape or coordinates, since positions would too."""
        firsts: dict[str, File] = {}
        for file in files:
            for key, grid in file.footer.details.grids.items():
                first = firsts.setdefault(key, file)
                known = first.footer.details.grids[key]
                if what := next((x for x in {**known, **grid} if known.get(x) != grid.get(x)), ""):
                    shown = f": {known[what]} and {grid[what]}" if "coordinates" not in what else ""
                    raise DataError(
                        f"{repr(key) if key else 'The array'} differs between "
                        f"{first.entry.location} and {file.entry.location} in its {what}{shown}. "
                        "Make them alike, or leave one out with a glob."
                    )
        files[0].footer.details.layout.warn_of_left_out(files[0].entry.location)
        members = ({x.name: getattr(file, x.name) for x in fields(file)} for file in files)
        made = (ArrayFile(**own) for own in members)
        return [replace(x, identity=x.footer.details.identity or x.identity) for x in made]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.coordinates = frozenset().union(*(file.layout.coordinates for file in self.files))

    def pieces(self, columns: Sequence[str], rows: int) -> Iterator[Piece]:
        return (piece for piece, _ in self._cut(columns, rows, tiled=False))

    def tiles(self, columns: Sequence[str], rows: int) -> Iterator[tuple[Piece, Tile | None]]:
        return self._cut(columns, rows, tiled=True)

    def piece_of(self, spans: Sequence[Span]) -> ArrayPiece:
        return ArrayPiece(tuple(spans), self.unified)

    def dimensions(self, column: str) -> Dimensions | None:
        file = next((file for file in self.files if file.stores(column)), None)
        if file is None:
            return None
        with file.entry.location.reporting(SourceError, "read"):
            return file.layout.dimensions(column)

    def keeping_codes(self, *_: Any, **__: Any) -> Self:
        return self

    def reading_bytes(self, columns: Sequence[str], rows: int, piece_rows: int = 0) -> int:
        blocks = (file.layout.block_bytes(file.own(columns)) for file in self.files[:1])
        return max([Source.reading_bytes(self, columns, rows, piece_rows), *blocks])

    def _cut(
        self, columns: Sequence[str], rows: int, *, tiled: bool
    ) -> Iterator[tuple[Piece, Tile | None]]:
        spans = (
            file.span(window)
            for file in self.files
            for window in file.layout.windows(file.own(columns), rows, tiled=tiled)
        )
        for tile, alike in groupby(spans, lambda span: span.tile):
            yield from ((self.piece_of(some), tile) for some in bundled(alike, rows))


def _shaped(leaves: pa.DataType, like: pa.DataType) -> pa.DataType:
    """Return the elements of one type in the shape of another."""
    if pa.types.is_fixed_size_list(like):
        return pa.list_(_shaped(leaves, like.value_type), like.list_size)
    return _shaped(leaves.value_type, like) if pa.types.is_fixed_size_list(leaves) else leaves


def _grid(layout: Layout, key: str) -> dict[str, object]:
    dims = layout.cell_dims(key)
    grid: dict[str, object] = {"shape after the rows": layout.cell_shape(key)}
    grid["dimensions"] = tuple(dim for dim in (layout.row_dim, *dims) if dim in layout.given_dims)
    for dim in dims:
        if (labels := layout.coordinate(key, dim)) is not None:
            plain = labels.astype(float) if labels.dtype.kind in "iuf" else labels.astype(str)
            grid[f"coordinates of {dim!r}"] = fingerprint(plain.tobytes())
    return grid


def _fingerprint(sizes: dict[Location, int], described: object) -> str:
    """Hash stretches from all over the bytes of a file, or of the files of a store.

    The ends alone would not do, since many grids are blank there. If most of the stretches are
    alike, they cannot tell two files apart either, so all the bytes are hashed.
    """
    files, ends = list(sizes), np.cumsum(list(sizes.values()))
    total, digest = int(ends[-1]), xxh3_128(repr((described, list(sizes.values()))).encode())
    samples = set()
    for start in range(0, total, total // _SAMPLES) if total > _SAMPLES * _SAMPLE_BYTES else ():
        number = int(np.searchsorted(ends, start, "right"))
        file, left = files[number], int(ends[number]) - start
        samples.add(sample := bytes(fetched(file, sizes[file] - left, min(left, _SAMPLE_BYTES))))
        digest.update(sample)
    for file, size in sizes.items() if 2 * len(samples) <= _SAMPLES else ():
        for start in range(0, size, _HASHED_BYTES):
            digest.update(fetched(file, start, min(size - start, _HASHED_BYTES)))
    return digest.hexdigest()
