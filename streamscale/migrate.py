"""Opens the pickles of earlier releases, which name modules that have since gone.

Each such module is stood for by one that finds a class by the name under which it was stored.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from streamscale.base.options import Pattern
from streamscale.graph import Column
from streamscale.io.csv import CsvOptions, CsvSource
from streamscale.io.writer import Written
from streamscale.saved import encoding, version1
from streamscale.steps.protocol import BUILT_IN, Step

__all__ = ["old_pickles"]

_GONE = {
    "accumulators": "centroids extrema moments summary tally tdigest vocabulary",
    "fitting": "ledger request state",
    "operations": "nodes",
    "sources": "base csv.options",
    "steps": "base clip selection",
}
_NAMES = [
    *("streamscale.operations", "streamscale.sinks"),
    *(f"streamscale.{package}.{name}" for package in _GONE for name in _GONE[package].split()),
]
_OTHERS = Column, CsvOptions, CsvSource, Pattern, Step, Written, *BUILT_IN.values()
_STORED = ModuleType("stored classes")
vars(_STORED).update(
    {kind.__name__: kind for kind in _OTHERS} | encoding.RECORDS | version1.RECORDS
)

sys.modules.update(dict.fromkeys(_NAMES, _STORED))


@contextmanager
def old_pickles() -> Iterator[None]:
    """Let `pickle.load` and `joblib.load` open what any release pickled.

    Importing streamscale does the same, so this is needed only if `sys.modules` was reset since.

    >>> with old_pickles():
    ...     from streamscale.steps.clip import Clip
    """
    sys.modules.update(dict.fromkeys(_NAMES, _STORED))
    yield
