"""The result of `drift` as one HTML page, with each column's new periods among the fitted ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streamscale.base.arrays import Array
from streamscale.reports.drift import Comparison
from streamscale.reports.drift.normal import Finding
from streamscale.reports.drift.periods import Timeline
from streamscale.reports.html import templates

_CHARTS = 3
_PREFERRED = ("rows", "mean", "shift", "spread", "unseen", "missing")
_WIDTH, _HEIGHT = 300, 80


def drawn(found: Comparison) -> str:
    rows = found.table.sort("drifted", descending=True, maintain_order=True).to_dicts()
    for row in rows:
        timeline, findings = found.periods.get(row["column"], (None, []))
        row["charts"] = [_chart(timeline, x) for x in _telling(findings) if timeline]
    drifted = sum(row["drifted"] for row in rows)
    page = templates().get_template("drift.html")
    return page.render(rows=rows, drifted=drifted, has_periods=bool(found.periods))


def _telling(findings: Sequence[Finding]) -> list[Finding]:
    """Return the measures to draw: those that drifted, and then the usual ones."""
    order = {name: place for place, name in enumerate(_PREFERRED)}
    ranked = sorted(findings, key=lambda x: (not x.reason, order.get(x.series.name, len(order))))
    return ranked[:_CHARTS]


@np.errstate(all="ignore")
def _chart(timeline: Timeline, finding: Finding) -> dict[str, Any]:
    series = finding.series
    values = np.concatenate([series.old, series.new])
    is_held, count = np.isfinite(values), len(series.old)
    limits = [np.median(finding.low), np.median(finding.high)]
    ends = np.concatenate([values[is_held], [x for x in limits if np.isfinite(x)]])
    ends = ends.clip(0, 1) if series.is_share else ends
    low, high = ends.min(), ends.max()

    def heights(numbers: Any) -> Array:
        shares = np.nan_to_num((np.clip(numbers, low, high) - low) / (high - low))
        return np.asarray(_HEIGHT * (1 - shares)).round(1)

    # A margin parts the new periods from the fitted ones, so that a single one can be seen.
    margin = len(values) / 25
    places = np.arange(len(values)) + margin * (np.arange(len(values)) >= count)
    xs, ys = (places / places[-1] * _WIDTH).round(1), heights(values)
    kinds = np.concatenate([np.zeros(count), 1 + finding.drifted])

    def dots(kind: int) -> str:
        chosen = is_held & (kinds == kind)
        return "".join(f"M{x} {y}h0" for x, y in zip(xs[chosen], ys[chosen], strict=True))

    bottom, top = heights(limits)
    return {
        "title": series.title.removeprefix("the "),
        "dots": {"fitted": dots(0), "new": dots(1), "off": dots(2)},
        "band": {"top": top, "height": round(bottom - top, 1)},
        "low": series.shown(low),
        "high": series.shown(high),
        "first": timeline.label(int(timeline.old.starts[0])),
        "last": timeline.label(int(timeline.new.starts[-1])) if timeline.is_dated else "new",
    }
