"""The reader of CSV files: it finds a file's header, and parses the values of its blocks."""

import codecs
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import call
from typing import IO, Any

import polars as pl
import pyarrow as pa

from streamscale.errors import DataError, first_line
from streamscale.io.csv import CsvOptions
from streamscale.io.csv.blocks import CsvFile, utf8
from streamscale.io.csv.cells import parse
from streamscale.io.csv.inference import Block, CsvDetails
from streamscale.io.csv.layout import find_layout
from streamscale.io.lake.files import Entry, Footer, fingerprint_of_ends
from streamscale.io.source import check_distinct
from streamscale.runtime.tuning import TUNING

_LINES_INSPECTED = 200


@dataclass(frozen=True)
class Csv:
    """The reader of the CSV format. Each block of a plain UTF-8 file counts as a row group."""

    options: CsvOptions

    def inspect(self, entry: Entry) -> Footer:
        """Read the header. Rows and types are left to `infer_types`, which sees all the files."""
        is_utf8 = codecs.lookup(self.options.encoding).name.startswith("utf-8")
        file = CsvFile(entry, "utf-8" if is_utf8 else self.options.encoding)
        skipped = self.options.skip_rows or 0
        with file.open() as text:
            lines = iter(lambda: text.readline(TUNING.longest_csv_line), "")
            head = list(islice(lines, skipped + _LINES_INSPECTED))
        if any("\0" in line for line in head[skipped:]):
            raise file.not_text()
        layout = find_layout(
            [line.removeprefix("\ufeff") for line in head[skipped:]], self.options, entry.location
        )
        # pandas and R save row labels first, with no name. They get the one they have in Parquet.
        names = [name or f"column_{number}" for number, name in enumerate(layout.names, 1)]
        names[0] = layout.names[0] or "__index_level_0__"
        check_distinct(names, entry.location)
        byte_order_mark = "\ufeff" if head[0].startswith("\ufeff") else ""
        above = "".join(head[: layout.skipped]) or byte_order_mark
        is_plain = is_utf8 and not any(line[-1] == "\r" for line in head)
        encoding, start = (None, len(above.encode())) if is_plain else (file.encoding, len(above))
        file = CsvFile(entry, encoding, layout.dialect, tuple(names), start)
        details = CsvDetails(file, frozenset(names) - set(layout.names))
        return Footer(pa.schema([]), (), fingerprint_of_ends(entry), details=details)

    def read(
        self, entry: Entry, footer: Footer, groups: range, wanted: pa.Schema, rows: int
    ) -> Iterator[pa.Table]:
        details: CsvDetails = footer.details
        file = details.file
        blocks = details.blocks[groups.start : groups.stop] if file.is_seekable else details.blocks
        with file.open(blocks[0].start) as stream:
            tasks = [partial(self._table, details, stream, block, wanted.names) for block in blocks]
            total = sum(block.rows for block in blocks)
            yield from (
                _prefetched(tasks, rows * len(blocks) // total)
                if total > rows
                else map(call, tasks)
            )

    def _table(
        self, details: CsvDetails, stream: IO[Any], block: Block, names: list[str]
    ) -> pa.Table:
        columns = _columns(details, utf8(stream.read(block.size)), names, block)
        parsed = {}
        for name, cells in zip(names, columns, strict=True):
            dtype, comma = details.types[name], details.commas[name]
            try:
                parsed[name] = parse(cells, dtype, comma, details.options.nulls_in(name))
            except pl.exceptions.PolarsError as error:
                raise DataError(
                    f"Column {name!r} of {details.file.entry.location} is not all {dtype}: "
                    f"{first_line(error)}."
                ) from error
        return pl.DataFrame(parsed).rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())


def _prefetched(tasks: list[partial[pa.Table]], count: int) -> Iterator[pa.Table]:
    """Parse `count` blocks in advance, while the caller encodes a batch on its one thread.

    On two cores, this saves 18% of the wall time of writing one large file.
    """
    with ThreadPoolExecutor(1) as pool:
        waiting = deque(map(pool.submit, tasks[:count]))
        for task in tasks[count:]:
            waiting.append(pool.submit(task))
            yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def _columns(details: CsvDetails, text: bytes, names: list[str], block: Block) -> list[pl.Series]:
    """Return some columns of a block, as numbers where they parse as such and else as text.

    Parsing a regular block whole saves 57% of the processor time of a fit, even without C.
    """
    file = details.file
    if not block.is_regular:
        cells = file.cells(text)
        return [cells.to_series(file.names.index(name)) for name in names]
    texts: dict[str, pl.DataType] = dict.fromkeys(names, pl.String())
    plain = [name for name in names if details.types[name] in (pl.Int64, pl.Float64)]
    with suppress(pl.exceptions.PolarsError):  # It fails if a cell says NA, for example.
        numbers = {name: details.types[name] for name in plain if not details.commas[name]}
        return file.typed(text, block.rows, texts | numbers)
    return file.typed(text, block.rows, texts)
