"""What the user asks for. A step names the statistics it needs and turns them into operations."""

from streamscale.steps.auto import Auto
from streamscale.steps.categories import Cross, Frequency, Hash
from streamscale.steps.dates import Dates
from streamscale.steps.derive import Derive
from streamscale.steps.encode import OneHot, Ordinal
from streamscale.steps.impute import Impute, Missing
from streamscale.steps.power import Power
from streamscale.steps.protocol import BUILT_IN, Step
from streamscale.steps.reshape import Bins, Clip, Log, Piecewise, Quantile
from streamscale.steps.scale import MaxAbs, MinMax, Robust, Scale, Standard
from streamscale.steps.target import Target
from streamscale.steps.vectors import PCA, Normalize

KINDS = {name: BUILT_IN[name] for name in sorted(BUILT_IN) if not BUILT_IN[name].is_internal}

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
]
