"""The C reader gives what Python and Polars give, or else declines the block."""

import csv
import io
import random
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from streamscale.io.csv.blocks import CsvFile, Dialect
from streamscale.io.csv.plain import plain_columns

WHOLE, FLOAT, TEXT = pl.Int64(), pl.Float64(), pl.String()


def column(cells, dtype):
    found = plain_columns("".join(f"{x}\n" for x in cells).encode(), [dtype], ",", len(cells))
    return found and found[0]


def assert_same_bits(cells):
    expected = np.array(list(map(float, cells)))
    assert_array_equal(column(cells, FLOAT).to_numpy().view(np.int64), expected.view(np.int64))


@pytest.mark.parametrize("form", ["{!r}", "{:.18e}", "{:.6f}", "{:.3E}", "{:.0f}", "{:.17g}"])
def test_floats_are_read_as_python_reads_them(form):
    chance = np.random.default_rng(0)
    values = chance.uniform(1, 10, 20_000) * 10.0 ** chance.integers(-8, 12, 20_000)
    assert_same_bits([form.format(x) for x in [*values.tolist(), *(-values).tolist(), 0.0, -0.0]])


def test_decimals_beside_a_tie_are_rounded_to_the_nearest_float():
    lower = np.random.default_rng(1).lognormal(5, 4, 20_000)
    ties = [(Decimal(x) + Decimal(np.nextafter(x, np.inf))) / 2 for x in lower]
    assert_same_bits([f"{tie:.18e}" for tie in ties])
    exact = [2**53 + 1, 2**53 + 3, 2**63 + 2**10, 2**63 + 2**10 + 1, 2**64 - 1, f"{2**52 + 1}.5"]
    assert_same_bits([*map(str, exact), "1e19", "1e-27", "5.", "007.50", "0e5"])


def test_whole_numbers_and_gaps():
    numbers = [sign * (10**power - 1) for power in range(19) for sign in (1, -1)] + [2**63 - 1]
    assert column([*numbers, "NA", '""', '"12"'], WHOLE).to_list() == [*numbers, None, None, 12]


@pytest.mark.parametrize("cell", [2**64, "-", "1x", "1 ", "+1", "--1", "nan", "N", '"1', "1,2"])
@pytest.mark.parametrize("dtype", [WHOLE, FLOAT])
def test_other_numbers_are_declined(cell, dtype):
    assert column(["1", cell], dtype) is None


@pytest.mark.parametrize(
    ("cell", "dtype"),
    [
        *((cell, WHOLE) for cell in (2**63, "1.0", "1e3")),
        *((cell, FLOAT) for cell in ("1e", "1e+-2", "1e20", "1e-28", "1e99999999999", "1.2.3")),
        ('"a ""b"""', TEXT),
    ],
)
def test_what_would_not_fit_is_declined(cell, dtype):
    assert column([cell], dtype) is None


@pytest.mark.parametrize("rows", [1, 3])
def test_a_block_whose_rows_have_changed_is_declined(rows):
    assert plain_columns(b"1\n2\n", [WHOLE], ",", rows) is None


@pytest.mark.parametrize("seed", range(8))
def test_any_block_that_is_taken_is_read_as_polars_reads_it(seed):
    chance, taken = random.Random(seed), 0
    numbers = [*"001279.-e", "12345678"]
    texts = [*'a1,;"é\n\r', "\r\n", "twelve bytes"]
    types = [WHOLE, TEXT, None, FLOAT]
    chance.shuffle(types)
    file = CsvFile(None, None, Dialect(chance.choice(",;\t")), tuple("abcd"))
    for _ in range(1500):
        pieces = [numbers if dtype in (WHOLE, FLOAT) else texts for dtype in types]
        row = ["".join(chance.choices(own, k=chance.randrange(4))) for own in pieces]
        quoting = chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(text := io.StringIO(), delimiter=file.separator, quoting=quoting).writerow(row)
        block = text.getvalue().encode()
        if found := plain_columns(block, types, file.separator, 1):
            taken += 1
            expected = file._polars(block, {str(n): x or TEXT for n, x in enumerate(types)})
            for place, values in found.items():
                value = expected[0, place]
                assert values.item() == (value or "" if types[place] == TEXT else value), block
    assert taken > 300
