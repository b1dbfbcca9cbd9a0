"""Centre, scale and encode features in data sets larger than memory."""

from streamscale import migrate as migrate
from streamscale.base.names import _new_instance as _new_instance
from streamscale.base.names import publish
from streamscale.errors import (
    ClusterError,
    DataError,
    SavedFileError,
    SourceError,
    StreamscaleError,
    StreamscaleWarning,
    UsageError,
    WriteError,
)
from streamscale.history import History
from streamscale.io.csv import csv
from streamscale.io.reading import arrays, scan
from streamscale.io.tables.handles import delta, iceberg
from streamscale.recipe import read_recipe
from streamscale.reports.describe import describe
from streamscale.saved.cache.entries import prune_cache
from streamscale.scaler import Scaler, fit, load
from streamscale.steps import (
    PCA,
    Auto,
    Bins,
    Clip,
    Cross,
    Dates,
    Derive,
    Frequency,
    Hash,
    Impute,
    Lag,
    Log,
    MaxAbs,
    MinMax,
    Missing,
    Normalize,
    Number,
    OneHot,
    Ordinal,
    Piecewise,
    Power,
    Quantile,
    Robust,
    Scale,
    Standard,
    Step,
    Target,
    Tokens,
    Window,
)
from streamscale.version import __version__

__all__ = [
    "PCA",
    "Auto",
    "Bins",
    "Clip",
    "ClusterError",
    "Cross",
    "DataError",
    "Dates",
    "Derive",
    "Frequency",
    "Hash",
    "History",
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
    "SavedFileError",
    "Scale",
    "Scaler",
    "SourceError",
    "Standard",
    "Step",
    "StreamscaleError",
    "StreamscaleWarning",
    "Target",
    "Tokens",
    "UsageError",
    "Window",
    "WriteError",
    "__version__",
    "arrays",
    "csv",
    "delta",
    "describe",
    "fit",
    "iceberg",
    "load",
    "prune_cache",
    "read_recipe",
    "scan",
]

publish(__name__)
