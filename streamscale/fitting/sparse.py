"""The fit of a sparse matrix, whose cost follows the stored values. See `fitting.packed`."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import polars as pl

from streamscale.backends.eager import Kernels
from streamscale.backends.sparse import apply
from streamscale.base.arrays import Array, owners
from streamscale.base.keys import Slots
from streamscale.base.options import Selection
from streamscale.base.shapes import shape_of
from streamscale.fitting import run
from streamscale.fitting.fitted import Fit, Settings
from streamscale.fitting.scan import Gathered, Gathering, Partial, recounted
from streamscale.graph import Column, Graph
from streamscale.io.reading import Reading
from streamscale.io.sparse import SparseRows, canonical, check_dense_width, check_width
from streamscale.runtime.admission import MemoryEstimate
from streamscale.runtime.tuning import TUNING
from streamscale.stats.batch import BatchValues, Groupings
from streamscale.stats.moments import ExtremaOf, MomentsOf, Tally, TallyOf
from streamscale.stats.positions import ELEMENT
from streamscale.stats.quantiles import BracketCountsOf
from streamscale.stats.statistic import ByKey, Statistic, bare, largest
from streamscale.stats.weights import Recount, Weights
from streamscale.steps.protocol import Step

_ELEMENT = Column(ELEMENT, pl.Int64())
_SUMS = TallyOf, ExtremaOf, MomentsOf
_VALUE_BYTES = 120  # A task's working space for each stored value.


def fit(
    reading: Reading,
    steps: Sequence[Step],
    exclude: Sequence[Selection],
    settings: Settings,
    pack: Callable[[Sequence[Step], str], list[Step] | None],
) -> Fit:
    """Fit a sparse source. `pack` restates the steps for the packed column, if it can."""
    rows = cast(SparseRows, reading.source.sparse)
    name = f"x0..x{rows.width - 1}"
    packed = pack(steps, name)
    if packed and not exclude and can_pack(reading):
        source = copy(reading.source)
        source.schema = pl.Schema({name: pl.Array(rows.dtype, rows.width), **rows.beside})
        return run.fit(replace(reading, source=source), packed, (), settings, None, gather)
    if not all(step.columns for step in steps):
        check_dense_width(rows.width)
    found = run.fit(reading, steps, exclude, settings, None)
    empty = canonical(np.empty((0, len(found.schema))), "csc")
    apply(found.graph, Kernels(), empty, found.schema)  # It refuses a step that fills zeros.
    return found


def can_pack(reading: Reading) -> bool:
    """Return whether the source is sparse, and no filter or weight reads one of its columns."""
    rows = reading.source.sparse
    return rows is not None and not reading.where and reading.weight in (None, *rows.beside)


def gather(reading: Reading, statistics: Sequence[Statistic], probe: Graph, label: str) -> Gathered:
    """Make one pass for a packed fit. What describes the whole matrix describes each column too."""
    rows = cast(SparseRows, reading.source.sparse)
    check_width(rows.width, shape_of(statistics[0].columns[0].dtype))
    of_data = (s for s in statistics if s.columns[0].is_raw and not isinstance(s, BracketCountsOf))
    wanted = largest([*statistics, *(replace(s, per_element=True) for s in of_data)])
    estimate = MemoryEstimate(_VALUE_BYTES * (TUNING.piece_rows + rows.width))
    job = _Gathering(tuple(wanted), probe, [], None, reading.weight, (), estimate)
    job.fan_in = 2
    tasks = ((batch, batch[0].shape[0]) for batch in rows.batches())
    found = reading.map_reduce(job, tasks, label, reading.source.rows, estimate)
    return job.finished(found or Partial())


@dataclass(eq=False)
class _Gathering(Gathering):
    """The job of a packed pass. A column's zeros are one value that weighs as all of them."""

    def run(self, task: Any) -> Partial:
        matrix, given = task
        if self.weight is None and all(isinstance(s, _SUMS) for s in self.statistics):
            return self._of_sums(matrix)
        weights, summary = np.ones(matrix.shape[0]), None
        if self.weight is not None:
            kept = np.flatnonzero(given.to_numpy())
            matrix, weights = matrix[kept], given.to_numpy()[kept]
            if not len(kept):
                return Partial()
            summary = Weights.of(self.weight, weights)
        rows, width = matrix.shape
        stored, each = Slots(matrix.indices, width), weights.take(owners(matrix.indptr))
        has_zeros = np.flatnonzero(stored.sizes < rows)
        zeros = np.maximum(weights.sum() - stored.total(each), weights.min())[has_zeros]
        slots, each = Slots(np.append(matrix.indices, has_zeros), width), np.append(each, zeros)
        answers = self._answers(matrix, slots, each)
        if summary is None:
            whole = Recount(1.0, 1.0, is_whole=True)
            found = recounted({self.statistics[n]: x for n, x in answers.items()}, whole)
            answers = dict(zip(answers, found.values(), strict=True))
        return Partial(answers, rows, weights=summary)

    def _of_sums(self, matrix: Any) -> Partial:
        """Add the zeros afterwards, which spares the weights and about half of the time."""
        rows, width = matrix.shape
        stored = Slots(matrix.indices.astype(np.intp), width)
        answers, zeros = self._answers(matrix, stored, None), rows - stored.sizes
        for number, answer in answers.items():
            statistic, value = self.statistics[number], bare(answer)
            added = zeros if statistic.per_element else zeros.sum()
            if isinstance(value, Tally):
                value = replace(value, count=value.count + added)
            else:
                value = statistic.filled(value, pl.Series([0.0]), added)
            answers[number] = ByKey(answer.keys, value) if statistic.per_element else value
        return Partial(answers, rows)

    def _answers(self, matrix: Any, slots: Slots, weights: Array | None) -> dict[int, Any]:
        """Return the answers for the stored values, and a zero for each further slot's index."""
        keys = pl.DataFrame({_ELEMENT.name: np.arange(slots.size)})
        groupings: Groupings = {(_ELEMENT,): (keys, slots)}
        made: dict[Column, pl.Series] = {}
        answers = {}
        for scope in dict.fromkeys(s.scope for s in self.statistics):
            (column,), _, per_element, _ = scope
            if column not in made:
                probe = self.probe.upstream([column])
                stored = apply(probe, self._kernels, matrix, None) if probe.nodes else matrix
                zeros = np.zeros(len(slots.index) - len(stored.data))
                made[column] = pl.Series(np.append(stored.data, zeros))
            value = replace(column, dtype=pl.Float64())
            batch = {value: made[column], _ELEMENT: pl.Series(slots.index)}
            by = (_ELEMENT,) if per_element else ()
            values = BatchValues((value,), by, False, (), batch, groupings, row_weights=weights)
            for number, statistic in enumerate(self.statistics):
                if statistic.scope == scope:
                    answers[number] = replace(statistic, by=by, per_element=False).answer(values)
        return answers
