"""Our own jobs, as they run where the install found no C compiler."""

from scripts.benchmarks.data import Data
from scripts.benchmarks.jobs import fits, keyed
from scripts.benchmarks.jobs.base import Work, job
from streamscale.base import loops, texts


def _in_numpy(work: Work) -> Work:
    assert loops._C is not None, "There are no compiled loops to compare with."
    loops._C = texts._C = None
    return work


@job
def standard_numpy(data: Data) -> Work:
    return _in_numpy(fits.standard(data))


@job
def grouped_robust_numpy(data: Data) -> Work:
    return _in_numpy(keyed.grouped_robust(data))
