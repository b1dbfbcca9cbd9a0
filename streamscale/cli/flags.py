"""Flags that several commands share, and what they stand for in the library."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from glob import glob
from itertools import pairwise
from typing import Annotated, Any, Literal

import polars as pl
import pyarrow as pa
from cyclopts import Parameter, validators

from streamscale import History, Scaler, arrays, csv, load, read_recipe
from streamscale.base.options import Pattern
from streamscale.base.storage import Location
from streamscale.cli.display import PrintFlags, logging_to_stderr
from streamscale.errors import SavedFileError, SourceError, first_line
from streamscale.fitting.options import FitOptions, parted
from streamscale.io.ipc import open_whole_stream
from streamscale.io.tables.handles import DeltaHandle, IcebergHandle, delta, iceberg
from streamscale.runtime.memory import parsed
from streamscale.steps import KINDS, Auto, Missing, Step
from streamscale.steps.impute import StandIn, meaning_of

_SPELLING = re.compile(r"(?s)(delta|iceberg):(.+?)(?:@([0-9]+))?")
PIPE = "\0-"  # Stands for a lone dash, which the parser would take for a flag.
_SCALING_FLAGS = ("standard", "robust", "max_abs", "min_max")
_STEP_FLAGS = (*_SCALING_FLAGS, "one_hot", "ordinal", "auto")
_LIST_FLAGS = {
    f"--{name.replace('_', '-')}" for name in (*_STEP_FLAGS, "exclude", "columns", "text")
}
_VALUE_FLAGS = ("--null-values", "--missing-values")
Names = Annotated[list[str] | None, Parameter(metavar="COLS", json_list=False)]
Count = Annotated[int | None, Parameter(validator=validators.Number(gte=1), metavar="N")]


def table_or_path(text: str, catalog: str | None) -> DeltaHandle | IcebergHandle | str:
    """Read `delta:PATH[@VERSION]` or `iceberg:NAME[@SNAPSHOT]`, unless a file has that name."""
    if not (spelt := _SPELLING.fullmatch(text)) or os.path.lexists(text) or glob(text):
        return text
    kind, name, digits = spelt.groups()
    if kind == "delta" and os.path.isdir(whole := text.removeprefix("delta:")):
        return delta(whole)
    number = None if digits is None else int(digits)
    return delta(name, number) if kind == "delta" else iceberg(name, catalog, number)


def places_of(sources: Iterable[str]) -> list[Location]:
    """Return the sources' locations, as far as they are known without asking a catalog."""
    named = (table_or_path(source, None) for source in sources)
    paths = (x.path if isinstance(x, DeltaHandle) else x for x in named)
    return [Location.of(path) for path in paths if not isinstance(path, IcebergHandle)]


def pinned(source: Any) -> Any:
    """Pin a table to its present version. Any other source is returned as it is."""
    match source:
        case IcebergHandle(snapshot=None):
            return source.load()
        case DeltaHandle(path, None) | [str(path)] if delta(path).exists(None):
            return delta(path, delta(path).load(None).version())
    return source


def load_scaler(path: str) -> Scaler:
    if not isinstance(found := load(path), Scaler):
        raise SavedFileError(f"{Location.of(path)} is a saved history, not a scaler.")
    return found


def load_history(path: str) -> History:
    if not isinstance(found := load(path), History):
        raise SavedFileError(f"{Location.of(path)} is a saved scaler, not a history.")
    return found


class FlagError(Exception):
    """Flags that do not go together."""


def with_pipes(arguments: Sequence[str]) -> list[str]:
    pairs = pairwise(["", *arguments])
    return [PIPE if word == "-" and flag not in _VALUE_FLAGS else word for flag, word in pairs]


def missing_commas(arguments: Sequence[str]) -> Iterator[str]:
    """Yield hints for flags like `--standard age income`, where the second name became a source."""
    for flag, value, word in zip(arguments, arguments[1:], arguments[2:], strict=False):
        if flag in _LIST_FLAGS and word.isidentifier() and not os.path.exists(word):
            yield f"If {word!r} is a column, use a comma: {flag} {value},{word}"


def split(values: Sequence[str] | None) -> list[Pattern]:
    """Return the names in repeated, comma-separated flags."""
    names = [
        Pattern(name.strip()) for value in values or () for name in value.split(",") if name.strip()
    ]
    if values and not names:
        raise FlagError("A flag that takes columns was given none.")
    return names


def metadata_in(pairs: Sequence[str] | None) -> dict[str, str]:
    parts = [pair.partition("=") for pair in pairs or ()]
    if not all(key and sign for key, sign, _ in parts):
        raise FlagError("--metadata takes KEY=VALUE, and may repeat.")
    return {key: value for key, _, value in parts}


def axes_in(text: str | None) -> list[int | str] | None:
    """Return the numbers and the names in a flag such as `--axis level,-1`."""
    if text is None:
        return None
    words = [word.strip() for word in text.split(",")]
    return [int(word) if re.fullmatch(r"-?[0-9]+", word) else word for word in words]


def _stand_ins(values: Sequence[str]) -> list[StandIn]:
    """Return each value as text, and also as the number or the time that it spells."""
    texts = [text.strip() for value in values for text in value.split(",")]
    both = (value for text in texts for value in (meaning_of(text), text))
    return [value for value in dict.fromkeys(both) if value is not None]


@Parameter(name="*", group="Steps")
@dataclass(frozen=True)
class StepFlags:
    standard: Names = None
    """Z-score these columns: comma-separated names, or patterns such as 'fare_*'."""
    robust: Names = None
    """Subtract the median and divide by the interquartile range."""
    max_abs: Names = None
    """Divide by the largest absolute value."""
    min_max: Names = None
    """Map the range onto 0 to 1."""
    one_hot: Names = None
    """Make a 0-or-1 column for each category."""
    ordinal: Names = None
    """Give each category an integer code."""
    auto: Names = None
    """Choose a step for each column. With no step flags, this takes all columns."""
    axis: Annotated[str | None, Parameter(metavar="AXES", allow_leading_hyphen=True)] = None
    """The axes of arrays that keep their own parameters. With no step flags, they are z-scored."""
    model: Annotated[Literal["linear", "tree", "embedding"] | None, Parameter(name="--for")] = None
    """Make all other columns ready for this kind of model, or drop them."""
    target: Annotated[str | None, Parameter(metavar="COLUMN")] = None
    """With --for: what the model will predict."""
    target_type: Literal["auto", "continuous", "binary", "multiclass"] = "auto"
    """What kind of values the target holds, if that is not plain."""
    history_by: Names = None
    """With --for and --time: keys whose past gives features. '' means that rows are one series."""
    missing_values: Annotated[
        list[str] | None, Parameter(metavar="VALUES", allow_leading_hyphen=True, json_list=False)
    ] = None
    """Comma-separated stand-ins for missing values, such as '-200,?', in any kind of source."""
    exclude: Names = None
    """Columns that no step may take, such as the label."""
    weight: Annotated[str | None, Parameter(metavar="COLUMN")] = None
    """A column that says how many times each row counts."""
    time: Annotated[str | None, Parameter(metavar="COLUMN")] = None
    """The column of each row's time, so that a row learns only from those before it."""
    label_delay: Annotated[str | None, Parameter(metavar="DURATION")] = None
    """How long after a row its target becomes known, such as 7d."""
    recipe: Annotated[str | None, Parameter(metavar="FILE")] = None
    """A TOML file of steps, in place of the step flags. Other flags override its options."""
    exact: Annotated[bool | None, Parameter(negative="--no-exact")] = None
    """Spend a further pass on exact quantiles."""
    profile: Annotated[bool | None, Parameter(negative="--no-profile")] = None
    """Gather every statistic, for richer drift checks and reports."""
    dtype: Literal["float32", "float64"] | None = None
    """The type of scaled outputs."""
    cache: Annotated[str | None, Parameter(metavar="FOLDER")] = None
    """Store what each file holds here, so that the next fit reads only what has changed."""
    keep_codes: Annotated[str | None, Parameter(metavar="FILE")] = None
    """A saved scaler, whose categories keep their codes."""

    def arguments(self) -> dict[str, Any]:
        """Return the arguments for `fit`."""
        along: dict[str, Any] = {"axis": axes_in(self.axis)}
        steps: list[Step] = [
            KINDS[kind](*split(names), **(along if kind in _SCALING_FLAGS else {}))
            for kind in _STEP_FLAGS
            if (names := getattr(self, kind))
        ]
        if self.axis is not None and not any(getattr(self, kind) for kind in _SCALING_FLAGS):
            if steps or self.recipe or self.model:
                raise FlagError("--axis goes with --standard, --robust, --max-abs or --min-max.")
            steps = [KINDS["standard"](**along)]
        from_recipe: dict[str, Any] = {}
        if self.recipe is not None:
            if steps:
                raise FlagError("--recipe cannot be combined with step flags.")
            listed, from_recipe = parted(read_recipe(self.recipe))
            steps = listed or []
        if self.model is not None:
            options = {"model": self.model, "target": self.target, "target_type": self.target_type}
            keys = self.history_by and [str(x) for x in split([*filter(None, self.history_by)])]
            steps = [
                *steps[: -1 if self.auto else None],
                KINDS["auto"](*split(self.auto), history_by=keys, **options),
            ]
        elif (self.target, self.target_type) != (None, "auto"):
            raise FlagError("--target and --target-type go with --for linear, tree or embedding.")
        elif self.history_by is not None:
            raise FlagError("--history-by goes with --for linear, tree or embedding.")
        if self.missing_values:
            steps = [Missing(values=_stand_ins(self.missing_values)), *(steps or [Auto()])]
        return {
            "steps": [*steps, FitOptions(from_recipe)],
            "exclude": split(self.exclude) or None,
            "weight": self.weight,
            "time": self.time,
            "label_delay": self.label_delay,
            "exact": self.exact,
            "profile": self.profile,
            "dtype": self.dtype,
            "cache": self.cache,
            "keep_codes": None if self.keep_codes is None else load_scaler(self.keep_codes),
        }


@Parameter(name="*", group="Running")
@dataclass(frozen=True)
class RunFlags(PrintFlags):
    threads: Count = None
    """Threads in this process. The default is one for each core."""
    workers: Count = None
    """Start a local dask cluster of this many processes."""
    scheduler: Annotated[str | None, Parameter(metavar="ADDRESS")] = None
    """Run on the dask cluster at this address."""
    memory: Annotated[str | None, Parameter(metavar="SIZE")] = None
    """The most that this process, or each worker, may hold, such as 2GB."""
    catalog: Annotated[str | None, Parameter(metavar="NAME", group="Tables")] = None
    """The catalog of any iceberg:NAME, by its name in PyIceberg's configuration."""
    verbose: Annotated[bool, Parameter(alias="-v", group="Printing")] = False
    """Log each pass, with its files, rows and time, to standard error."""

    @contextmanager
    def arguments(self) -> Iterator[dict[str, Any]]:
        """Yield the arguments for any call that reads data. A local cluster ends with the block."""
        if sum(flag is not None for flag in (self.threads, self.workers, self.scheduler)) > 1:
            raise FlagError("Give only one of --threads, --workers and --scheduler.")
        memory = None if self.memory is None else parsed(self.memory)  # Before workers start.
        shared = {"progress": False if self.quiet or self.verbose else None, "memory": memory}
        with logging_to_stderr() if self.verbose else nullcontext():
            if self.workers is None:
                yield {"threads": self.threads, "scheduler": self.scheduler, **shared}
                return
            from streamscale.runtime.cluster import local_cluster

            with local_cluster(self.workers) as client:
                yield {"scheduler": client, **shared}


@Parameter(name="*", group="CSV")
@dataclass(frozen=True)
class SourceFlags:
    separator: Annotated[str | None, Parameter(metavar="CHAR")] = None
    """The character between cells, or 'tab'."""
    decimal_comma: Annotated[bool | None, Parameter(negative="--no-decimal-comma")] = None
    """Whether 1,5 is one and a half."""
    skip_rows: Annotated[int | None, Parameter(metavar="N")] = None
    """The number of lines above the header."""
    header_rows: Annotated[int | None, Parameter(metavar="N")] = None
    """The rows that the header takes, with any units."""
    skip_footer: Annotated[int | None, Parameter(metavar="N")] = None
    """The number of rows below the data."""
    quoted: Annotated[bool | None, Parameter(negative="--no-quoted")] = None
    """Whether quotes enclose cells."""
    no_header: bool = False
    """The first row is data. Columns are named column_1, column_2, ..."""
    null_values: Annotated[
        list[str] | None, Parameter(metavar="TEXTS", allow_leading_hyphen=True, json_list=False)
    ] = None
    """Comma-separated cells that mean missing."""
    text: Names = None
    """Columns to read as text, whatever they look like."""
    encoding: str | None = None
    """The text encoding, if not UTF-8."""
    rows: Annotated[str | None, Parameter(metavar="AXIS", group="Arrays")] = None
    """The dimension or axis along which the rows lie, if not the first."""
    group: Annotated[str | None, Parameter(metavar="NAME", group="Arrays")] = None
    """The one group to read, in a Zarr store or an HDF5 or NetCDF file."""

    def source(self, paths: Sequence[str], catalog: str | None) -> Any:
        if not paths:
            raise FlagError("Name at least one SOURCE.")
        if self.rows is not None or self.group is not None:
            if PIPE in paths or self != SourceFlags(rows=self.rows, group=self.group):
                raise FlagError("--rows and --group are for array files, and take no CSV flag.")
            axis = self.rows or "0"
            rows = int(axis) if axis.removeprefix("-").isdecimal() else axis
            return arrays(list(paths), rows=rows or None, group=self.group)
        if PIPE in paths:
            if len(paths) > 1 or self != SourceFlags():
                raise FlagError(
                    "'-' is an Arrow IPC stream, and takes no other source or CSV flag."
                )
            return _standard_input()
        named = [table_or_path(path, catalog) for path in paths]
        if named != list(paths):
            if len(paths) > 1 or self != SourceFlags():
                raise FlagError("A table takes no other source or CSV flag.")
            return named[0]
        if self == SourceFlags():
            return list(paths)
        return csv(
            list(paths),
            separator="\t" if self.separator in ("tab", r"\t") else self.separator,
            decimal_comma=self.decimal_comma,
            skip_rows=self.skip_rows,
            has_header=not self.no_header,
            null_values=[str(value) for value in split(self.null_values)],
            schema=dict.fromkeys(map(str, split(self.text)), pl.String),
            encoding=self.encoding,
            header_rows=self.header_rows,
            skip_footer=self.skip_footer,
            quoted=self.quoted,
        )


def _standard_input() -> pa.RecordBatchReader:
    try:
        return open_whole_stream(sys.stdin.buffer, "standard input")
    except (pa.ArrowException, OSError) as error:
        raise SourceError(
            f"Standard input is not an Arrow IPC stream: {first_line(error)}. Check that the "
            "program before the pipe succeeded. Name Parquet and CSV files by their paths."
        ) from error


def thresholds_in(words: Sequence[str]) -> dict[str, float]:
    """Return the thresholds that `--threshold` gave, by column. `*` stands for all the others."""
    found = {}
    for word in words:
        name, equals, size = word.rpartition("=")
        try:
            value = float(size)
        except ValueError:
            value = 0
        if not value > 0:
            raise FlagError(f"--threshold takes a number above 0, or COLUMN=NUMBER, not {word!r}.")
        found[name if equals else "*"] = value
    return found
