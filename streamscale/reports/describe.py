"""`describe` summarises the columns of a source, by fitting a step that transforms nothing."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import polars as pl

from streamscale import stats
from streamscale.base import options
from streamscale.base.columns import element_type
from streamscale.base.options import Axis, Columns, GroupBy
from streamscale.base.shapes import shape_of
from streamscale.base.storage import StorageOptions
from streamscale.errors import UsageError, shown
from streamscale.fitting import run
from streamscale.fitting.fitted import Settings
from streamscale.graph import Column
from streamscale.io.reading import Access, Condition, Size
from streamscale.reports.params import axis_labels
from streamscale.stats.statistic import bare
from streamscale.steps.axes import AlongAxes
from streamscale.steps.protocol import Found, Outcome, Outputs, holds_numeric_elements

QUANTILES = (0.01, 0.25, 0.5, 0.75, 0.99)
_MEASURES = ("count", "missing", "mean", "std", "min", "max")


def describe(
    source: Any,
    *columns: Columns,
    axis: Axis = None,
    by: GroupBy = None,
    quantiles: Iterable[float] | float = QUANTILES,
    where: Condition = None,
    weight: str | None = None,
    exact: bool = False,
    scheduler: Any = None,
    threads: int | None = None,
    memory: Size = None,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
) -> pl.DataFrame:
    """Return the statistics of a source, with a row for each column, group and position.

    They are `count`, `missing`, `mean`, `std`, `min`, `max`, and quantiles such as `q01` and `q50`.
    The source is read once.

    Args:
        source: Anything that `fit` takes.
        *columns: Names or selectors. The default is every column of numbers, or of arrays of them.
        axis: The axes of an array whose positions are described apart. The rows are axis 0.
        by: Columns to group by.
        quantiles: Levels from 0 to 1. With none, the pass is quicker.
        where, weight, exact, scheduler, threads, memory, progress, storage_options: As for `fit`.

    >>> import numpy as np, streamscale as ss
    >>> images = np.arange(8).reshape(2, 2, 2)
    >>> ss.describe(images, axis=1).select("element", "mean", "max", "q50").rows()
    [(0, 2.5, 5.0, 2.5), (1, 4.5, 7.0, 4.5)]
    """
    step = Describe(*columns, axis=axis, by=by, quantiles=quantiles)
    access = Access(where, scheduler, threads, progress, storage_options, memory)
    with access.open(source, run.hints_for([step], [], None), weight) as reading:
        fit = run.fit(reading, [step], [], Settings(exact=bool(exact)), None)
    tables = []
    for use in (use for use in fit.uses if isinstance(use.step, Describe)):
        table, x, own = use.details, use.inputs[0], use.step
        assert table is not None and isinstance(own, Describe)
        if own.axes and (shape := shape_of(x.dtype)):
            lengths = {axis: shape[axis - 1] for axis in own.axes}
            found, element = reading.source.dimensions(x.name), table["element"].to_numpy()
            table = table.with_columns(**axis_labels(element, lengths, found, table.columns))
        tables.append(table)
    joined = pl.concat(tables, how="diagonal_relaxed")
    return joined.select(pl.selectors.exclude(step.measures), *step.measures)


class Describe(AlongAxes):
    """The step behind `describe`. It builds no operation, and puts its table in `details`."""

    name = "describe"

    def __init__(
        self,
        *columns: Columns,
        axis: Axis = None,
        by: GroupBy = None,
        quantiles: Iterable[float] | float = (),
    ) -> None:
        super().__init__(columns, axis, by, 1)
        listed = quantiles if isinstance(quantiles, Iterable) else [quantiles]
        self.quantiles = tuple(dict.fromkeys(options.number("quantiles", q) for q in listed))
        if not all(0 <= level <= 1 for level in self.quantiles):
            raise UsageError(
                f"quantiles takes levels from 0 to 1, such as 0.99, not {shown(self.quantiles)}."
            )

    def __repr__(self) -> str:
        return f"describe({', '.join(map(repr, self.columns))})"

    @property
    def measures(self) -> list[str]:
        return [*_MEASURES, *map(_name_of, self.quantiles)]

    def accepts(self, dtype: pl.DataType) -> bool:
        return holds_numeric_elements(dtype)

    def suits(self, dtype: pl.DataType) -> bool:
        return element_type(dtype).is_numeric()

    def outputs(self, x: Column) -> Outputs:
        return [x]

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        scope = self.scopes(x)[-1]
        ranks = [stats.quantiles(x, self.quantiles, **scope)] if self.quantiles else []
        return [*(ask(x, **scope) for ask in (stats.counts, stats.moments, stats.extrema)), *ranks]

    def build(self, x: Column, found: Found) -> Outcome:
        tally, moments, ends, *ranks = map(bare, found)
        values = [moments.mean, moments.std(), ends.min, ends.max]
        values += [level for ranked in ranks for level in np.moveaxis(ranked.values, -1, 0)]
        values = [np.where(tally.count > 0, value, np.nan) for value in values]
        numbers = map(np.atleast_1d, [tally.count, tally.missing, *values])
        table = pl.DataFrame(dict(zip(self.measures, numbers, strict=True)), nan_to_null=True)
        if isinstance(answer := found[0], stats.ByKey):
            taken = {"column", *self.measures}
            table = answer.keys.rename(lambda n: f"by_{n}" if n in taken else n).hstack(table)
        return Outcome([], details=table.select(pl.lit(x.name).alias("column"), pl.all()))


def _name_of(level: float) -> str:
    """Return a quantile's name in percent, such as `q01`, `q50` or `q99.9`."""
    whole, point, fraction = f"{100 * level:.12f}".rstrip("0").rstrip(".").partition(".")
    return f"q{whole:0>2}{point}{fraction}"
