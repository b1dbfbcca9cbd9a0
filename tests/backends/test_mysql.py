"""Exported SQL, run on MySQL, which has no infinity and ignores case by default."""

import math
import re

import numpy as np
import polars as pl
import pytest
from sklearn.preprocessing import PowerTransformer

import streamscale as ss
from tests.backends.cases import CONTROLS, OTHER_TYPES, Formulas, assert_close
from tests.support import fit

TYPES = {pl.Float64: "DOUBLE", pl.Float32: "FLOAT", pl.Date: "DATE", pl.Decimal: "DECIMAL(9, 2)"}
PAIRS = pl.DataFrame({"a": [1.0, -2.0, 0.0, None, 6.0], "b": [0.0, 0.0, 0.0, 0.0, 3.0]})


def quoted(name):
    return "`" + name.replace("`", "``") + "`"


@pytest.fixture(params=["on", "off"])
def run(mysql, request):
    """Gives the output columns. MySQL may merge subqueries or compute them whole: both must do."""

    def over(scaler, data, text="TEXT"):
        types = TYPES | {pl.String: text}
        columns = [
            f"{quoted(name)} {types.get(dtype.base_type(), 'BIGINT')}"
            for name, dtype in data.schema.items()
        ]
        with mysql.cursor() as cursor:
            cursor.execute(f"SET optimizer_switch = 'derived_merge={request.param}'")
            cursor.execute("DROP TABLE IF EXISTS data")
            cursor.execute(f"CREATE TABLE data ({', '.join(columns)})")
            marks = ", ".join(["%s"] * data.width)
            cursor.executemany(f"INSERT INTO data VALUES ({marks})", data.rows())
            cursor.execute(scaler.to_sql("data", "mysql"))
            assert [field[0] for field in cursor.description] == scaler.transform(data).columns
            return list(zip(*cursor.fetchall(), strict=True))

    return over


@pytest.fixture
def check(run):
    def agrees(scaler, data, **options):
        served = scaler.transform(data, training=False)
        assert_close(run(scaler, data, **options), served, nan_is_null=True)

    return agrees


def test_every_step_agrees(case, check):
    scaler, data, _ = case
    floats = pl.selectors.float().as_expr()
    data = data.with_columns(pl.when(floats.is_finite()).then(floats))
    numbers = pl.selectors.float().as_expr()
    is_infinite = scaler.transform(data).select(pl.any_horizontal(numbers.is_infinite()))
    data = data.filter(~is_infinite.to_series().fill_null(False))
    assert len(data) > 200
    check(scaler, data)


@pytest.mark.parametrize("method", ["yeo-johnson", "box-cox"])
def test_power(run, check, method):
    x = np.random.default_rng(0).lognormal(size=(200, 1))
    scaler = ss.fit(data := pl.DataFrame({"x": x[:, 0]}), ss.Power("x", method=method))
    expected = PowerTransformer(method).fit_transform(x)
    np.testing.assert_allclose(run(scaler, data)[0], expected[:, 0], atol=1e-3)
    check(scaler, pl.DataFrame({"x": [0.5, 0, -3, None, 1e9]}))


def test_other_types(check):
    check(ss.fit(OTHER_TYPES[:2], ss.Ordinal("d", "b", "m", "id")), OTHER_TYPES)


@pytest.mark.parametrize("expression", ["a / b", "ln(b)", "exp(a * 1000)", "1 / (a / b)"])
def test_an_infinite_result_stops_the_query(run, expression):
    import pymysql

    scaler = fit(PAIRS, [ss.Derive(y=expression), ss.Impute("y", strategy="constant", value=1)])
    with pytest.raises(pymysql.Error, match=r"cannot hold this infinite result.*NULLIF"):
        run(scaler, PAIRS)


@pytest.mark.parametrize(
    "expression",
    [
        "a / nullif(b, 0)",
        "b / b",
        "sqrt(a)",
        "ln(nullif(a, 0))",
        "CASE WHEN b <> 0 THEN ln(a / b) / 2 ELSE -1 END",
        "b <> 0 AND a / b > 1",
        "coalesce(b, a / b)",
    ],
)
def test_a_guard_keeps_the_query_going(check, expression):
    check(fit(PAIRS, ss.Derive(y=expression)), PAIRS)


INFINITE = pl.DataFrame({"k": [math.inf, -math.inf, 0.0, 0.0, 1.0], "x": [1.0, 2, 3, 5, 8]})


@pytest.mark.parametrize(
    "step",
    [
        ss.Ordinal("k"),
        ss.Frequency("k"),
        ss.Standard("x", by="k"),
        ss.Clip("x", by="k"),
        ss.Missing("k", values=[math.inf]),
        ss.Missing("k", values=[math.inf, -math.inf, 1]),
    ],
)
def test_an_infinite_key_is_not_zero(check, step):
    check(fit(INFINITE, step), INFINITE[2:])


@pytest.mark.parametrize("step", [ss.Derive(y="x / 0"), ss.Impute("k", strategy="most_frequent")])
def test_a_step_that_needs_an_infinity_is_refused(step):
    with pytest.raises(ss.UsageError, match=f"{step.name} step.*infinit.*MySQL"):
        fit(INFINITE[:1], step).to_sql("t", "mysql")


def test_no_infinity_or_nan_is_spelt(case):
    for dialect in ("mysql", "sqlite"):
        assert not re.search("Infinity|NaN", case[0].to_sql("t", dialect))


@pytest.mark.parametrize(
    "text", ["TEXT", "VARCHAR(9) CHARSET latin1", "TEXT COLLATE utf8mb4_general_ci"]
)
def test_text_is_compared_exactly(check, text):
    words = ["a", "A", "á", "a ", "", " ", "ss", "ß", "\\", None]
    data = pl.DataFrame(dict.fromkeys("cgfm", words) | {"r": words[::-1], "x": range(10)})
    data = data.with_columns(u=pl.lit("A"))
    tests = {"e": "c = 'a'", "i": "c IN ('A', 'ss')", "p": "c = u", "n": "nullif(c, 'a')"}
    steps = [ss.Derive(**tests), ss.Cross("r", "u"), ss.Ordinal("c"), ss.Frequency("f")]
    steps += [ss.Standard("x", by="g"), ss.Missing("m", values=["a", ""])]
    check(fit(data[1:], steps), data, text=text)


def test_control_characters(check):
    data = pl.DataFrame({"c": CONTROLS})
    check(ss.fit(data, ss.Ordinal("c")), data)


def test_text_that_spells_nan_or_infinity_is_not_zero(run, check):
    import pymysql

    data = pl.DataFrame({"x": ["1.5", "?", " -2e3", ".5", "nan", "-inf"]})
    scaler = ss.fit(data[:3], [ss.Missing("x", values=["?"]), ss.MaxAbs("x")])
    check(scaler, data[:-1])
    with pytest.raises(pymysql.Error, match="cannot hold this infinite result"):
        run(scaler, data)


def test_every_operator_of_a_formula_agrees(check):
    data = pl.DataFrame({"a": [-2.5, -1.0, 0.0, 2.0, None, 3.0], "b": [0.3, 2.0, 1.0, -1, 1, None]})
    check(fit(data, Formulas("a", "b")), data)
