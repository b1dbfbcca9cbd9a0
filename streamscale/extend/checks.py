"""`check_step`, the suite that every step must pass: each route must give the same result.

A check returns None if it passes, or the reason that it cannot apply. It raises if it fails.
"""

import pickle
import sqlite3
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from inspect import signature
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl

from streamscale.backends.eager import through
from streamscale.base.columns import is_sequence
from streamscale.errors import StreamscaleError, StreamscaleWarning, UsageError
from streamscale.scaler import Scaler, fit, load
from streamscale.steps import Auto, Step
from streamscale.steps.derive import Derive

_TENSOR_TYPES = {"double": "f8", "float": "f4", "int64": "i8", "uint64": "u8"}
_PROBED_ROWS = 200
_WEIGHTED_ROWS = 2_000  # Quantiles of so few rows are exact, whether weighted or repeated.
_WEIGHT = "check_step weight"
_TOLERANCE = 1e-6


def check_step(
    step: Step | Sequence[Step],
    data: pl.DataFrame | None = None,
    *,
    time: str | None = None,
    scheduler: Any = None,
) -> dict[str, str]:
    """Fit a step, or a list of them, and raise `AssertionError` unless every route agrees.

    Args:
        step: A step, or a list of steps.
        data: The rows to try. The default has the numbers `a`, `b` and `c`, and the text `word`.
        time: The column of each row's time, as for `fit`.
        scheduler: A dask client or address. Without it, dask is not tried.

    Returns:
        Each check's name with `"passed"`, or with the reason that it cannot apply.

    >>> import streamscale as ss
    >>> results = check_step(ss.Standard("a"))
    >>> results["weights"], results["dask"]
    ('passed', 'no scheduler was given')
    """
    steps = [step] if isinstance(step, Step) else list(step)
    results = {}
    with TemporaryDirectory(prefix="streamscale-") as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", StreamscaleWarning)
        trial = _Trial(steps, _sample() if data is None else data, Path(folder), scheduler, time)
        for name, check in _CHECKS.items():
            try:
                results[name] = check(trial) or "passed"
            except (AssertionError, StreamscaleError) as error:
                raise AssertionError(f"{steps} fails the check {name!r}: {error}") from error
    return results


def _sample(rows: int = 600) -> pl.DataFrame:
    random = np.random.default_rng(0)
    a = random.normal(50, 10, rows)
    return pl.DataFrame(
        {
            "a": a,
            "b": a / 20 + random.lognormal(0, 1, rows),
            "c": random.poisson(6, rows) + 1,
            "word": random.choice(["ash", "elm", "fir", "oak"], rows, p=[0.4, 0.3, 0.2, 0.1]),
        }
    )


@dataclass
class _Trial:
    steps: list[Step]
    data: pl.DataFrame
    folder: Path
    scheduler: Any
    time: str | None

    @cached_property
    def lake(self) -> Path:
        """A folder that holds the data in three files."""
        (lake := self.folder / "lake").mkdir()
        for number, rows in enumerate(np.array_split(np.arange(len(self.data)), 3)):
            self.data[rows].write_parquet(lake / f"{number}.parquet")
        return lake

    @cached_property
    def scaler(self) -> Scaler:
        return self.fit(self.lake)

    @cached_property
    def probe(self) -> pl.DataFrame:
        """The rows to transform: some of the data's, then one with a gap in each column."""
        rows = self.data.head(_PROBED_ROWS)
        gaps = [
            rows[place % len(rows)].with_columns(pl.lit(None, dtype).alias(name))
            for place, (name, dtype) in enumerate(rows.schema.items())
        ]
        with suppress(StreamscaleError):  # A step may refuse what its fit never saw.
            self.scaler.transform(gappy := pl.concat([rows, *gaps]))
            return gappy
        return rows

    @cached_property
    def expected(self) -> pl.DataFrame:
        return self.scaler.transform(self.probe)

    def fit(self, source: Any, **options: Any) -> Scaler:
        return fit(source, self.steps, time=self.time, progress=False, **options)

    def agrees(self, scaler: Scaler, *, exactly: bool = True) -> None:
        _compare(scaler.transform(self.probe), self.expected, exactly=exactly)


def _compare(found: pl.DataFrame, expected: pl.DataFrame, *, exactly: bool = True) -> None:
    from polars.testing import assert_frame_equal

    assert_frame_equal(found, expected, check_exact=exactly, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _options(trial: _Trial) -> None:
    for step in trial.steps:
        if isinstance(step, Derive):  # Its options name its columns.
            _require(type(step)(**step.options) == step, "its options do not remake it")
            continue
        kinds = {parameter.kind.name for parameter in signature(type(step)).parameters.values()}
        _require(kinds <= {"VAR_POSITIONAL", "KEYWORD_ONLY"}, "write __init__(self, *columns, ...)")
        _require(type(step)(*step.columns, **step.options) == step, "its options do not remake it")


def _threads(trial: _Trial) -> None:
    for threads in (1, 3):
        trial.agrees(trial.fit(trial.lake, threads=threads))


def _dask(trial: _Trial) -> str | None:
    if trial.scheduler is None:
        return "no scheduler was given"
    trial.agrees(trial.fit(trial.lake, scheduler=trial.scheduler))
    _write(trial, "from dask", scheduler=trial.scheduler)
    return None


def _frames(trial: _Trial) -> None:
    _compare_frames(trial.scaler, trial.probe, trial.expected)


def _compare_frames(scaler: Scaler, probe: pl.DataFrame, expected: pl.DataFrame) -> None:
    _compare(scaler.transform(probe.lazy()).collect(engine="streaming"), expected)
    _compare(pl.DataFrame(scaler.transform(probe.to_arrow())), expected)
    if scaler._plan.stage is None:  # Otherwise a row depends on those that come with it.
        _compare(pl.concat(map(scaler.transform, [probe[:0], probe[:1], probe[1:]])), expected)


def _rows(trial: _Trial) -> None:
    _compare_rows(trial.scaler, trial.probe, trial.expected)


def _compare_rows(scaler: Scaler, probe: pl.DataFrame, expected: pl.DataFrame) -> None:
    history = None
    if scaler._plan.stage and (clock := scaler._fit.clock):  # The rows are replayed as a log.
        ticks = through([clock.operation], probe[clock.name]).to_frame("ticks").with_row_index()
        order = ticks.sort("ticks", maintain_order=True)["index"]
        history, probe, expected = scaler.history(probe[:0]), probe[order], expected[order]
    for record, wanted in zip(probe.to_dicts(), expected.to_dicts(), strict=True):
        found = scaler.transform_row(record, history=history)
        if history is not None:
            history.observe(record)
        _require(repr(found) == repr(wanted), f"{record} gives {found}, not {wanted}")


def _write(trial: _Trial, name: str = "written", **options: Any) -> None:
    trial.scaler.write(trial.lake, trial.folder / name, progress=False, **options)
    written = pl.read_parquet(sorted((trial.folder / name).glob("*.parquet")))
    _compare(written, trial.scaler.transform(trial.data))


def _saved(trial: _Trial) -> None:
    trial.scaler.save(trial.folder / "saved")
    for scaler in (load(trial.folder / "saved"), pickle.loads(pickle.dumps(trial.scaler))):
        trial.agrees(scaler)
        _compare(scaler.params, trial.scaler.params)
        scaler.report(trial.folder / "report.html")
        scaler.drift(trial.lake, progress=False)


def _cache(trial: _Trial) -> None:
    cold, warm = (trial.fit(trial.lake, cache=trial.folder / "cache") for _ in range(2))
    _require(warm.files_read == 0, "a second fit read the data again")
    _compare(warm.transform(trial.probe), cold.transform(trial.probe))
    trial.agrees(cold, exactly=False)  # A cache cuts the rows into other batches.


def _weights(trial: _Trial) -> str | None:
    """Check that a whole-number weight means the same as repeating its row."""
    if trial.scaler._plan.stage:
        return "a row is one event in the past of others, whatever its weight"
    data = trial.data.head(_WEIGHTED_ROWS)
    weights = np.random.default_rng(0).integers(0, 4, len(data))
    weights[0] = 2  # So that some row counts, however few there are.
    repeated = data[np.repeat(np.arange(len(data)), weights)]
    try:
        weighted = trial.fit(data.with_columns(pl.Series(_WEIGHT, weights)), weight=_WEIGHT)
    except UsageError as error:
        return str(error)
    _compare(weighted.transform(repeated), trial.fit(repeated).transform(repeated), exactly=False)
    return None


def _growing(trial: _Trial) -> str | None:
    if trial.scaler.passes > 1:
        return "the fit takes several passes"
    first, *rest = sorted(trial.lake.iterdir())
    trial.fit(rest).save(trial.folder / "part")
    part = load(trial.folder / "part")
    for grown in (part.update(first, progress=False), part.merge(trial.fit(first))):
        # Old categories keep their codes, and new ones follow, where a whole fit would sort them.
        if _categories(grown) == _categories(trial.scaler):
            trial.agrees(grown, exactly=False)
        _require(grown.rows == len(trial.data), "rows were lost")
    return None


def _categories(scaler: Scaler) -> list[object]:
    lookups = (getattr(node.operation, "categories", None) for node in scaler._fit.graph.nodes)
    return [categories.to_list() for categories in lookups if categories is not None]


def _inverse(trial: _Trial) -> str | None:
    scaled = trial.scaler.transform(trial.data)
    try:
        restored = trial.scaler.inverse_transform(scaled)
    except UsageError as error:
        return str(error)
    _compare(trial.scaler.inverse_transform(scaled.lazy()).collect(), restored)
    is_whole = restored.columns == trial.data.columns
    if any(isinstance(step, Auto) and step.model for step in trial.steps):
        # It drops what it cannot use, and puts the target last.
        is_whole = {*trial.scaler.input_columns} <= {*restored.columns} <= {*trial.data.columns}
    _require(is_whole, f"it gives back {restored.columns}")
    known = scaled.filter(restored.select(pl.all_horizontal(pl.all().is_not_null())).to_series())
    _compare(trial.scaler.transform(trial.scaler.inverse_transform(known)), known, exactly=False)
    return None


def _odd_data(trial: _Trial) -> str | None:
    """Check the results of fits on degenerate data. A step may refuse it, which is reported."""
    data, is_gap = trial.data.head(_PROBED_ROWS), pl.int_range(pl.len()) % 5 == 0
    cases = {
        "one row": data[:1],
        "constant columns": data[[0] * 20],
        "missing values": data.select(pl.when(~is_gap).then(pl.all())),
        "empty columns": data.clear(20),
    }
    refusals = {}
    for name, odd in cases.items():
        try:
            scaler = trial.fit(odd)
            result = scaler.transform(odd)
        except StreamscaleError as error:
            refusals[name] = str(error)
            continue
        try:
            _check_odd_result(trial, scaler, odd, result)
        except (AssertionError, StreamscaleError) as error:
            raise AssertionError(f"with {name}, {error}") from error
    return (
        f"it refuses {', '.join(refusals)}: {next(iter(refusals.values()))}" if refusals else None
    )


def _check_odd_result(
    trial: _Trial, scaler: Scaler, odd: pl.DataFrame, result: pl.DataFrame
) -> None:
    _compare_frames(scaler, odd, result)
    first = scaler.transform(odd.head(10)) if scaler._plan.stage else result.head(10)
    _compare_rows(scaler, odd.head(10), first)
    _compare(pickle.loads(pickle.dumps(scaler)).transform(odd), result)
    is_whole = odd.select(pl.all_horizontal(pl.all().is_not_null())).to_series()
    # A formula may give NaN on any data, so only the columns that are usually finite count.
    usual = _not_finite(trial.scaler.transform(trial.data))
    spoilt = _not_finite(result.filter(is_whole)) - usual
    _require(not spoilt, f"whole rows give null, NaN or infinity in {sorted(spoilt)}")


def _not_finite(frame: pl.DataFrame) -> set[str]:
    """Return the names of the float columns that hold a null, a NaN or an infinity."""
    return {x.name for x in frame if x.dtype.is_float() and not np.isfinite(x.to_numpy()).all()}


def _exported(run: Callable[[Scaler, pl.DataFrame], Any]) -> Callable[[_Trial], str | None]:
    def check(trial: _Trial) -> str | None:
        try:
            columns = run(trial.scaler, trial.probe)
        except (UsageError, ImportError) as error:
            return str(error)
        served = trial.scaler.transform(trial.probe, training=False)
        for name, found in zip(trial.scaler.output_columns, columns, strict=True):
            expected = served[name]
            if expected.dtype == pl.String:
                _require([x or None for x in found] == [x or None for x in expected], name)
            else:
                wanted = np.array(expected.to_list(), float)
                np.testing.assert_allclose(
                    np.array(found, float), wanted, _TOLERANCE, _TOLERANCE, err_msg=name
                )
        return None

    return check


def _in_sqlite(scaler: Scaler, data: pl.DataFrame) -> list[Sequence[Any]]:
    """Return the output columns that the exported scaler makes."""
    scaler = scaler.select(scaler.input_columns)
    query, read = scaler.to_sql("data", "sqlite"), data[scaler.input_columns]
    read = read.cast({pl.Decimal: pl.Float64, pl.Date: pl.String})
    names = ", ".join('"' + name.replace('"', '""') + '"' for name in read.columns)
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute(f"CREATE TABLE data ({names})")
        connection.executemany(
            f"INSERT INTO data VALUES ({', '.join('?' * read.width)})", read.rows()
        )
        cursor = connection.execute(query)
        columns = zip(*cursor.fetchall(), strict=True)
        found = {
            about[0]: column for about, column in zip(cursor.description, columns, strict=True)
        }
    return [found[name] for name in scaler.output_columns]


def _in_onnx(scaler: Scaler, data: pl.DataFrame) -> list[Sequence[Any]]:
    """Return the output columns that the exported scaler makes."""
    from onnxruntime import InferenceSession

    session = InferenceSession(scaler.to_onnx().SerializeToString())
    if any(is_sequence(data.schema[name]) for name in scaler.input_columns):
        raise UsageError("A tensor has no place for a list that is null.")
    inputs = {given.name: _tensor(data[given.name], given.type) for given in session.get_inputs()}
    return list(session.run(None, inputs))


def _tensor(column: pl.Series, kind: str) -> np.ndarray:
    element = kind.removeprefix("tensor(").removesuffix(")")
    if element == "string":
        return column.cast(pl.String).fill_null("").to_numpy()
    numbers = column.to_physical() if column.dtype == pl.Date else column
    numbers = numbers.cast(pl.Float64) if element in ("double", "float") else numbers
    return numbers.to_numpy().astype(_TENSOR_TYPES[element])


_CHECKS: dict[str, Callable[[_Trial], str | None]] = {
    "options": _options,
    "threads": _threads,
    "dask": _dask,
    "frames": _frames,
    "rows": _rows,
    "write": _write,
    "saved": _saved,
    "cache": _cache,
    "weights": _weights,
    "update and merge": _growing,
    "inverse": _inverse,
    "odd data": _odd_data,
    "sql": _exported(_in_sqlite),
    "onnx": _exported(_in_onnx),
}
