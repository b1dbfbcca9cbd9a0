"""The report: one page with no scripts, and nothing to fetch."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from streamscale.core.columns import label
from streamscale.fitting.state import FittedColumn, State
from streamscale.insight.params import overall_row
from streamscale.insight.pictures import Histogram, pictures
from streamscale.insight.text import number, printable

_BINS = 40
_TOP_CATEGORIES = 6
_NOTEBOOK_COLUMNS = 30


def page(state: State) -> str:
    return _render("page.html", state, len(state.columns))


def fragment(state: State) -> str:
    """For a notebook: the first columns, with styles that stay inside the fragment."""
    return _render("scaler.html", state, _NOTEBOOK_COLUMNS)


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("streamscale.insight"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, printable=printable, outline=_outline)
    return environment


def _render(template: str, state: State, most: int) -> str:
    columns = [_describe(column) for column in state.columns[:most]]
    return _templates().get_template(template).render(state=state, columns=columns, bins=_BINS)


def _describe(column: FittedColumn) -> dict[str, Any]:
    raw = column.taps[0].summary if column.taps else None
    vocabulary = next(
        (tap.summary.vocabulary for tap in column.taps if tap.summary.vocabulary), None
    )
    categories = []
    if raw is not None and vocabulary is not None:
        top = vocabulary.most_frequent(_TOP_CATEGORIES)
        categories = [
            (label(value, top["value"].dtype), count / int(raw.tally.total))
            for value, count in top.rows()
        ]
    return {
        "name": column.name,
        "stages": [overall_row(column, stage) for stage in column.stages],
        "warnings": [warning for stage in column.stages for warning in stage.warnings],
        "raw": raw,
        "pictures": pictures(column, _BINS),
        "categories": categories,
    }


def _outline(histogram: Histogram) -> str:
    """An SVG path, one unit wide for each bin and 100 high. A bin with anything in it shows."""
    heights = 100 * histogram.shares / histogram.shares.max()
    steps = "".join(f"V{100 - max(height, 2 * (height > 0)):.0f}h1" for height in heights)
    return f"M0 100{steps}V100z"
