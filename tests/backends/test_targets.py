"""Every step through every target, beside the Polars plan. A new step is a line here."""

import sqlite3
import struct
from contextlib import closing
from datetime import date
from decimal import Decimal

import duckdb
import numpy as np
import onnx
import onnxruntime
import polars as pl
import pytest
import sqlglot

import streamscale as ss
from streamscale.backends import sql
from streamscale.steps import KINDS
from tests.support import fit, lake_of, quietly, run_python

NAMES = [
    "*",
    "^a$",
    'say "hi"',
    "it's; DROP TABLE t --",
    "naïve 数",
    "select",
    "a.b",
    "_v1",
    "100%s\\",
    "_1",
    "t",
]
WORDS = ["O'Neil", 'q"', "a\\", "%s?", "null ", "é", "x,y\n", "--"]
CHAINS = [
    ("real", lambda c, _: [ss.Standard(c)]),
    ("whole", lambda c, _: [ss.Robust(c)]),
    ("single", lambda c, _: [ss.MaxAbs(c)]),
    ("real", lambda c, _: [ss.MinMax(c, feature_range=(-1, 0.3), clip=True)]),
    ("tiny", lambda c, _: [ss.Log(c), ss.Scale(c, center="median", scale="l1")]),
    ("whole", lambda c, _: [ss.Scale(c, scale="nonzero_median")]),
    ("real", lambda c, keys: [ss.Standard(c, by=keys[0])]),
    ("single", lambda c, keys: [ss.Robust(c, by=keys)]),
    ("real", lambda c, _: [ss.Impute(c, indicator=True), ss.Log(c)]),
    ("whole", lambda c, _: [ss.Impute(c, strategy="most_frequent")]),
    ("whole", lambda c, _: [ss.Impute(c, strategy="mean"), ss.Ordinal(c)]),
    ("single", lambda c, _: [ss.Clip(c), ss.Impute(c, strategy="constant", value=0.1)]),
    ("real", lambda c, _: [ss.Clip(c, lower=0), ss.Standard(c)]),
    ("whole", lambda c, _: [ss.Quantile(c, n_quantiles=30)]),
    ("real", lambda c, _: [ss.Quantile(c, output="normal", n_quantiles=40)]),
    ("real", lambda c, _: [ss.Bins(c)]),
    ("whole", lambda c, _: [ss.Bins(c, strategy="uniform"), ss.OneHot(c)]),
    ("text", lambda c, _: [ss.OneHot(c, max_categories=4, drop="first")]),
    ("text", lambda c, _: [ss.OneHot(c, min_frequency=0.1, unknown="infrequent")]),
    ("text", lambda c, _: [ss.Ordinal(c, start=2, unknown_value=0, missing_value=1)]),
    ("text", lambda c, _: [ss.Ordinal(c), ss.MinMax(c)]),
    ("text", lambda c, _: [ss.Impute(c, strategy="most_frequent", indicator=True)]),
    ("whole", lambda c, _: [ss.OneHot(c, max_categories=5)]),
    ("single", lambda c, _: [ss.Ordinal(c, unknown_value=None)]),
    ("real", lambda c, _: [ss.Auto(c)]),
]


def column(kind, random, rows, is_new):
    if kind == "text":
        values = pl.Series(
            random.choice(
                WORDS[: 6 + 2 * is_new],
                rows,
                p=None if is_new else [0.3, 0.3, 0.15, 0.15, 0.05, 0.05],
            )
        )
    elif kind == "whole":
        values = pl.Series(random.poisson(3 + is_new, rows) - 2)
    else:
        numbers = random.standard_t(3, rows) * (1 + 2 * is_new)
        numbers = (
            numbers.round(1) if kind == "single" else numbers * (1e-13 if kind == "tiny" else 1)
        )
        numbers[random.integers(0, rows, 10)] = [np.nan, np.inf, -np.inf, 0.0, -0.0] * 2
        values = pl.Series(numbers, dtype=pl.Float32 if kind == "single" else pl.Float64)
    return values.scatter(np.unique(random.integers(0, rows, rows // 10)), None)


@pytest.fixture(scope="module", params=range(3))
def case(request, tmp_path_factory):
    """A saved and loaded scaler, data that it has and has not seen, and the plan's result."""
    random = np.random.default_rng(request.param)
    names = random.permutation(
        NAMES + [f"c{n}" for n in range(len(CHAINS) + 2 - len(NAMES))]
    ).tolist()
    kinds = dict(zip(names, ["text", "whole", *(kind for kind, _ in CHAINS)], strict=True))
    train, new = (
        pl.DataFrame({name: column(kind, random, 150, is_new) for name, kind in kinds.items()})
        for is_new in (False, True)
    )
    steps = [
        step
        for name, (_, make) in zip(names[2:], CHAINS, strict=True)
        for step in make(name, names[:2])
    ]
    assert {step.name for step in steps} == set(KINDS)
    path = tmp_path_factory.mktemp("targets") / "saved"
    fit(train.with_row_index("row"), steps).save(path)
    scaler, data = ss.load(path), pl.concat([train, new]).with_row_index("row")
    return scaler, data, scaler.transform(data)


def bits(row):
    return [
        (
            name,
            ("nan" if value != value else struct.pack("d", value))
            if isinstance(value, float)
            else (type(value), value),
        )
        for name, value in row.items()
    ]


def test_a_row_has_the_same_bits_alone_in_a_batch_in_a_file_and_in_python(case, tmp_path):
    scaler, data, result = case
    expected = list(map(bits, result.to_dicts()))
    assert [bits(scaler.transform_row(row)) for row in data.to_dicts()] == expected
    assert [
        bits(scaler.transform(data[n]).row(0, named=True)) for n in range(0, 300, 15)
    ] == expected[::15]
    quietly(scaler.write, lake_of(tmp_path / "lake", data, 3), tmp_path / "out")
    assert list(map(bits, pl.read_parquet(tmp_path / "out").drop("day").to_dicts())) == expected


def test_the_plan_stays_in_the_streaming_engine(case):
    scaler, data, _ = case
    lists = data.with_columns(v=pl.concat_list("row", "row"))
    nested = fit(lists, [ss.Log("v"), ss.Standard("v", per_element=True)])
    invertible = fit(data, [ss.Quantile("row", output="normal"), ss.OneHot(pl.selectors.string())])
    for plan in (
        scaler.transform(data.lazy()),
        nested.transform(lists.lazy()),
        invertible.inverse_transform(invertible.transform(data).lazy()),
    ):
        assert "in-memory-map" not in physical(plan) and "columnar-function" not in physical(plan)
    assert "in-memory-map" in physical(
        data.lazy().select(pl.col("row").rank())
    ) or "columnar-function" in physical(data.lazy().select(pl.col("row").rank()))


def physical(plan):
    return plan.show_graph(engine="streaming", plan_stage="physical", raw_output=True, show=False)


def assert_close(got, expected, *, nan_is_null):
    """Within the documented tolerance: 1e-9 for float64 and 1e-6 for float32, the rest exactly."""
    for values, wanted in zip(got, expected, strict=True):
        if wanted.dtype == pl.String:
            assert list(values) == wanted.to_list()
            continue
        nulls = [value is None for value in values]
        assert nan_is_null or nulls == [value is None for value in wanted], wanted.name
        tolerance = 1e-6 if wanted.dtype == pl.Float32 else 1e-9
        np.testing.assert_allclose(
            np.array(values, float),
            wanted.cast(pl.Float64).to_numpy(),
            tolerance,
            tolerance,
            err_msg=wanted.name,
        )


def quoted(name):
    return '"' + name.replace('"', '""') + '"'


@pytest.fixture(params=["duckdb", "sqlite", "postgres"])
def database(request):
    """Runs a scaler's query over a frame, and gives the names and the rows."""
    dialect = request.param
    types = {
        pl.String: "TEXT",
        pl.Float64: "DOUBLE PRECISION",
        pl.Float32: "REAL",
        pl.Date: "DATE",
        pl.Boolean: "BOOLEAN",
        pl.Decimal: "DECIMAL(9, 2)",
    }

    def run(connection, scaler, data):
        columns = ", ".join(
            f"{quoted(name)} {types.get(dtype.base_type(), 'BIGINT')}"
            for name, dtype in data.schema.items()
        )
        cursor, rows = connection.cursor(), data.rows()
        if dialect == "sqlite":
            rows = [
                [str(value) if isinstance(value, date | Decimal) else value for value in row]
                for row in rows
            ]
        cursor.execute('DROP TABLE IF EXISTS "my ""table"')
        cursor.execute(f'CREATE TABLE "my ""table" ({columns})')
        if dialect == "duckdb":
            cursor.register(
                "given", data.to_arrow().rename_columns(list(map(str, range(data.width))))
            )
            cursor.execute('INSERT INTO "my ""table" FROM given')
        else:
            marks = ", ".join(["%s" if dialect == "postgres" else "?"] * data.width)
            cursor.executemany(f'INSERT INTO "my ""table" VALUES ({marks})', rows)
        cursor.execute(scaler.to_sql('my "table', dialect))
        return [field[0] for field in cursor.description], sorted(
            cursor.fetchall(), key=lambda row: row[0]
        )

    if dialect == "postgres":
        server = request.getfixturevalue("postgres")
        yield dialect, lambda *arguments: run(server, *arguments)
        return
    with closing(
        duckdb.connect() if dialect == "duckdb" else sqlite3.connect(":memory:")
    ) as connection:
        yield dialect, lambda *arguments: run(connection, *arguments)


def test_sql_agrees(case, database):
    (scaler, data, expected), (dialect, run) = case, database
    names, rows = run(scaler, data)
    assert names == expected.columns
    assert_close(zip(*rows, strict=True), expected, nan_is_null=dialect == "sqlite")


OTHER_TYPES = pl.DataFrame(
    {
        "row": [0, 1, 2],
        "d": [date(2024, 1, 2), date(1960, 1, 1), None],
        "b": [True, False, None],
        "m": [Decimal("1.10"), Decimal("2.25"), None],
        "id": [2**60 + 1, 2**60, 5],
    }
)


def test_sql_looks_up_other_types_and_a_thousand_quantiles(database):
    data = OTHER_TYPES.with_columns(x=pl.Series([0.5, 900.25, 1e4]))
    train = pl.concat([data[:2]] * 500).with_columns(x=pl.int_range(1000) * 1.0)
    scaler = ss.fit(train, [ss.Ordinal("d", "b", "m", "id"), ss.Quantile("x", output="normal")])
    assert_close(
        zip(*database[1](scaler, data)[1], strict=True), scaler.transform(data), nan_is_null=False
    )


def test_other_dialects_parse(case):
    for dialect in sorted(sql._NAN_TESTS.keys() - {"duckdb", "sqlite", "postgres"}):
        plain = case[0].select([name for name in case[0].input_columns if "\\" not in name][:9])
        assert set(plain.output_columns) <= set(
            sqlglot.parse_one(plain.to_sql("a.b", dialect), dialect).named_selects
        )


def run_onnx(scaler, data):
    model = scaler.to_onnx()
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    assert [tensor.name for tensor in session.get_inputs()] == scaler.input_columns
    assert [
        tensor.name.removesuffix("_out") for tensor in session.get_outputs()
    ] == scaler.output_columns
    kinds = {"tensor(double)": np.float64, "tensor(float)": np.float32, "tensor(int64)": np.int64}
    feed = {}
    for tensor in session.get_inputs():
        values = data[tensor.name].alias("v")
        values = values.to_physical() if values.dtype == pl.Date else values
        feed[tensor.name] = (
            np.array(values.to_list(), kinds[tensor.type])
            if tensor.type in kinds
            else values.fill_null("").to_numpy()
        )
    return session.run(None, feed)


def test_onnx_agrees(case):
    scaler, data, expected = case
    assert_close(run_onnx(scaler, data), expected[scaler.output_columns], nan_is_null=True)


def test_onnx_takes_other_types_and_arrays():
    data = OTHER_TYPES.with_columns(
        pl.concat_arr("row", pl.col("row") ** 3).alias(name) for name in "uv"
    ).with_columns(w=pl.col("v").arr.to_list())
    scaler = fit(
        data[:2],
        [
            ss.Ordinal("d", "b", "m", "id"),
            ss.Standard("u", by="b", min_group_size=1),
            ss.Log("v"),
            ss.MinMax("w", per_element=True),
        ],
    )
    for got, name in zip(run_onnx(scaler, data), scaler.output_columns, strict=True):
        np.testing.assert_allclose(got, np.array(scaler.transform(data)[name].to_list(), float))


@pytest.mark.parametrize(
    ("values", "step", "reason"),
    [
        ([[1.0], []], ss.MaxAbs("x"), "List"),
        (["a"], ss.OneHot(unknown="error"), "unknown='ignore'"),
        ([b"a"], ss.Ordinal("x"), "Binary"),
    ],
)
def test_what_cannot_be_exported_names_the_step(values, step, reason):
    scaler = ss.fit(pl.DataFrame({"x": values}), step)
    for export in (scaler.to_onnx, lambda: scaler.to_sql("t")):
        with pytest.raises(ss.UsageError, match=f"{step.name} step on 'x'.*{reason}"):
            export()


def test_limits_of_sql():
    with pytest.raises(ss.UsageError, match=r"ordinal step.*10,001 entries"):
        ss.fit(pl.DataFrame({"x": range(10_001)}), ss.Ordinal("x")).to_sql("t")
    scaler = ss.fit(pl.DataFrame({"x": ["a" * 70]}), ss.OneHot())
    with pytest.raises(ss.UsageError, match="postgres cannot hold the name"):
        scaler.to_sql("t", "postgres")
    with pytest.raises(ss.UsageError, match="Did you mean 'duckdb'"):
        scaler.to_sql("t", "duck")


def test_rows_take_numpy_and_pandas_values():
    import pandas as pd

    scaler = ss.fit(
        pl.DataFrame({"x": [0, 4], "c": ["a", "b"], "k": [1, 2]}),
        [ss.MaxAbs("x"), ss.Ordinal("c", "k")],
    )
    assert scaler.transform_row(
        {"x": np.float32(1), "c": np.str_("b"), "k": np.int8(2), "z": ...}
    ) == {"x": 0.25, "c": 1, "k": 1, "z": ...}
    assert scaler.transform_row(pd.Series({"x": pd.NA, "c": np.nan, "k": 2.0}, dtype=object)) == {
        "x": None,
        "c": None,
        "k": 1,
    }


def test_a_missing_extra_gives_the_install_command(tmp_path):
    (tmp_path / "_delta_log").mkdir()
    code = """
import sys, importlib, polars as pl, streamscale as ss, streamscale.accumulators as accumulators
sys.modules.update(dict.fromkeys(["sqlglot", "onnx", "sklearn", "tdigest", "deltalake", "s3fs"]))
scaler = ss.fit(pl.DataFrame({"x": [1]}), ss.Log())
for call in (
    lambda: scaler.to_sql("t"),
    scaler.to_onnx,
    lambda: importlib.import_module("streamscale.sklearn"),
    accumulators.TDigest.of([1]).to_tdigest,
    lambda: ss.fit(sys.argv[1]),
    lambda: ss.fit("s3://bucket"),
):
    try:
        call()
    except ss.StreamscaleError as error:
        print(error)
"""
    for line, extra in zip(
        run_python(code, tmp_path).splitlines(),
        ["sql", "onnx", "sklearn", "tdigest", "delta", "s3"],
        strict=True,
    ):
        assert f"pip install 'streamscale[{extra}]'" in line
