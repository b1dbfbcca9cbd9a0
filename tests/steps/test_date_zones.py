"""A date's parts are those that its own clock shows, in whatever form it comes."""

import pickle
from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss

HOURS = ss.Dates("t", parts=["day", "hour", "minute"])
MIXED = [datetime(2024, 1, 5, 9, tzinfo=ZoneInfo(z)) for z in ("Europe/Berlin", "America/Chicago")]


def moments(minutes):
    zone = timezone(timedelta(minutes=minutes))
    return [datetime(2024, 1, 5, 21, tzinfo=zone), datetime(1960, 3, 1, 0, 10, tzinfo=zone)]


def as_file(values, path):
    pq.write_table(pa.table({"t": values}), path)
    return path


def objects(values):
    return pd.DataFrame({"t": pd.Series(values, dtype=object)})


FORMS = {
    "pandas": lambda values, _: pd.DataFrame({"t": values}),
    "objects": lambda values, _: objects(values),
    "arrow": lambda values, _: pa.table({"t": values}),
    "batches": lambda values, _: [pa.table({"t": [value]}) for value in values],
    "parquet": lambda values, folder: as_file(values, folder / "t.parquet"),
    "dask": lambda values, _: dd.from_pandas(pd.DataFrame({"t": values}), 1),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("minutes", [600, 330, -210])
def test_a_fixed_offset_keeps_its_clock(tmp_path, form, minutes):
    values = moments(minutes)
    data, expected = FORMS[form](values, tmp_path), [[x.day, x.hour, x.minute] for x in values]
    scaler = pickle.loads(pickle.dumps(ss.fit(data, HOURS)))
    assert np.vstack(list(scaler.batches(data, 2, format="numpy"))).tolist() == expected
    for given in (values, [x.isoformat() for x in values], [x.astimezone(UTC) for x in values]):
        assert scaler.to_matrix([{"t": x} for x in given]).tolist() == expected
        assert scaler.to_matrix(pd.DataFrame({"t": given})).tolist() == expected


def test_a_fixed_offset_is_exported_and_outlives_an_update():
    table = pa.table({"t": moments(-210)})
    scaler = ss.fit(table, HOURS).update(table)
    assert duckdb.from_arrow(table).query("x", scaler.to_sql("x")).fetchall() == [
        (5, 21, 0),
        (1, 0, 10),
    ]
    runtime = pytest.importorskip("onnxruntime")
    session = runtime.InferenceSession(scaler.to_onnx(matrix=True).SerializeToString())
    [matrix] = session.run(None, {"t": np.array([x.timestamp() for x in moments(-210)])})
    assert matrix.tolist() == [[5, 21, 0], [1, 0, 10]]


def test_auto_reads_a_typed_offset_as_it_reads_text():
    values = [moments(330)[0] + timedelta(hours=7 * n) for n in range(200)]
    typed, text = pd.DataFrame({"t": values}), pd.DataFrame({"t": list(map(str, values))})
    by_type, by_text = (ss.fit(data, ss.Auto(model="tree")) for data in (typed, text))
    assert by_type.transform(typed)["t_hour"].tolist() == [x.hour for x in values]
    assert by_text.transform(text)["t_hour"].tolist() == [x.hour for x in values]
    with pytest.raises(ss.DataError, match="is in UTC, but held local times"):
        by_text.transform(pl.DataFrame({"t": [values[0].astimezone(UTC)]}))


def test_several_zones_are_refused_and_the_remedy_works(tmp_path):
    for number, value in enumerate(MIXED):
        as_file([value], tmp_path / f"{number}.parquet")
    for data in (objects(MIXED), FORMS["batches"](MIXED, None), tmp_path):
        for step in (HOURS, ss.Auto(model="tree"), ss.Derive(h="EXTRACT(HOUR FROM t)")):
            with pytest.raises(ss.DataError, match="'t' has values in several time zones"):
                ss.fit(data, step)
        scaler = ss.fit(data, ss.Dates("t", parts="epoch"))
        assert scaler.to_matrix(objects(MIXED)).ravel().tolist() == [x.timestamp() for x in MIXED]
    text = objects(MIXED).astype(str)
    scaler = ss.fit(text, ss.Dates("t", parts="hour"))
    assert scaler.to_matrix(text).tolist() == [[9], [9]]
    assert scaler.to_matrix([{"t": x} for x in MIXED]).tolist() == [[9], [9]]


@pytest.mark.parametrize("layout", [None, "%Y-%m-%d"])
def test_a_scaler_of_text_refuses_frames_that_lose_their_zones(tmp_path, layout):
    scaler = ss.fit(objects(MIXED).astype(str), ss.Dates("t", format=layout))
    file = as_file(moments(330), tmp_path / "t.parquet")
    for data in (objects(MIXED), pd.DataFrame({"t": moments(600)}), pq.read_table(file), file):
        calls = [scaler.transform, lambda x: scaler.batches(x, 2), scaler.drift]
        calls += [lambda x: scaler.write(x, tmp_path / "out")]
        for call in calls if data is file else [*calls, scaler.to_matrix]:
            with pytest.raises(ss.DataError, match="would not see the times that its clocks show"):
                call(data)


def test_derive_takes_the_instants_of_a_fixed_offset_but_not_its_clock():
    table = pa.table({"t": (values := moments(600))})
    scaler = ss.fit(table, ss.Derive(seconds="EXTRACT(EPOCH FROM t)"))
    assert scaler.transform(table)["seconds"].to_pylist() == [x.timestamp() for x in values]
    for text in ("EXTRACT(HOUR FROM t)", "CAST(t AS DATE)", "t"):
        with pytest.raises(ss.DataError, match=r"fixed offset \+10:00, so Derive"):
            ss.fit(table, ss.Derive(made=text))
