"""Centre, scale and encode features in data sets larger than memory."""

from streamscale import migrate as migrate
from streamscale.core.errors import (
    ClusterError,
    DataError,
    SavedFileError,
    SourceError,
    StreamscaleError,
    StreamscaleWarning,
    UsageError,
    WriteError,
)
from streamscale.recipe import read_recipe
from streamscale.scaler import Scaler, fit, load
from streamscale.sources import csv
from streamscale.steps import (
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
    Step,
)
from streamscale.version import __version__

__all__ = [
    "Auto",
    "Bins",
    "Clip",
    "ClusterError",
    "DataError",
    "Impute",
    "Log",
    "MaxAbs",
    "MinMax",
    "OneHot",
    "Ordinal",
    "Quantile",
    "Robust",
    "SavedFileError",
    "Scale",
    "Scaler",
    "SourceError",
    "Standard",
    "Step",
    "StreamscaleError",
    "StreamscaleWarning",
    "UsageError",
    "WriteError",
    "__version__",
    "csv",
    "fit",
    "load",
    "read_recipe",
]
