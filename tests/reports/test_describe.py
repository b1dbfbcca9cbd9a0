import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import streamscale as ss
from streamscale.cli import main

LEVELS = [0.01, 0.25, 0.5, 0.75, 0.99]
MEASURES = ["count", "missing", "mean", "std", "min", "max", "q01", "q25", "q50", "q75", "q99"]


def by_numpy(values):
    kept = values[~np.isnan(values)]
    ends = kept.mean(), kept.std(), kept.min(), kept.max()
    return [kept.size, values.size - kept.size, *ends, *np.quantile(kept, LEVELS)]


@pytest.fixture
def grid():
    values = np.random.default_rng(0).normal(1e6, 3, (40, 3, 4, 5))
    values[::7, 1, 2] = np.nan
    return values


def test_a_table_has_a_row_for_each_column_of_numbers():
    table = pl.DataFrame({"a": [1, 2, None, 9], "word": list("abcd"), "b": [0.5, np.nan, 2, 4]})
    found = ss.describe(table)
    assert found.columns == ["column", *MEASURES]
    assert found["column"].to_list() == ["a", "b"]
    assert_allclose(found[MEASURES], [by_numpy(table[name].to_numpy()) for name in "ab"])


def test_each_position_is_described_apart(grid):
    assert_allclose(ss.describe(grid)[MEASURES], [by_numpy(grid)])
    assert_allclose(ss.describe(grid, axis=1)[MEASURES], [by_numpy(grid[:, n]) for n in range(3)])
    found = ss.describe(grid, axis=(-1, 1))
    places = found["axis_1", "axis_3"].rows()
    assert len(set(places)) == 15
    assert_allclose(found[MEASURES], [by_numpy(grid[:, a, :, b]) for a, b in places])


def test_positions_have_their_coordinates(grid):
    names = ("time", "level", "y", "x")
    data = xr.Dataset({"u": (names, grid), "v": (names, -grid)}, {"level": [850, 500, 200]})
    found = ss.describe(data, axis="level")
    assert found["column", "level"].rows() == [(n, p) for n in "uv" for p in (850, 500, 200)]
    assert_allclose(found["mean"][:3], data.u.mean(["time", "y", "x"]))


def test_quantiles_are_of_all_episodes_together_and_take_one_read():
    rng = np.random.default_rng(1)
    episodes = [rng.normal(10 * number, 1, (100, 2)) for number in range(5)]
    frames = (pl.DataFrame({"action": episode.tolist()}) for episode in episodes)
    found = ss.describe(frames, "action", axis=1, quantiles=[0.001, 0.99, 1])
    assert found.columns[-3:] == ["q00.1", "q99", "q100"]
    expected = np.quantile(np.concatenate(episodes), [0.001, 0.99, 1], axis=0)
    assert_allclose(found[:, -3:], expected.T)


def test_groups_filters_and_weights():
    rng = np.random.default_rng(2)
    table = pd.DataFrame({"mean": rng.choice(list("abc"), 90), "x": rng.random(90)})
    table["w"] = rng.integers(1, 4, 90)
    found = ss.describe(table, by="mean", where="x > 0.2", weight="w")
    repeated = table[table.x > 0.2].pipe(lambda rows: rows.loc[rows.index.repeat(rows.w)])
    assert found["column", "by_mean"].rows() == [("x", key) for key in "abc"]
    assert_allclose(found[MEASURES], [by_numpy(g.x.values) for _, g in repeated.groupby("mean")])


def test_a_group_with_no_values_has_no_statistics():
    table = pl.DataFrame({"key": ["a", "b"], "x": [None, 3.0]})
    assert ss.describe(table, by="key", quantiles=0.5).row(0) == ("x", "a", 0, 1, *[None] * 5)
    assert ss.describe(table, quantiles=[]).columns[-1] == "max"


def test_mistakes_are_named(grid):
    with pytest.raises(ss.UsageError, match="from 0 to 1"):
        ss.describe(grid, quantiles=[1, 99])
    with pytest.raises(ss.DataError, match="out of range"):
        ss.describe(grid, "x", axis=4)
    with pytest.raises(ss.DataError, match="needs numbers"):
        ss.describe(pl.DataFrame({"word": ["a"]}), "word")


def test_from_the_command_line(grid, tmp_path, capsys):
    np.save(path := tmp_path / "grid.npy", grid)
    assert main(["describe", str(path), "--axis", "-1", "--quantiles", "0.1,0.9", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert_allclose([row["q90"] for row in rows], np.nanquantile(grid, 0.9, axis=(0, 1, 2)))
    assert main(["describe", str(path), "--columns", "x"]) == 0
    heading, row = capsys.readouterr().out.splitlines()
    assert heading.split() == ["column", *MEASURES] and row.split()[:3] == ["x", "2,370", "30"]
