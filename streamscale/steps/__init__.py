"""What the user asks for. A step names the statistics it needs and turns them into operations."""

from typing import Any

from streamscale.steps.auto import Auto
from streamscale.steps.base import Step
from streamscale.steps.clip import Clip
from streamscale.steps.encode import OneHot, Ordinal
from streamscale.steps.impute import Impute
from streamscale.steps.reshape import Bins, Log, Quantile
from streamscale.steps.scale import MaxAbs, MinMax, Robust, Scale, Standard

KINDS: dict[str, Any] = {
    step.name: step
    for step in (
        Auto,
        Bins,
        Clip,
        Impute,
        Log,
        MaxAbs,
        MinMax,
        OneHot,
        Ordinal,
        Quantile,
        Robust,
        Scale,
        Standard,
    )
}

__all__ = [
    "KINDS",
    "Auto",
    "Bins",
    "Clip",
    "Impute",
    "Log",
    "MaxAbs",
    "MinMax",
    "OneHot",
    "Ordinal",
    "Quantile",
    "Robust",
    "Scale",
    "Standard",
    "Step",
]
