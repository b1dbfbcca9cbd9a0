"""The report: one page with no scripts, and nothing to fetch."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from streamscale.core.columns import label
from streamscale.fitting.fitted import Fit
from streamscale.insight.params import Treatment, treatments
from streamscale.insight.pictures import Histogram, pictures
from streamscale.insight.profiles import Profile, profiles
from streamscale.insight.text import number, printable
from streamscale.insight.versions import versions

_BINS = 40
_TOP_CATEGORIES = 6
_NOTEBOOK_COLUMNS = 30


def page(fit: Fit) -> str:
    return _render("page.html", fit, None)


def fragment(fit: Fit) -> str:
    """For a notebook: the first columns, with styles that stay inside the fragment."""
    return _render("scaler.html", fit, _NOTEBOOK_COLUMNS)


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("streamscale.insight"),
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
    page = _templates().get_template(template)
    return page.render(fit=fit, total=len(treated), columns=columns, bins=_BINS)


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
    """An SVG path, one unit wide for each bin and 100 high. A bin with anything in it shows."""
    heights = 100 * histogram.shares / histogram.shares.max()
    steps = "".join(f"V{100 - max(height, 2 * (height > 0)):.0f}h1" for height in heights)
    return f"M0 100{steps}V100z"
