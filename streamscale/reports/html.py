"""A fit as one HTML page, with each column's distribution before and after its steps."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from typing import Any

import numpy as np
import polars as pl
from jinja2 import Environment, PackageLoader, StrictUndefined

from streamscale.backends.eager import through
from streamscale.base.arrays import Array
from streamscale.base.columns import label
from streamscale.fitting.fitted import Fit
from streamscale.graph import (
    Affine,
    Clamp,
    Elementwise,
    Fill,
    Node,
    Nullify,
    Operation,
    ReadNumber,
    SignedLog,
    Undo,
)
from streamscale.reports.params import Treatment, treatments
from streamscale.reports.profiles import Profile, profiles
from streamscale.reports.text import number, printable, versions
from streamscale.stats.tdigest import DigestOf

_POINTS = 4000
_TAIL = 0.005
_BINS = 40
_TOP_CATEGORIES = 6
_NOTEBOOK_COLUMNS = 30
_CLEANING = Nullify | ReadNumber


@dataclass(frozen=True, eq=False)
class Histogram:
    """A histogram of equal bins from `low` to `high`. The share `beyond` is too far out to draw."""

    low: float
    high: float
    shares: Array
    beyond: float


@dataclass(frozen=True, eq=False)
class Pictures:
    before: Histogram
    after: Histogram | None


def pictures(fit: Fit, profile: Profile, bins: int) -> Pictures | None:
    """Return a column's histograms, by putting evenly spaced quantiles through its operations.

    Filled values are left out, and groups are drawn with their overall parameters.
    """
    statistic = profile.first(DigestOf)
    if statistic is None or not (digest := profile.answers[statistic]).count:
        return None
    points = digest.quantile(np.linspace(0, 1, min(math.ceil(digest.count), _POINTS)))
    earlier = [node.operation for node in fit.probe.upstream(statistic.columns).nodes]
    earlier = [operation for operation in earlier if not isinstance(operation, _CLEANING)]
    logs = [Undo(operation) for operation in earlier if isinstance(operation, SignedLog)]
    changes = [node.operation for node in _lineage(fit, profile.name)]
    changes = [operation for operation in changes if not isinstance(operation, Fill | _CLEANING)]
    later = [
        _overall(op)
        for op in takewhile(lambda op: isinstance(op, Elementwise), changes[len(earlier) :])
    ]
    after = _histogram(_through(later, points), bins) if later or earlier else None
    return Pictures(_histogram(_through(logs, points), bins), after)


def _overall(operation: Operation) -> Operation:
    if isinstance(operation, Clamp):
        return replace(operation, groups=None)
    return replace(operation, keyed=None) if isinstance(operation, Affine) else operation


def _lineage(fit: Fit, name: str) -> list[Node]:
    """Return the nodes that change a column of the data and keep its name."""
    nodes = fit.graph.upstream(fit.graph.places.get(name, ())).nodes
    return [
        node
        for node in nodes
        if node.use and all(name in {x.name for x in side} for side in (node.inputs, node.outputs))
    ]


def _through(operations: Sequence[Operation], points: Array) -> Array:
    return through(operations, pl.Series(points)).cast(pl.Float64).to_numpy()


@np.errstate(all="ignore")
def _histogram(points: Array, bins: int) -> Histogram:
    points = np.nan_to_num(points)
    low, high = points.min(), points.max()
    near_low, near_high = np.quantile(points, [_TAIL, 1 - _TAIL], method="nearest")
    if near_low < near_high:  # A far tail would squeeze everything else into one bar.
        reach = near_high / 2 - near_low / 2
        low = low if near_low - low < reach else near_low
        high = high if high - near_high < reach else near_high
    shown = points[(low <= points) & (points <= high)]
    if low == high:
        return Histogram(float(low), float(high), np.eye(1, bins, bins // 2)[0], 0.0)
    places = (shown / 2 - low / 2) / (high / 2 - low / 2)
    counts = np.bincount(
        np.minimum(np.nan_to_num(places) * bins, bins - 1).astype(int), minlength=bins
    )
    return Histogram(float(low), float(high), counts / len(points), 1 - len(shown) / len(points))


def page(fit: Fit) -> str:
    return _render("page.html", fit, None)


def fragment(fit: Fit) -> str:
    """Return HTML for a notebook: the first columns, with styles that stay inside the fragment."""
    return _render("scaler.html", fit, _NOTEBOOK_COLUMNS)


@cache
def templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("streamscale.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=number, printable=printable, outline=_outline, versions=versions
    )
    return environment


def _render(template: str, fit: Fit, most: int | None) -> str:
    treated: dict[str, list[Treatment]] = {name: [] for name in fit.taken}
    for treatment in treatments(fit):
        treated.setdefault(treatment.column.name, []).append(treatment)
    found = profiles(fit.gathered)
    columns = [
        _describe(fit, found.get(name, Profile(name)), treated[name])
        for name in list(treated)[:most]
    ]
    page = templates().get_template(template)
    return page.render(
        fit=fit, metadata=json.loads(fit.metadata), total=len(treated), columns=columns, bins=_BINS
    )


def _describe(fit: Fit, profile: Profile, steps: list[Treatment]) -> dict[str, Any]:
    categories = []
    if profile.tally and profile.vocabulary:
        top = profile.vocabulary.most_frequent(_TOP_CATEGORIES)
        categories = [
            (label(value, top["value"].dtype), count / float(profile.tally.total))
            for value, count in top.rows()
        ]
    return {
        "name": profile.name,
        "steps": [treatment.row() for treatment in steps],
        "warnings": [text for step in steps if step.is_first for text in step.use.warnings],
        "raw": profile if profile.tally else None,
        "pictures": pictures(fit, profile, _BINS),
        "categories": categories,
    }


def _outline(histogram: Histogram) -> str:
    """Return an SVG path, 100 high and one wide for each bin. No bin with values is invisible."""
    heights = 100 * histogram.shares / histogram.shares.max()
    steps = "".join(f"V{100 - max(height, 2 * (height > 0)):.0f}h1" for height in heights)
    return f"M0 100{steps}V100z"
