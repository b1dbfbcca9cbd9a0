"""Compares each position along the kept axes of an array with its own fitted summary."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from streamscale.base.shapes import shape_of
from streamscale.errors import warn
from streamscale.fitting.fitted import Fit
from streamscale.fitting.scan import Gathered
from streamscale.graph import ByPosition
from streamscale.graph.axes import by_position
from streamscale.reports.drift.groups import Summaries, kept_beside, of_numbers
from streamscale.reports.drift.verdicts import GroupVerdict, judge_each
from streamscale.reports.params import positions
from streamscale.stats.moments import ExtremaOf, MomentsOf, TallyOf
from streamscale.stats.statistic import Statistic, bare


def questions(fit: Fit, schema: Mapping[str, pl.DataType]) -> list[tuple[Statistic, ...]]:
    """Return a tally, moments and extrema for each column and set of axes that can be compared."""
    found: dict[object, tuple[Statistic, ...]] = {}
    kept = _tables(fit)
    for tally in (s for s in fit.gathered if isinstance(s, TallyOf) and not s.by):
        x, (digest, moments, ends) = tally.columns[0], kept_beside(fit, tally)
        if (x.name, tally.axis) not in kept or not (digest or (moments and ends)):
            continue
        if shape_of(schema.get(x.name, x.dtype)) == shape_of(x.dtype):
            found.setdefault(
                (x.name, tally.axis), (tally, MomentsOf(*tally.scope), ExtremaOf(*tally.scope))
            )
        else:
            warn(f"The cells of {x.name!r} have another shape, so its positions are not compared.")
    return list(found.values())


@np.errstate(all="ignore")
def judge(fit: Fit, new: Gathered, asked: Sequence[Statistic], threshold: float) -> GroupVerdict:
    """The values of a row go together, as an image's pixels do, so a row counts as one value."""
    tallied, name = asked[0], asked[0].columns[0].name
    unknown = np.full(tallied.positions, np.nan)

    def summaries(rows: int, tally: Any, *others: Any) -> Summaries:
        _, _, numbers = of_numbers(*others, unknown)  # type: ignore[call-arg]
        shares, present = np.array([unknown, unknown]), tally.count / tally.total
        return Summaries(np.full(len(unknown), float(rows)), present, shares, *numbers)

    tally, moments, ends = (bare(new.answers[statistic]) for statistic in asked)
    old = summaries(fit.rows, bare(fit.gathered[tallied]), *kept_beside(fit, tallied))
    now = summaries(new.rows, tally, None, moments, ends)
    keys = positions(_tables(fit)[name, tallied.axis], fit.dimensions.get(name))[0]
    is_quiet, reasons, worst = judge_each(old, now, keys, threshold, noun="positions")
    return GroupVerdict(reasons, int(np.count_nonzero(~is_quiet)), worst, 0.0, 0.0)


def _tables(fit: Fit) -> dict[tuple[str, tuple[int, ...]], ByPosition]:
    """Steps with groups are left out, since a change in the groups' sizes moves every position."""
    return {
        (x, table.axis): table for x, table in by_position(fit.graph.nodes) if table.keys is None
    }
