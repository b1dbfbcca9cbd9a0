"""The compiled loops and their NumPy versions give the same bits."""

import math
import shutil
from functools import partial

import mmh3
import numpy as np
import polars as pl
import pytest

import streamscale as ss
from streamscale.base import compiled, loops
from streamscale.base.arrays import offsets_of
from streamscale.base.category_text import murmur3
from streamscale.base.keys import KeyIndex, factorize, words_of
from tests.support import fit, sample

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")

# Each way to cut a sum: under a row of lanes, around a leaf, and halved again and again.
SIZES = [*range(1, 300), 1023, 1024, 1025, 8191, 8193, 100_003, 1 << 18]


@pytest.fixture
def both(monkeypatch):
    """Calls a function in C and then in NumPy."""
    assert loops._C is not None, "Install the project again, to compile the loops."

    def call(function):
        in_c = function()
        with monkeypatch.context() as patch:
            patch.setattr(loops, "_C", None)
            patch.setattr("streamscale.base.texts._C", None)
            return in_c, function()

    return call


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64, np.int32, np.uint64, np.int8])
def test_sum_and_extremes(both, dtype):
    random = np.random.default_rng(0)
    largest = 1e9 if np.dtype(dtype).kind == "f" else np.iinfo(dtype).max * 0.9
    blocks = [random.uniform(0, largest, size).astype(dtype) for size in SIZES]
    blocks.append(blocks[-1][::3])
    in_c, in_numpy = both(lambda: [loops.sum_and_extremes(block, 1 / 3) for block in blocks])
    assert in_c == in_numpy
    for block, found in zip(blocks, in_c, strict=True):
        assert (found.low, found.high) == (float(block.min()), float(block.max()))
        assert found.first == pytest.approx(math.fsum(block.tolist()) - len(block) / 3, rel=1e-12)


@pytest.mark.parametrize("odd", [[np.nan], [np.inf], [-np.inf], [np.inf, -np.inf], [1e308, -1e308]])
@pytest.mark.parametrize("place", [0, 77, 299])
def test_sum_and_extremes_of_values_that_are_not_finite(both, odd, place):
    values = np.insert(np.arange(299.0), place, odd)
    in_c, in_numpy = both(lambda: loops.sum_and_extremes(values, 5.0))
    np.testing.assert_array_equal(in_c, in_numpy)
    np.testing.assert_array_equal(in_c[:2], [values.min(), values.max()])


@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (0.0, 0.1), (-3.0, 0.0), (0.1, np.inf)])
@pytest.mark.parametrize("dtype", ["f8", "f4", "i8", "i4", "u1"])
@pytest.mark.parametrize("result", ["f8", "f4"])
@pytest.mark.parametrize("center", [0.0, 1e9 + 0.1])
def test_bound_and_scale(both, bounds, dtype, result, center):
    values = np.random.default_rng(2).uniform(0, 9, 40_001).astype(dtype)
    if values.dtype.kind == "f":
        values[:7] = np.nan, np.inf, -np.inf, -0.0, 0.0, 0.1, -5

    def scaled():
        loops.bound_and_scale(values, *bounds, center, 0.7, into := np.empty(len(values), result))
        return into.tobytes()

    low, high = bounds
    held = [low if x < low else high if x > high else x for x in values.tolist()]
    assert set(both(scaled)) == {np.array([(x - center) / 0.7 for x in held], result).tobytes()}


@pytest.mark.parametrize(("low", "high"), [(3, 5), (4, 4), (-9, 99), (50, 60), (np.inf, -np.inf)])
@pytest.mark.parametrize("dtype", ["f8", "f4", "i8", "i4", "u1"])
def test_sift(both, low, high, dtype):
    random = np.random.default_rng(1)
    for size in (0, 1, 63, 64, 65, 1000):
        values = random.integers(0, 10, size).astype(dtype)
        for below, inside in both(lambda values=values: loops.sift(values, low, high)):
            assert below == sum(value < low for value in values)
            assert inside.tolist() == [value for value in values if low <= value <= high]


@pytest.mark.parametrize(("size", "slot_count"), [(0, 3), (9, 1), (300_000, 7), (300_000, 70_000)])
def test_deal(both, size, slot_count):
    random = np.random.default_rng(2)
    values, slots = random.normal(size=size), random.integers(0, slot_count, size, np.uint32)
    offsets = offsets_of(np.bincount(slots, minlength=slot_count))
    for dealt in both(lambda: loops.deal(values, slots, offsets)):
        np.testing.assert_array_equal(dealt, values[np.argsort(slots, kind="stable")])


def test_copy_runs(both):
    def copied():
        starts, places, sizes = np.array([[7, 0, 2], [0, 4, 4], [3, 0, 2]])
        loops.copy_runs(np.arange(10.0), starts, target := np.zeros(6), places, sizes)
        return target.tolist()

    assert both(copied) == ([7, 8, 9, 0, 2, 3],) * 2


def test_c_stays_within_its_arrays():
    values = np.zeros(4)
    for slots, offsets in ([0, 0, 0, 1], [0, 4]), ([0, -1, 0, 0], [0, 4]), ([0] * 4, [1, 4]):
        with pytest.raises(IndexError):
            loops.deal(values, np.array(slots), np.array(offsets))
    for start, place, size in (3, 0, 2), (0, 3, 2), (-1, 0, 1), (0, -1, 1), (0, 0, -1):
        with pytest.raises(IndexError):
            loops.copy_runs(values, np.array([start]), np.zeros(4), *np.array([[place], [size]]))


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("step", [ss.Standard(), ss.Robust(), ss.Robust(by="city")], ids=repr)
def test_a_fit_is_the_same_without_a_compiler(both, step, exact):
    gaps = pl.when(pl.col("id") % 11 > 0).then("heavy").alias("heavy")
    frame = sample(30_000).with_columns(gaps, narrow=pl.col("x").cast(pl.Float32))
    in_c, in_numpy = both(lambda: fit(frame, step, exact=exact).transform(frame))
    assert in_c.equals(in_numpy)


@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_a_missing_compiler_is_no_error(monkeypatch, tmp_path, compiler):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(compiled, "LIBRARY", tmp_path / "loops.so")
    assert not compiled.build(compiled.LIBRARY)
    assert compiled.load({}) is None


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("width", [0, 1, 10, 100])
def test_take_rows(both, dtype, width):
    random = np.random.default_rng(0)
    matrix, places = random.random((50, width), dtype), random.integers(50, size=200)
    for some in (matrix, matrix[:, ::2]):
        for taken in both(lambda some=some: loops.take_rows(some, places)):
            np.testing.assert_array_equal(taken, some[places], strict=True)
    with pytest.raises(IndexError):
        loops.take_rows(np.ones((50, 2)), np.array([50]))


@pytest.mark.parametrize("dtype", [np.dtype("f8"), np.dtype("f4")])
@pytest.mark.parametrize(("rows", "width"), [(0, 3), (50, 0), (1, 1), (5000, 10), (700, 37)])
def test_deal_rows(both, dtype, rows, width):
    random = np.random.default_rng(0)
    kinds = ["f8", "f4", "i8", "u1", "?"]
    columns = [(99 * random.random(2 * rows)).astype(kinds[n % 5])[::2] for n in range(width)]
    piles = random.integers(256, size=rows, dtype=np.uint8)
    order = sorted(range(rows), key=piles.__getitem__)
    expected = np.array([x[order].astype(dtype) for x in columns], dtype).reshape(width, rows).T
    for dealt in both(lambda: loops.deal_rows(columns, piles, dtype)):
        np.testing.assert_array_equal(dealt, expected, strict=True)


@pytest.mark.parametrize(("terms", "width"), [(0, 3), (1, 1), (7, 8), (50, 13), (3, 70)])
def test_products(both, terms, width):
    random = np.random.default_rng(0)
    left, right = random.normal(size=(terms, width)), random.normal(size=(9, terms)).T
    for other in (left, right):
        in_c, in_numpy = both(lambda other=other: loops.products(left, other))
        assert in_c.tobytes() == in_numpy.tobytes()
        assert np.allclose(in_c, left.T @ other)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_sum_rows(both, dtype):
    random = np.random.default_rng(5)
    for width in (1, 7, 129, 20_003):
        matrix = random.normal(50, 9, (3, width)).astype(dtype)
        in_c, in_numpy = both(lambda matrix=matrix: loops.sum_rows(matrix, matrix[:, 0]))
        assert in_c.T.tolist() == [list(loops.sum_and_extremes(row, row[0])) for row in matrix]
        np.testing.assert_array_equal(in_c, in_numpy)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2"])
@pytest.mark.parametrize("inner", [1, 3, 257, 1002])
def test_count_levels(both, dtype, inner):
    values = np.random.default_rng(6).integers(0, 1 << 16, (9, 3, inner)).astype(dtype)
    in_c, in_numpy = both(lambda: loops.count_levels(values))
    np.testing.assert_array_equal(in_c, in_numpy)
    for slot, counts in enumerate(in_c):
        levels, expected = np.unique(values[:, slot], return_counts=True)
        assert counts[levels].tolist() == expected.tolist()
        assert counts.sum() == 9 * inner


def _texts(start, gaps):
    """Texts on both sides of each length that matters, in chunks that are slices of others."""
    random = np.random.default_rng(5)
    letters = ["a", "b", "\0", "\x7f", "é", "😀"]
    words = [
        start + "".join(letters[n] for n in random.integers(6, size=size))
        for size in random.integers(20, size=3_000)
    ]
    words += [start + "a" * size + end for size in range(30) for end in ("", "\0", "b")]
    words += [None] * gaps
    texts = pl.Series("^a.*$", words)[random.integers(len(words), size=9_000)]
    return pl.concat([texts[7:4_000], texts[4_100:]], rechunk=False)


@pytest.mark.parametrize("start", ["", "https://example.org/"])
@pytest.mark.parametrize("gaps", [0, 100])
@pytest.mark.parametrize("rows", [0, 1, 2, 3, 9_000])
def test_words_of_texts(both, start, gaps, rows):
    texts = _texts(start, gaps).head(rows)
    values = texts.to_list()
    null, present = [None] * (None in values), [x for x in dict.fromkeys(values) if x is not None]
    for in_order, expected in ((False, present), (True, sorted(present, key=str.encode))):
        for words, places in both(partial(words_of, texts, in_order=in_order)):
            assert words.to_list() == null + expected
            assert words.gather(places).to_list() == values
    for hashes in both(lambda: murmur3(texts)):
        assert hashes.tolist() == [0 if x is None else mmh3.hash(x) for x in values]


def test_words_of_nothing_but_nulls(both):
    for words, places in both(lambda: words_of(pl.Series([None, None], dtype=pl.String))):
        assert (words.to_list(), places.tolist()) == ([None], [0, 0])


@pytest.mark.parametrize(
    ("low", "dtype"),
    [(-128, pl.Int8), (0, pl.UInt8), (1, pl.Int32), (-(2**63), pl.Int64), (2**63 - 10, pl.Int64)],
)
@pytest.mark.parametrize("gap", [[], [None]])
def test_whole_keys_are_numbered_in_order(low, dtype, gap):
    rows = [(key, word) for word in ("b", None, "a") for key in [low + 9, *gap, low, low + 2]][1:]
    keys, slots = factorize(pl.DataFrame(rows, {"key": dtype, "word": pl.String}, orient="row"))
    assert keys.rows() == sorted(rows, key=lambda row: [(x is not None, x) for x in row])
    assert keys[slots.index].rows() == rows


def test_sum_slots(both):
    random = np.random.default_rng(6)
    values, slots, origins = random.normal(size=500), random.integers(6, size=500), np.arange(7.0)
    in_c, in_numpy = both(lambda: loops.sum_slots(values, slots, origins))
    np.testing.assert_array_equal(in_c, in_numpy)
    apart = [values[slots == slot] - slot for slot in range(7)]
    np.testing.assert_allclose(in_c.T, [(x.sum(), x @ x) for x in apart])
    with pytest.raises(IndexError):
        loops.sum_slots(values, slots + 2, origins)


def test_measure_slots(both):
    random = np.random.default_rng(7)
    values, slots = random.normal(size=500), random.integers(6, size=500)
    in_c, in_numpy = both(lambda: loops.measure_slots(values, slots, 7))
    for ours, theirs in zip(in_c, in_numpy, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    groups = [values[slots == slot] for slot in range(6)]
    expected = [*((len(x), x.sum(), x.min(), x.max()) for x in groups), (0, 0, np.inf, -np.inf)]
    np.testing.assert_allclose(np.transpose(in_c), expected)
    with pytest.raises(IndexError):
        loops.measure_slots(values, slots + 2, 7)


@pytest.mark.parametrize("dtype", ["i4", "i8"])
@pytest.mark.parametrize("rows", [0, 9, 2_000])
@pytest.mark.parametrize("is_paired", [False, True])
def test_rank_codes(both, dtype, rows, is_paired):
    codes, major = np.random.default_rng(8).integers(10, size=(2, rows))
    expected = np.unique(major * 10 + codes if is_paired else codes, return_inverse=True)
    terms = (major, 10, 100) if is_paired else (None, 0, 10)
    for found in both(lambda: loops.rank_codes(codes.astype(dtype), *terms)):
        assert [x.tolist() for x in found] == [x.tolist() for x in expected]
    for stray in (-1, 10):
        with pytest.raises(IndexError):
            loops.rank_codes(np.array([stray], dtype), None, 0, 10)


@pytest.mark.parametrize("places", [None, np.array([1, 1, 0])])
def test_mix_bits_is_splitmix64(both, places):
    def mixed():
        bits = np.array([0, 0, 0] if places is None else [0, 0], np.uint64)
        loops.mix_bits(hashes := np.array([0, 1234567, 0], np.uint64), bits, places)
        return hashes.tolist()

    # These are the generator's first outputs from the seeds 0 and 1234567.
    assert both(mixed) == ([0xE220A8397B1DCDAF, 6457827717110365317, 0xE220A8397B1DCDAF],) * 2
    with pytest.raises(IndexError):
        loops.mix_bits(np.zeros(3, np.uint64), np.zeros(1, np.uint64), places)


@pytest.mark.parametrize("start", ["", "https://example.org/"])
@pytest.mark.parametrize("distinct", [3, 90_000])
def test_long_chunks_of_texts_are_numbered_and_found(both, start, distinct):
    """The table grows several times, and a chunk's bitmap starts in the middle of a byte."""
    numbers = pl.Series(np.random.default_rng(9).integers(distinct, size=120_000))
    texts = (start + numbers.cast(pl.String)).set(numbers % 7 == 1, None)
    copy = pl.Series(texts[50_003:].to_list())
    texts = pl.concat([texts[3:20_001], copy, texts[20_005:40_000]], rechunk=False)
    values = texts.to_list()
    keys = list(dict.fromkeys(values[:30_000]))[::-1]
    known = {key: place for place, key in enumerate(keys)}
    for words, places in both(lambda: words_of(texts)):
        assert words.to_list() == [None, *(x for x in dict.fromkeys(values) if x is not None)]
        assert words.gather(places).to_list() == values
    for found in both(lambda: KeyIndex(pl.Series(keys)).find(texts)):
        assert found.tolist() == [known.get(x, -1) for x in values]
    for hashes in both(lambda: murmur3(texts)):
        assert hashes.tolist() == [0 if x is None else mmh3.hash(x) for x in values]
