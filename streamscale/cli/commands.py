"""The commands. Each is a thin front for the library."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

import pyarrow as pa
from cyclopts import App, Parameter

import streamscale as ss
from streamscale.base.storage import Location
from streamscale.cli import display
from streamscale.cli.display import PrintFlags, Reply
from streamscale.cli.flags import (
    PIPE,
    FlagError,
    Names,
    RunFlags,
    SourceFlags,
    StepFlags,
    axes_in,
    load_history,
    load_scaler,
    metadata_in,
    pinned,
    places_of,
    split,
    thresholds_in,
)
from streamscale.cli.output import WriteFlags, check_apart, check_saving, write_scaled
from streamscale.errors import counted
from streamscale.fitting.options import parted
from streamscale.reports.describe import QUANTILES
from streamscale.reports.diff import Difference
from streamscale.saved.files import replacing

DRIFT_FOUND = 3

app = App(
    name="streamscale",
    help="Centre, scale and encode features in data sets larger than memory.",
    version=ss.__version__,
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)

File = Annotated[str, Parameter(help="A saved scaler.")]
Sources = Annotated[
    str,
    Parameter(
        name="SOURCE",
        help="Files, folders, globs or URLs; or delta:PATH[@VERSION] or iceberg:NAME[@SNAPSHOT]; "
        "'-' is an Arrow IPC stream.",
    ),
]
SaveTo = Annotated[str, Parameter(alias="-o", metavar="FILE", help="Where to save the scaler.")]
Filter = Annotated[
    str | None, Parameter(metavar="SQL", help="Take only the rows that meet this condition.")
]
Metadata = Annotated[
    list[str] | None,
    Parameter(metavar="KEY=VALUE", json_list=False, help="Save this too, such as a commit."),
]

_NO_STEPS, _NO_RUN, _AS_FOUND, _AS_TEXT = StepFlags(), RunFlags(), SourceFlags(), PrintFlags()


@app.command(sort_key=0)
def describe(
    *sources: Sources,
    columns: Annotated[Names, Parameter(help="The default is all that hold numbers.")] = None,
    axis: Annotated[
        str | None,
        Parameter(metavar="AXES", allow_leading_hyphen=True, help="Axes to describe by position."),
    ] = None,
    by: Annotated[Names, Parameter(help="Columns to group by.")] = None,
    quantiles: Annotated[
        str | None, Parameter(metavar="LEVELS", help="Levels from 0 to 1, such as 0.01,0.99.")
    ] = None,
    where: Filter = None,
    run: RunFlags = _NO_RUN,
    given: SourceFlags = _AS_FOUND,
) -> None:
    """Print the count, mean, deviation, range and quantiles of each column."""
    try:
        levels = QUANTILES if quantiles is None else list(map(float, quantiles.split(",")))
    except ValueError:
        raise FlagError("--quantiles takes levels from 0 to 1, such as 0.01,0.99.") from None
    with run.arguments() as running:
        found = ss.describe(
            given.source(sources, run.catalog),
            *split(columns),
            axis=axes_in(axis),
            by=list(map(str, split(by))) or None,
            quantiles=levels,
            where=where,
            **running,
        )
    with run.reply() as reply:
        reply.table(lambda: display.described(found), found)


@app.command(sort_key=1)
def scale(
    *sources: Sources,
    to: WriteFlags,
    fit_where: Annotated[
        str | None, Parameter(metavar="SQL", help="Fit only on the rows that meet this condition.")
    ] = None,
    save: Annotated[str | None, Parameter(metavar="FILE", help="Also save the scaler.")] = None,
    metadata: Metadata = None,
    steps: StepFlags = _NO_STEPS,
    run: RunFlags = _NO_RUN,
    given: SourceFlags = _AS_FOUND,
) -> None:
    """Fit, then write the data back scaled."""
    dest = to.checked(sources, run)
    if save is not None:
        check_saving(save, sources)
        if dest != PIPE and any(place.holds(Location.of(save)) for place in places_of([to.output])):
            raise FlagError(
                "--save must lie outside the output folder, or readers of the lake would trip on "
                "it."
            )
    elif metadata:
        raise FlagError("--metadata goes with --save.")
    fitting, notes = steps.arguments(), metadata_in(metadata)
    with (
        run.reply() as reply,
        run.arguments() as running,
        _rereadable(given.source(sources, run.catalog)) as source,
    ):
        scaler = ss.fit(source, where=fit_where, **fitting, **running)
        _describe_fit(reply, scaler, fitting, to_stderr=dest == PIPE)
        if save is not None:
            scaler.save(save, metadata=notes)
        write_scaled(scaler, source, dest, to, None, running, reply, inverse=False)


@app.command(sort_key=2)
def fit(
    *sources: Sources,
    output: SaveTo,
    where: Filter = None,
    metadata: Metadata = None,
    steps: StepFlags = _NO_STEPS,
    run: RunFlags = _NO_RUN,
    given: SourceFlags = _AS_FOUND,
) -> None:
    """Learn the parameters and save them."""
    check_saving(output, sources)
    fitting, notes = steps.arguments(), metadata_in(metadata)
    with run.arguments() as running:
        scaler = ss.fit(given.source(sources, run.catalog), where=where, **fitting, **running)
    scaler.save(output, metadata=notes)
    with run.reply() as reply:
        _describe_fit(reply, scaler, fitting, to_stderr=False)


@app.command(sort_key=3)
def transform(
    file: File,
    /,
    *sources: Sources,
    to: WriteFlags,
    where: Filter = None,
    inverse: Annotated[bool, Parameter(help="Undo the scaling.")] = False,
    history: Annotated[
        str | None, Parameter(metavar="FILE", help="A saved history of the rows that came before.")
    ] = None,
    run: RunFlags = _NO_RUN,
    given: SourceFlags = _AS_FOUND,
) -> None:
    """Apply a saved scaler, and write the result as Parquet files or a table."""
    dest = to.checked(sources, run)
    scaler, earlier = load_scaler(file), None if history is None else load_history(history)
    with run.reply() as reply, run.arguments() as running:
        source = given.source(sources, run.catalog)
        write_scaled(
            scaler, source, dest, to, where, running, reply, inverse=inverse, history=earlier
        )


@app.command(sort_key=4)
def history(
    file: File,
    /,
    *sources: Sources,
    output: Annotated[str, Parameter(alias="-o", metavar="FILE", help="Where to save it.")],
    lateness: Annotated[
        str | None,
        Parameter(metavar="TIME", help="How far before the latest row a later one may lie."),
    ] = None,
    run: RunFlags = _NO_RUN,
    given: SourceFlags = _AS_FOUND,
) -> None:
    """Save the rows that the windows and lags of later rows will need."""
    check_saving(output, sources, "history")
    scaler = load_scaler(file)
    with run.arguments() as running:
        made = scaler.history(given.source(sources, run.catalog), lateness=lateness, **running)
    made.save(output)
    with run.reply() as reply:
        latest = None if made.latest is None else str(made.latest)
        until = "" if latest is None else f", up to {latest}"
        reply.add(f"Kept {counted(made.rows, 'row')}{until}.", rows=made.rows, latest=latest)


@app.command(sort_key=5)
def show(
    file: File,
    /,
    *,
    html: Annotated[
        str | None, Parameter(metavar="PAGE", help="Write a report as one HTML page.")
    ] = None,
    printing: PrintFlags = _AS_TEXT,
) -> None:
    """Show what a saved scaler does to each column."""
    scaler = load_scaler(file)
    if html is not None:
        check_apart(html, [file])
        scaler.report(html)
    with printing.reply() as reply:
        if printing.json:  # There may be millions of groups, of which the text has no need.
            reply.table(None, scaler.params)
        elif html is None:
            reply.add(lambda: display.fitted(scaler))


@app.command(sort_key=6)
def update(
    file: File,
    /,
    *sources: Sources,
    output: Annotated[
        str | None, Parameter(alias="-o", metavar="FILE", help="Save here, rather than in place.")
    ] = None,
    where: Filter = None,
    new_categories: Annotated[
        Literal["append", "ignore"],
        Parameter(help="'ignore' keeps the output columns as they are."),
    ] = "append",
    metadata: Metadata = None,
    run: RunFlags = _NO_RUN,
    given: SourceFlags = _AS_FOUND,
) -> None:
    """Add new files to a saved scaler, without reading the old ones."""
    check_saving(output or file, sources)
    before, notes = load_scaler(file), metadata_in(metadata)
    with run.arguments() as running:
        after = before.update(
            given.source(sources, run.catalog),
            where=where,
            new_categories=new_categories,
            **running,
        )
    after.save(output or file, metadata=after.metadata | notes)
    added, rows = after.rows - before.rows, after.rows
    with run.reply() as reply:
        reply.add(f"Added {counted(added, 'row')}, for {rows:,} in all.", added=added, rows=rows)


@app.command(sort_key=7)
def merge(
    *files: Annotated[
        str, Parameter(name="FILE", help="Saved scalers. The first one's codes are kept.")
    ],
    output: SaveTo,
    metadata: Metadata = None,
    printing: PrintFlags = _AS_TEXT,
) -> None:
    """Combine scalers that were fitted on separate data."""
    if len(files) < 2:
        raise FlagError("merge takes two or more saved scalers.")
    check_saving(output, ())
    if len({Location.of(file).url for file in files}) < len(files):
        raise FlagError("A scaler is named twice, so its rows would count twice.")
    merged = reduce(ss.Scaler.merge, map(load_scaler, files))
    merged.save(output, metadata=merged.metadata | metadata_in(metadata))
    with printing.reply() as reply:
        text = f"Merged {len(files)} scalers, for {merged.rows:,} rows in all."
        reply.add(text, scalers=len(files), rows=merged.rows)


@app.command(sort_key=8)
def drift(
    file: File,
    /,
    *sources: Sources,
    where: Filter = None,
    threshold: Annotated[
        list[str] | None,
        Parameter(
            help="The size of change to flag (default 0.1), or COLUMN=SIZE. It may be repeated.",
            metavar="SIZE",
            json_list=False,
        ),
    ] = None,
    html: Annotated[
        str | None,
        Parameter(help="Draw the new periods among the fitted ones, on this page.", metavar="FILE"),
    ] = None,
    new_only: Annotated[
        bool, Parameter(help="Read only the files that the fit has not seen.")
    ] = False,
    run: RunFlags = _NO_RUN,
    given: SourceFlags = _AS_FOUND,
) -> int:
    """Check whether new data looks like what was fitted. Exits with 3 if not."""
    thresholds = thresholds_in(threshold or [])
    scaler = load_scaler(file)
    with run.arguments() as running:
        found = scaler.drift(
            given.source(sources, run.catalog),
            where=where,
            threshold=thresholds,
            html=html,
            new_only=new_only,
            **running,
        )
    with run.reply() as reply:
        reply.table(lambda: display.drifted(found), found)
    return DRIFT_FOUND if found["drifted"].any() else 0


@app.command(sort_key=9)
def diff(old: File, new: File, /, *, printing: PrintFlags = _AS_TEXT) -> None:
    """Say what a refit changed: steps, centres, scales, codes and output columns."""
    found = Difference.of(load_scaler(old)._fit, load_scaler(new)._fit)
    with printing.reply() as reply:
        reply.add(lambda: display.differing(found), **found.facts())


@app.command(sort_key=10)
def export(
    file: File,
    /,
    *,
    sql: Annotated[
        str | None, Parameter(metavar="DIALECT", help="Print a query in this dialect.")
    ] = None,
    table: Annotated[
        str | None, Parameter(metavar="NAME", help="The table that the query reads.")
    ] = None,
    onnx: Annotated[str | None, Parameter(metavar="PATH", help="Write an ONNX model.")] = None,
    matrix: Annotated[bool, Parameter(help="Give the ONNX model one output, a matrix.")] = False,
    printing: PrintFlags = _AS_TEXT,
) -> None:
    """Express a saved scaler as SQL or ONNX."""
    if sql is not None and table is not None and onnx is None and not matrix:
        query = load_scaler(file).to_sql(table, sql)
        if not printing.json:  # The query is the product, which --quiet does not hold back.
            display.query(query)
        facts = {"sql": query}
    elif onnx is not None and sql is None and table is None:
        check_apart(onnx, [file])
        model = load_scaler(file).to_onnx(matrix=matrix)
        with replacing(Location.of(onnx), "model") as stream:
            stream.write(model.SerializeToString())
        facts = {"onnx": str(Location.of(onnx))}
    else:
        raise FlagError(
            "export takes either --sql DIALECT --table NAME, or --onnx PATH [--matrix]."
        )
    with printing.reply() as reply:
        reply.add(None, **facts)


@app.command(sort_key=11)
def prune(
    cache: Annotated[str, Parameter(help="The folder that --cache named.")],
    /,
    *,
    days: Annotated[float, Parameter(help="How recent a fit must be to count (default 7).")] = 7,
    printing: PrintFlags = _AS_TEXT,
) -> None:
    """Remove from a cache what no recent fit has used."""
    removed = ss.prune_cache(cache, days)
    with printing.reply() as reply:
        reply.add(f"Removed {counted(removed, 'file')} from the cache.", removed=removed)


def _describe_fit(
    reply: Reply, scaler: ss.Scaler, fitting: dict[str, Any], *, to_stderr: bool
) -> None:
    reply.add(lambda: display.fitted(scaler, to_stderr=to_stderr), **display.summary(scaler))
    if fitting["cache"] or "cache" in parted(fitting["steps"])[1]:
        reply.add(lambda: display.reuse(scaler, to_stderr=to_stderr))


@contextmanager
def _rereadable(source: Any) -> Iterator[Any]:
    """Fitting and writing are two reads, so a table is pinned and a pipe goes through a file."""
    if not isinstance(source, pa.RecordBatchReader):
        yield pinned(source)
        return
    with TemporaryDirectory(prefix="streamscale-") as folder:
        place = Location.of(Path(folder) / "part.arrows")
        with (
            place.reporting(ss.SourceError, "copy standard input to"),
            pa.ipc.new_stream(place.path, source.schema) as stream,
        ):
            for batch in source:
                stream.write_batch(batch)
        yield place.path
