"""Serving from a history gives the bits that training did."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from polars.testing import assert_frame_equal

import streamscale as ss
from tests.support import ROOT

START, DELAY = datetime(2024, 1, 1), timedelta(days=2)
STEPS = [
    ss.Missing("amount", values=[-1]),
    ss.Derive(fee="amount * 0.03 + 1"),
    ss.Log("fee"),
    ss.Window("amount", "fee", by="card", over=["1d", "5d", "all"], stats=["count", "std", "mean"]),
    ss.Window("amount", over="12h", stats=["sum", "max", "zscore"]),
    ss.Lag("amount", "shop", "ts", by="card", n=[1, 3]),
    ss.Window("fraud", by="shop", over=["4d", "all"], stats=["mean", "count"], delay="2d"),
    ss.Impute("amount_mean_5d_by_card", "fraud_mean_4d_by_shop"),
    ss.Standard("amount_mean_5d_by_card", "fee_std_all_by_card"),
    ss.Ordinal("shop_lag1_by_card", "shop_lag3_by_card"),
]


def payments(rows=600, seed=0):
    """Twenty days, with many equal times, gaps, stand-ins and a null key."""
    random = np.random.default_rng(seed)
    hours = np.sort(random.integers(0, 160, rows)) * 3
    amounts = random.lognormal(3, 1, rows)
    amounts[random.random(rows) < 0.05] = -1
    return pl.DataFrame(
        {
            "ts": [START + timedelta(hours=int(hour)) for hour in hours],
            "card": pl.Series(random.integers(0, 12, rows)).replace(0, None),
            "shop": random.choice(list("abcde"), rows),
            "amount": amounts,
            "fraud": random.integers(0, 2, rows),
        }
    )


@pytest.fixture(scope="module")
def log():
    return payments()


@pytest.fixture(scope="module")
def scaler(log):
    return ss.fit(log, STEPS, time="ts")


def without(record, *names):
    return {name: value for name, value in record.items() if name not in names}


def counter(times=range(20), **options):
    """A scaler that sums the last 5, and the history of rows whose value is 1."""
    frame = pl.DataFrame({"t": list(times), "x": 1.0})
    scaler = ss.fit(frame, ss.Window("x", over=5, stats="sum"), time="t")
    return scaler, scaler.history(frame, **options)


def summed(scaler, history, time):
    return scaler.transform_row({"t": time, "x": 0}, history=history)["x_sum_5"]


@pytest.mark.parametrize("first", [0, 250])
@pytest.mark.parametrize("label", ["at once", "whole record", "keys alone"])
def test_a_replay_gives_the_bits_of_training(scaler, log, label, first, tmp_path):
    history, waiting, served = scaler.history(log[:first] if first else None), [], []
    for number, record in enumerate(log[first:].to_dicts()):
        while waiting and waiting[0]["ts"] + DELAY < record["ts"]:
            known = waiting.pop(0)
            history.observe(known if label == "whole record" else without(known, "card", "amount"))
        served.append(scaler.transform_row(without(record, "fraud"), history=history))
        history.observe(record if label == "at once" else without(record, "fraud"))
        waiting += [] if label == "at once" else [record]
        if number == 100:
            history.save(tmp_path / "x.history")
            history = ss.load(tmp_path / "x.history")
        elif number == 200:
            history = pickle.loads(pickle.dumps(history))
    trained = scaler.transform(log)[first:].drop("fraud")
    assert list(served[0]) == trained.columns
    assert_frame_equal(pl.DataFrame(served, trained.schema), trained, check_exact=True)


def test_rows_out_of_order_give_the_same_bits(scaler, log):
    log = log.unique("ts", maintain_order=True)
    history, records = scaler.history(), log[:-20].to_dicts()
    for start in range(0, len(records), 4):
        history.observe(records[start : start + 4][::-1])
    found = scaler.transform(log[-20:], history=history)
    assert_frame_equal(found, scaler.transform(log)[-20:], check_exact=True)


def test_served_windows_equal_a_plain_filter(scaler, log):
    history = scaler.history(log)
    record = {"ts": log["ts"].max() + timedelta(hours=1), "card": 3, "shop": "a", "amount": 5.0}
    served, age = scaler.transform_row(record, history=history), record["ts"] - pl.col("ts")
    own = log.filter(pl.col("card") == 3, pl.col("amount") > 0, age <= timedelta(days=5))
    assert served["amount_std_5d_by_card"] == pytest.approx(own["amount"].std(ddof=0))
    frauds = log.filter(pl.col("shop") == "a", age > DELAY)["fraud"]
    assert served["fraud_mean_all_by_shop"] == pytest.approx(frauds.mean())


def test_the_target_waits_for_its_label_and_is_no_feature(log):
    steps = [ss.Window("fraud", by="shop", over="3d"), ss.Lag("fraud", by="shop")]
    steps += [ss.Target("card", target="fraud")]
    scaler = ss.fit(log, steps, time="ts", label_delay="2d")
    cut = log["ts"].search_sorted(log["ts"][500])
    history, later = scaler.history(log[:cut]), log[cut : cut + 20].drop("fraud")
    expected = scaler.to_matrix(log)[cut : cut + 20]
    assert_array_equal(scaler.to_matrix(later, history=history), expected)
    assert_array_equal(scaler.to_matrix(later.to_dicts(), history=history), expected)


def test_every_call_takes_a_history_and_leaves_it_alone(scaler, log, tmp_path):
    history, later, expected = scaler.history(log[:400]), log[400:], scaler.transform(log)[400:]
    before = pickle.dumps(history)
    later.write_parquet(tmp_path / "later.parquet")
    scaler.write(tmp_path / "later.parquet", tmp_path / "out", history=history)
    for found in (
        scaler.transform(later, history=history),
        scaler.transform(later.lazy(), history=history).collect(),
        scaler.transform(tmp_path / "later.parquet", history=history).collect(),
        pl.concat(scaler.transform(later.iter_slices(70), history=history)),
        pl.concat(scaler.batches(later, 64, history=history)),
        pl.read_parquet(tmp_path / "out"),
    ):
        assert_frame_equal(found, expected, check_exact=True)
    matrix = scaler.to_matrix(log)[400:]
    assert_array_equal(scaler.to_matrix(later, history=history), matrix)
    assert_array_equal(scaler.to_matrix(later.to_dicts(), history=history), matrix)
    assert_array_equal(scaler.to_matrix(later.row(0, named=True), history=history), matrix[:1])
    assert pickle.dumps(history) == before


def test_a_lazy_result_sees_the_history_as_it_was(scaler, log):
    history = scaler.history(log[:400])
    lazy = scaler.transform(log[400:].lazy(), history=history)
    history.observe(log[400:])
    assert_frame_equal(lazy.collect(), scaler.transform(log)[400:], check_exact=True)


@pytest.mark.parametrize("columns", [["ts", "shop", "fraud"], pl.all()], ids=["keys", "whole"])
def test_frames_bring_rows_and_labels(scaler, log, columns):
    history = scaler.history(log[:400])
    history.observe(log[400:450].drop("fraud").to_pandas())
    history.observe(log[450:480].with_columns(fraud=None))
    history.observe(log[400:480].select(columns))
    found = scaler.transform(log[480:], history=history)
    assert_frame_equal(found, scaler.transform(log)[480:], check_exact=True)


def test_a_source_in_any_order_gives_the_same_history(scaler, log):
    log = log.unique("ts", maintain_order=True)
    history = scaler.history(log[:100].sample(fraction=1, shuffle=True, seed=0))
    found = scaler.transform(log[100:], history=history)
    assert_frame_equal(found, scaler.transform(log)[100:], check_exact=True)


def test_rows_that_the_history_holds_are_refused(scaler, log, tmp_path):
    history, both = scaler.history(log[:400]), log[390:]
    both.write_parquet(path := tmp_path / "both.parquet")
    recent = pl.col("ts") > log["ts"][450]
    for call in (
        lambda: scaler.transform(both, history=history),
        lambda: scaler.to_matrix(both.to_dicts(), history=history),
        lambda: list(scaler.batches(path, 50, history=history, where=recent)),
        lambda: scaler.write(path, tmp_path / "out", history=history, columns=["amount"]),
        lambda: history.observe(both),
    ):
        with pytest.raises(ss.DataError, match="count twice"):
            call()
    assert history.latest == log["ts"][399]
    held = scaler.transform_row(log.row(399, named=True), history=history)
    assert held == scaler.transform(log).row(399, named=True)


def test_a_log_may_be_cut_among_rows_that_look_alike():
    scaler, history = counter([1, 2, 2])
    with pytest.warns(ss.StreamscaleWarning, match="further events"):
        found = scaler.transform(pl.DataFrame({"t": [2, 3], "x": 1}), history=history)
    assert found["x_sum_5"].to_list() == [1, 4]
    with pytest.raises(ss.DataError, match="count twice"):
        scaler.transform(pl.DataFrame({"t": [2, 2, 3], "x": 1}), history=history)


def test_files_that_a_filter_skips_are_checked_too(tmp_path):
    scaler, history = counter()
    for part, times in enumerate([[18, 19], [20, 21]]):
        (tmp_path / f"part={part}").mkdir()
        pl.DataFrame({"t": times, "x": 1.0}).write_parquet(tmp_path / f"part={part}" / "0.parquet")
    with pytest.raises(ss.DataError, match="count twice"):
        list(scaler.batches(tmp_path, 9, where="part = 1", history=history))


def test_rows_may_come_late_but_not_too_late():
    scaler, history = counter(lateness=3)
    history.observe([{"t": 21, "x": 10}, {"t": 17, "x": 100}])
    assert [summed(scaler, history, time) for time in (16, 18, 22)] == [5, 105, 113]
    for call in (
        lambda: summed(scaler, history, 15),
        lambda: history.observe({"t": 15, "x": 1}),
        lambda: scaler.transform(pl.DataFrame({"t": [15, 30], "x": 1}), history=history),
    ):
        with pytest.raises(ss.DataError, match=r"15 is too old.*from 16"):
            call()
    with pytest.raises(ss.DataError, match="just the first 1 record"):
        history.observe([{"t": 22, "x": 1}, {"t": 0, "x": 1}])


def test_a_stray_time_from_the_future_loses_nothing():
    scaler, history = counter()
    for time in [*range(20, 40), 10**9, *range(40, 60)]:
        history.observe({"t": time, "x": 1})
    assert summed(scaler, history, 60) == 5


def test_labels_that_have_no_row_are_refused(scaler, log):
    history = scaler.history(log.with_columns(fraud=pl.lit(None, pl.Int64)))
    with pytest.raises(ss.DataError, match=r"'fraud' of 2024-01-01 .* came too late"):
        history.observe(log.row(0, named=True))
    with pytest.raises(ss.DataError, match=r"No row .* is waiting for 'fraud'"):
        history.observe({"ts": log["ts"].max(), "shop": "new", "fraud": 1})


def test_a_null_time_gives_missing_features():
    scaler, history = counter()
    history.observe({"t": None, "x": 7})
    assert (summed(scaler, history, None), summed(scaler, history, 20)) == (None, 5)


@pytest.mark.parametrize(
    "time", ["2024-01-04", "2024-01-04T00:00:00", date(2024, 1, 4), np.datetime64("2024-01-04")]
)
@pytest.mark.parametrize("dtype", [pl.Date, pl.Datetime("ns"), pl.String])
def test_times_of_any_kind(time, dtype):
    days = pl.Series([date(2024, 1, day) for day in (1, 2, 3)]).cast(dtype)
    frame = pl.DataFrame({"t": days, "x": [1, 2, 4]})
    scaler = ss.fit(frame, ss.Window("x", over="2d", stats="sum"), time="t")
    history = scaler.history(frame)
    assert scaler.transform_row({"t": time, "x": 0}, history=history)["x_sum_2d"] == 6
    history.observe({"t": time, "x": 8})
    assert history.latest == datetime(2024, 1, 4)


def test_bad_records_are_refused_and_change_nothing(scaler, log):
    history, record = scaler.history(log[:-1]), log.row(-1, named=True)
    before = pickle.dumps(history)
    for bad in (
        record | {"card": "3"},
        record | {"amount": "much"},
        record | {"ts": record["ts"].replace(tzinfo=UTC)},
        record | {"ts": log["ts"]},
        without(record, "ts"),
        without(record, "amount", "fraud"),
    ):
        with pytest.raises(ss.StreamscaleError):
            history.observe([record, bad])
    assert pickle.dumps(history) == before


def test_a_record_needs_a_history(scaler, log):
    record = log.row(0, named=True)
    for call in (scaler.transform_row, scaler.to_matrix, lambda x: scaler.to_matrix([x, x])):
        with pytest.raises(ss.UsageError, match="history="):
            call(record)
    with pytest.warns(ss.StreamscaleWarning, match="one row"):
        scaler.transform(log[:1])
    with pytest.raises(ss.UsageError, match="takes a History"):
        scaler.transform(log, history=log)
    with pytest.raises(ss.UsageError, match="no windows or lags"):
        ss.fit(log, ss.Standard("amount")).history(log)


def test_a_history_serves_scalers_with_its_windows(scaler, log):
    history, later = scaler.history(log[:400]), log[400:]
    lags = [ss.Standard("fraud"), ss.Lag("shop", by="card", n=3)]
    for other in (ss.fit(log[:99], STEPS, time="ts"), ss.fit(log, lags, time="ts")):
        expected = other.transform(log)[400:]
        assert_frame_equal(other.transform(later, history=history), expected, check_exact=True)
        served = other.transform_row(later.row(0, named=True), history=history)
        assert served == expected.row(0, named=True)
    with pytest.raises(ss.UsageError, match="cannot give 'shop_lag2_by_card'"):
        ss.fit(log, ss.Lag("shop", by="card", n=2), time="ts").transform(later, history=history)


def test_an_update_keeps_a_history_unless_it_changes_what_is_held(log):
    record = log.row(400, named=True)
    steps = [ss.Lag("amount", by="card"), ss.Standard("amount")]
    scaler = ss.fit(log[:200], steps, time="ts")
    updated = scaler.update(log[200:400])
    served = updated.transform_row(record, history=scaler.history(log[:400]))
    assert served == updated.transform(log).row(400, named=True)
    scaler = ss.fit(log[:200], steps[::-1], time="ts")
    with pytest.raises(ss.UsageError, match="other parameters"):
        scaler.update(log[200:400]).transform_row(record, history=scaler.history(log[:400]))


def test_memory_is_bounded_by_the_reach():
    frame = pl.DataFrame({"t": [0, 1], "key": 0, "x": 1.0})
    scaler = ss.fit(frame, ss.Window("x", by="key", over=50), time="t")
    history = scaler.history(frame)
    history.observe([{"t": time, "key": time // 3, "x": 1.0} for time in range(2, 5_000)])
    assert history.rows < 250
    history.observe(pl.DataFrame({"t": range(5_000, 9_000), "key": 0, "x": 1.0}))
    assert history.rows < 120


def test_threads_lose_no_row():
    scaler, history = counter()

    def serve(_):
        history.observe({"t": 30, "x": 1})
        return summed(scaler, history, 31), pickle.dumps(history) if _ % 100 == 0 else None

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(serve, range(1_000)))
    finally:
        sys.setswitchinterval(interval)
    assert summed(scaler, history, 31) == 1_000


def serve_in_a_fork():
    from tests.runtime.forked import REFUSAL, in_fork

    scaler = ss.fit(log := payments(), STEPS, time="ts")
    history, records = scaler.history(log[:500]), log[500:].to_dicts()
    expected = scaler.to_matrix(log)[500:]

    def serve():
        assert_array_equal(scaler.to_matrix(records, history=history), expected)
        with pytest.warns(ss.StreamscaleWarning, match="own copy"):
            history.observe(records[:-1])
        assert_array_equal(scaler.to_matrix(records[-1], history=history), expected[-1:])
        with pytest.raises(ss.UsageError, match=REFUSAL):
            history.observe(log)

    in_fork(serve)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can tell a fork.")
def test_records_are_served_after_a_fork():
    program = "import tests.test_history as x; x.serve_in_a_fork()"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT, timeout=120)


def test_a_stored_history_keeps_its_outputs():
    steps = [ss.Window("x", by="key", over=[3, "all"], stats="sum"), ss.Lag("key", "t")]
    frame = pl.DataFrame({"t": range(40), "key": ["a", "b"] * 20, "x": np.arange(40.0)})
    history = ss.load(ROOT / "tests/fixtures/version-1.history")
    record = {"t": 41, "key": "a", "x": 0.0}
    served = ss.fit(frame, steps, time="t").transform_row(record, history=history)
    assert without(served, *record) == {
        "t_lag1": 2,
        "key_lag1": "b",
        "x_sum_3_by_key": 38,
        "x_sum_all_by_key": sum(range(0, 40, 2)),
    }


def test_files_are_guarded(tmp_path):
    scaler, history = counter()
    scaler.save(tmp_path / "x.scaler")
    history.save(path := tmp_path / "x.history")
    history.save(path)
    with pytest.raises(ss.WriteError, match="saved scaler"):
        history.save(tmp_path / "x.scaler")
    with pytest.raises(ss.WriteError, match="saved history"):
        scaler.save(path)
    content = path.read_bytes()
    for end in range(0, len(content), 97):
        path.write_bytes(content[:end])
        with pytest.raises(ss.SavedFileError):
            ss.load(path)


def test_the_command_line(scaler, log, tmp_path, monkeypatch, capsys):
    from streamscale.cli import main

    monkeypatch.chdir(tmp_path)
    scaler.save("x.scaler")
    log[:400].write_csv("old.csv")
    log[400:].write_parquet("new.parquet")
    assert not main(["history", "x.scaler", "old.csv", "-o", "x.history"])
    assert not main(["transform", "x.scaler", "new.parquet", "-o", "out", "--history", "x.history"])
    assert_frame_equal(pl.read_parquet("out"), scaler.transform(log)[400:], check_exact=True)
    assert main(["show", "x.history"])
    assert "is a saved history" in capsys.readouterr().err
