"""Windows and lags against brute force and DuckDB, however the rows arrive."""

import copy
import io
import math
import os
import pickle
import signal
from fractions import Fraction
from itertools import pairwise

import duckdb
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from streamscale.errors import DataError
from streamscale.graph.graph import Column, Node
from streamscale.graph.time import ROLLING_STATS as STATS
from streamscale.graph.time import Previous, Rolling
from streamscale.past import Past, kernel, trails

TYPES = {"t": pl.Int64, "id": pl.Int64, "city": pl.String, "x": pl.Float64, "word": pl.String}


def column(name):
    return Column(name, TYPES.get(name, pl.Float64)())


def node(operation, x="x", by=()):
    stats = getattr(operation, "stats", ["lag"])
    names = [f"{x} {stat} {operation} {by}" for stat in stats]
    return Node(operation, [column(x), column("t")], names, map(column, by))


def nodes_by(*keys):
    return [
        each
        for by in keys
        for each in (
            node(Rolling(7, 0, STATS), by=by),
            node(Rolling(30, 4, STATS), by=by),
            node(Rolling(1, 0, ("count",)), "word", by),
            node(Rolling(None, 2, STATS), by=by),
            node(Previous(1, 0), by=by),
            node(Previous(3, 5), "word", by),
            node(Previous(2, 0, 10), "t", by),
        )
    ]


NODES = nodes_by((), ("id",), ("city", "id"))


def log(seed, rows=240, offset=0.0):
    """Return rows in time order, with ties, gaps and missing values of every kind."""
    random = np.random.default_rng(seed)

    def gappy(values):
        return [None if random.random() < 0.1 else value for value in values.tolist()]

    x = random.normal(offset, 1, rows)
    x[random.random(rows) < 0.1] = random.choice([np.nan, np.inf, -np.inf])
    steps = random.choice([0, 1, 2, 45], rows, p=[0.5, 0.3, 0.18, 0.02])
    columns = {
        "t": gappy(steps.cumsum() - 150),
        "id": gappy(random.integers(-1, 3, rows)),
        "city": gappy(random.choice(["Oslo", "", "Lima"], rows)),
        "x": gappy(x),
        "word": gappy(random.choice(["a", "b", "a word too long to be inlined"], rows)),
    }
    return pl.DataFrame(columns, TYPES)


def expected(each, rows, row):
    if row["t"] is None:
        return [None] * len(each.outputs)
    operation, name, end = each.operation, each.inputs[0].name, row["t"] - each.operation.delay
    own = [x for x in rows if x["t"] is not None and x["t"] < end]
    own = [x for x in own if all(x[key.name] == row[key.name] for key in each.keys)]
    if isinstance(operation, Previous):
        if len(own) < operation.n:
            return [None]
        value = sorted(own, key=lambda x: x["t"])[-operation.n][name]
        return [(row["t"] - value) / operation.per_second if operation.per_second else value]
    values = [x[name] for x in own if operation.over is None or x["t"] >= end - operation.over]
    values = [x for x in values if isinstance(x, str) or (x is not None and math.isfinite(x))]
    stats = {"count": len(values), "sum": 0}
    if values and name != "word":
        total, std = math.fsum(values), np.std(np.subtract(values, values[0]))
        stats |= {
            "sum": total,
            "mean": total / len(values),
            "std": std,
            "min": min(values),
            "max": max(values),
        }
    return [stats.get(stat) for stat in operation.stats]


def brute_force(nodes, frame):
    rows = frame.to_dicts()
    return [[x for each in nodes for x in expected(each, rows, row)] for row in rows]


def assert_same(one, other):
    assert_frame_equal(one, other, check_exact=True)


def swept(nodes, frame, cuts):
    past = Past(nodes)
    return pl.concat(past.advance(frame[a:b]) for a, b in pairwise([0, *cuts, len(frame)]))


@pytest.fixture(params=["c", "numpy"])
def loops(request, monkeypatch):
    assert kernel._C is not None, "Install the project again, to compile the loops."
    if request.param == "numpy":
        monkeypatch.setattr(kernel, "_C", None)


@pytest.mark.parametrize(("seed", "offset"), [(0, 0), (1, 1e9), (2, -1e9)])
def test_rows_in_any_order_match_brute_force(seed, offset):
    frame = log(seed, 150, offset).sample(fraction=1, shuffle=True, seed=seed)
    found = Past(NODES).features(frame)
    wanted = pl.DataFrame(brute_force(NODES, frame), found.schema, orient="row")
    assert_frame_equal(found, wanted, rel_tol=1e-15, abs_tol=1e-13)


def test_windows_match_duckdb():
    random, size = np.random.default_rng(3), 20_000
    ids = np.where(random.random(size) < 0.5, 0, random.integers(0, 300, size))
    frame = pl.DataFrame({"t": random.integers(-3000, 3000, size), "id": ids})
    frame = frame.with_columns(x=random.normal(5, 2, size), row=np.arange(size))
    found = Past([node(Rolling(400, 25, STATS), by=("id",))]).features(frame)
    wanted = duckdb.sql(
        """select count(x) over w, coalesce(sum(x) over w, 0), avg(x) over w, stddev_pop(x) over w,
        min(x) over w, max(x) over w from frame
        window w as (partition by id order by t range between 425 preceding and 26 preceding)
        order by row"""
    ).pl()
    np.testing.assert_allclose(found.to_numpy(), wanted.to_numpy(), rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("seed", range(4))
def test_any_cut_and_either_loop_give_the_same_bits(seed, request):
    frame = log(seed, offset=seed * 1e6)
    whole = Past(NODES).features(frame)
    cuts = np.sort(np.random.default_rng(seed).integers(0, len(frame), 8)).tolist()
    assert_same(swept(NODES, frame, [0, *cuts]), whole)
    request.getfixturevalue("monkeypatch").setattr(kernel, "_C", None)
    assert_same(Past(NODES).features(frame), whole)
    assert_same(swept(NODES, frame, cuts[::3]), whole)


def test_records_get_the_bits_of_frames(loops):
    frame, past = log(5, 240 if kernel._C else 60), Past(NODES)
    whole, found = Past(NODES).features(frame), []
    for place, record in enumerate(frame.to_dicts()):
        found.append(past.row_features(record))
        if place % 50 == 20:
            past.advance(frame[place])
        else:
            past.add_row(record, record["t"])
    assert_same(pl.DataFrame(found, whole.schema), whole)


def test_rows_may_arrive_late_and_out_of_order():
    frame = log(6).drop_nulls("t").unique("t", maintain_order=True)
    early, late = frame[:-20].sample(fraction=1, shuffle=True, seed=0), frame[-20:]
    past = Past(NODES)
    past.add(early[:30])
    for record in early[30:70].to_dicts():
        past.add_row(record)
    past.add(early[70:])
    past.trim()
    assert_same(past.features(late), Past(NODES).features(frame)[-20:])


@pytest.mark.parametrize("seed", range(3))
def test_bookmarks_keep_the_bits_as_rows_and_values_come_late(seed, monkeypatch):
    random, frame = np.random.default_rng(seed), log(seed, 400).drop_nulls("t")
    frame = frame.sort(frame["t"] + random.choice([0, 1, 9], len(frame), p=[0.8, 0.15, 0.05]))
    nodes, records = nodes_by(()), frame.to_dicts()

    def served(long):
        monkeypatch.setattr(trails, "_LONG", long)
        past, found = Past(nodes), []
        for place, record in enumerate(records):
            found.append(repr(past.row_features(record)))
            past.add_row(record | {"x": None} if place % 3 else record, record["t"] - 20)
            past.fill_row(records[max(place - 7, 0)], ["x"])
            past = pickle.loads(pickle.dumps(past)) if place == 200 else past
        return found

    assert served(4) == served(10**9)


def test_an_outlier_leaves_no_trace(loops):
    nodes, frame = [node(Rolling(10, 0, STATS))], log(7).drop_nulls("t")
    spiked = frame.with_columns(frame["x"].clone().scatter(20, 1e300))
    is_clear = frame["t"] > frame["t"][20] + 10
    found = [Past(nodes).features(each).filter(is_clear) for each in (frame, spiked)]
    assert is_clear.sum() > 100
    assert_same(*found)


def test_a_long_window_is_exact_at_a_large_offset(loops):
    x = np.random.default_rng(8).normal(1e9, 1, 20_000)
    frame = pl.DataFrame({"t": np.arange(len(x)), "x": x})
    _, total, _, std, *_ = Past([node(Rolling(15_000, 0, STATS))]).features(frame).row(-1)
    assert total == pytest.approx(float(sum(map(Fraction, x[-15_001:-1]))), rel=3e-16)
    assert std == pytest.approx(np.std(x[-15_001:-1] - 1e9), rel=1e-12)


def test_equal_values_have_that_mean_and_no_deviation(loops):
    frame = pl.DataFrame({"t": range(50), "x": [0.1] * 50})
    found = Past([node(Rolling(7, 0, ("mean", "std")))]).features(frame)
    assert set(found[1:].rows()) == {(0.1, 0.0)}


def test_ticks_at_the_ends_of_the_range(loops):
    nodes = [node(Rolling(2**60, 5, ("count",))), node(Previous(1, 2, 1), "t")]
    frame = pl.DataFrame({"t": [-(2**63), 9 - 2**63, -5, 7, 2**63 - 2], "x": 1.0})
    assert swept(nodes, frame, [2]).rows() == list(map(tuple, brute_force(nodes, frame)))


@pytest.mark.parametrize("by_record", [False, True])
def test_only_what_is_in_reach_is_held(by_record):
    past = Past([node(Rolling(10, 0, ("mean",)), by=("id",))])
    frame = pl.DataFrame({"t": range(1000), "id": np.arange(1000) // 2, "x": 1.0})
    for record in frame.to_dicts() if by_record else ():
        past.add_row(record, record["t"])
    if not by_record:
        past.advance(frame)
    assert 11 <= len(past) <= 30
    assert len(past.state()["keys-0"]) <= 20


def test_a_row_before_the_horizon_is_refused():
    past, frame = Past(NODES), log(9).drop_nulls("t")
    past.advance(frame)
    with pytest.raises(DataError, match="too old"):
        past.features(frame[:1])
    with pytest.raises(DataError, match="too old"):
        past.row_features(frame.row(0, named=True))


def test_a_late_value_fills_its_row():
    frame, past = log(10).drop_nulls("t"), Past(NODES)
    frame = frame.with_columns(x=np.arange(len(frame)) / 7)
    early, late = frame[:-20], frame[-20:]
    past.add(early.with_columns(x=None))
    assert all(past.fill_row(record, ["x"]) for record in early.to_dicts())
    assert not past.fill_row(early.row(5, named=True), ["x"])
    assert_same(past.features(late), Past(NODES).features(frame)[-20:])


def test_a_late_value_reaches_an_endless_window_that_dropped_its_row():
    past = Past([node(Rolling(None, 0, ("sum",))), node(Rolling(50, 0, ("sum",)), by=("id",))])
    past.advance(pl.DataFrame({"t": [0, 20], "id": 1, "x": [None, 2.0]}))
    assert past.fill_row({"t": 0, "id": 1, "x": 3.0}, ["x"])
    assert list(past.row_features({"t": 21, "id": 1}).values()) == [5, 5]


@pytest.mark.parametrize("rows", [0, 200])
def test_the_state_survives_files_and_pickles(rows):
    frame, past = log(11), Past(NODES)
    past.advance(frame[: rows // 2])
    for record in frame[rows // 2 : rows].to_dicts():
        past.add_row(record, record["t"])
    files = {name: each.write_ipc(None).getvalue() for name, each in past.state().items()}
    state = {name: pl.read_ipc(io.BytesIO(data)) for name, data in files.items()}
    for again in Past.restored(NODES, state), pickle.loads(pickle.dumps(past)), copy.deepcopy(past):
        assert (again.latest, again.horizon) == (past.latest, past.horizon)
        assert_same(again.features(frame[rows:]), Past(NODES).features(frame)[rows:])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rows-1", lambda x: x[1:]),
        ("rows-0", pl.DataFrame.reverse),
        ("rows-2", lambda x: x.drop("value-0")),
        ("keys-1", lambda x: x.with_columns(pl.lit(1).alias("key-0"))),
        ("times", pl.DataFrame.clear),
    ],
)
def test_a_damaged_state_is_refused(name, damage):
    past = Past(NODES)
    past.add(log(12))
    state = past.state()
    with pytest.raises(DataError, match="damaged"):
        Past.restored(NODES, state | {name: damage(state[name])})


@pytest.mark.parametrize("dtype", [pl.Int32, pl.Float32, pl.Float64, pl.Date, pl.Categorical])
def test_keys_and_lags_of_other_types(dtype):
    frame = log(13).drop("city", "word")
    values = pl.col("id").cast(pl.String if dtype == pl.Categorical else pl.Int32).cast(dtype)
    typed, key = frame.with_columns(values), Column("id", dtype())
    nodes = [
        Node(Rolling(9, 0, ("sum",)), [column("x"), column("t")], "sum", key),
        Node(Previous(1, 0), [key, column("t")], "lag"),
    ]
    past = Past(nodes)
    past.advance(typed[:100])
    for record in typed[100:200].to_dicts():
        past.add_row(record)
    wanted = Past(nodes).features(frame).with_columns(id="lag").with_columns(lag=values).drop("id")
    assert_same(past.features(typed[200:]), wanted[200:])


def test_keys_that_a_new_type_would_merge_are_refused():
    past = Past([node(Rolling(9, 0, ("sum",)), by=("id",))])
    past.add(pl.DataFrame({"t": 0, "id": [2**60, 2**60 + 1], "x": 1.0}))
    with pytest.raises(DataError, match="distinct keys become equal"):
        past.add(pl.DataFrame({"t": 1, "id": [0.5], "x": 1.0}))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_records_work_after_a_fork():
    frame, past = log(14).drop_nulls("t"), Past(NODES)
    past.advance(frame[:150])
    records, wanted = frame[150:].to_dicts(), Past(NODES).features(frame)[150:].to_dicts()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            found = [(past.row_features(x), past.add_row(x, x["t"]))[0] for x in records]
            os._exit(repr(found) != repr(wanted))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_late_value_skips_a_row_that_looks_alike_under_fewer_keys():
    past = Past([node(Rolling(9, 0, ("sum",))), node(Rolling(9, 0, ("sum",)), by=("id",))])
    past.add_row({"t": 0, "id": 1, "x": None})
    assert not past.fill_row({"t": 0, "id": 2, "x": 3.0}, ["x"])
    assert list(past.row_features({"t": 1, "id": 1}).values()) == [0, 0]
    assert past.holds_row({"t": 0, "id": 1, "x": 3.0})
    assert not past.holds_row({"t": 0, "id": 2, "x": 3.0})
