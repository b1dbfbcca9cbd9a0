import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import streamscale as ss

LEVELS = ["low", "mid;2", "high", "top"]
DECLARED = ss.Ordinal("x", order="declared")


def in_pandas(values=("high", "low", None), levels=LEVELS, ordered=True):
    return pd.DataFrame({"x": pd.Categorical(values, levels, ordered)})


def in_polars(values=("high", "low", None), levels=LEVELS):
    return pl.DataFrame({"x": pl.Series(values, dtype=pl.Enum(levels))})


def in_lists():
    return in_polars().select(pl.col("x").implode())


def written(write, path):
    write(path)
    return path


SOURCES = {
    "pandas": lambda _: in_pandas(),
    "polars": lambda _: in_polars(),
    "lazy": lambda _: in_polars().lazy(),
    "lists": lambda _: in_lists(),
    "arrow": lambda _: pa.table(in_pandas()),
    "reader": lambda _: in_polars().to_arrow().to_reader(),
    "batches": lambda _: iter([in_pandas(), in_pandas()]),
    "dask": lambda _: dd.from_pandas(in_pandas(), npartitions=2),
    "pandas parquet": lambda at: written(in_pandas().to_parquet, at / "x.parquet"),
    "polars parquet": lambda at: written(in_polars().write_parquet, at / "x.parquet"),
    "lists in parquet": lambda at: written(in_lists().write_parquet, at / "x.parquet"),
    "feather": lambda at: written(in_pandas().to_feather, at / "x.arrow"),
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.filterwarnings("ignore:pyarrow.feather.write_feather")  # An older pandas calls it.
def test_every_declared_level_has_its_code(source, tmp_path):
    assert ss.fit(source(tmp_path), DECLARED).categories("x") == LEVELS


@pytest.mark.parametrize(
    "column",
    [
        pd.cut([15, 1, 5, np.nan], [-np.inf, 2, 10, 20, 100]),
        pd.qcut([0.15, 10.1, 5.3, 200.7], 3),
        pd.Categorical([3, 1, None], [3, 2, 1], ordered=True),
    ],
)
def test_codes_are_those_of_pandas(column):
    data = pd.DataFrame({"x": column})
    scaler = ss.fit(data, ss.Ordinal("x", order="declared", unknown_value=None, missing_value=-1))
    assert scaler.transform(data)["x"].tolist() == column.codes.tolist()
    assert [scaler.transform_row({"x": x})["x"] for x in column.categories] == list(
        range(len(column.categories))
    )


def test_files_may_lack_levels_but_not_disagree(tmp_path):
    in_pandas(["low"], ["low", "high"]).to_parquet(tmp_path / "a.parquet")
    in_polars().write_parquet(tmp_path / "b.parquet")
    in_pandas([None]).to_parquet(tmp_path / "c.parquet")
    assert ss.fit(tmp_path, DECLARED).categories("x") == LEVELS
    in_pandas(["low"], ["high", "low"]).to_parquet(tmp_path / "d.parquet")
    with pytest.raises(ss.DataError, match=r"disagree.*b\.parquet.*d\.parquet.*categories="):
        ss.fit(tmp_path, DECLARED)


@pytest.mark.parametrize(
    "data",
    [
        in_pandas(ordered=False),
        in_polars().cast(pl.String),
        in_polars().cast(pl.Categorical),
        dd.from_pandas(in_pandas(), npartitions=1).assign(x=lambda f: f.x.cat.as_unknown()),
    ],
)
def test_no_declared_order_is_an_error(data):
    with pytest.raises(ss.DataError, match=r"'x' declares no order.*categories="):
        ss.fit(data, DECLARED)


@pytest.mark.parametrize(
    ("data", "options"), [(in_pandas(), {"use_dictionary": False}), (in_pandas([1], [2, 1]), {})]
)
def test_an_order_that_a_file_has_lost_is_not_guessed(data, options, tmp_path):
    data.to_parquet(tmp_path / "x.parquet", **options)
    with pytest.raises(ss.DataError, match="declares no order"):
        ss.fit(tmp_path, DECLARED)


def test_the_order_outlives_a_fill_saving_and_more_data(tmp_path):
    fill = ss.Impute("x", strategy="constant", value="top")
    ss.fit(in_pandas(), [fill, DECLARED]).save(tmp_path / "scaler")
    scaler = ss.load(tmp_path / "scaler").merge(ss.fit(in_polars(), [fill, DECLARED]))
    with pytest.warns(ss.StreamscaleWarning, match="holds 'new', not among"):
        scaler = scaler.update(pl.DataFrame({"x": ["new"]}))
    assert scaler.transform(in_polars())["x"].to_list() == [2, 0, 3]


@pytest.mark.parametrize(
    "breaks",
    [
        [-np.inf, -20, -3, 2, 10, 20, np.inf],
        [1e-7, 0.5, 2, 1e22],
        pd.to_timedelta([0, 2, 10, 20], "D"),
    ],
)
def test_intervals_sort_by_value_and_their_text_as_text(breaks):
    data = pd.DataFrame({"x": pd.IntervalIndex.from_breaks(breaks)})
    scaler = ss.fit(data[::-1], ss.Ordinal())
    assert scaler.transform(data)["x"].tolist() == list(range(len(data)))
    texts = scaler.categories("x")
    assert ss.fit(data, ss.OneHot()).categories("x") == texts
    assert ss.fit(pl.DataFrame({"x": texts}), ss.Ordinal()).categories("x") == sorted(texts)
