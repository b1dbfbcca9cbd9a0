"""Stand-ins become null, in any source and by any route."""

import pickle
from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
from tests.support import OnlyStream, lake_of, param, put, set_tuning

LONG = 2**60 + 1
VALUES = [-200, -999.9, LONG, 1e-300, 1e300, "?", date(9999, 12, 31), datetime(1900, 1, 1)]
NOON = datetime(1900, 1, 1, 12)


@pytest.mark.parametrize(
    ("dtype", "stand_ins", "others"),
    [
        (pl.Int64, [-200, LONG], [LONG - 1, -999, -1000, 0]),
        (pl.UInt8, [], [56, 0, 200]),
        (pl.Float64, [-200.0, -999.9, float(np.float32(-999.9))], [-200.5, 0.0]),
        (pl.Float32, [-200.0, -999.9], [0.0, 3e38]),
        (pl.Decimal(9, 1), [Decimal(-200), Decimal("-999.9")], [Decimal(0)]),
        (pl.Decimal(9, 0), [Decimal(-200)], [Decimal(-1000), Decimal(-999)]),
        (pl.String, ["?"], ["-200", "??", ""]),
        (pl.Categorical, ["?"], ["a"]),
        (pl.Enum(["a", "b"]), [], ["a"]),
        (pl.Boolean, [], [True, False]),
        (pl.Date, [date(9999, 12, 31), date(1900, 1, 1)], [date(2024, 1, 1)]),
        (pl.Datetime("ns"), [datetime(1900, 1, 1)], [NOON]),
        (pl.Datetime("us", "UTC"), [datetime(1900, 1, 1, tzinfo=UTC)], [NOON.replace(tzinfo=UTC)]),
    ],
)
def test_a_column_loses_the_stand_ins_that_it_can_hold_and_keeps_its_type(
    dtype, stand_ins, others, tmp_path
):
    data = pl.DataFrame({"x": [*stand_ins, *others, None]}, {"x": dtype})
    expected = pl.DataFrame({"x": [*[None] * len(stand_ins), *others, None]}, {"x": dtype})
    scaler = pickle.loads(pickle.dumps(ss.fit(data, ss.Missing("x", values=VALUES))))
    assert_frame_equal(scaler.transform(data), expected, check_exact=True)
    assert_frame_equal(scaler.transform(data.lazy()).collect(), expected, check_exact=True)
    assert [scaler.transform_row(row) for row in data.to_dicts()] == expected.to_dicts()
    scaler.write(put(tmp_path / "in.parquet", data), tmp_path / "out")
    assert pl.read_parquet(tmp_path / "out").to_dicts() == expected.to_dicts()


def test_later_data_may_be_wider_but_not_of_another_kind():
    scaler = ss.fit(pl.DataFrame({"x": [1]}, {"x": pl.Int8}), ss.Missing(values=[-200, 0.5]))
    assert scaler.transform(pl.DataFrame({"x": [-200, 0.5, 2]}, {"x": float}))["x"].to_list() == [
        *(None, None, 2)
    ]
    assert scaler.transform_row({"x": 0.5}) == {"x": None}
    with pytest.raises(ss.DataError, match="holds String"):
        scaler.transform(pl.DataFrame({"x": ["-200"]}))


def test_long_ids_survive_in_pandas():
    data = pd.DataFrame({"id": [LONG, -1]})
    assert ss.fit(data, ss.Missing(values=-1)).transform(data)["id"].tolist() == [LONG, pd.NA]


def test_it_takes_no_pass_and_equals_a_fit_on_clean_data():
    dirty = pl.DataFrame({"x": [1.0, -200, 4, 9, -200], "c": ["a", "?", "b", "a", "a"]})
    clean = pl.DataFrame({"x": [1.0, None, 4, 9, None], "c": ["a", None, "b", "a", "a"]})
    for steps in ([ss.Impute(), ss.Standard(), ss.OneHot()], [ss.Auto()]):
        for columns in ((), ("x", "c")):
            missing = ss.Missing(*columns, values=[-200, "?"])
            scaler = ss.fit(OnlyStream(dirty.to_arrow()), [missing, *steps])
            assert_frame_equal(scaler.transform(dirty), ss.fit(clean, steps).transform(clean))


def test_the_inverse_leaves_gaps():
    data = pl.DataFrame({"x": [1, -200, 3], "id": [LONG, 1, -200]})
    scaler = ss.fit(data, [ss.Missing(values=[-200]), ss.Standard("x")])
    restored = scaler.inverse_transform(scaler.transform(data))
    assert restored.to_dict(as_series=False) == {"x": [1, None, 3], "id": [LONG, 1, None]}


def test_drift_and_the_report_see_gaps_and_not_stand_ins(tmp_path):
    x = np.random.default_rng(0).normal(size=(2, 1000))
    old, new = (pl.DataFrame({"x": np.append(part, [-200.0] * 100)}) for part in (x[0], x[1] + 2))
    scaler = ss.fit(old, [ss.Missing(values=[-200]), ss.Robust()])
    assert scaler.drift(new)["mean_shift"].item() == pytest.approx(2, abs=0.2)
    scaler.report(tmp_path / "report.html")
    assert "null for -200" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("word", ["?", "not asked"])
@pytest.mark.parametrize("columns", [(), ("x",)])
def test_numbers_in_csv_are_numbers_whatever_stands_among_them(
    word, columns, tmp_path, monkeypatch
):
    set_tuning(monkeypatch, csv_sample_bytes=40, csv_block_bytes=40)
    path = tmp_path / "a.csv"
    path.write_text("x;label\n" + f"1,5;1\n{word};{word}\n3,5;2\n" * 9)
    fitted = ss.fit(path, [ss.Missing(*columns, values=[word]), ss.Auto()], exclude="label")
    scaler = pickle.loads(pickle.dumps(fitted))
    scaler.write(path, tmp_path / "out")
    written = pl.read_parquet(tmp_path / "out")
    assert written["x"].to_list() == [-1, None, 1] * 9
    assert written["label"].equals(ss.scan(path).collect()["label"])
    rows = [scaler.transform_row({"x": x})["x"] for x in (1.5, word, " 3.5", "", None)]
    assert rows == [-1, None, 1, None, None]
    assert scaler.transform(pl.DataFrame({"x": ["1.5", word]}))["x"].to_list() == [-1, None]


@pytest.mark.parametrize(
    "steps",
    [
        [ss.Missing(values=["?", -200]), ss.Standard("x")],
        [ss.Missing("x", values=["?", -200], parse=True), ss.Auto()],
    ],
)
def test_text_is_read_as_numbers_on_request_or_for_a_step_that_names_it(steps):
    data = pl.DataFrame({"x": ["1.5", " ?", "3.5", "-200.0"]})
    scaler, expected = ss.fit(data, steps), [-1, None, 1, None]
    assert scaler.transform(data.lazy()).collect()["x"].to_list() == expected
    assert [scaler.transform_row(row)["x"] for row in data.to_dicts()] == expected
    assert duckdb.sql(scaler.to_sql("data")).pl()["x"].to_list() == expected
    assert scaler.transform(pl.DataFrame({"x": [3.5, -200]}))["x"].to_list() == [1, None]
    for call in (scaler.transform_row, lambda row: scaler.transform(pl.DataFrame([row]))):
        with pytest.raises(ss.DataError, match="'x' is read as numbers, but holds '1_0'"):
            call({"x": "1_0"})
    with pytest.raises(ss.UsageError, match=r"step on 'x'.*text as numbers"):
        scaler.to_onnx()


def test_a_reader_keeps_the_stand_ins_that_an_earlier_step_is_to_see(tmp_path):
    (path := tmp_path / "a.csv").write_text("c\nred\nnone\n")
    steps = [ss.Impute(strategy="constant"), ss.Missing(values="none")]
    assert ss.fit(path, steps).transform(path).collect()["c"].to_list() == ["red", None]


@pytest.mark.parametrize("steps", [[], ["--standard", "x"], ["--recipe", "recipe.toml"]])
def test_the_flag_goes_with_any_steps(steps, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipe.toml").write_text('[[step]]\nkind = "standard"\ncolumns = ["x"]\n')
    data = pl.DataFrame(
        {
            "x": [1.5, -200, 3.5, -9.5],
            "id": [LONG, -200, 2, 3],
            "on": [date(9999, 12, 31), *[date(2024, 1, 1)] * 3],
            "y": [-200] * 4,
        }
    )
    flags = ["--missing-values", "-200,9999-12-31", "--missing-values", "-9.50", "--exclude", "y"]
    lake = lake_of(tmp_path / "lake", data, 2)
    cli("scale", lake, "-o", "out", *flags, "--missing-values", "-", *steps, "--save", "s")
    written = pl.read_parquet(tmp_path / "out")
    assert written["x", "id", "y"].rows() == [
        *((-1, LONG, -200), (None, None, -200), (1, 2, -200), (None, 3, -200))
    ]
    assert written["on"].null_count() == 1
    assert ss.load("s").params.filter(step="standard")["missing"].item() == 2


def test_slips_are_named(tmp_path):
    for values in ([], [None], [[1]], [True], [NOON.replace(tzinfo=UTC)]):
        with pytest.raises(ss.UsageError, match="values"):
            ss.Missing(values=values)
    with pytest.warns(ss.StreamscaleWarning, match="Add -200 to values"):
        scaler = ss.fit(pl.DataFrame({"x": [1]}), ss.Missing(values=["-200"]))
    assert param(scaler, "note") == "null for '-200'"
    (recipe := tmp_path / "recipe.toml").write_text('[[step]]\nkind = "missing"\n')
    with pytest.raises(ss.UsageError, match="values"):
        ss.read_recipe(recipe)


@pytest.fixture
def readings():
    random = np.random.default_rng(0)
    clean = pl.DataFrame(
        {
            "x": random.normal(size=300).round(3),
            "c": random.choice(list("abc"), 300),
            "remark": [f"remark {n}" for n in range(300)],
            "y": random.normal(size=300),
            "w": random.integers(0, 3, 300),
        }
    )
    clean = clean.with_columns(pl.when(pl.row_index() % 7 > 0).then(pl.col("x", "c")))
    return clean, clean.with_columns(pl.col("x").fill_null(-200), pl.col("c").fill_null("?"))


@pytest.mark.parametrize("model", ["linear", "tree", "embedding"])
def test_auto_for_a_model_equals_a_fit_on_clean_data(model, readings, tmp_path):
    clean, dirty = readings
    clean.write_csv(path := tmp_path / "a.csv", null_value="?")
    auto = ss.Auto(model=model, target="y")
    expected = ss.fit(clean, auto, weight="w")
    for source in (dirty, path):
        scaler = ss.fit(source, [ss.Missing(values=[-200, "?"]), auto], weight="w")
        scaler = pickle.loads(pickle.dumps(scaler))
        assert (scaler.passes, scaler.input_columns) == (expected.passes, expected.input_columns)
        assert_frame_equal(scaler.transform(dirty.drop("remark")), expected.transform(clean))
        assert_frame_equal(scaler.transform(dirty), expected.transform(clean))
        assert "remark" not in scaler.drift(dirty)["column"]
        assert_frame_equal(
            scaler.update(dirty).transform(dirty), expected.update(clean).transform(clean)
        )


def test_auto_warns_of_numbers_that_a_stand_in_made_text(readings):
    data = readings[0].select(pl.col("x").cast(pl.String).fill_null("?"), "c")
    with pytest.warns(ss.StreamscaleWarning, match=r"Missing\('x', values=\['\?'\], parse="):
        ss.fit(data, [ss.Missing(values="?"), ss.Auto()])
    scaler = ss.fit(data, [ss.Missing(values="?"), ss.Auto(model="tree")])
    assert scaler.transform(data)["x"].equals(readings[0]["x"])


@pytest.mark.parametrize("step", [ss.Target("c", target="x"), ss.Standard("y", by="x")], ids=repr)
def test_stand_ins_in_a_target_or_a_key_are_gaps(step, readings, tmp_path):
    clean, dirty = (rows.select("c", "x", "y") for rows in readings)
    clean.write_csv(path := tmp_path / "a.csv", null_value="?")
    expected = ss.fit(clean, step).transform(clean, training=False)
    for source in (dirty, path):
        scaler = pickle.loads(pickle.dumps(ss.fit(source, [ss.Missing(values=[-200, "?"]), step])))
        assert_frame_equal(scaler.transform(source, training=False).lazy(), expected.lazy())


def test_an_earlier_cross_sees_the_stand_ins_of_a_csv_file(tmp_path):
    (path := tmp_path / "a.csv").write_text("a,b\nred,x\n?,y\n")
    result = ss.fit(path, [ss.Cross("a", "b"), ss.Missing(values="?")]).transform(path).collect()
    assert result["a", "a_x_b"].rows() == [("red", "red|x"), (None, "?|y")]
