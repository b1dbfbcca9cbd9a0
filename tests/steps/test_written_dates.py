import random
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import duckdb
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
from streamscale.backends.eager.folds import _meaning
from tests.steps.test_dates import PARTS, by_every_route, expected, table
from tests.support import fit, lake_of

MINUTES = np.sort(np.random.default_rng(0).integers(0, 2_000_000, 300)).tolist()
MOMENTS = [datetime(2019, 1, 1) + timedelta(minutes=n) for n in MINUTES]
TREE = ss.Auto(model="tree")


def seconds(moments):
    return [x and x.replace(tzinfo=x.tzinfo or UTC).timestamp() for x in moments]


def epochs(data, step=TREE):
    scaler = ss.fit(data, step)
    by_every_route(scaler, data)
    assert scaler.passes <= 3
    return scaler.transform(data)[f"{data.columns[0]}_epoch"].to_list()


def expected_of(moments, step=TREE):
    """The seconds, but for the end of the trend, which Auto flattens as it does for typed dates."""
    if step is not TREE:
        return seconds(moments)
    typed = table(seconds(moments)).select(pl.from_epoch(pl.col("t").cast(pl.Int64)))
    return ss.fit(typed, TREE).transform(typed)["t_epoch"].to_list()


@pytest.mark.parametrize(
    "layout",
    [
        *("%d %b %y %H:%M", "%d-%m-%Y %H.%M", "%d.%m.%Y %H.%M.%S", "%d. %m. %Y %Hh%M"),
        *("%A, %B %dth, %Y at %I:%M %p", "%b. %d '%y %H:%M", "%d%b%y:%H:%M:%S", "%Y%m%d%H%M%S"),
        *("%a %d/%m/%Y - %H:%M", "%Y %b %d %H:%M", "%Y-%m-%d %I.%M p.m."),
    ],
)
def test_loose_spellings(layout):
    moments = [x for x in MOMENTS if "p.m." not in layout or x.hour >= 12]
    data = table(["NA", *(x.strftime(layout) for x in moments), "-", "0000-00-00"])
    for step in (ss.Dates("t", parts="epoch"), TREE):
        assert epochs(data, step) == expected_of([None, *moments, None, None], step)


@pytest.mark.parametrize("zone", ["America/New_York", "Europe/London", "Australia/Adelaide"])
@pytest.mark.parametrize(
    "layout", ["%Y-%m-%d %H:%M:%S %Z", "%a %b %d %H:%M:%S %Z %Y", "%a %b %d %Y %H:%M GMT%z (%Z)"]
)
def test_names_of_zones(zone, layout):
    moments = [x.replace(tzinfo=UTC).astimezone(ZoneInfo(zone)) for x in MOMENTS]
    data = table([x.strftime(layout) for x in moments])
    scaler = ss.fit(data, ss.Dates("t", parts=PARTS))
    assert by_every_route(scaler, data) == list(map(expected, moments))
    assert epochs(data) == expected_of(moments)
    assert ss.fit(data, TREE).transform(data)["t_hour"].to_list() == [x.hour for x in moments]


@pytest.mark.parametrize(
    ("value", "layout", "moment"),
    [
        ("2023-05-20 24:00", None, datetime(2023, 5, 21)),
        ("31/12/2023 24:00:00", "%d/%m/%Y %H:%M:%S", datetime(2024, 1, 1)),
        ("2023-05-20 2pm", None, datetime(2023, 5, 20, 14)),
        ("2023-05-20 14:00 IST", None, datetime(2023, 5, 20, 14)),
        ("16 Jan 21", None, datetime(2021, 1, 16)),
        (50102, "%y%m%d", datetime(2005, 1, 2)),
        (1700000000.25, "%s", datetime(2023, 11, 14, 22, 13, 20, 250_000)),
        ("-0.5", "%s", datetime(1969, 12, 31, 23, 59, 59, 500_000)),
    ],
)
def test_single_values(value, layout, moment):
    scaler = ss.fit(data := table([value]), ss.Dates("t", parts=PARTS, format=layout))
    assert by_every_route(scaler, data) == [expected(moment)]


def test_times_that_lost_their_zeros():
    scaler = ss.fit(data := table([42, 5, 0, 517, 2359, 2400]), ss.Dates("t", format="%H%M"))
    assert by_every_route(scaler, data) == [(0, 42), (0, 5), (0, 0), (5, 17), (23, 59), (0, 0)]
    for value in (2401, 75):
        with pytest.raises(ss.DataError, match="not a time"):
            scaler.transform(table([value]))
    data = pl.DataFrame({"dep_time": [x.strftime("%H%M") for x in MOMENTS]})
    assert ss.fit(data, TREE).transform(data).rows() == [(x.hour, x.minute) for x in MOMENTS]


def test_auto_finds_seconds_since_1970():
    data = pl.DataFrame({"created_at": np.add(seconds(MOMENTS), 0.25)})
    result = (scaler := ss.fit(data, TREE)).transform(data)
    assert result["created_at_hour"].to_list() == [x.hour for x in MOMENTS]
    with duckdb.connect() as database:
        database.sql("SET TimeZone = 'Asia/Tokyo'")
        assert_frame_equal(database.sql(scaler.to_sql("data")).pl(), result)
    assert ss.fit(data.rename({"created_at": "revenue"}), TREE).output_columns == ["revenue"]


@pytest.mark.parametrize(
    "cells",
    [
        {"01:00:00": 3600, "26:10:05": 94205, "-0:00:01.5": -1.5, "4:35": 275, "NA": None},
        {"2h 50m": 10200, "19h": 68400, "5m": 300, "1 hour 2 mins": 3720, "PT1M30S": 90},
        {"1 day, 2:00:00": 93600, "-1 day, 23:00:00": -3600, "0 days 00:00:07": 7},
    ],
)
def test_durations(cells):
    for step in (ss.Dates("t"), TREE):
        assert ss.fit(table(list(cells)), step).output_columns == ["t_epoch"]
        assert epochs(table(list(cells)), step) == list(cells.values())


def test_times_of_day_and_numbers_are_no_durations():
    for step in (ss.Dates("t"), TREE):
        assert ss.fit(table(["08:30", "9:05 pm"]), step).output_columns == ["t_hour", "t_minute"]
    for unit in ("m", "M", " min"):
        assert ss.fit(table([f"{n * n}{unit}" for n in range(30)]), TREE).output_columns == ["t"]


def test_frames_and_records_agree_on_any_text():
    chance = random.Random(0)
    pieces = [
        "2",
        "24",
        "00",
        "30",
        "1.5",
        *[":", ":", ".", "-", "+", "h", "m", "s", "d", "M", "T", "Z"],
        " ",
        "pm",
        "EDT",
    ]
    ends = ["".join(chance.choices(pieces, k=chance.randint(0, 5))) for _ in range(3000)]
    for layout, start in [("%Y-%m-%d", "2024-01-31 1"), ("%H:%M:%S", "1"), ("duration", "1")]:
        data = table([start + end for end in ends])
        scaler = fit(data, ss.Dates("t", parts="epoch", format=layout, invalid="null"))
        assert 100 < by_every_route(scaler, data).count((None,)) < 2960


@pytest.mark.parametrize("step", [ss.Dates("born", parts="epoch"), TREE])
def test_years_of_two_digits(step):
    births = [datetime(year, 3, 25) for year in range(1935, 2006)]
    data = pl.DataFrame({"born": [x.strftime("%d/%m/%y") for x in births]})
    assert epochs(data, step) == expected_of(births, step)
    given = ss.Dates("born", parts="epoch", format="%d/%m/%y")
    assert epochs(data, given) == seconds(births)


@pytest.mark.parametrize("step", [ss.Dates("t", parts="epoch"), TREE])
def test_a_century_that_is_guessed_is_named(step, tmp_path):
    moments = [datetime(year, 3, 25) for year in range(1955, 1990)]
    data = table([x.strftime("%d/%m/%y") for x in moments])
    with pytest.warns(ss.StreamscaleWarning, match="two digits, which are read as 19"):
        scaler = ss.fit(lake_of(tmp_path, data, 3), step, exclude="day")
    assert scaler.transform(data)["t_epoch"].to_list() == expected_of(moments, step)
    given = ss.fit(data, ss.Dates("t", parts="year", last_year=2099))
    assert given.transform_row({"t": "25/03/55"}) == {"t_year": 2055}


def test_an_update_keeps_the_century():
    scaler = ss.fit(table(["25/03/20"]), ss.Dates("t", parts="year")).update(table(["25/03/71"]))
    assert scaler.update(table(["25/03/60"])).transform_row({"t": "25/03/60"}) == {"t_year": 2060}


def test_auto_keeps_a_column_with_strays_or_several_formats():
    texts = [x.strftime("%d/%m/%Y %H:%M" if n < 200 else "%F %R") for n, x in enumerate(MOMENTS)]
    assert epochs(table(texts)) == expected_of(MOMENTS)
    with pytest.warns(ss.StreamscaleWarning, match="other text is a gap, such as 'soon'"):
        assert epochs(table(["soon"] * 300 + texts)) == expected_of([None] * 300 + MOMENTS)


def test_auto_does_not_choose_between_cells_that_disagree_on_the_order():
    texts = [x.strftime("%d/%m/%Y" if n < 260 else "%m/%d/%Y") for n, x in enumerate(MOMENTS)]
    with pytest.warns(ss.StreamscaleWarning) as caught:
        ss.fit(table(texts * 5), TREE)
    assert any("cannot be told apart" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("end", [date(9999, 12, 31), date(1900, 1, 1), date(1970, 1, 1)])
@pytest.mark.parametrize("layout", [None, "%d/%m/%Y"])
def test_a_stand_in_is_warned_of_with_a_remedy_that_works(end, layout):
    data = table([x.date() for x in MOMENTS] + [end] * 9)
    data = data.select(pl.col("t").dt.strftime(layout)) if layout else data
    with pytest.warns(ss.StreamscaleWarning, match=f"'t' holds {end} in 2.9%") as caught:
        ss.fit(data, TREE)
    value = end.strftime(layout) if layout else datetime.fromisoformat(str(end))
    assert repr(value if layout else str(end)) in str(caught[0].message)
    scaler = ss.fit(data, [ss.Missing("t", values=[value]), TREE])
    assert scaler.transform(data)["t_epoch"].null_count() == 9


def test_folds_still_hash_loose_dates_as_text():
    assert _meaning("2023-05-20 14:00") is not None
    assert _meaning("2023-05-20 24:00") is _meaning("2023-05-20 14:00 EDT") is None
