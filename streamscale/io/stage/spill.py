"""Tables that wait in a temporary file, to be read again by pile or by row."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import SEEK_END
from tempfile import TemporaryFile, gettempdir
from threading import Lock
from typing import Any, NamedTuple
from weakref import finalize

import numpy as np
import pyarrow as pa

from streamscale.base.arrays import Array, offsets_of
from streamscale.base.arrow import taken
from streamscale.errors import WriteError, first_line


class Page(NamedTuple):
    offset: int
    size: int
    rows: int


class Spill:
    """A temporary file that threads share. It has no name, so even a crash leaves nothing."""

    def __init__(self) -> None:
        with _explaining_disk():
            self._file, self._lock = TemporaryFile(prefix="streamscale-"), Lock()  # noqa: SIM115
        self.close = finalize(self, self._file.close)

    def write(self, table: pa.Table) -> Page:
        with self._lock, _explaining_disk():
            start = self._file.seek(0, SEEK_END)
            with pa.ipc.new_stream(self._file, table.schema) as stream:
                stream.write_table(table)
            self._file.flush()
            return Page(start, self._file.tell() - start, len(table))

    def read(self, pages: Iterable[Page]) -> pa.Table:
        return joined([self._read(page) for page in pages])

    def _read(self, page: Page) -> pa.Table:
        buffer = pa.allocate_buffer(page.size)
        with self._lock:
            self._file.seek(page.offset)
            self._file.readinto(memoryview(buffer))
        return pa.ipc.open_stream(buffer).read_all()


class Piles:
    """Rows in numbered piles. Pile `n` has those whose `column` is from `cuts[n]` to the next."""

    def __init__(self, spill: Spill, column: str, cuts: Array) -> None:
        self.spill, self.column, self.cuts = spill, column, cuts
        self.pages: defaultdict[int, list[Page]] = defaultdict(list)

    def pile_of(self, values: Any) -> Any:
        return np.searchsorted(self.cuts, values, "right") - 1

    def deal(self, table: pa.Table) -> None:
        piles = self.pile_of(table[self.column].to_numpy()).astype(np.uint16)
        if (piles[1:] < piles[:-1]).any():
            table = taken(table, np.argsort(piles, kind="stable"))
        starts = offsets_of(counts := np.bincount(piles))
        for pile in np.flatnonzero(counts).tolist():
            self.pages[pile].append(self.spill.write(table.slice(starts[pile], counts[pile])))


class Sidecar:
    """Consecutive rows on disk, which are found by their numbers. The first is row `start`."""

    def __init__(self, page_rows: int, start: int = 0) -> None:
        self._spill, self._page_rows = Spill(), page_rows
        self._pages: list[Page] = []
        self._starts = [start]

    @property
    def end(self) -> int:
        return self._starts[-1]

    def append(self, table: pa.Table) -> None:
        for start in range(0, len(table), self._page_rows):
            self._pages.append(page := self._spill.write(table.slice(start, self._page_rows)))
            self._starts.append(self.end + page.rows)

    def read(self, rows: range) -> pa.Table:
        first, last = (bisect_right(self._starts, row) - 1 for row in (rows[0], rows[-1]))
        table = self._spill.read(self._pages[first : last + 1])
        return table.slice(rows.start - self._starts[first], len(rows))


@dataclass(frozen=True, eq=False)
class Excerpt:
    """Some rows of a sidecar, which are sliced as a table is. A worker receives them as one."""

    sidecar: Sidecar
    ranges: Sequence[range]

    def __len__(self) -> int:
        return sum(map(len, self.ranges))

    def slice(self, start: int, length: int) -> pa.Table:
        tables = []
        for rows in self.ranges:
            if own := rows[max(start, 0) : max(start + length, 0)]:
                tables.append(self.sidecar.read(own))
            start -= len(rows)
        return joined(tables)

    def __reduce__(self) -> tuple[Any, ...]:
        sink = pa.BufferOutputStream()
        if len(self):
            table, options = self.slice(0, len(self)), pa.ipc.IpcWriteOptions(compression="lz4")
            with pa.ipc.new_stream(sink, table.schema, options=options) as stream:
                stream.write_table(table)
        return _unpacked, (sink.getvalue(),)


def _unpacked(content: pa.Buffer) -> pa.Table:
    return pa.ipc.open_stream(content).read_all() if content.size else pa.table({})


def joined(tables: Sequence[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive")


@contextmanager
def _explaining_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(
            f"Cannot keep the columns of windows and lags in {gettempdir()}: {first_line(error)}. "
            "Free some space there, or set TMPDIR to a larger disk."
        ) from error
