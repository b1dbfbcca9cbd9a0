"""What `drift` learns from the fitted periods, and what it then flags."""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from distributed import Client

import streamscale as ss
from streamscale.stats import summaries as lines
from streamscale.stats.partitions import Partitions
from streamscale.stats.summaries import Summaries
from tests.support import fit, put

START = date(2024, 1, 1)  # A Monday.
STEPS = [ss.Standard("price", "wait"), ss.OneHot("shop")]


def day(number, scale=1.0):
    """Weekends are quiet, and each day has its own weather, which moves `wait` a lot."""
    random = np.random.default_rng(number)
    rows = int(scale * (150 if number % 7 > 4 else 500) * random.uniform(0.95, 1.05))
    return pl.DataFrame(
        {
            "date": pl.Series([START + timedelta(number)] * rows),
            "price": random.gamma(4, 5, rows),
            "wait": random.normal(random.normal(0, 0.7), 1, rows),
            "shop": random.choice(list("ABCDE"), rows),
            "paid": random.random(rows) < 0.7,
            "born": np.datetime64("1950-01-01") + random.integers(0, 18_000, rows),
            "y": random.normal(5, 1, rows),
        }
    )


def days(first, last):
    return pl.concat(map(day, range(first, last)))


def lake(root, first, last):
    for number in range(first, last):
        put(root / f"date={START + timedelta(number)}/part.parquet", day(number).drop("date"))
    return root


def some(share, column, to):
    is_picked = pl.int_range(pl.len()).shuffle(seed=0) < share * pl.len()
    return pl.when(is_picked).then(to).otherwise(column).alias(column)


def drifted(scaler, data, **options):
    return dict(scaler.drift(data, **options).filter("drifted").select("column", "reason").rows())


def summaries(scaler):
    found = scaler._fit.gathered.items()
    return {s.columns[0].name: x for s, x in found if isinstance(x, Summaries)}


def assert_same(one, other, rtol=0):
    one, other = summaries(one), summaries(other)
    assert one.keys() == other.keys() != set()
    for name, found in one.items():
        np.testing.assert_array_equal(found.starts, other[name].starts)
        np.testing.assert_allclose(found.table, other[name].table, rtol=rtol, atol=rtol)


@pytest.fixture(scope="module")
def scaler():
    return ss.fit(days(0, 84), STEPS, time="date")


def test_the_summaries_equal_a_group_by():
    data = days(0, 9).sample(fraction=0.9, shuffle=True, seed=0).with_row_index("w")
    data = data.with_columns(some(0.1, "wait", None), pl.col("w") % 3)
    found = summaries(ss.fit(data, STEPS, time="date", weight="w"))["wait"].table
    x, w = pl.col("wait"), pl.col("w") * pl.col("wait").is_not_null()
    mean = (w * x).sum() / w.sum()
    measures = [pl.len(), w.sum(), (w * (x < 0)).sum(), mean, (w * (x - mean) ** 2).sum() / w.sum()]
    named = (measure.alias(str(n)) for n, measure in enumerate(measures))
    expected = data.filter(pl.col("w") > 0).group_by("date").agg(named).sort("date").drop("date")
    picked = [lines.ROWS, lines.PRESENT, lines.NEGATIVE, lines.MEAN, lines.VARIANCE]
    np.testing.assert_allclose(found[picked], expected.to_numpy().T)


def test_days_that_vary_as_the_fitted_ones_did_are_quiet(scaler):
    later = [day(number) for number in range(84, 112)]
    assert [drifted(scaler, data) for data in later] == [{}] * 28
    assert drifted(scaler, pl.concat(later)) == drifted(scaler, days(0, 84)) == {}
    untimed = ss.fit(days(0, 84), STEPS)
    assert sum(bool(drifted(untimed, data)) for data in later) > 10


BREAKS = [
    ("price", lambda d: d.with_columns(some(0.05, "price", -1.0)), "negative is 5."),
    ("price", lambda d: d.with_columns(some(0.07, "price", None)), "missing or infinite is 7."),
    ("price", lambda d: d.with_columns(pl.col("price") * 1.609), "the mean is"),
    ("wait", lambda d: d.with_columns(pl.col("wait") * 60), "the deviation is"),
    ("shop", lambda d: d.with_columns(some(0.05, "shop", pl.lit("a"))), "never saw is 5."),
    ("(rows)", lambda d: d.head(2), "the row count is 2 "),
    ("(rows)", lambda d: pl.concat([d, d]), "the row count is"),
]


@pytest.mark.parametrize(("column", "broken", "words"), BREAKS)
@pytest.mark.parametrize("number", [93, 96], ids=["weekday", "weekend"])
def test_a_broken_day_is_found_alone_or_in_a_month(scaler, column, broken, words, number):
    alone = broken(day(number))
    for data in (alone, pl.concat([days(84, number), alone, days(number + 1, 114)])):
        found = drifted(scaler, data)
        assert list(found) == [column]
        assert words in found[column]
        assert f"on {START + timedelta(number)}, where a fitted day had" in found[column]


def test_a_holiday_is_as_quiet_as_a_weekend_but_a_lost_day_is_not(scaler):
    assert drifted(scaler, day(93, scale=0.3)) == {}
    found = drifted(scaler, pl.concat([days(84, 90), days(91, 95)]))
    assert "no rows between 2024-03-30 and 2024-04-01" in found["(rows)"]


def test_a_shift_that_no_day_shows_is_found_in_many(scaler):
    shifted = days(84, 98).with_columns(pl.col("wait") - pl.col("wait").mean().over("date") + 1.8)
    assert drifted(scaler, shifted.filter(date=START + timedelta(90))) == {}
    assert "over all 14 days" in drifted(scaler, shifted)["wait"]


@pytest.mark.parametrize(("column", "broken", "words"), [BREAKS[0], BREAKS[1], BREAKS[4]])
def test_what_never_happened_is_flagged_without_periods(column, broken, words):
    plain = ss.fit(days(0, 10), [ss.Standard("price"), ss.OneHot("shop")])
    assert list(drifted(plain, broken(day(10)))) == [column]
    assert drifted(plain, day(10).with_columns(some(0.002, "price", None))) == {}


@pytest.mark.parametrize("time", [None, "date"])
@pytest.mark.parametrize(
    "change",
    [
        pl.col("y") * 2,
        ~pl.col("paid"),
        pl.date(1970, 1, 1).alias("born"),
        pl.date(1970, 1, 1).alias("date"),
    ],
    ids=lambda change: change.meta.output_name(),
)
def test_targets_booleans_and_dates(time, change):
    auto = fit(days(0, 21).drop("wait"), ss.Auto(model="tree", target="y"), time=time)
    assert drifted(auto, day(30)) == drifted(auto, day(30).with_columns(y=None)) == {}
    assert "y" not in auto.drift(day(30).drop("y"))["column"]
    assert list(drifted(auto, day(30).with_columns(change))) == [change.meta.output_name()]


def test_dates_in_text():
    def texts(data):
        return data.select(pl.col("date").dt.strftime("%d/%m/%Y"))

    dates = ss.fit(texts(days(0, 21)), ss.Dates("date"))
    assert drifted(dates, texts(day(400))) == {}
    assert "date" in drifted(dates, pl.DataFrame({"date": ["01/01/1970"] * 200}))


@pytest.mark.parametrize("months", [1, 2, 5])
def test_a_later_partition_is_no_drift(tmp_path, months):
    for month in range(1, months + 2):
        put(tmp_path / f"year=2024/month={month}/part.parquet", day(7 * month).select("price", "y"))
    auto = fit(tmp_path, ss.Auto(model="linear", target="y"), where=f"month <= {months}")
    with pytest.warns(ss.StreamscaleWarning, match="filter"):
        assert drifted(auto, tmp_path, where=f"month > {months}") == {}
    with pytest.warns(ss.StreamscaleWarning, match="filter"):
        assert drifted(auto, tmp_path / f"year=2024/month={months + 1}") == {}


def test_three_months_are_enough_to_count_rows(tmp_path):
    for month, scale in enumerate([1, 0.92, 1.07, 2.1], 1):
        rows = day(0, scale).select("price", day=pl.int_range(pl.len()) % 30 + 1)
        put(tmp_path / f"month={month}/part.parquet", rows)
    monthly = ss.fit(sorted(tmp_path.iterdir())[:3], ss.Standard("price", "day"))
    assert list(drifted(monthly, tmp_path, new_only=True)) == ["(rows)"]
    assert drifted(monthly, tmp_path, where="month = 4 AND day = 3") == {}


def test_tokens_may_vary_as_their_text_does():
    colours, fruits = ["red", "green", "yellow", "dark", "pale"], ["apple", "pear", "plum", "fig"]
    names = [f"{a} and {b} {fruit}" for a in colours for b in colours for fruit in fruits]

    def notes(number):
        random = np.random.default_rng(number)
        picked = random.choice(100, 200, p=random.dirichlet([0.1] * 100))
        y = picked // 20 + random.normal(size=200)
        return pl.DataFrame(
            {"date": START + timedelta(number), "note": np.take(names, picked), "y": y}
        )

    auto = fit(pl.concat(map(notes, range(40))), ss.Auto(model="linear", target="y"), time="date")
    assert "note_words" in auto.drift(notes(40))["column"]
    assert [drifted(auto, notes(number)) for number in range(40, 45)] == [{}] * 5


def test_a_counter_may_go_on_but_not_start_again():
    data = days(0, 30).with_row_index("id")
    counted = ss.fit(data.filter(pl.col("date") < date(2024, 1, 30)), ss.Robust("id"), time="date")
    assert drifted(counted, data.filter(date=date(2024, 1, 30))) == {}
    assert "below the fitted range" in drifted(counted, day(29).with_columns(id=-1))["id"]


def test_a_local_day_in_utc_is_one_period():
    def stamped(data):
        hours = pl.duration(hours=pl.int_range(pl.len()) % 18 + 11)
        return data.with_columns(pl.col("date").cast(pl.Datetime("us", "UTC")) + hours)

    timed = ss.fit(stamped(days(0, 56)), ss.Standard("price"), time="date")
    assert [drifted(timed, stamped(days(n, n + 2))) for n in range(56, 63)] == [{}] * 7
    assert [drifted(timed, stamped(day(n))) for n in range(56, 63)] == [{}] * 7


def test_rows_are_counted_only_where_periods_are_whole(scaler):
    assert "(rows)" in scaler.drift(days(84, 90), where="date > '2024-03-27'")["column"]
    assert "(rows)" not in scaler.drift(day(84), where="paid")["column"]
    assert drifted(scaler, days(84, 98).drop("date")) == {}
    assert list(drifted(scaler, day(84).drop("date").with_columns(pl.col("price") * 2))) == [
        "price"
    ]


def test_a_lake_gives_the_same_summaries_by_every_route(tmp_path):
    root = lake(tmp_path / "lake", 0, 8)
    earlier = ss.fit(root, STEPS, cache=tmp_path / "cache")
    whole = ss.fit(lake(root, 8, 12), STEPS)
    earlier.save(tmp_path / "saved")
    assert_same(ss.load(tmp_path / "saved").update(root), whole)
    assert_same(earlier.merge(ss.fit(sorted(root.iterdir())[8:], STEPS)), whole)
    assert_same(ss.fit(root, STEPS, cache=tmp_path / "cache"), whole)
    options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": "127.0.0.1:0"}
    with Client(host="127.0.0.1", set_as_default=False, **options) as client:
        assert_same(ss.fit(root, STEPS, scheduler=client), whole)
        assert whole.drift(root, scheduler=client).equals(whole.drift(root))
    assert whole.passes == 1
    # A frame has the partition key as a column.
    assert "on 2024-01-13" in drifted(whole, day(12).head(3))["(rows)"]


def test_parts_of_a_period_add_up():
    data = days(0, 10).with_columns(pl.col("price") + 1e9)
    halves = [ss.fit(data.filter(paid=paid), STEPS, time="date") for paid in (True, False)]
    assert_same(halves[0].merge(halves[1]), halves[1].update(data.filter("paid")), rtol=1e-9)
    whole = summaries(halves[0].merge(halves[1]))["price"].table
    expected = data.group_by("date").agg(pl.len(), pl.col("price").var(ddof=0)).sort("date")
    np.testing.assert_allclose(whole[[lines.ROWS, lines.VARIANCE]].T, expected.drop("date"), 1e-6)


def test_an_update_may_lack_the_time(scaler):
    assert_same(scaler.update(day(90).drop("date")), scaler)


@pytest.mark.parametrize(("time", "width"), [(pl.Date, 86_400_000_000), (pl.Int64, 4)])
def test_the_summaries_are_bounded(time, width):
    data = pl.DataFrame({"t": pl.int_range(1_000, eager=True).cast(time), "x": 1.0})
    found = summaries(ss.fit(data, ss.Standard("x"), time="t"))["x"]
    assert (found.width, len(found.starts) <= 400) == (width, True)
    parts = [ss.fit(part, ss.Standard("x"), time="t") for part in (data[600:], data[:600])]
    np.testing.assert_array_equal(summaries(parts[0].merge(parts[1]))["x"].starts, found.starts)


@pytest.mark.parametrize(
    ("keys", "label"),
    [
        ({"month": "03", "country": "US"}, "month=3"),
        ({"year": 2024, "week": 7}, "year=2024 week=7"),
        ({"sale_month": "2024-03"}, "year=2024 month=3"),
        ({"dt": 19700102}, 86_400),
        ({"loaded": "1970-01-02", "hour": 1}, 90_000),
        ({"year": 1970, "month": 2, "day": 1}, 31 * 86_400),
        ({"store": 202401}, None),
    ],
)
def test_partition_keys_that_tell_the_time(keys, label):
    if (found := Partitions.of(keys)) is None:
        assert label is None
    else:
        assert (found.ticks(keys) if found.is_dated else found.label(found.ticks(keys))) == label


def test_a_threshold_for_each_column(scaler, cli, tmp_path):
    broken = pl.concat([day(91)] * 2).with_columns(pl.col("price") * 1.609)
    assert list(drifted(scaler, broken, threshold={"price": 2})) == ["(rows)"]
    assert list(drifted(scaler, broken, threshold={"*": np.inf, "price": 0.1})) == ["price"]
    with pytest.raises(ss.UsageError, match="names 'prize'"):
        scaler.drift(broken, threshold={"prize": 2})
    scaler.save(tmp_path / "saved")
    put(tmp_path / "new.parquet", broken)
    command = "drift", "saved", "new.parquet", "--threshold", "price=2"
    assert cli(*command)[0] == 3
    assert cli(*command, "--threshold", "(rows)=1")[0] == 0
    assert cli(*command, "--threshold", "wait=soon")[0] == 2


def test_the_page_draws_every_period(cli, tmp_path):
    names = {"price": "<b>"}
    ss.fit(days(0, 10).rename(names), ss.Standard("<b>"), time="date").save("saved")
    put(tmp_path / "new.parquet", day(10).with_columns(pl.col("price") * 3).rename(names))
    assert cli("drift", "saved", "new.parquet", "--html", "drift.html")[0] == 3
    page = (tmp_path / "drift.html").read_text()
    assert "<b>" not in page
    for kind, dots in (("fitted", 10), ("off", 1)):
        assert page.split(f'<path class="{kind}" d="')[1].split('"')[0].count("M") == dots
