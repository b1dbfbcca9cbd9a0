"""The steps. Each names the statistics that it needs, and turns their results into operations.

`protocol` is the contract with the engine. The other modules each hold one family of steps.
"""

from collections.abc import Sequence

from streamscale.errors import UsageError, shown
from streamscale.steps.auto import Auto
from streamscale.steps.categories import Cross, Frequency, Hash
from streamscale.steps.dates import Dates
from streamscale.steps.derive import Derive
from streamscale.steps.encode import OneHot, Ordinal
from streamscale.steps.impute import Impute, Missing
from streamscale.steps.number import Number
from streamscale.steps.past import Lag, Window
from streamscale.steps.power import Power
from streamscale.steps.protocol import BUILT_IN, Step
from streamscale.steps.reshape import Bins, Clip, Log, Piecewise, Quantile
from streamscale.steps.scale import MaxAbs, MinMax, Robust, Scale, Scaling, Standard
from streamscale.steps.target import Target
from streamscale.steps.tokens import Tokens
from streamscale.steps.vectors import PCA, Normalize

__all__ = [
    "KINDS",
    "PCA",
    "Auto",
    "Bins",
    "Clip",
    "Cross",
    "Dates",
    "Derive",
    "Frequency",
    "Hash",
    "Impute",
    "Lag",
    "Log",
    "MaxAbs",
    "MinMax",
    "Missing",
    "Normalize",
    "Number",
    "OneHot",
    "Ordinal",
    "Piecewise",
    "Power",
    "Quantile",
    "Robust",
    "Scale",
    "Standard",
    "Step",
    "Target",
    "Tokens",
    "Window",
    "for_sparse",
    "may_keep_zeros",
    "on_packed",
    "steps_from",
]

# The public steps, by the names that recipes use.
KINDS = {name: cls for name, cls in sorted(BUILT_IN.items()) if cls.__name__ in __all__}


def steps_from(given: Step | Sequence[Step] | None) -> list[Step]:
    """Return the `steps` argument of a fit as a list. The default is `Auto()`."""
    if given is None:
        return [Auto()]
    listed = list(given) if isinstance(given, list | tuple) else [given]
    steps = [step for step in listed if isinstance(step, Step)]
    if not steps or len(steps) < len(listed):
        raise UsageError(
            f"steps takes a step, such as Standard('age'), or a list of them; not {shown(given)}."
        )
    return steps


def may_keep_zeros(step: Step) -> bool:
    """Return whether zero may stay zero. For some steps, only their fitted parameters can tell."""
    if isinstance(step, Scaling):
        return step.method.center is None and not step.by
    is_known = isinstance(step, Normalize | Log | Clip | Impute | Missing)
    return step == Auto() or (is_known and not step.by_names)


def for_sparse(steps: Sequence[Step]) -> list[Step]:
    """Return the steps with `MaxAbs` in place of `Auto()`, or refuse one that would fill zeros."""
    for step in steps:
        if not may_keep_zeros(step):
            centres = isinstance(step, Scaling) and step.method.center
            fault = "centres the columns, which would fill" if centres else "cannot keep"
            raise UsageError(
                f"{step!r} {fault} the zeros of a sparse matrix. Use MaxAbs, "
                "Standard(center=False), Robust(center=False) or Normalize, or make it dense."
            )
    return [MaxAbs() if isinstance(step, Auto) else step for step in steps]


def on_packed(steps: Sequence[Step], column: str) -> list[Step] | None:
    """Return steps that do the same to one column of whole rows, or None if there are none."""
    packed = [step.bare() for step in steps]
    for step, twin in zip(steps, packed, strict=True):
        is_by_position = step.options.get("per_element") or step.options.get("axis") is not None
        if step.columns or is_by_position or not isinstance(step, Scaling | Normalize | Log):
            return None
        twin.columns = (column,)
        if isinstance(twin, Scaling):
            twin.per_element = True
    return packed
