"""Small inputs on which other scalers have gone wrong, whole and split over files."""

import csv

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from tests.support import fit, lake_of, param, public_data, put

NAN = float("nan")


@pytest.fixture(params=[1, 3], ids=["whole", "in files"])
def source(request, tmp_path):
    def make(values, dtype=None):
        frame = pl.DataFrame({"x": pl.Series(values, dtype=dtype)})
        return (
            frame
            if request.param == 1
            else lake_of(tmp_path, frame, min(request.param, len(frame)))
        )

    return make


def outputs(scaler, values, dtype=None):
    return scaler.transform(pl.DataFrame({"x": pl.Series(values, dtype=dtype)}))["x"].to_list()


def test_transform_does_not_refit(source):
    scaler = ss.fit(source([10, 20, 30]), ss.Standard("x"))
    assert (param(scaler, "center"), param(scaler, "scale")) == pytest.approx(
        (20, 8.16497), abs=1e-5
    )
    assert outputs(scaler, [5, 6, 7]) == pytest.approx([-1.83712, -1.71464, -1.59217], abs=1e-5)


@pytest.mark.parametrize(("value", "copies"), [(14.62, 1000), (1e308, 2), (-1e-308, 3)])
@pytest.mark.parametrize("step", [ss.Standard(), ss.Robust(), ss.MinMax()], ids=repr)
def test_a_constant_becomes_exactly_zero(source, value, copies, step):
    scaler = ss.fit(source([value] * copies), step)
    assert (param(scaler, "center"), param(scaler, "scale"), outputs(scaler, [value])) == (
        value,
        1,
        [0],
    )


def test_rounding_noise_is_constant(source):
    assert param(ss.fit(source([0.1 + 0.2, 0.3, 0.3]), ss.Standard()), "scale") == 1


def test_many_rows_at_a_large_offset_are_not_constant(source):
    """scikit-learn's threshold grows with the rows, and gives this column scale 1."""
    values = 1e13 + np.tile([-2.0, 2.0], 5_000)
    assert param(ss.fit(source(values), ss.Standard()), "scale") == pytest.approx(2, rel=1e-12)


@pytest.mark.parametrize(
    ("step", "expected"),
    [(ss.MinMax(), [0, 0.5, 1]), (ss.Robust(), [-1, 0, 1]), (ss.MaxAbs(), [1 / 3, 2 / 3, 1])],
)
def test_there_is_no_absolute_epsilon(source, step, expected):
    values = [1e-16, 2e-16, 3e-16]
    assert outputs(ss.fit(source(values), step), values) == pytest.approx(expected)


@pytest.mark.parametrize("order", [1, -1])
def test_a_file_of_nan_does_no_harm(tmp_path, order):
    for name, values in zip("ab", [[1.0, 2, 3], [NAN, NAN]][::order], strict=True):
        put(tmp_path / f"{name}.parquet", {"x": values})
    batches = (pl.DataFrame({"x": values}) for values in [[1.0, 2, 3], [NAN, NAN]][::order])
    for scaler in (ss.fit(tmp_path, ss.Standard()), ss.fit(batches, ss.Standard())):
        assert scaler.params.select("center", pl.col("scale") ** 2, "missing").row(
            0
        ) == pytest.approx((2, 2 / 3, 2))


@pytest.mark.parametrize(
    ("step", "values", "expected"),
    [(ss.MaxAbs(), [-128, 0, 64], [-1, 0, 0.5]), (ss.MinMax(), [-100, 0, 100], [0, 0.5, 1])],
)
def test_small_integers_do_not_overflow(source, step, values, expected):
    assert outputs(ss.fit(source(values, pl.Int8), step), values, pl.Int8) == expected


@pytest.mark.parametrize("step", [ss.MaxAbs(), ss.MinMax()])
def test_the_maximum_gives_exactly_one(source, step):
    assert outputs(ss.fit(source(range(1, 50)), step), range(1, 50))[-1] == 1


def test_sorted_files_give_the_quartiles_of_the_whole(tmp_path):
    scaler = ss.fit(lake_of(tmp_path, pl.DataFrame({"x": range(1, 101)}), 10), ss.Robust())
    assert (param(scaler, "center"), param(scaler, "scale")) == (50.5, 49.5)


def test_a_zero_range_between_quartiles_warns(source):
    with pytest.warns(ss.StreamscaleWarning, match="'x' varies but its iqr is zero.*MaxAbs"):
        scaler = ss.fit(source([10, 10, 10, 10, 12]), ss.Robust())
    assert outputs(scaler, [10, 10, 10, 10, 12]) == [0, 0, 0, 0, 2]


def test_quartiles_at_the_end_of_a_run_of_zeros(source):
    random = np.random.default_rng(0)
    values = random.permutation(np.concatenate([np.zeros(750_100), 100 + random.random(249_900)]))
    with pytest.warns(ss.StreamscaleWarning, match="iqr is zero"):
        scaler = ss.fit(source(values), ss.Robust())
    assert scaler.params.select("center", "scale", "rank_error").row(0) == (0, 1, 0)


def test_columns_match_by_name():
    scaler = ss.fit(pl.DataFrame({"a": [0, 2], "b": [100, 300]}), ss.Standard())
    assert scaler.transform(pl.DataFrame({"b": [100, 300], "a": [0, 2]})).to_dict(
        as_series=False
    ) == {"b": [-1, 1], "a": [-1, 1]}


def test_lists_share_one_maximum(source):
    lists = [[0, 5, 10], [0, 20]]
    assert outputs(ss.fit(source(lists), ss.MaxAbs("x")), lists) == [[0, 0.25, 0.5], [0, 1]]


def test_categories_are_ranked_on_total_counts(tmp_path):
    put(tmp_path / "1.parquet", {"x": list("aaaaabbbbzzz")})
    put(tmp_path / "2.parquet", {"x": list("cccccddddzzz")})
    assert ss.fit(tmp_path, ss.Ordinal(max_categories=2)).categories("x") == ["z"]


def test_the_text_null_collides_with_real_nulls(source):
    with pytest.raises(ss.DataError, match=r"'x_null'.*collides"):
        ss.fit(source(["null", None, "a"]), ss.OneHot())


def test_one_and_one_point_zero_are_one_category(tmp_path):
    put(tmp_path / "1.parquet", {"payment": [1.0]})
    put(tmp_path / "2.parquet", {"payment": [1]})
    scaler = ss.fit(tmp_path, ss.OneHot("payment"))
    assert scaler.transform(pl.DataFrame({"payment": [1, 2]})).to_dict(as_series=False) == {
        "payment_1": [1, 0]
    }


def test_zero_and_minus_zero_are_one_edge(source):
    values = [-2.0, -1.0] * 5 + [0.0] * 20 + [-0.0] * 20 + [1.0, 2.0] * 5
    with pytest.warns(ss.StreamscaleWarning, match="only 2 of its 5 bins"):
        scaler = ss.fit(source(values), ss.Bins())
    assert outputs(scaler, [-1, -0.0, 0.0, 1, NAN, None], pl.Float64) == [0, 1, 1, 1, None, None]


@pytest.mark.parametrize("dtype", [pl.Float64, pl.Null])
@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (ss.Impute("x"), [0, 4]),
        (ss.Standard("x"), [None, 4]),
        (ss.Robust("x"), [None, 4]),
        (ss.MinMax("x"), [None, 4]),
        (ss.Clip("x"), [None, 4]),
        (ss.Quantile("x"), [None, 4]),
        (ss.Ordinal("x"), [None, -1]),
    ],
)
def test_a_column_with_no_values_is_kept(source, dtype, step, expected):
    with pytest.warns(ss.StreamscaleWarning, match="'x' has no values"):
        scaler = ss.fit(source([None] * 3, dtype), step)
    assert outputs(scaler, [None, 4.0]) == expected


@pytest.mark.parametrize(
    "name",
    ["PiDigits", "Lottery", "Lew", "Mavro", "Michelso", "NumAcc1", "NumAcc2", "NumAcc3", "NumAcc4"],
)
def test_nist_certified_values(source, name):
    folder = public_data("nist")
    certified = next(
        row
        for row in csv.DictReader((folder / "certified.csv").read_text().splitlines())
        if row["name"] == name
    )
    scaler = fit(source(np.loadtxt(folder / f"{name}.dat", skiprows=60)), ss.Standard(ddof=1))
    digits = {"NumAcc3": 9, "NumAcc4": 8}.get(name, 13)
    assert param(scaler, "center") == pytest.approx(float(certified["mean"]), rel=1e-14)
    assert param(scaler, "scale") == pytest.approx(
        float(certified["std_ddof1"]), rel=10**-digits, abs=0
    )
