"""One sweep through a source in time order, whatever the order of its rows.

1. Threads read the few columns that a stage takes, and spill them with their rows' numbers.
2. Time is cut into ranges of about equal numbers of rows. A page that spans many ranges is dealt
   out among them. In a log that is in order, or nearly so, none is.
3. A `Past` advances range by range, and so holds only what is within reach.
4. The features go to a `Sidecar` in the source's order, by way of piles if they come in another.

PyArrow sorts only in memory. Polars' sort grows with the log, unless the environment gives the
whole process a budget, so neither does steps 2 and 4.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamscale.base.arrays import Array
from streamscale.base.arrow import filtered, taken, to_polars
from streamscale.errors import UsageError
from streamscale.io.reading import Reading
from streamscale.io.schemas import conform
from streamscale.io.source import Piece, Source, as_arrow
from streamscale.io.stage.features import Features
from streamscale.io.stage.spill import Page, Piles, Sidecar, Spill
from streamscale.past import Past, Pending
from streamscale.runtime.admission import MemoryEstimate, MemoryLimit
from streamscale.runtime.executor import Threads, result_of
from streamscale.runtime.memory import allowed, spelled
from streamscale.runtime.progress import tracking
from streamscale.runtime.tuning import TUNING

_ROW = "row"
_EARLIEST, _LATEST = -(2**63), 2**63 - 1
_SAMPLES = 256  # So many times of a range are kept, to choose the ranges by.
_MOST_PILES = 512  # With more, each page would be tiny. Longer logs get longer ranges.
_WORKING_COPIES = 3  # Of a row's inputs and features, while a `Past` advances.


class _Spilled(NamedTuple):
    """A page of inputs. `sample` has some of its ticks in order, and `wanted` the ends of some."""

    page: Page
    sample: Array
    latest: int
    wanted: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class _Spilling:
    """The job that spills the inputs. A task is a piece and the number of its first row."""

    features: Features
    spill: Spill
    wanted: range
    batch_rows: int
    stride: int
    name = "past"
    fan_in = 64

    def run(self, task: tuple[Piece, int]) -> list[_Spilled]:
        (piece, start), found = task, []
        for frame in piece.frames(self.features.reads, self.batch_rows):
            table = as_arrow(self.features.inputs(frame))
            table = table.append_column(_ROW, pa.array(np.arange(start, start + len(table))))
            start += len(table)
            if (column := table[self.features.ticks]).null_count:
                table = filtered(table, column.is_valid())
            if len(table):
                ticks = table[self.features.ticks].to_numpy()
                own = ticks[_within(table, self.wanted)]
                ends = (int(own.min()), int(own.max())) if len(own) else ()
                sample = np.sort(ticks)[:: self.stride].copy()
                found.append(_Spilled(self.spill.write(table), sample, int(ticks.max()), ends))
        return found

    def merge(self, results: Sequence[list[_Spilled]]) -> list[_Spilled]:
        return list(chain.from_iterable(results))


class Sweep:
    """A sweep through `source`. The work is this process's, even if `reading` has a cluster."""

    def __init__(self, reading: Reading, source: Source, features: Features) -> None:
        if not reading.executor.shares_memory:
            reading = replace(reading, executor=Threads())
        self._reading, self._source, self._features = reading, source, features
        self._limit = MemoryLimit.of(reading.executor.memory, allowed)
        cells = source.row_cells(features.reads) + len(features.outputs) + 1
        self._row_bytes = 8 * _WORKING_COPIES * cells
        usual = min(max(TUNING.swept_cells // cells, TUNING.fewest_rows), TUNING.swept_rows)
        self.rows = min(max(self._limit.room // (4 * self._row_bytes), usual // 16, 1), usual)
        self._limit.check(MemoryEstimate(self._row_bytes * min(self.rows, source.rows or usual)))
        self._stride = max(self.rows // _SAMPLES, 1)
        has_threads = isinstance(reading.executor, Threads) and reading.executor.threads > 1
        self._overlaps = has_threads and self._limit.room >= 8 * self._row_bytes * self.rows

    def sidecar(self, pieces: Iterable[Piece], wanted: range, schema: pa.Schema) -> Sidecar:
        """Return the features of the rows `wanted`, counted from the start of the pieces."""
        past, sidecar = self._features.new_past(), Sidecar(TUNING.sidecar_page_rows, wanted.start)
        step = max(self.rows, -(-len(wanted) // _MOST_PILES))
        with closing(Spill()) as waiting:
            piles = Piles(waiting, _ROW, np.arange(wanted.start, wanted.stop, step))

            def keep(rows: pa.ChunkedArray, first: int, pending: Pending) -> None:
                table = conform(as_arrow(pending().slice(first, len(rows))), schema, "a batch")
                if rows[0].as_py() == sidecar.end == rows[-1].as_py() - len(rows) + 1:
                    sidecar.append(table)
                else:
                    piles.deal(table.append_column(_ROW, rows))

            _call_each(keep, self._swept(past, pieces, wanted), overlaps=self._overlaps)
            for pile, start in enumerate(piles.cuts.tolist()):
                if rest := range(sidecar.end, min(start + step, wanted.stop)):
                    pages = piles.pages[pile]
                    found = _in_place(waiting.read(pages), rest) if pages else _blank(len(rest))
                    sidecar.append(conform(found, schema, "a batch"))
        return sidecar

    def last_past(self, pieces: Iterable[Piece], lateness: int) -> Past:
        """Return the past at the pieces' end, for rows up to `lateness` ticks before the latest."""
        past = self._features.new_past()
        with closing(Spill()) as spill:
            if spilled := self._spilled(spill, pieces, range(0)):
                horizon = max(x.latest for x in spilled) - lateness
                for table, end in self._in_order(past, spill, spilled, horizon, _LATEST):
                    past.add(to_polars(table))
                    past.trim(min(end, horizon))
        return past

    def _swept(
        self, past: Past, pieces: Iterable[Piece], wanted: range
    ) -> Iterator[tuple[pa.ChunkedArray, int, Pending]]:
        """Yield the numbers of some wanted rows, ascending, and their start in some features."""
        with closing(Spill()) as spill:
            spilled = self._spilled(spill, pieces, wanted)
            if not (ends := [tick for x in spilled for tick in x.wanted]):
                return
            self._features.check_first(min(x.sample[0] for x in spilled))
            for table, end in self._in_order(past, spill, spilled, min(ends), max(ends)):
                own = _within(table, wanted)
                if own.stop > own.start:
                    pending = self._features.advancing(past, to_polars(table), end)
                    yield table[_ROW][own], own.start, pending
                else:
                    self._features.add(past, to_polars(table), end)
                del table

    def _spilled(self, spill: Spill, pieces: Iterable[Piece], wanted: range) -> list[_Spilled]:
        def tasks() -> Iterator[tuple[tuple[Piece, int], int]]:
            start = 0
            for piece in pieces:
                assert piece.rows is not None
                yield (piece, start), piece.rows
                start += piece.rows

        source, rows = self._source, max(self.rows // 2, 1)
        estimate = MemoryEstimate.of(
            lambda: source.reading_bytes(self._features.reads, rows) + self._row_bytes * rows
        )
        self._reading.executor.check_room(estimate)
        job = _Spilling(self._features, spill, wanted, rows, self._stride)
        return self._reading.map_reduce(job, tasks(), "Reading times", source.rows, estimate) or []

    def _in_order(
        self, past: Past, spill: Spill, spilled: list[_Spilled], first: int, last: int
    ) -> Iterator[tuple[pa.Table, int]]:
        """Yield the rows that the times `first` to `last` can see, one range after another.

        Each table is in the source's order, and comes with a time before which no later row lies.
        """
        first = max(first - past.reach, _EARLIEST) if past.is_bounded else _EARLIEST
        spilled = [x for x in spilled if x.latest >= first and x.sample[0] <= last]
        piles, name = self._dealt(spill, spilled), self._features.ticks
        starts, pile = piles.cuts.tolist(), 0
        total = sum(x.page.rows for x in spilled)
        with tracking("Windows and lags", total, self._reading.progress) as advance:
            while pile < len(starts):
                # A step costs time for each row that is held, so it should bring as many.
                stop = min(pile + max(len(past) // (2 * self.rows), 1), len(starts))
                pages = dict.fromkeys(x for n in range(pile, stop) for x in piles.pages[n])
                low, high = starts[pile], starts[stop] - 1 if stop < len(starts) else _LATEST
                pile = stop
                if not pages:
                    continue
                table = _between(spill.read(pages), name, max(low, first), min(high, last))
                if len(table):
                    self._check_room(len(past), len(table))
                    advance(len(table))
                    yield _by_row(table), min(high, last - 1) + 1
                del table

    def _dealt(self, spill: Spill, spilled: list[_Spilled]) -> Piles:
        """Return piles by time. A page that lies in just two is listed in both, and not copied."""
        sample = np.sort(np.concatenate([x.sample for x in spilled]))
        step = max(self.rows // self._stride, -(-len(sample) // _MOST_PILES))
        piles = Piles(spill, self._features.ticks, np.unique(sample[::step]))
        wide: list[Page] = []
        for x in spilled:
            first, last = piles.pile_of([x.sample[0], x.latest]).tolist()
            if last - first > 1:
                wide.append(x.page)
            for pile in {first, last} if last - first <= 1 else ():
                piles.pages[pile].append(x.page)
            if wide and (
                x is spilled[-1] or sum(page.rows for page in wide) >= step * self._stride
            ):
                piles.deal(spill.read(wide))
                wide = []
        return piles

    def _check_room(self, held: int, more: int) -> None:
        # The rest of the working space was freed by the last step, and still counts as held.
        if self._limit.is_given and not self._limit.can_have(
            self._row_bytes // _WORKING_COPIES * more
        ):
            raise UsageError(
                f"The windows and lags do not fit in the memory budget of "
                f"{spelled(self._limit.limit)}: {held + more:,} rows are within reach at once. "
                "Shorten the longest window, or give the job more memory."
            )


def _call_each(
    function: Callable[..., None], arguments: Iterable[tuple[Any, ...]], *, overlaps: bool
) -> None:
    """Make the calls in order. If it `overlaps`, each runs while the next one's are made."""
    with ThreadPoolExecutor(1, "streamscale-past") as pool:
        running = None
        for each in arguments:
            if running is not None:
                result_of(running)
            if overlaps:
                running = pool.submit(function, *each)
            else:
                function(*each)
        if running is not None:
            result_of(running)


def _within(table: pa.Table, rows: range) -> slice:
    """Return where some rows are in a table that is in the source's order."""
    return slice(*np.searchsorted(table[_ROW].to_numpy(), [rows.start, rows.stop]).tolist())


def _between(table: pa.Table, column: str, low: int, high: int) -> pa.Table:
    values = table[column].to_numpy()
    is_inside = (low <= values) & (values <= high)
    run = slice(first := is_inside.argmax(), first + np.count_nonzero(is_inside))
    return table[run] if is_inside[run].all() else filtered(table, pa.array(is_inside))


def _by_row(table: pa.Table) -> pa.Table:
    rows = table[_ROW].to_numpy()
    return table if (rows[1:] > rows[:-1]).all() else taken(table, np.argsort(rows))


def _in_place(table: pa.Table, rows: range) -> pa.Table:
    """Return these rows in order. Those that the table lacks have no time, and so are null."""
    places = np.full(len(rows), -1)
    places[table[_ROW].to_numpy() - rows.start] = np.arange(len(table))
    return table.drop_columns(_ROW).take(pa.array(places, mask=places < 0))


def _blank(rows: int) -> pa.Table:
    return pa.table({_ROW: pa.nulls(rows)})
