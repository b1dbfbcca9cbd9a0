"""From a raw table to the features of a linear model, fitted and written."""

from pathlib import Path

import polars as pl

import streamscale as ss
from scripts.benchmarks.data import Data
from scripts.benchmarks.jobs.base import FIGURES, Work, job, scan
from scripts.benchmarks.jobs.writes import OUT, clear_output, sink_each, written
from streamscale import graph as op

TARGET = "price"


def _rows_written() -> int:
    """The two sides make different features, so only the rows can be compared."""
    written = pl.scan_parquet(f"{OUT}/**/*.parquet", hive_partitioning=False)
    FIGURES["columns"] = len(written.collect_schema())
    return written.select(pl.len()).collect().item()


@job
def linear(data: Data) -> Work:
    clear_output()

    def work() -> Work:
        scaler = ss.fit(data.root, ss.Auto(model="linear", target=TARGET))
        scaler.write(data.root, OUT, training=True)
        return _rows_written

    return work


@job
def linear_skrub(data: Data) -> Work:
    from sklearn.linear_model import Ridge
    from skrub import tabular_pipeline

    clear_output()
    pipeline = tabular_pipeline(Ridge())[:-1].set_output(transform="polars")

    def work() -> Work:
        rows = pl.read_parquet(data.root)
        features = pipeline.fit_transform(rows.drop(TARGET), rows[TARGET])
        written = features.with_columns(rows[TARGET])
        written.write_parquet(OUT / "part-0.parquet", compression_level=1, mkdir=True)
        return _rows_written

    return work


def _saved(data: Data, dtype: str | None = None) -> Path:
    return data.root.with_suffix(f".linear-{dtype or 'default'}")


def prepare(data: Data) -> None:
    """Save the scalers that the writes apply."""
    for dtype in (None, "float32"):
        ss.fit(data.root, ss.Auto(model="linear"), dtype=dtype).save(_saved(data, dtype))


def _by_hand(scaler: ss.Scaler, dtype: pl.DataType) -> dict[str, pl.Expr]:
    """The scaler's features as Polars expressions, but for those of the folders or from a table."""
    graph = scaler._fit.graph
    made = {column: pl.col(name) for name, column in graph.inputs.items() if name != "day"}
    for node in graph.nodes:
        if (x := made.get(node.inputs[0])) is None:
            continue
        match operation := node.operation:
            case op.Fill():
                found = [
                    x.cast(pl.Float64).fill_null(operation.value[0]),
                    x.is_null().cast(pl.UInt8),
                ]
            case op.Clamp():
                found = [x.clip(operation.lower, operation.upper)]
            case op.Affine():
                found = [(x - operation.center) / operation.scale]
            case op.Round():
                found = [x.cast(dtype)]
            case op.Lookup(categories=known):
                texts, words = x.cast(pl.String), known.cast(pl.String).fill_null("")
                texts = texts.fill_null("") if known.has_nulls() else texts
                places = texts.cast(pl.Enum(words), strict=False)
                found = [places.to_physical().fill_null(len(known))]
            case op.Indicators():
                found = [(x == code).cast(pl.UInt8) for code, _ in operation.named()]
            case _:
                found = []
        made |= zip(node.outputs, found, strict=False)
    return {x.name: made[x] for x in graph.outputs if x in made}


def _compared(scaler: ss.Scaler) -> list[str]:
    """Ten of the features, from first to last."""
    names = list(_by_hand(scaler, pl.Float32()))
    return names[:: len(names) // 10 + 1]


@job
def linear_write(data: Data, dtype: str | None = None) -> Work:
    clear_output()
    scaler = ss.load(_saved(data, dtype))
    summary = written(_compared(scaler))
    return lambda: scaler.write(data.root, OUT) and summary


@job
def linear_write_float32(data: Data) -> Work:
    return linear_write(data, "float32")


@job
def linear_write_polars(data: Data) -> Work:
    """The same ramps and indicators, computed in float64 and written in float32."""
    clear_output()
    scaler = ss.load(_saved(data))
    features, summary = _by_hand(scaler, pl.Float32()), written(_compared(scaler))

    def work() -> Work:
        sink_each(data, lambda file: scan(data, file).select(**features))
        return summary

    return work
