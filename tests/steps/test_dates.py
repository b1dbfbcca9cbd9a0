import re
from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import streamscale as ss
from streamscale.base.dates import formats_of
from tests.support import fit, lake_of

PARTS = ["year", "month", "day", "weekday", "hour", "minute", "dayofyear", "epoch"]
PARIS = ZoneInfo("Europe/Paris")
SECONDS = np.random.default_rng(0).integers(-2 * 10**9, 2 * 10**9, 300).tolist()
MOMENTS = [datetime(1970, 1, 1) + timedelta(seconds=n) for n in SECONDS]
MOMENTS += [datetime(2000, 2, 29), datetime(1900, 3, 1, 12), datetime(2024, 12, 31, 23, 59, 59)]


def expected(moment):
    if moment is None:
        return (None,) * len(PARTS)
    instant = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    calendar = (moment.year, moment.month, moment.day, moment.isoweekday())
    return (*calendar, moment.hour, moment.minute, moment.timetuple().tm_yday, instant.timestamp())


def table(values, dtype=None):
    return pl.DataFrame({"t": pl.Series(values, dtype=dtype)})


def by_every_route(scaler, data):
    result = scaler.transform(data)
    assert_frame_equal(scaler.transform(data.lazy()).collect(), result, check_exact=True)
    assert list(map(scaler.transform_row, data.to_dicts())) == result.to_dicts()
    return result.rows()


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
@pytest.mark.parametrize("zone", [None, "UTC", "Europe/Paris", "Asia/Kathmandu"])
def test_parts_are_those_of_the_columns_own_zone(unit, zone):
    moments = [m.replace(tzinfo=UTC).astimezone(ZoneInfo(zone)) if zone else m for m in MOMENTS]
    data = table([*moments, None], pl.Datetime(unit, zone))
    scaler = fit(data, ss.Dates(parts=PARTS))
    assert scaler.output_columns == [f"t_{part}" for part in PARTS]
    assert by_every_route(scaler, data) == list(map(expected, [*moments, None]))


@pytest.mark.parametrize(
    ("value", "parts"),
    [
        (date(1, 1, 1), {"year": 1, "month": 1, "day": 1, "weekday": 1, "hour": 0}),
        (time(13, 5, 9), {"hour": 13, "minute": 5}),
        (timedelta(days=-1, milliseconds=500), {"epoch": -86_399.5}),
    ],
)
def test_each_type_has_its_usual_parts(value, parts):
    scaler = fit(data := table([value, None]), ss.Dates())
    assert scaler.output_columns == [f"t_{part}" for part in parts]
    assert by_every_route(scaler, data) == [tuple(parts.values()), (None,) * len(parts)]


@pytest.mark.parametrize(
    "layout",
    [
        *("%Y-%m-%d", "%Y-%m-%dT%H:%M:%S.%f", "%Y/%m/%d %H:%M", "%d/%m/%Y", "%d.%m.%Y %H:%M:%S"),
        *("%m/%d/%Y %I:%M:%S %p", "%m/%d/%y %H:%M", "%d-%b-%y", "%B %d, %Y", "%Y%m%d", "%b-%Y"),
        *("%a, %d %b %Y %H:%M:%S -0330", "%Y-%m-%d %H:%M:%SZ", "%a %b %d %H:%M:%S %Y"),
    ],
)
@pytest.mark.parametrize("is_given", [False, True])
def test_text_is_read_as_python_reads_it(layout, is_given):
    texts = [moment.strftime(layout) for moment in MOMENTS]
    layout = re.sub("Z|-0330", "%z", layout)
    data = table([*texts, None, " "])
    scaler = fit(data, ss.Dates("t", parts=PARTS, format=layout if is_given else None))
    moments = [datetime.strptime(text, layout) for text in texts]
    assert by_every_route(scaler, data) == list(map(expected, [*moments, None, None]))


def test_the_format_is_learnt_from_every_value(tmp_path):
    data = table(["01/02/2024"] * 500 + ["13/02/2024 8:30"] + ["01/02/2024"] * 99)
    scaler = fit(lake_of(tmp_path, data, 3), ss.Dates("t", parts=["month"]))
    assert scaler.transform(data)["t_month"].unique().to_list() == [2]
    assert formats_of(data["t"]) == ["%d/%m/%Y"]
    assert formats_of(data["t"].head(500)) == ["%d/%m/%Y", "%m/%d/%Y"]
    assert formats_of(pl.Series(["2024-01-01", "soon"])) == formats_of(pl.Series([""])) == []


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["01/02/2024", "03/04/2024"], "told apart.*format='%d/%m/%Y' or format='%m/%d/%Y'"),
        (["13/02/2024", "02/13/2024"], "'13/02/2024'.*'02/13/2024'.*format"),
        (["2024-01-01"] * 40 + ["2023-02-29"], "'2023-02-29'.*format"),
    ],
)
def test_doubtful_text_is_refused(texts, message, tmp_path):
    with pytest.raises(ss.DataError, match=message):
        fit(lake_of(tmp_path, table(texts), 2), ss.Dates("t"))


@pytest.mark.parametrize("text", ["soon", "1/2/24", "31/04/2024", "1/2/2024 13:00 PM"])
def test_text_that_does_not_parse_is_never_null(text):
    scaler = fit(table(["01/02/2024"]), ss.Dates("t", format="%d/%m/%Y"))
    for run in (lambda: scaler.transform(table([text])), lambda: scaler.transform_row({"t": text})):
        with pytest.raises(ss.DataError, match=f"'t' holds '{text}'"):
            run()


def test_later_data_may_come_in_another_zone_or_as_text():
    moment = datetime(2024, 3, 31, 3, 30, tzinfo=PARIS)
    scaler = fit(table([moment]), ss.Dates(parts=PARTS))
    for value in (moment.astimezone(UTC), "2024-03-31T01:30:00Z", "2024-03-30 21:30-04:00"):
        assert by_every_route(scaler, table([value])) == [expected(moment)]
    for value in (moment.replace(tzinfo=None), "2024-03-31 03:30"):
        with pytest.raises(ss.DataError, match="no time zone, but was in Europe/Paris"):
            scaler.transform(table([value]))


@pytest.mark.parametrize(
    ("fitted", "message"),
    [(datetime(2024, 1, 1), "had none in the fit"), ("2024-01-01T08:00+01:00", "local times")],
)
def test_a_clock_that_cannot_be_matched_is_refused(fitted, message):
    scaler, later = fit(table([fitted]), ss.Dates("t")), datetime(2024, 1, 1, tzinfo=UTC)
    with pytest.raises(ss.DataError, match=message):
        scaler.transform(table([later]))
    with pytest.raises(ss.DataError, match=message):
        scaler.transform_row({"t": later})


@pytest.mark.parametrize("fitted", [date(2020, 1, 1), "31/01/2020"])
def test_rows_take_any_kind_of_date(fitted):
    scaler = fit(table([fitted]), ss.Dates("t", parts=PARTS))
    moment = datetime(1969, 7, 20, 20, 17, 40)
    for value in (moment, pd.Timestamp(moment), np.datetime64(moment, "ns")):
        assert tuple(scaler.transform_row({"t": value}).values()) == expected(moment)
    for value in (None, pd.NaT, np.datetime64("NaT", "s"), np.nan, pd.NA):
        assert tuple(scaler.transform_row({"t": value}).values()) == expected(None)


def test_a_csv_file_and_a_frame_serve_each_other(tmp_path):
    data = table(MOMENTS).with_row_index()
    data.write_csv(path := tmp_path / "t.csv")
    results = [
        fit(fitted, ss.Dates("t")).transform(given).lazy().drop("index").collect()
        for fitted in (data, path)
        for given in (data, path)
    ]
    assert all(result.rows() == [expected(m)[:5] for m in MOMENTS] for result in results)


@pytest.mark.parametrize(("value", "layout"), [(20240229, "%Y%m%d"), (1709164800.0, "%s")])
def test_numbers_are_read_with_a_format(value, layout):
    scaler = fit(data := table([value]), ss.Dates("t", parts=PARTS, format=layout))
    assert by_every_route(scaler, data) == [expected(datetime(2024, 2, 29))]


def test_cyclic_parts_go_round_a_circle():
    data = table([datetime(2024, 3, 1, 18), None])
    scaler = fit(data, ss.Dates(parts=["year", "month", "hour"], cyclic=True))
    assert scaler.output_columns == [
        "t_year",
        *(f"t_{part}_{wave}" for part in ("month", "hour") for wave in ("sin", "cos")),
    ]
    assert by_every_route(scaler, data) == [pytest.approx((2024, 1, 0, -1, 0)), (None,) * 5]


def test_parts_are_encoded_in_the_same_pass():
    data = table([datetime(2024, 1, 1, 5), datetime(2024, 1, 1, 17)])
    scaler = fit(data, [ss.Dates("t", parts=["hour"]), ss.OneHot("t_hour")])
    assert (scaler.passes, scaler.output_columns) == (1, ["t_hour_5", "t_hour_17"])


def test_a_learnt_format_is_saved_and_updated(tmp_path):
    fit(table(["13/02/2024"]), ss.Dates("t", parts=["month"])).save(tmp_path / "saved")
    scaler = ss.load(tmp_path / "saved").update(table(["01/03/2024"]))
    assert scaler.transform_row({"t": "04/05/2024"}) == {"t_month": 5}
    assert "%d/%m/%Y" in scaler.params["note"][0]
    assert scaler.drift(table([None, "x"] * 50))["missing_change"].to_list() == [0.5]
    with pytest.raises(ss.DataError, match="02/13/2024"):
        scaler.update(table(["02/13/2024"]))


@pytest.mark.parametrize(
    "options",
    [{"parts": []}, {"parts": ["week"]}, *({"format": f} for f in ("%Q", "dd/mm", "%Y %Y", 5))],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ss.UsageError, match=next(iter(options))):
        ss.Dates(**options)
