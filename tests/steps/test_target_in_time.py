"""`Target` and `Frequency` in a fit with a time, and blocks of time for folds in one without."""

import pickle
from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from distributed import Client
from polars.testing import assert_frame_equal
from sklearn.preprocessing import TargetEncoder

import streamscale as ss
from streamscale.errors import DataError, UsageError
from streamscale.stats import periods

START = datetime(2024, 1, 1)


def log(rows=1_500, days=30, kinds=12, seed=0, *, daily=True):
    """Events in no order, with gaps in the category and in the amount."""
    random = np.random.default_rng(seed)
    shop, seconds = random.integers(0, kinds, rows), random.integers(0, days * 86_400, rows)
    ts = pl.Series(np.datetime64(START, "us") + seconds.astype("m8[s]"))
    return pl.DataFrame(
        {
            "ts": ts.dt.date() if daily else ts,
            "shop": [None if n == 3 else f"s{n}" for n in shop],
            "amount": pl.Series(shop + random.normal(size=rows)).scatter(range(0, rows, 17), None),
            "bad": (random.random(rows) < (shop + 1) / (kinds + 3)).astype(int),
            "colour": random.choice(["red", "green", "blue"], rows),
            "w": random.integers(1, 4, rows),
        }
    )


def learnt(past, rows, target, **options):
    """Return scikit-learn's encoding of `rows` from `past`."""
    past = past.drop_nulls(target)
    x, wanted = (frame.select(pl.col("shop").fill_null("?")).to_numpy() for frame in (past, rows))
    return TargetEncoder(**options).fit(x, past[target].to_numpy()).transform(wanted)


def encoded(frame):
    return frame.select(pl.col("^shop.*$")).to_numpy()


@pytest.mark.parametrize("smooth", ["auto", 3.0])
@pytest.mark.parametrize(("delay", "hours"), [(None, 0), ("3d", 72), ("36h", 36)])
@pytest.mark.parametrize(
    ("target", "kind"), [("amount", "continuous"), ("bad", "binary"), ("colour", "multiclass")]
)
def test_each_day_gets_what_sklearn_learns_from_its_past(target, kind, delay, hours, smooth):
    data = log(days=12)
    step = ss.Target("shop", target=target, smooth=smooth)
    scaler = ss.fit(data, step, time="ts", label_delay=delay)
    made = scaler.transform(data)
    for day in data["ts"].unique():
        cut = datetime.combine(day, START.time()) - timedelta(hours=hours)
        past, own = data.filter(pl.col("ts").cast(pl.Datetime) < cut), pl.col("ts") == day
        found = encoded(made.filter(own))
        if past.is_empty():
            assert np.isnan(found).all()
        else:
            expected = learnt(past, data.filter(own), target, smooth=smooth, target_type=kind)
            np.testing.assert_allclose(found, expected, atol=1e-12)
    served = encoded(scaler.transform(data.drop("ts", target)))
    expected = learnt(data, data, target, smooth=smooth, target_type=kind)
    np.testing.assert_allclose(served, expected, atol=1e-12)
    later = data.with_columns(ts=date(2024, 1, 12) + timedelta(days=1, hours=hours + 23))
    assert (encoded(scaler.transform(later)) == served).all()
    assert scaler.passes == 1


def test_weights_standardizing_and_a_large_offset():
    data = log().drop_nulls("amount")
    step = ss.Target("shop", target="amount", standardize=True)
    far = data.with_columns(pl.col("amount") + 1e9)
    made = ss.fit(far, step, time="ts", weight="w").transform(far)
    assert (encoded(made.filter(ts=START.date())) == 0).all()
    day = date(2024, 1, 20)
    past = data[np.repeat(np.arange(len(data)), data["w"])].filter(pl.col("ts") < day)
    means = learnt(past, data.filter(ts=day), "amount", target_type="continuous")
    expected = (means - past["amount"].mean()) / past["amount"].std(ddof=0)
    np.testing.assert_allclose(encoded(made.filter(ts=day)), expected, atol=1e-6)


def test_frequency_is_of_earlier_rows_whatever_the_label_delay():
    data = log(rows=400, daily=False)
    steps = [ss.Frequency("shop"), ss.Target("colour", target="bad")]
    scaler = ss.fit(data, steps, time="ts", label_delay="7d").select("shop")
    times, shops = data["ts"].to_numpy(), data["shop"].fill_null("?").to_numpy()
    before = times[None] < times[:, None]
    expected = (before & (shops[None] == shops[:, None])).sum(1) / np.maximum(before.sum(1), 1)
    np.testing.assert_allclose(scaler.transform(data)["shop"], expected)
    alone = ss.fit(data, steps[0], time="ts")
    np.testing.assert_allclose(alone.to_matrix(data)[:, 0], expected, rtol=1e-6)
    assert alone.transform_row(data.row(5, named=True))["shop"] == pytest.approx(expected[5])
    assert scaler.transform_row({"shop": "s1"})["shop"] == pytest.approx((shops == "s1").mean())


@pytest.fixture(params=["roomy", "cramped"])
def room(request, monkeypatch):
    if request.param == "cramped":
        monkeypatch.setattr(periods, "_ROOM", ((4_096, 700), (4, np.inf)))


@pytest.mark.parametrize("target", ["amount", "bad", "colour"])
@pytest.mark.usefixtures("room")
def test_later_labels_never_change_an_earlier_row(target):
    data, cut = log(6_000, kinds=60, daily=False), datetime(2024, 1, 14, 5)
    other = log(6_000, kinds=60, seed=1)[target]
    changed = data.with_columns(
        pl.when(pl.col("ts") >= cut).then(other).otherwise(target).alias(target)
    )
    steps = [ss.Target("shop", target=target, standardize=target == "amount")]
    one, two = (
        ss.fit(rows, steps, time="ts", label_delay="2d").transform(rows).drop(target)
        for rows in (data, changed)
    )
    is_early = pl.col("ts") <= cut + timedelta(days=2)
    assert_frame_equal(one.filter(is_early), two.filter(is_early), check_exact=True)
    assert not one.filter(~is_early).equals(two.filter(~is_early))


@pytest.mark.parametrize("model", ["tree", "linear"])
def test_auto_learns_from_the_past_alone(model):
    data = log(4_000, kinds=60).select("ts", "shop", "bad")
    is_late = pl.col("ts") > date(2024, 1, 15)
    changed = data.with_columns(
        pl.when(is_late).then(pl.col("bad", "shop").reverse()).otherwise(pl.col("bad", "shop"))
    )
    auto = ss.Auto(model=model, target="bad")
    one, two = (
        ss.fit(rows, auto, time="ts", exclude="ts").transform(rows) for rows in (data, changed)
    )
    names = ["shop_frequency", "shop" if model == "tree" else "shop_target"]
    assert_frame_equal(one.filter(~is_late)[names], two.filter(~is_late)[names])
    assert model == "tree" or np.isfinite(one[names].to_numpy()).all()


def test_a_row_with_no_time_has_no_past_and_is_in_none():
    data = log()
    gaps = data.with_columns(pl.when(pl.col("w") > 1).then("ts"))
    steps = [ss.Target("shop", target="bad"), ss.Frequency("colour")]
    scaler = ss.fit(gaps, steps, time="ts")
    made, timed = scaler.transform(gaps), gaps.drop_nulls("ts")
    assert made.filter(w=1).select("shop", "colour").unique().rows() == [(None, 0)]
    assert_frame_equal(made.drop_nulls("ts"), ss.fit(timed, steps, time="ts").transform(timed))
    rows = data.select("shop", "colour")
    assert_frame_equal(scaler.transform(rows), ss.fit(data, steps).transform(rows))


def test_rows_with_a_target_need_their_time():
    data = log()
    scaler = ss.fit(data, ss.Target("shop", target="bad"), time="ts")
    with pytest.raises(DataError, match="lacks 'ts'"):
        scaler.transform(data.drop("ts"))
    served = scaler.transform(data.drop("ts", "bad"))["shop"]
    assert scaler.transform(data, training=False)["shop"].equals(served)
    assert scaler.transform(data.drop("bad"))["shop"].equals(scaler.transform(data)["shop"])


@pytest.mark.usefixtures("room")
@pytest.mark.parametrize("timing", [{"time": "ts", "label_delay": "1d"}, {}], ids=["time", "none"])
@pytest.mark.parametrize("target", ["amount", "colour"])
def test_every_route_gives_the_same(target, timing, tmp_path):
    data = log(6_000, kinds=60, daily=False).sort("ts")
    parts = [data[:150], data[150:2_500], data[2_500:]]
    (lake := tmp_path / "lake").mkdir()
    for number, part in enumerate(parts):
        part.write_parquet(lake / f"{number}.parquet")
    steps = [ss.Target("shop", target=target), ss.Frequency("w")]

    def fit(source, **options):
        return ss.fit(source, steps, **timing, **options)

    scaler = fit(data)
    expected = scaler.transform(data)
    assert "'ts'" in scaler.params["note"][0]
    scaler.save(tmp_path / "saved")
    fit(parts[0]).save(tmp_path / "part")
    for other in (
        fit(lake),
        *(fit(lake, cache=tmp_path / "cache") for _ in range(2)),
        fit(iter(parts)),
        fit(data.lazy()),
        ss.load(tmp_path / "part").update(parts[1]).update(parts[2]),
        fit(parts[2]).merge(fit(parts[0])).merge(fit(parts[1])),
        ss.load(tmp_path / "saved"),
        pickle.loads(pickle.dumps(scaler)),
    ):
        assert_frame_equal(other.transform(data), expected)
    assert_frame_equal(scaler.transform(lake).collect(), expected)
    assert_frame_equal(pl.from_pandas(scaler.transform(data.to_pandas())), expected)
    scaler.write(lake, tmp_path / "out")
    assert_frame_equal(pl.read_parquet(sorted((tmp_path / "out").glob("*.parquet"))), expected)
    rows = list(map(scaler.transform_row, data[::97].iter_rows(named=True)))
    assert rows == expected[::97].to_dicts()
    features = expected.select(pl.col("^shop.*$")).to_numpy()
    narrow = scaler.select("shop")
    np.testing.assert_array_equal(narrow.to_matrix(data), features)
    batches = scaler.batches(lake, 6_000, columns=["shop"], label=target, format="polars")
    np.testing.assert_array_equal(encoded(next(iter(batches))[0]), features)
    assert len(scaler.drift(data))


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": "127.0.0.1:0"}
    with Client(host="127.0.0.1", set_as_default=False, **options) as client:
        yield client


@pytest.mark.parametrize("timing", [{"time": "ts"}, {}], ids=["time", "none"])
def test_on_dask(timing, client, tmp_path):
    data = log(6_000, daily=False)
    for number, part in enumerate(data.iter_slices(1_000)):
        part.write_parquet(tmp_path / f"{number}.parquet")
    step = ss.Target("shop", target="amount")
    here, there = (ss.fit(tmp_path, step, **timing, scheduler=x) for x in (None, client))
    assert_frame_equal(there.transform(data), here.transform(data), check_exact=True)


def test_the_cells_of_a_long_log_are_bounded():
    random, rows = np.random.default_rng(0), 1_200_000
    data = pl.DataFrame({"t": np.arange(rows), "k": random.integers(0, 20_000, rows)})
    fitted = ss.fit(data, ss.Frequency("k"), time="t")._fit.gathered
    [found] = [x for x in fitted.values() if isinstance(x, periods.Periods)]
    assert 500_000 < len(found.cells) <= 1_000_000
    assert found.value.total.sum() == rows


AS_TIME = {
    "date": pl.col("ts"),
    "zoned": pl.col("ts").cast(pl.Datetime("ns", "Asia/Tokyo")),
    "iso": pl.col("ts").cast(pl.String),
    "day first": pl.col("ts").dt.strftime("%d/%m/%Y"),
    "month first": pl.col("ts").dt.strftime("%m/%d/%Y 08:30"),
    "epoch": pl.col("ts").dt.epoch("s"),
}


@pytest.mark.parametrize("form", AS_TIME)
def test_without_a_time_folds_are_blocks_of_the_event_time(form):
    """There are 120 rows a day, so the first rows cannot tell the day from the month."""
    days = pl.Series(np.datetime64("2024-01-01") + np.arange(4_800) // 120)
    plain = log(4_800).with_columns(ts=days)
    data = plain.with_columns(AS_TIME[form])
    scaler = ss.fit(data, ss.Target("shop", target="amount"), exclude="ts")
    assert scaler.params["note"][0].endswith("folds are 5 blocks of 'ts'")
    assert scaler.passes == 1
    made, blocks = scaler.transform(data), pl.Series(np.arange(4_800) // 960)
    for block in range(5):
        others, own = data.filter(blocks != block), data.filter(blocks == block)
        expected = learnt(others, own, "amount", target_type="continuous")
        np.testing.assert_allclose(encoded(made.filter(blocks == block)), expected)
    assert list(map(scaler.transform_row, data[::401].to_dicts())) == made[::401].to_dicts()
    later = log(seed=1).with_columns(ts=date(2024, 3, 1)).with_columns(AS_TIME[form])
    served = scaler.transform(later.drop("amount"))["shop"]
    assert scaler.transform(later)["shop"].equals(served)


def note_for(data, **options):
    return ss.fit(data, ss.Target("shop", target="bad", **options)).params["note"][0]


def test_which_column_is_the_event_time():
    data, random = log(3_000, kinds=50).rename({"ts": "when"}), np.random.default_rng(2)
    births = pl.Series(np.datetime64("1950-01-01") + random.integers(0, 18_000, len(data)))
    since = pl.col("when").first().over("shop")
    others = {"dob": pl.col("when"), "d1": births, "d2": births.cast(pl.String), "signup": since}
    for name, other in others.items():
        both = data.select(other.alias(name), pl.all())
        assert "blocks of 'when'" in note_for(both)
        assert "blocks" not in note_for(both.drop("when"))
    assert "blocks of 'tx_date'" in note_for(data.with_columns(tx_date="when"))
    assert "blocks" not in note_for(data, fold_by="amount")
    assert "blocks" not in note_for(data.with_columns(when=date(2024, 1, 1)))
    # These two would tell the target.
    assert "blocks" not in note_for(data.with_columns(pl.when(bad=1).then("when")))
    assert "blocks" not in note_for(
        data.with_columns(pl.col("when") + pl.duration(days=pl.col("bad") * 40))
    )


def test_a_partition_key_and_a_stray_text_serve(tmp_path):
    data = log(days=10)
    data.rename({"ts": "p"}).write_parquet(tmp_path, partition_by="p")
    assert "blocks of 'p'" in note_for(tmp_path)
    texts = data["ts"].cast(pl.String).scatter([0, 1_400], "unknown")
    assert "blocks of 'ts'" in note_for(data.with_columns(texts))


def test_data_without_the_event_time_gets_hashed_folds():
    data, step = log(), ss.Target("shop", target="bad")
    rest = data.drop("ts")
    expected = ss.fit(rest, step).transform(rest)
    assert_frame_equal(ss.fit(data, step, exclude="ts").transform(rest), expected)
    merged = ss.fit(data[:700], step, exclude="ts").merge(ss.fit(rest[700:], step))
    assert_frame_equal(merged.transform(data).drop("ts"), expected)


def test_fitted_rows_whose_times_moved_are_refused():
    data = log(20_000, kinds=2_000)
    scaler = ss.fit(data, ss.Target("shop", target="amount"))
    scaler.transform(data)
    with pytest.raises(DataError, match="folds come from 'ts'"):
        scaler.transform(data.with_columns(pl.col("ts") + timedelta(days=400)))


def test_auto_takes_fold_by(tmp_path):
    data = log(3_000, kinds=60).select("ts", "shop", "bad", user=pl.int_range(3_000) % 70)
    scaler = ss.fit(data, ss.Auto(model="tree", target="bad", fold_by="user"))
    expected = ss.fit(data, ss.Target("shop", target="bad", fold_by="user")).transform(data)
    scaler.save(tmp_path / "saved")
    assert ss.load(tmp_path / "saved").transform(data)["shop"].equals(expected["shop"])
    assert "user" in scaler.output_columns
    with pytest.raises(UsageError, match="goes with a target"):
        ss.Auto(model="tree", fold_by="user")
    with pytest.raises(DataError, match="usr"):
        ss.fit(data, ss.Auto(model="tree", target="bad", fold_by="usr"))


@pytest.mark.parametrize("nothing", [[], None])
@pytest.mark.parametrize("step", [ss.Target("tags", target="y"), ss.Frequency("tags")])
def test_a_batch_of_lists_may_have_no_elements(step, nothing):
    tags = [["a"], ["a", "b"], ["b"], ["a"], nothing, nothing]
    rows = pl.DataFrame({"t": range(6), "tags": tags, "y": [1.0, 2.0, 4.0, 8.0, 3.0, 5.0]})
    updated = ss.fit(rows[:4], step, time="t").update(rows[4:5]).update(rows[5:])
    assert_frame_equal(updated.transform(rows), ss.fit(rows, step, time="t").transform(rows))
    with pytest.raises(ss.DataError, match="lists in 'tags' are all empty or missing"):
        ss.fit(rows[4:], step, time="t")
