import numpy as np
import polars as pl
import pytest
from sklearn.preprocessing import MultiLabelBinarizer

import streamscale as ss

ROWS = [["b", "a", "b"], [], None, ["c", None], ["b"]]
TAGS = pl.DataFrame({"x": ROWS})
NEW = pl.DataFrame({"x": [*ROWS, ["new", "a"]]})


def served(scaler, data):
    """What every route agrees on."""
    result = scaler.transform(data)
    assert scaler.transform(data.lazy()).collect().equals(result)
    assert [scaler.transform_row(row) for row in data.to_dicts()] == result.to_dicts()
    return result


@pytest.mark.parametrize("element", [pl.Int16, pl.String, pl.Categorical])
def test_multi_hot_equals_scikit_learns(element, tmp_path):
    random = np.random.default_rng(0)
    rows = [random.integers(10, 30, size).tolist() for size in random.integers(0, 6, 200)]
    data = pl.DataFrame({"x": rows}).cast(pl.List(pl.String)).cast(pl.List(element))
    data.write_parquet(tmp_path / "in.parquet")
    ss.fit(tmp_path / "in.parquet", ss.OneHot("x")).save(tmp_path / "scaler")
    scaler = ss.load(tmp_path / "scaler")
    result = served(scaler, data)
    np.testing.assert_array_equal(result.to_numpy(), MultiLabelBinarizer().fit_transform(rows))
    scaler.write(tmp_path / "in.parquet", tmp_path / "out")
    assert pl.read_parquet(tmp_path / "out" / "*.parquet").equals(result)
    back = scaler.inverse_transform(result)["x"].cast(pl.List(pl.Int64))
    assert back.to_list() == [sorted(set(row)) for row in rows]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"a": "100001", "b": "100010", "c": "000100", "null": "000100"}),
        ({"min_frequency": 2}, {"b": "100010", "infrequent": "100101", "null": "000100"}),
        ({"categories": ["z", "c"]}, {"z": "000000", "c": "000100", "null": "000100"}),
    ],
)
def test_multi_hot_with_gaps_and_options(options, expected):
    result = served(ss.fit(TAGS, ss.OneHot("x", **options)), NEW)
    flags = [(column.name, "".join(map(str, column))) for column in result]
    assert flags == [(f"x_{name}", digits) for name, digits in expected.items()]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[1, 0, 1], [], None, [2, None], [1], [-1, 0]]),
        ({"order": "frequency"}, [[0, 1, 0], [], None, [2, None], [0], [-1, 1]]),
        (
            {"start": 2, "unknown_value": 0, "missing_value": 1},
            [[3, 2, 3], [], None, [4, 1], [3], [0, 2]],
        ),
    ],
)
def test_a_list_of_codes_and_its_inverse(options, expected):
    scaler = ss.fit(TAGS, ss.Ordinal("x", **options))
    result = served(scaler, NEW)
    assert result.schema == {"x": pl.List(pl.Int32)}
    assert result["x"].to_list() == expected
    assert scaler.inverse_transform(result)["x"].to_list() == [*ROWS, [None, "a"]]
    assert [x if x is None else len(x) for x in scaler.transform(NEW.to_pandas())["x"]] == [
        3,
        0,
        None,
        2,
        1,
        2,
    ]


def test_an_array_keeps_its_shape_and_may_share_with_a_plain_column():
    data = pl.DataFrame({"x": [[7, 5], None], "y": [6, 7]}, {"x": pl.Array(pl.Int8, 2), "y": int})
    result = served(ss.fit(data, ss.Ordinal("x", "y", shared=True)), data)
    assert result.schema["x"] == pl.Array(pl.Int32, 2)
    assert result.rows() == [([2, 0], 1), (None, 2)]


def test_lists_without_elements_fit_any_type():
    empty = pl.DataFrame({"x": [[], None]})
    with pytest.warns(ss.StreamscaleWarning, match="no values"):
        scaler = ss.fit(empty, ss.OneHot("x"))
    scaler = scaler.update(pl.DataFrame({"x": [["a"]]}))
    for data in (empty, pl.DataFrame({"x": [None, None]})):
        assert served(scaler, data).to_dict(as_series=False) == {"x_a": [0, 0]}


def test_neither_the_default_nor_a_pattern_takes_a_list(tmp_path):
    data, recipe = TAGS.with_columns(x2=pl.lit("k")), tmp_path / "recipe.toml"
    recipe.write_text('[[step]]\nkind = "ordinal"\ncolumns = "x*"')
    for steps in (ss.OneHot(), ss.Ordinal(), ss.read_recipe(recipe)):
        assert ss.fit(data, steps).input_columns == ["x2"]


def test_what_lists_cannot_do_is_refused():
    with pytest.raises(ss.UsageError, match="without drop"):
        ss.fit(TAGS, ss.OneHot("x", drop="first"))
    strict = ss.fit(TAGS, ss.OneHot("x", unknown="error"))
    with pytest.raises(ss.DataError, match="holds 'new'"):
        strict.transform(NEW)
    with pytest.raises(ss.DataError, match=r"held List\(String\)"):
        strict.transform(pl.DataFrame({"x": ["a"]}))
    with pytest.raises(ss.DataError, match="needs a list"):
        strict.transform_row({"x": "ab"})
    arrays = ss.fit(pl.DataFrame({"x": np.eye(2)}), ss.OneHot("x"))
    for export in (lambda: arrays.to_sql("t"), arrays.to_onnx):
        with pytest.raises(ss.UsageError, match="one_hot step on 'x' cannot be exported"):
            export()
