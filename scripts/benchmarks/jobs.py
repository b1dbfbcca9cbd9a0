"""What is timed. Each function sets up, untimed, and returns the work as a function.

The work returns its answer, or a function that gives the answer once the clock has stopped.
"""

import logging
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow.parquet as pq

import streamscale as ss
from scripts.benchmarks.data import FOLDER, Data

Work = Callable[[], Any]

OUT = FOLDER / "out"
QUARTILES = [0.25, 0.5, 0.75]
CLEAN_UP = ExitStack()


def _scan(data: Data) -> pl.LazyFrame:
    return pl.scan_parquet(data.files, hive_partitioning=False)


def _floats(data: Data) -> pl.Expr:
    """Decimals become floats; Polars reduces every other type as it is."""
    schema = _scan(data).collect_schema()
    is_decimal = schema[data.columns[0]].is_decimal()
    return pl.col(data.columns).cast(pl.Float64) if is_decimal else pl.col(data.columns)


def _parameters(scaler: ss.Scaler) -> list[list[float]]:
    return [scaler.params["center"].to_list(), scaler.params["scale"].to_list()]


def _quartiles(scaler: ss.Scaler) -> list[list[float]]:
    """The digest's own quartiles; the parameters hold only the distance between two of them."""
    return [c.taps[0].summary.digest.quantile(QUARTILES).tolist() for c in scaler._state.columns]


def _warm_up(file: str) -> None:
    ss.fit(file, ss.Robust("normal"), progress=False)


def _cluster() -> Any:
    from streamscale.executors.cluster import local_cluster

    client = CLEAN_UP.enter_context(local_cluster(2))
    # Start-up includes each worker's imports and its first query.
    client.run(_warm_up, str(next(FOLDER.glob("lake/*/*.parquet")).resolve()))
    return client


def _duckdb(data: Data, aggregates: list[str]) -> Work:
    import duckdb

    return lambda: duckdb.sql(
        f"SELECT {', '.join(aggregates)} FROM read_parquet({data.files})"
    ).fetchone()


def decode(data: Data) -> Work:
    def work() -> None:
        for _ in _scan(data).select(data.columns).collect_batches(maintain_order=False):
            pass

    return work


def standard(data: Data, scheduler: Any = None) -> Work:
    return lambda: _parameters(ss.fit(data.root, ss.Standard(data.columns), scheduler=scheduler))


def standard_polars(data: Data) -> Work:
    def work() -> Any:
        values = _floats(data)
        query = _scan(data).select(values.mean().name.suffix(" mean"), values.std(ddof=0))
        return np.reshape(query.collect(engine="streaming").row(0), (2, -1)).tolist()

    return work


def standard_duckdb(data: Data) -> Work:
    query = _duckdb(
        data, [f'{name}("{c}")' for name in ("avg", "stddev_pop") for c in data.columns]
    )
    return lambda: np.reshape(query(), (2, -1)).tolist()


def standard_sklearn(data: Data) -> Work:
    from sklearn.preprocessing import StandardScaler

    def work() -> Any:
        scaler = StandardScaler()
        for file in data.files:
            for batch in pq.ParquetFile(file).iter_batches(250_000, columns=data.columns):
                scaler.partial_fit(batch.to_pandas().to_numpy(float))
        return [scaler.mean_.tolist(), scaler.scale_.tolist()]

    return work


def robust(data: Data, scheduler: Any = None) -> Work:
    def work() -> Any:
        scaler = ss.fit(data.root, ss.Robust(data.columns), scheduler=scheduler)
        return lambda: _quartiles(scaler)

    return work


def _polars_quartiles(data: Data, quantile: Callable[[pl.Expr], pl.Expr], engine: Any) -> Work:
    return lambda: _scan(data).select(quantile(_floats(data))).collect(engine=engine).row(0)


def robust_polars(data: Data) -> Work:
    return _polars_quartiles(data, lambda values: values.approx_quantile(QUARTILES), "streaming")


def robust_duckdb(data: Data) -> Work:
    return _duckdb(data, [f'approx_quantile("{c}"::DOUBLE, {QUARTILES})' for c in data.columns])


def exact(data: Data) -> Work:
    return lambda: _parameters(ss.fit(data.root, ss.Robust(data.columns), exact=True))


def exact_polars(data: Data) -> Work:
    query = _polars_quartiles(
        data, lambda values: values.quantile(QUARTILES, "linear"), "in-memory"
    )
    return lambda: np.transpose(
        [(median, high - low or 1) for low, median, high in query()]
    ).tolist()


def exact_sklearn(data: Data) -> Work:
    from sklearn.preprocessing import RobustScaler

    def work() -> Any:
        scaler = RobustScaler().fit(_scan(data).select(_floats(data)).collect().to_numpy())
        return [scaler.center_.tolist(), scaler.scale_.tolist()]

    return work


def auto(data: Data) -> Work:
    return lambda: ss.fit(data.root) and None


def _digest_sample() -> Any:
    return np.random.default_rng(0).lognormal(0, 2, 30_000)


def digest(data: Data) -> Work:
    from streamscale.accumulators import TDigest

    values = _digest_sample()
    return lambda: TDigest.of(values).quantile(QUARTILES).tolist()


def digest_package(data: Data) -> Work:
    from tdigest import TDigest

    values, found = _digest_sample(), TDigest()
    return lambda: found.batch_update(values) or [found.percentile(100 * q) for q in QUARTILES]


def _before_writing(data: Data) -> ss.Scaler:
    shutil.rmtree(OUT, ignore_errors=True)
    CLEAN_UP.callback(shutil.rmtree, OUT, ignore_errors=True)
    return ss.load(data.root.with_suffix(".scaler"))


def _written(columns: list[str]) -> Work:
    def summary() -> Any:
        values = pl.col(columns[:10]).cast(pl.Float64)
        scan = pl.scan_parquet(f"{OUT}/**/*.parquet", hive_partitioning=False)
        return scan.select(pl.len(), values.abs().mean()).collect().row(0)

    return summary


def write(data: Data, scheduler: Any = None) -> Work:
    scaler = _before_writing(data)
    return lambda: scaler.write(data.root, OUT, scheduler=scheduler) and _written(data.columns)


def _every_step(data: Data) -> ss.Scaler:
    steps = [
        *(ss.Impute("gaps", indicator=True), ss.Standard("gaps", by="country"), ss.Log("heavy")),
        *(ss.Clip("f32"), ss.Quantile("normal", output="normal"), ss.Quantile("bytes")),
        *(
            ss.Bins("price"),
            ss.MinMax("trend", clip=True),
            ss.OneHot("country"),
            ss.Ordinal("device"),
        ),
    ]
    return ss.fit(data.files[0], steps)


def write_every_step(data: Data) -> Work:
    _before_writing(data)
    scaler = _every_step(data)
    return lambda: scaler.write(data.root, OUT) and None


def write_polars(data: Data) -> Work:
    """Two files at a time, which is faster than one after another or a partitioned sink."""
    rows = _before_writing(data).params.select("column", "center", "scale").rows()
    schema = _scan(data).collect_schema()
    typed = {
        name: pl.col(name).cast(pl.Float64) if schema[name].is_decimal() else pl.col(name)
        for name, _, _ in rows
    }
    scaled = [(typed[name] - center) / scale for name, center, scale in rows]

    def sink(file: str) -> None:
        target = OUT / Path(file).relative_to(data.root)
        plan = pl.scan_parquet(file, hive_partitioning=False).with_columns(scaled)
        plan.sink_parquet(target, compression="zstd", compression_level=1, mkdir=True)

    def work() -> Any:
        with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
            list(pool.map(sink, data.files))
        return _written(data.columns)

    return work


def write_duckdb(data: Data) -> Work:
    import duckdb

    rows = _before_writing(data).params.select("column", "center", "scale").rows()
    scaled = ", ".join(
        f'("{c}" - {center:.17e}) / {scale:.17e} AS "{c}"' for c, center, scale in rows
    )

    def work() -> Any:
        OUT.mkdir()
        for number, file in enumerate(data.files):
            query = f"SELECT * REPLACE ({scaled}) FROM read_parquet('{file}', hive_partitioning=0)"
            duckdb.sql(
                f"COPY ({query}) TO '{OUT}/{number}.parquet' (COMPRESSION zstd, COMPRESSION_LEVEL "
                "1)"
            )
        return _written(data.columns)

    return work


def _sorted_by(table: pl.DataFrame, key: str, *columns: pl.Expr | str) -> Any:
    return table.sort(key).head(50).select(*columns).to_numpy().T.tolist()


def _grouped(data: Data, step: Any, key: str, columns: list[str]) -> Work:
    def work() -> Any:
        scaler = ss.fit(data.root, step(columns, by=key))
        return lambda: _sorted_by(scaler.params.filter(column="normal"), key, "center", "scale")

    return work


def _grouped_polars(data: Data, key: str, center: pl.Expr, scale: pl.Expr) -> Work:
    def work() -> Any:
        table = _scan(data).group_by(key).agg(center.name.suffix(" center"), scale).collect()
        return lambda: _sorted_by(table, key, "normal center", "normal")

    return work


def grouped_standard(data: Data) -> Work:
    return _grouped(data, ss.Standard, "sensor", data.columns)


def grouped_standard_polars(data: Data) -> Work:
    return _grouped_polars(data, "sensor", _floats(data).mean(), _floats(data).std(ddof=0))


def grouped_robust(data: Data) -> Work:
    return _grouped(data, ss.Robust, "store", data.columns)


def grouped_robust_polars(data: Data) -> Work:
    values = _floats(data)
    spread = values.quantile(0.75, "linear") - values.quantile(0.25, "linear")
    return _grouped_polars(data, "store", values.median(), spread)


def _checksum(codes: pl.LazyFrame) -> Any:
    code = pl.col("user").cast(pl.Int64)
    return codes.select(code.max().alias("most"), (code * pl.col("store")).sum()).collect().row(0)


def vocabulary(data: Data) -> Work:
    """Fit, save, load and apply."""

    def work() -> Any:
        ss.fit(data.root, ss.Ordinal("user")).save(FOLDER / "vocabulary.scaler")
        return _checksum(ss.load(FOLDER / "vocabulary.scaler").transform(_scan(data)))

    return work


def vocabulary_polars(data: Data) -> Work:
    def work() -> Any:
        counts = _scan(data).group_by("user").len().collect(engine="streaming")
        codes = pl.col("user").cast(pl.Enum(counts["user"].sort()), strict=False).to_physical()
        return _checksum(_scan(data).with_columns(codes))

    return work


def heavy_hitters(data: Data) -> Work:
    return lambda: ss.fit(data.root, ss.Ordinal("user", max_categories=1000)) and None


def small_batches(data: Data) -> Work:
    """A thousand batches of three rows, against five million categories."""
    scaler, batch = (
        ss.fit(data.root, ss.Ordinal("user")),
        _scan(data).select("user").head(3).collect(),
    )
    scaler.transform(batch)
    return lambda: [scaler.transform(batch) for _ in range(1000)] and None


def standard_workers(data: Data) -> Work:
    return standard(data, _cluster())


def robust_workers(data: Data) -> Work:
    return robust(data, _cluster())


def write_workers(data: Data) -> Work:
    return write(data, _cluster())


def _dask_ml(data: Data, name: str) -> Callable[[], Any]:
    import dask
    import dask.dataframe as dd
    import dask_ml.preprocessing

    client = _cluster()
    client.run(__import__, "dask_ml.preprocessing")

    def work() -> Any:
        with client.as_current(), dask.config.set(scheduler=client):
            frame = dd.read_parquet(data.files, columns=data.columns).astype(float)
            values = frame if name == "StandardScaler" else frame.optimize().to_dask_array(True)
            return getattr(dask_ml.preprocessing, name)().fit(values)

    return work


def standard_dask_ml(data: Data) -> Work:
    work = _dask_ml(data, "StandardScaler")
    return lambda: work() and None


def robust_dask_ml(data: Data) -> Work:
    """It fails on a DataFrame, so it is given an array."""
    work = _dask_ml(data, "RobustScaler")
    return lambda: work() and None


def _many_pieces(data: Data, pieces: int) -> Work:
    """The client's and the scheduler's cost: every file is a piece, and has next to no rows."""
    from distributed import Client

    from streamscale.sources import lake

    folder = FOLDER / f"pieces-{pieces}"
    if not folder.exists():
        content = pl.DataFrame({"x": [1.0, 2.0]})
        for number in range(pieces):
            content.write_parquet(folder / f"day={number // 100}" / f"{number}.parquet", mkdir=True)
    lake._MOST_FILES_A_PIECE = 1
    client = CLEAN_UP.enter_context(Client(_separate_scheduler(), set_as_default=False))
    client.wait_for_workers(2)
    return lambda: ss.fit(folder, ss.Standard("x"), scheduler=client).rows / pieces


def _separate_scheduler() -> str:
    """In a process of its own, so that this one's memory is the client's alone."""
    import subprocess
    import sys

    code = (
        "import sys; from streamscale.executors.cluster import local_cluster\nwith "
        "local_cluster(2) as client: print(client.scheduler.address, flush=True); "
        "sys.stdin.read()"
    )
    logging.getLogger("distributed").setLevel(logging.ERROR)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = CLEAN_UP.enter_context(
        subprocess.Popen([sys.executable, "-c", code], text=True, **pipes)
    )
    return process.stdout.readline().strip()


def pieces_10_000(data: Data) -> Work:
    return _many_pieces(data, 10_000)


def pieces_100_000(data: Data) -> Work:
    return _many_pieces(data, 100_000)


def merges(data: Data) -> Work:
    """A thousand merges of eight digests each."""
    from streamscale.accumulators import TDigest

    first, *rest = map(TDigest.of, np.random.default_rng(0).normal(size=(8, 250_000)))
    return lambda: [first.merge(*rest).count for _ in range(1000)] and None


def _rows(data: Data, transform: Callable[[dict[str, Any]], Any]) -> Work:
    """Ten thousand records of ten columns, one at a time."""
    records = _scan(data).select(data.columns).drop_nulls().head(10_000).collect().to_dicts()
    transform(records[0])
    return lambda: [transform(record) for record in records][-1]


def row(data: Data) -> Work:
    scaler = ss.load(data.root.with_suffix(".scaler"))
    return _rows(data, lambda record: list(scaler.transform_row(record).values()))


def row_polars(data: Data) -> Work:
    rows = (
        ss.load(data.root.with_suffix(".scaler")).params.select("column", "center", "scale").rows()
    )
    scaled = [(pl.col(name) - center) / scale for name, center, scale in rows]
    return _rows(data, lambda record: pl.DataFrame([record]).select(scaled).row(0))


def row_sklearn(data: Data) -> Work:
    from sklearn.preprocessing import StandardScaler

    center, scale = np.array(_parameters(ss.load(data.root.with_suffix(".scaler"))))
    scaler = StandardScaler().fit([center - scale, center + scale])
    return _rows(data, lambda record: scaler.transform([list(record.values())])[0].tolist())
