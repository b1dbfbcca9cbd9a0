import random

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
from tests.support import fit, lake_of, quietly

AMOUNTS = np.random.default_rng(0).lognormal(6, 1.5, 3000).round(2)
DOLLARS = [f"${amount:,.2f}" for amount in AMOUNTS]
NOISE = np.random.default_rng(1).normal(size=len(AMOUNTS))


def by_every_route(scaler, data, column="x"):
    result = scaler.transform(data)
    assert_frame_equal(scaler.transform(data.lazy()).collect(), result, check_exact=True)
    assert list(map(scaler.transform_row, data.to_dicts())) == result.to_dicts()
    return result[column].to_list()


@pytest.mark.parametrize(
    "cells",
    [
        {"$1,200.50": 1200.5, "-$3": -3, "$-.50": -0.5, "($4.00)": -4, "$ -": None, "0": 0},
        {"US$32,370.00": 32370, "US$ 5": 5, "US$1.1m": 1.1e6, "US$2 billion": 2e9},
        {"₹12.50": 12.5, "₹1,23,456": 123456, "₹500/-": 500, "₹ 1.5 Cr": 1.5e7},
        {"Rs.500": 500, "Rs. 2 lakhs": 2e5},
        {"1.234,56 €": 1234.56, "1.200 €": 1200, "€12,-": 12, "1\u00a0200,5\u00a0€": 1200.5},
        {"CHF 1'200.50": 1200.5, "7 CHF": 7},
        {"12.5%": 12.5, "\u22123 %": -3, "(1.5%)": -1.5, "<1%": 1},
        {"(1,566.50)": -1566.5, "12.50-": -12.5, "+7": 7, "1e3": 1000, "5.": 5, "inf": np.inf},
        {"74 bhp": 74, "103.52BHP": 103.52, " ": None, "N/A": None, "..": None},
        {"1 year": 1, "10+ years": 10, "< 2 Years": 2},
        {"19M": 19e6, "201k": 201e3, "1.1B": 1.1e9, "10,000+": 1e4, "5M+": 5e6},
        {"5m": 5, "2.5 m": 2.5},
        {"300 K": 300},
        {"1st": 1, "69th": 69},
        {"60 m2": 60, "7.5m2": 7.5},
        {"4.1/5": 4.1, "3 /5": 3},
    ],
    ids=lambda cells: next(iter(cells)),
)
def test_amounts_as_people_write_them(cells):
    data = pl.DataFrame({"x": [*cells, None]})
    assert by_every_route(fit(data, ss.Number("x")), data) == [*cells.values(), None]


def test_frames_and_records_agree_on_any_text():
    chance = random.Random(0)
    pieces = [*"0123456789" * 3, *".,.,-+() $€%kMe_/'", "000", "kg", "inf", "nan", "\u00a0", "٣"]
    texts = ["".join(chance.choices(pieces, k=chance.randint(1, 6))) for _ in range(4000)]
    for unit, comma in [("", False), ("", True), ("$", False)]:
        step = ss.Number("x", unit=unit, decimal_comma=comma, invalid="null")
        scaler = fit(pl.DataFrame({"x": ["1"]}), step)
        found = by_every_route(scaler, pl.DataFrame({"x": texts}))
        assert 500 < found.count(None) < 3500


@pytest.mark.parametrize("kind", ["frame", "csv", "lake", "stream"])
def test_a_numeric_step_reads_the_text_that_it_names_in_one_pass(kind, tmp_path):
    data = pl.DataFrame({"x": DOLLARS, "n": NOISE})
    data.write_csv(tmp_path / "a.csv")
    source = {
        "frame": data,
        "csv": tmp_path / "a.csv",
        "lake": lake_of(tmp_path / "lake", data, 3),
        "stream": pa.RecordBatchReader.from_stream(data.to_arrow()),
    }[kind]
    ss.fit(source, ss.Standard("x")).save(tmp_path / "saved")
    scaler = ss.load(tmp_path / "saved")
    expected = (AMOUNTS - AMOUNTS.mean()) / AMOUNTS.std()
    assert scaler.passes == 1
    np.testing.assert_allclose(by_every_route(scaler, data.head(50)), expected[:50])
    np.testing.assert_allclose(scaler.transform(tmp_path / "a.csv").collect()["x"], expected)
    np.testing.assert_allclose(scaler.transform(pl.DataFrame({"x": AMOUNTS}))["x"], expected)
    np.testing.assert_allclose(scaler.inverse_transform(scaler.transform(data))["x"], AMOUNTS)


def test_steps_that_take_all_numbers_take_a_csv_files_amounts(tmp_path):
    (path := tmp_path / "a.csv").write_text("x,word\n$1,a\n$3.00,b\n")
    for step in (ss.Standard(), ss.Auto()):
        assert ss.fit(path, step).transform(path).collect()["x"].to_list() == [-1, 1]
    assert ss.fit(path, ss.Number()).transform(path).collect().rows() == [(1, "a"), (3, "b")]
    assert ss.describe(path, "x")["mean"].item() == 2


def test_a_window_reads_amounts(tmp_path):
    (path := tmp_path / "a.csv").write_text("t,x\n1,$10\n2,$20\n3,$60\n")
    steps = [ss.Window("x", over=2), ss.MaxAbs("x_mean_2")]
    result = ss.fit(path, steps, time="t").transform(path).collect()
    assert result["x_mean_2"].to_list() == [None, 10 / 15, 1]


@pytest.mark.parametrize("pair", [("$5", "€5"), ("5 kg", "5 lb"), ("5 mW", "5 MW"), ("$5", "A$5")])
def test_units_are_never_taken_as_one(pair, tmp_path):
    usual, other = pair
    mixed = lake_of(tmp_path, pl.DataFrame({"x": [usual] * 2000 + [other]}), 2)
    for step in (ss.Number("x"), ss.Standard("x")):
        with pytest.raises(ss.DataError, match="mixes units or currencies"):
            ss.fit(mixed, step)
    scaler, later = fit(pl.DataFrame({"x": [usual]}), ss.MaxAbs("x")), pl.DataFrame({"x": [other]})
    for call in (scaler.transform, scaler.update, lambda _: scaler.transform_row({"x": other})):
        with pytest.raises(ss.DataError, match=other.replace("$", r"\$")):
            call(later)
    with pytest.raises(ss.DataError, match="mixes units"):
        scaler.merge(fit(later, ss.MaxAbs("x")))


def test_bare_numbers_beside_a_unit_are_a_doubt():
    with pytest.warns(ss.StreamscaleWarning, match="1 number with no unit, such as '0.5'"):
        ss.fit(pl.DataFrame({"x": ["5%", "7%", "0.5"]}), ss.Number("x"))
    data = pl.DataFrame({"x": ["5", "7", "9 lb", "soon"]})
    with pytest.raises(ss.DataError, match="mixes units"):
        ss.fit(data.head(3), ss.Number("x"))
    with pytest.raises(ss.DataError, match="holds 'soon'"):
        ss.fit(data, ss.Number("x"))
    scaler = ss.fit(data, ss.Number("x", unit="", invalid="null"))
    assert by_every_route(scaler, data) == [5, 7, None, None]


def test_a_late_cell_settles_the_decimal_mark(tmp_path):
    data = pl.DataFrame({"x": ["2.000"] * 2000 + ["0,5"]})
    scaler = ss.fit(lake_of(tmp_path, data, 2), ss.MaxAbs("x"))
    assert (scaler.passes, scaler.params["scale"][-1]) == (2, 2000)
    with pytest.raises(ss.DataError, match="decimal_comma=True"):
        ss.fit(pa.RecordBatchReader.from_stream(data.to_arrow()), ss.MaxAbs("x"))
    with pytest.raises(ss.DataError, match="decimal_comma=True"):
        ss.fit(data.head(5), ss.MaxAbs("x")).update(data.tail(1))
    with pytest.warns(ss.StreamscaleWarning, match="does not settle its decimal mark"):
        ss.fit(pl.DataFrame({"x": ["1,234", "2,500"]}), ss.Number("x"))


def test_only_plain_numbers_are_exported():
    data = pl.DataFrame({"x": ["1.5", " ..", "NA", "", "3"]})
    scaler = ss.fit(data, ss.MaxAbs("x"))
    assert duckdb.sql(scaler.to_sql("data")).pl()["x"].to_list() == [0.5, None, None, None, 1]
    with pytest.raises(ss.UsageError, match="more than plain numbers"):
        ss.fit(pl.DataFrame({"x": ["$1"]}), ss.MaxAbs("x")).to_sql("data")


def test_drift_and_the_report_describe_the_numbers():
    data = pl.DataFrame({"x": DOLLARS})
    dearer = pl.DataFrame({"x": [f"${amount + 5000:.2f}" for amount in AMOUNTS]})
    for step in (ss.Standard("x"), ss.Auto(model="tree")):
        scaler = fit(data, step, profile=True)
        assert not scaler.drift(data[::2])["drifted"].item()
        assert "mean moved" in scaler.drift(dearer)["reason"].item()
        assert "read as numbers in $" in scaler._repr_html_()


@pytest.mark.parametrize("model", ["linear", "tree", "embedding"])
@pytest.mark.parametrize("as_csv", [False, True])
@pytest.mark.parametrize(
    ("spell", "odd"),
    [("${:,.2f}", None), ("{:.2f}", ".."), ("{:.2f}", "2100 - 2850"), ("{:.2f} m", "3 ft")],
)
def test_auto_treats_amounts_as_it_treats_numbers(model, as_csv, spell, odd, tmp_path):
    gaps = 0 if odd is None else 1200 if odd == ".." else 1
    texts = [odd] * gaps + [spell.format(amount) for amount in AMOUNTS[gaps:]]
    clean = pl.DataFrame({"x": [None] * gaps + AMOUNTS[gaps:].tolist(), "y": NOISE})
    source = data = clean.with_columns(x=pl.Series(texts))
    if as_csv:
        data.write_csv(source := tmp_path / "a.csv")
    step = ss.Auto(model=model, target="y")
    if gaps == 1:
        with pytest.warns(ss.StreamscaleWarning, match=f"other text is a gap, such as '{odd}'"):
            scaler = ss.fit(source, step)
    else:
        scaler = ss.fit(source, step)
    scaler.save(tmp_path / "saved")
    result = ss.load(tmp_path / "saved").transform(source).lazy().collect()
    assert_frame_equal(result, ss.fit(clean, step).transform(clean))
    assert scaler.passes <= 3
    assert [scaler.transform_row(row) for row in data.head(3).to_dicts()] == result[:3].to_dicts()


def test_auto_gives_each_currency_a_column_and_warns_of_a_new_one():
    data = pl.DataFrame({"x": DOLLARS[:60] + [f"€{n}.50" for n in range(40)]})
    with pytest.warns(ss.StreamscaleWarning, match="mixes units or currencies"):
        scaler = ss.fit(data, ss.Auto(model="tree"))
    assert scaler.transform_row({"x": "€2"}) == {"x": None, "x_€": 2}
    assert scaler.transform_row({"x": "$2"}) == {"x": 2, "x_€": None}
    with pytest.warns(ss.StreamscaleWarning, match="other text too"):
        assert ss.fit(data[:60], ss.Auto(model="tree")).transform_row({"x": "€2"}) == {"x": None}


@pytest.mark.parametrize(
    "spell",
    [
        "{:05d}",
        "A{}",
        "HB {}",
        "INV-{}",
        "+47123450{:02d}",
        "10.0.0.{}",
        "{0} Elm Street No {0}",
        "{}x4",
    ],
)
def test_auto_takes_no_code_for_a_number(spell):
    data = pl.DataFrame({"x": [spell.format(n % 30) for n in range(600)]})
    assert "number" not in fit(data, ss.Auto(model="tree")).params["step"]


def test_auto_keeps_text_that_was_declared_so(tmp_path):
    data = pl.DataFrame({"x": [str(n % 30) for n in range(600)]})
    data.write_csv(path := tmp_path / "a.csv")
    assert "number" in ss.fit(data, ss.Auto(model="tree")).params["step"]
    for source in (data.cast(pl.Categorical), ss.csv(path, schema={"x": pl.String})):
        assert "number" not in ss.fit(source, ss.Auto(model="tree")).params["step"]


@pytest.mark.parametrize("step", [ss.Target("c", target="y"), ss.Auto(model="tree", target="y")])
@pytest.mark.parametrize("first", [None, "0", "NA"])
def test_a_target_of_amounts_is_numbers(step, first, tmp_path):
    lead = 0 if first is None else 1500
    numbers = [{"0": 0.0}.get(first)] * lead + AMOUNTS[lead:].tolist()
    clean = pl.DataFrame({"c": [f"c{n % 7}" for n in range(3000)], "n": NOISE, "y": numbers})
    data = clean.with_columns(y=pl.Series([first] * lead + DOLLARS[lead:]))
    data.write_csv(path := tmp_path / "a.csv")
    for source in (data, path):
        scaler = ss.fit(source, step)
        assert_frame_equal(scaler.transform(data), ss.fit(clean, step).transform(clean))
        assert scaler.passes <= 3


@pytest.mark.parametrize("gap", ["NA", "?", "null", "None"])
@pytest.mark.parametrize("place", [0, 2999])
def test_a_gap_in_a_target_is_no_class(gap, place):
    labels = pl.Series(np.where(NOISE > 0, "yes", "no"))
    clean = pl.DataFrame({"c": [f"c{n % 7}" for n in range(3000)], "n": AMOUNTS})
    clean = clean.with_columns(y=labels.scatter(place, None))
    data, step = clean.fill_null(gap), ss.Auto(model="tree", target="y")
    scaler = ss.fit(data, step)
    assert_frame_equal(scaler.transform(data), ss.fit(clean, step).transform(clean))
    assert scaler.passes <= 3


@pytest.mark.parametrize(
    "classes", [("EU", "NA", "SA"), ("High", "Low", "None"), ("1", "2", "3"), ("+", "-", "0")]
)
def test_classes_that_look_like_gaps_or_numbers_stay(classes):
    data = pl.DataFrame({"c": ["a", "b"] * 30, "n": NOISE[:60], "y": classes * 20})
    scaler = quietly(ss.fit, data, ss.Target("c", target="y"))
    assert scaler.output_columns == [f"c_{name}" for name in classes]


def test_from_a_recipe_and_the_command_line(cli, tmp_path):
    (tmp_path / "a.csv").write_text('x\n"$1,000"\ntbd\n$500\n')
    (tmp_path / "r.toml").write_text('[[step]]\nkind = "number"\ncolumns = ["x"]\nmissing = "tbd"')
    cli("scale", "a.csv", "-o", "one", "--recipe", "r.toml")
    cli("scale", "a.csv", "-o", "two", "--max-abs", "x", "--missing-values", "tbd")
    assert pl.read_parquet(tmp_path / "one")["x"].to_list() == [1000, None, 500]
    assert pl.read_parquet(tmp_path / "two")["x"].to_list() == [1, None, 0.5]
