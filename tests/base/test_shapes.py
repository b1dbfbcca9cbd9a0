import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from streamscale.base.columns import Elements
from streamscale.base.shapes import from_numpy, nested, to_numpy


@pytest.mark.parametrize("dtype", ["u1", "i8", "f2", "f4"])
@pytest.mark.parametrize("shape", [(5,), (5, 2), (5, 2, 3, 4)])
def test_numpy_arrays_go_in_and_out_with_no_copy(dtype, shape):
    array = np.arange(np.prod(shape)).astype(dtype).reshape(shape)
    column = from_numpy(array)
    assert column.to_pylist() == array.tolist()
    np.testing.assert_array_equal(to_numpy(column[1:]), array[1:], strict=True)
    assert np.shares_memory(to_numpy(column[1:]), array)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24, dtype=">f4").reshape(2, 3, 4).T,
        np.zeros((0, 3, 4)),
        np.zeros((2, 0, 4)),
        np.eye(3, dtype=bool),
    ],
)
def test_other_layouts_keep_their_values(array):
    np.testing.assert_array_equal(to_numpy(from_numpy(array)), array)


def test_values_beneath_a_null_array_are_not_elements():
    absent = [np.array([0, 1, 0], bool), np.array([0, 1, 0, 0, 0, 0], bool)]
    column = pl.Series(nested(pa.array(range(12)), (3, 2, 2), absent))
    elements = Elements(column)
    assert elements.values.to_list() == [0, 1, None, None, 8, 9, 10, 11]
    assert elements.lengths.tolist() == [4, 0, 4]
    assert elements.rebuild(-elements.values).to_list() == [
        [[0, -1], None],
        None,
        [[-8, -9], [-10, -11]],
    ]
    assert np.isnan(to_numpy(column)).sum(axis=(1, 2)).tolist() == [2, 4, 0]
    assert Elements(column[1:2]).rebuild(pl.Series(dtype=float)).to_list() == [None]
