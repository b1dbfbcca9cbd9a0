"""What is timed. Each job sets up, untimed, and returns the work as a function.

The work returns its answer, or a function that gives the answer once the clock has stopped.
"""

from scripts.benchmarks.jobs import clicks, cluster, fits, keyed, ready, refits, rows, writes  # noqa: F401
from scripts.benchmarks.jobs.base import CLEAN_UP, FIGURES, JOBS, QUARTILES

__all__ = ["CLEAN_UP", "FIGURES", "JOBS", "QUARTILES"]
