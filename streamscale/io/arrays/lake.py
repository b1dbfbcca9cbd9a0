"""A lake of array files. A Zarr store counts as one file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import groupby
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from streamscale.base.shapes import Dimensions, Tile
from streamscale.errors import DataError, SourceError, listing, warn
from streamscale.io.arrays.formats import contents
from streamscale.io.arrays.layout import Choice, Layout, Window
from streamscale.io.arrays.variables import fetched
from streamscale.io.lake.files import Entry, File, Footer, Identity, Span, bundled, fingerprint
from streamscale.io.lake.lake import Lake, LakePiece
from streamscale.io.lake.listing import ZARR_METADATA, identities_in
from streamscale.io.source import Piece, Source

_SAMPLES, _SAMPLE_BYTES = 32, 1 << 12


class _Details(NamedTuple):
    """`grids` has what files must share. `watched` is the file that shows a change to a store."""

    layout: Layout
    grids: dict[str, dict[str, object]]
    store: Identity | None
    watched: tuple[str, Identity] | None


@dataclass(frozen=True)
class Arrays:
    """The reader of array files. Each has one row group, which `ArraySpan` cuts between chunks."""

    choice: Choice

    def inspect(self, entry: Entry) -> Footer:
        place, store, watched, sizes = entry.location, None, None, {"": entry.size}
        if entry.format == "zarr":
            found = identities_in(place)
            sizes = {name: identity.size for name, identity in found.items()}
            is_known = all(identity.revision for identity in found.values())
            revision = fingerprint(repr(found).encode()) if is_known else None
            store = Identity(sum(sizes.values()), revision)
            watched = next((name, found[name]) for name in ZARR_METADATA if name in found)
        layout = Layout(contents(place, entry.format)[0], self.choice, place)
        keys = dict.fromkeys(column.key for column in layout.columns.values())
        details = _Details(layout, {key: _grid(layout, key) for key in keys}, store, watched)
        reading = layout.row_dim, self.choice.rows, self.choice.group
        # Another group of the same file holds other rows.
        mark = fingerprint(_sampled(entry, sizes), (self.choice.group or "").strip("/").encode())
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
        """To list a store for each piece would cost too much, so only its metadata is watched."""
        if (watched := self.footer.details.watched) is None:
            return super().check_unchanged()
        with (place := self.entry.location).reporting(SourceError, "read"):
            now = Identity.now(place / watched[0])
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
        warn_of_left_out(files[0].footer.details.layout, files[0].entry.location)
        members = ({x.name: getattr(file, x.name) for x in fields(file)} for file in files)
        made = (ArrayFile(**own) for own in members)
        return [replace(x, identity=x.footer.details.store or x.identity) for x in made]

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
        return Source.reading_bytes(self, columns, rows, piece_rows)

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


def warn_of_left_out(layout: Layout, origin: object) -> None:
    if layout.left_out:
        warn(
            f"{listing(layout.left_out, most=3)} in {origin} has other rows than the largest "
            "array, and is not read. To read a group, pass ss.arrays(source, group=...)."
        )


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


def _sampled(entry: Entry, sizes: dict[str, int]) -> bytes:
    """Return the sizes of a file or of a store's files, and stretches from all over their bytes.

    The ends alone would not do, since many grids are blank there. If most of the stretches are
    alike, they cannot tell two files apart, so the name does.
    """
    names, ends = list(sizes), np.cumsum(list(sizes.values()))
    total, samples = int(ends[-1]), []
    count = min(-(-total // _SAMPLE_BYTES), _SAMPLES)
    for start in np.linspace(0, max(total - _SAMPLE_BYTES, 0), count).astype(int).tolist():
        number = int(np.searchsorted(ends, start, "right"))
        name, left = names[number], int(ends[number]) - start
        file = entry.location / name if name else entry.location
        samples.append(bytes(fetched(file, sizes[name] - left, min(left, _SAMPLE_BYTES))))
    is_telling = 2 * len(set(samples)) > count
    described = repr((sizes, "" if is_telling else entry.location.name)).encode()
    return b"".join([described, *samples])
