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
from streamscale.steps.past import Lag, Window
from streamscale.steps.power import Power
from streamscale.steps.protocol import BUILT_IN, Step
from streamscale.steps.reshape import Bins, Clip, Log, Piecewise, Quantile
from streamscale.steps.scale import MaxAbs, MinMax, Robust, Scale, Standard
from streamscale.steps.target import Target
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
    "Window",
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
