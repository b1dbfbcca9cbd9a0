"""Format version 1, in which each column had a chain of steps to itself."""

from streamscale.saved.version1.records import RECORDS, State
from streamscale.saved.version1.upgrade import upgraded

__all__ = ["RECORDS", "State", "upgraded"]
