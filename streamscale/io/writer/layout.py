"""Which rows go to which output file."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import count
from typing import Self
from uuid import uuid4

import polars as pl
import pyarrow as pa

from streamscale.base.arrow import empty_table
from streamscale.errors import DataError, WriteError, listing
from streamscale.io.lake import hive
from streamscale.io.lake.files import File
from streamscale.io.lake.listing import stem
from streamscale.io.projection import Projection
from streamscale.io.source import HeldPiece, Piece, Source
from streamscale.io.spark.types import zoned
from streamscale.io.writer.resume import outline
from streamscale.io.writer.sink import Part
from streamscale.runtime.tuning import TUNING, even_size

_LONGEST_STEM = 200  # In bytes. File systems allow a name of 255, ending included.


@dataclass(frozen=True, eq=False)
class Assignment:
    """One task: a piece that becomes one part or, with `part_rows`, parts of that length."""

    piece: Piece
    parts: tuple[Part, ...]
    part_rows: int | None = None

    def without(self, done: Collection[str]) -> Self:
        return replace(self, parts=tuple(part for part in self.parts if part.name not in done))


class Layout:
    """The names, schema and rows of a folder's parts. They mirror the source's files, if any."""

    def __init__(self, source: Source, projection: Projection) -> None:
        self.source, self.projection = source, projection
        self.cells = projection.cells(source)
        batch_rows = min(TUNING.batch_rows, TUNING.batch_cells // self.cells)
        self.batch_rows = max(batch_rows, TUNING.fewest_rows)
        self.held_rows = max(TUNING.held_cells // self.cells, TUNING.fewest_rows)
        if max(len(projection.reads), len(projection.schema)) > TUNING.many_columns:
            self.batch_rows = self.held_rows
        self._stored_cells = self.cells - source.hidden_cells(projection.reads)
        self._keys = [hive.parse(file.entry.name) for file in source.files]
        self._is_table = source.table is not None
        self.folder_keys = self._keys_in_folders(source.files)
        self.schema = self._file_schema()
        # This comes after the sizes are settled, so that no file's name depends on it.
        self.source = source.keeping_codes(projection.looked_up, "looked up")
        self._planned = self._of_lake(self.source) if self.source.has_files else []

    @property
    def parts(self) -> list[Part]:
        """The parts that are known before any reading: all of a lake's, and none of a stream's."""
        return [part for assignment in self._planned for part in assignment.parts]

    def assignments(self) -> Iterator[Assignment]:
        return iter(self._planned) if self._planned else self._of_stream()

    def task_bytes(self) -> int:
        """Estimate a task's memory: what it reads, and a batch as it is transformed and encoded."""
        source = self.source
        rows = min(self.batch_rows, source.rows or self.batch_rows)
        total = source.reading_bytes(self.projection.reads, rows)
        # A stream's parts wait in memory, and so do those of a row group that is cut into several.
        if not self.parts or any(part.number for part in self.parts):
            total += 16 * self.cells * min(self.held_rows, source.rows or self.held_rows)
        return total + self.projection.working_bytes(source, rows)

    def _keys_in_folders(self, files: Sequence[File]) -> list[str]:
        # Readers refuse folders of uneven depth, so a key that some lack moves into the files.
        first = self._keys[0] if files else {}
        shared = [key for key in first if all(key in keys for keys in self._keys)]
        # A table's log gives the keys, and its folders may say something else.
        return [key for key in shared if not self._is_table or self._reads_back(key, files)]

    def _reads_back(self, key: str, files: Sequence[File]) -> bool:
        """Return whether readers would take from the folders' names what the table's log says."""
        if key not in self.source.partition_keys:
            return False
        logged = pl.Series([file.keys[key] for file in files], dtype=self.source.schema[key])
        return hive.spells([keys[key] for keys in self._keys], logged)

    def _file_schema(self) -> pa.Schema:
        """Return the schema without partition keys, which all readers take from folder names."""
        made = {column.name for column in self.projection.forward.outputs}
        if clashes := [key for key in self.folder_keys if key in made]:
            raise DataError(
                f"The output {listing(clashes)} would be hidden by the partition folders of that "
                "name. Use OneHot, drop the column from the scaler, or write from "
                "polars.scan_parquet(source) for no folders."
            )
        fields = [field for field in self.projection.schema if field.name not in self.folder_keys]
        if not fields:
            raise DataError(
                "Only partition keys are left to write. Keep at least one other column."
            )
        return pa.schema(map(zoned, fields))

    def _of_lake(self, lake: Source) -> list[Assignment]:
        names = [file.entry.name for file in lake.files]
        stems = list(map(self._stem, names, self._keys))
        repeats = Counter(stems)
        schema = sha256(self.schema.serialize().to_pybytes()).hexdigest()[:16]
        planned: list[Assignment] = []
        choices = self._choices(lake)
        for file, name, bare, choice in zip(lake.files, names, stems, choices, strict=True):
            # Files that differ only in their ending, as a.parquet and a.arrow do, keep it.
            ending = name.removeprefix(stem(name)) if repeats[bare] > 1 else ""
            planned += self._of_file(file, bare + ending, schema + choice, lake)
        outputs = Counter(part.name for assignment in planned for part in assignment.parts)
        if clashes := [name for name, times in outputs.items() if times > 1]:
            raise WriteError(
                f"Two input files would both be written to {listing(clashes)}. Rename one."
            )
        return planned

    def _choices(self, lake: Source) -> list[str]:
        """Return what decides each file's rows, besides the filter's text in the token."""
        where = self.projection.where
        if where is None or where.is_steady or not lake.files:
            return [""] * len(lake.files)
        job = uuid4().hex if where.is_opaque else ""
        remainders = where.remainders(lake.fixed_keys(lake.files))
        return [f" {left}" if isinstance(left, bool) else f" {left}{job}" for left in remainders]

    def _stem(self, name: str, keys: dict[str, str | None]) -> str:
        """Return an input's output path, with no ending.

        It keeps the input's folders, but `key=value` becomes `key-value` if it is no folder key. A
        table's other folders go into the file's name, since Spark would not look in them.
        """
        *folders, file = stem(name).split("/")
        if list(keys) != self.folder_keys or self._is_table:
            given = {hive.key_of(folder): folder for folder in folders}
            others = [folder for folder in folders if hive.key_of(folder) not in self.folder_keys]
            plain = [folder.replace("=", "-").lstrip("_") or "-" for folder in others]
            if self._is_table and plain:
                plain, file = [], _joined(plain, file)
            folders = [given[key] for key in self.folder_keys] + plain
        return "/".join([*folders, file.lstrip("._") or "part"])

    def _of_file(self, file: File, name: str, form: str, lake: Source) -> Iterator[Assignment]:
        """Yield a file's assignments. `form` identifies the schema and the choice of rows."""
        most = TUNING.file_cells // self._stored_cells or 1
        origin = f"{outline(file)} {form}"
        if lake.table is not None:  # The same file gives other values once columns swap names.
            origin += f" {file.footer.reading}"
        if file.rows <= most:
            [span] = file.spans(max(file.rows, 1))
            part = Part(
                f"{name}.parquet", file.entry.name, origin + lake.past_mark([span]), file=file
            )
            yield Assignment(lake.piece_of([span]), (part,))
            return
        names = (f"{name}.{number:05d}.parquet" for number in count())
        for span in file.spans(most // 2):
            size = even_size(span.rows, self.held_rows) if span.rows > most else None
            numbers = range(1 if size is None else -(-span.rows // size))
            version = f"{origin} {span.start} {size}{lake.past_mark([span])}"
            parts = tuple(
                Part(next(names), file.entry.name, version, n, file, span.start == n == 0)
                for n in numbers
            )
            yield Assignment(lake.piece_of([span]), parts, size)

    def _of_stream(self) -> Iterator[Assignment]:
        reads, number = self.projection.reads, -1
        for number, piece in enumerate(self.source.pieces(reads, self.held_rows)):
            yield Assignment(piece, (Part(f"part-{number:06d}.parquet"),))
            del piece
        if number < 0:  # An empty lake still has a schema.
            nothing = HeldPiece(empty_table(self.source.arrow_schema))
            yield Assignment(nothing, (Part("part-000000.parquet"),))


class TableLayout(Layout):
    """The layout of a table. Its log holds the keys, so names need not, and parts keep them all."""

    def _keys_in_folders(self, files: Sequence[File]) -> list[str]:
        return []

    def _stem(self, name: str, keys: dict[str, str | None]) -> str:
        return sha256(name.encode(errors="surrogateescape")).hexdigest()[:16]


def _joined(folders: list[str], file: str) -> str:
    name = "-".join([*folders, file])
    return name if len(name.encode()) <= _LONGEST_STEM else sha256(name.encode()).hexdigest()[:32]
