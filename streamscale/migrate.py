"""Opening the pickles of earlier releases, which name modules that have since gone."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from streamscale.core import errors
from streamscale.saved.version1 import records

__all__ = ["old_pickles"]

_MOVED = {
    "streamscale.errors": errors,
    "streamscale.accumulators.summary": records,
    "streamscale.fitting.request": records,
    "streamscale.fitting.state": records,
}
sys.modules.update(_MOVED)


@contextmanager
def old_pickles() -> Iterator[None]:
    """Inside this, `pickle.load` and `joblib.load` open what any release pickled.

    Importing streamscale does the same, so it is needed only if `sys.modules` has been reset since.
    """
    sys.modules.update(_MOVED)
    yield
