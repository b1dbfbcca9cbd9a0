"""Sorting each run of an array: the values of many slots at once."""

import numpy as np

from streamscale.core.loops import copy_runs
from streamscale.core.segments import Array, blocks_of


def sort_runs(values: Array, offsets: Array) -> None:
    """Sort each run of finite values, in place."""
    for runs in blocks_of(offsets):
        own = offsets[runs.start : runs.stop + 1]
        _sort_block(values, own[:-1], np.diff(own))


def _sort_block(values: Array, starts: Array, sizes: Array) -> None:
    """Runs of similar length are padded into the rows of one matrix.

    NumPy sorts that five times as fast as it finds the permutation of a two-key sort.
    """
    size_class = np.frexp(sizes)[1]
    for alike in np.unique(size_class[sizes > 1]):
        own, lengths = starts[size_class == alike], sizes[size_class == alike]
        matrix = np.full((len(lengths), lengths.max()), np.inf, values.dtype)
        rows = np.arange(0, matrix.size, matrix.shape[1])
        copy_runs(values, own, matrix.ravel(), rows, lengths)
        matrix.sort(axis=1)
        copy_runs(matrix.ravel(), rows, values, own, lengths)
