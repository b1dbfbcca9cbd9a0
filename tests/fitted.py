"""One small fit, and what it gives, for the tests of what goes into and out of a scaler."""

import pyarrow as pa
import pyarrow.dataset as ds

import streamscale as ss
from tests.support import OnlyStream, lake_of, put, sample

STEPS = [ss.Standard("x"), ss.Robust("heavy"), ss.OneHot("city")]
FRAME = sample()
SCALER = ss.fit(FRAME, STEPS)
EXPECTED = SCALER.transform(FRAME)


def ipc_stream(path):
    with pa.ipc.new_stream(path, FRAME.to_arrow().schema) as stream:
        stream.write_table(FRAME.to_arrow(), max_chunksize=300)
    return path


# Each makes one kind of source of FRAME, in an empty folder.
SOURCES = {
    "lazy": lambda _: FRAME.lazy(),
    "pandas": lambda _: FRAME.to_pandas(),
    "pandas objects": lambda _: FRAME.to_pandas().astype({"city": object}),
    "pandas categories": lambda _: FRAME.to_pandas().astype({"city": "category"}),
    "table": lambda _: FRAME.to_arrow(),
    "batch": lambda _: FRAME.to_arrow().to_batches()[0],
    "reader": lambda _: FRAME.to_arrow().to_reader(77),
    "C stream": lambda _: OnlyStream(FRAME.to_arrow()),
    "generator of batches": lambda _: iter(FRAME.to_arrow().to_batches(13)),
    "list of frames": lambda _: [FRAME[:5], FRAME[5:900].to_pandas(), FRAME[900:].lazy()],
    "dataset": lambda path: ds.dataset(put(path / "a.parquet", FRAME)),
    "file": lambda path: put(path / "a.parquet", FRAME, row_group_size=300),
    "folder": lambda path: lake_of(path, FRAME, 3),
    "glob": lambda path: f"{lake_of(path, FRAME, 3)}/*/*.parquet",
    "list of paths": lambda path: sorted(lake_of(path, FRAME, 3).iterdir()),
    "IPC file": lambda path: FRAME.write_ipc(path / "a.arrow", compression="zstd") or path,
    "IPC stream": lambda path: ipc_stream(path / "a.arrows"),
    "CSV": lambda path: FRAME.write_csv(path / "a.csv") or path / "a.csv",
}
