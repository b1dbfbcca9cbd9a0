"""Every kind of source gives long texts in short batches, to every kind of job."""

import dask.dataframe as dd
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import streamscale as ss
from streamscale.io.reading import Access
from streamscale.io.source import recut
from tests.support import PASS_THROUGH, fit, put, set_tuning

ROWS, LENGTH = 2000, 2000
SIZES = "piece_cells", "batch_cells", "held_cells", "dealt_cells"


def texts(length):
    words = [f"w{number:04}".ljust(length, "x") for number in range(ROWS)]
    return pl.DataFrame({"word": words, "x": np.arange(ROWS)})


def small_files(frame, folder):
    for number, rows in enumerate(frame.iter_slices(50)):
        put(folder / f"{number:02}.parquet", rows, use_dictionary=False)
    return folder


SOURCES = {
    "polars": lambda frame, _: frame,
    "lazy": lambda frame, _: frame.lazy(),
    "list of lazy": lambda frame, _: [frame[:1000].lazy(), frame[1000:].lazy()],
    "pandas": lambda frame, _: frame.to_pandas(),
    "dask": lambda frame, _: dd.from_pandas(frame.to_pandas(), npartitions=2),
    "reader": lambda frame, _: frame.to_arrow().to_reader(500),
    "csv": lambda frame, path: frame.write_csv(file := path.with_suffix(".csv")) or file,
    "arrow": lambda frame, path: frame.write_ipc(file := path.with_suffix(".arrow")) or file,
    "small files": small_files,
}


@pytest.mark.parametrize("job", ["fit", "write", "batches"])
@pytest.mark.parametrize("kind", SOURCES)
def test_long_texts_come_in_short_batches(kind, job, tmp_path, monkeypatch):
    def watched(chunks, rows):
        for chunk in recut(chunks, rows):
            lengths.append(len(chunk))
            yield chunk

    set_tuning(monkeypatch, **dict.fromkeys(SIZES, 50_000), batch_rows=20_000)
    monkeypatch.setattr("streamscale.io.stream._GLANCE", 10)  # It looks for blank columns.
    frame, lengths = texts(LENGTH), []
    source = SOURCES[kind](frame, tmp_path / "source")
    for module in ("source", "lake.lake"):
        monkeypatch.setattr(f"streamscale.io.{module}.recut", watched)
    if job == "fit":
        assert fit(source, ss.Ordinal("word")).rows == ROWS
    elif job == "write":
        PASS_THROUGH.write(source, tmp_path / "out")
        assert pl.read_parquet(tmp_path / "out").equals(frame)
    else:
        assert pl.concat(PASS_THROUGH.batches(source, 10)).equals(frame)
    assert 0 < max(lengths) * LENGTH <= 8 * 50_000 * 1.1


@pytest.mark.parametrize("kind", SOURCES)
def test_ordinary_text_adds_nothing_to_the_size_of_a_row(kind, tmp_path):
    with Access().open(SOURCES[kind](texts(100), tmp_path / "source"), {}) as reading:
        assert reading.source.row_cells(["word", "x"]) == 3


def test_a_lazy_frame_is_not_run_again_to_measure_it():
    frame = texts(LENGTH)
    once = ss.scan(pa.RecordBatchReader.from_stream(frame))
    assert pl.concat(PASS_THROUGH.batches(once, 100)).equals(frame)
