"""The ordinary mistakes of a first day get a message that names the remedy, and lose nothing."""

import pandas as pd
import polars as pl
import pytest

import streamscale as ss
from tests.support import contents

FRAME = pl.DataFrame({"x": [1.0, 5, 7, 9], "city": ["NY", "LA", "NY", "LA"]})
SCALER = ss.fit(FRAME, [ss.Standard("x"), ss.OneHot("city")])


@pytest.mark.parametrize("name", ["a.parquet", "a.csv", "000000_0", "saved"])
def test_no_single_file_takes_the_place_of_another_kind(name, cli, tmp_path):
    FRAME.write_csv(tmp_path / "a.csv")
    FRAME.write_parquet(tmp_path / "a.parquet")
    FRAME.write_parquet(tmp_path / "000000_0")
    SCALER.save(tmp_path / "saved")
    SCALER.save(tmp_path / "s")
    before = contents(tmp_path)
    for write in [SCALER.report] if name == "saved" else [SCALER.report, SCALER.save]:
        with pytest.raises(ss.WriteError, match="under another name"):
            write(tmp_path / name)
    assert cli("show", "s", "--html", name)[0] == cli("export", "s", "--onnx", name)[0] == 1
    assert contents(tmp_path) == before


def test_a_report_replaces_an_earlier_one(tmp_path):
    SCALER.select("x").report(path := tmp_path / "report.html")
    SCALER.report(path)
    assert "city" in path.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda: ss.Standard("x").fit(FRAME), r"streamscale.fit\(data, Standard\('x'\)\)"),
        (lambda: ss.Standard().fit_transform(FRAME), "streamscale.sklearn"),
        (lambda: ss.Scaler([ss.Standard()]), "comes from streamscale.fit"),
        (lambda: SCALER.transform_row([1, "NY"]), "takes a mapping"),
        (lambda: SCALER.batches(FRAME, 2, columns=SCALER.output_columns), "Give 'city'"),
        (lambda: ss.fit(FRAME, where='city = "NY"'), "text takes single ones"),
        (lambda: ss.fit(FRAME, where=FRAME["x"] > 1), r"not a Series\.$"),
        (lambda: ss.Standard(FRAME), r"not as a Series\.$"),
        (lambda: ss.fit(ss.Standard(), FRAME), r"not a DataFrame\.$"),
    ],
)
def test_a_slip_is_explained(slip, message):
    with pytest.raises(ss.StreamscaleError, match=message):
        slip()


@pytest.mark.parametrize("step", [ss.Clip, ss.Robust])
def test_fractions_in_place_of_percentages_are_warned_of(step):
    with pytest.warns(ss.StreamscaleWarning) as warned:
        ss.fit(FRAME, step("x", quantile_range=(0.05, 0.95)))
    assert "Did you mean (5, 95)?" in str(warned[0].message)


def test_the_index_that_pandas_saves_is_no_feature(tmp_path):
    frame = pd.DataFrame({"x": [1.0, 5, 7, 9]}, index=[3, 1, 8, 20])
    frame.to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    csv, parquet = (
        ss.fit(path, ss.Standard()).transform(path).collect().to_dict(as_series=False)
        for path in sorted(tmp_path.iterdir())
    )
    assert csv == parquet and csv["__index_level_0__"] == [3, 1, 8, 20]
