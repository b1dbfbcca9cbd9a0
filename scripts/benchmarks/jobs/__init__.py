"""What is timed. Each job sets up, untimed, and returns the work as a function.

The work returns its answer, or a function that gives the answer once the clock has stopped.
"""

from scripts.benchmarks.jobs import (  # noqa: F401
    arrays,
    clicks,
    cluster,
    feeding,
    fits,
    history,
    keyed,
    memory,
    pca,
    ready,
    refits,
    rows,
    saving,
    spark,
    sparse,
    uncompiled,
    writes,
)
from scripts.benchmarks.jobs.base import CLEAN_UP, FIGURES, JOBS, QUARTILES

__all__ = ["CLEAN_UP", "FIGURES", "JOBS", "QUARTILES"]
