"""The export of a graph as one SQL query. It is built as a tree, so names and values stay text."""

from collections.abc import Sequence

from streamscale import graph as op
from streamscale.backends import check_exportable, refusal
from streamscale.backends.sql import dialects
from streamscale.backends.sql.limits import LIMITS, Names
from streamscale.backends.sql.lowering import lower
from streamscale.backends.sql.query import Query
from streamscale.backends.sql.syntax import escape
from streamscale.backends.sql.windows import check_windows
from streamscale.errors import UsageError, listing, suggest
from streamscale.graph.past import past_nodes

MOST_ENTRIES = 10_000

_FEWER = "Use fewer quantiles or categories, or export a few columns at a time, with select."


def to_sql(graph: op.Graph, columns: Sequence[str], table: str, dialect: str) -> str:
    dialect = {"postgresql": "postgres"}.get(dialect.lower(), dialect.lower())
    if dialect not in LIMITS:
        raise UsageError(f"The SQL dialect {dialect!r} is not known. {suggest(dialect, LIMITS)}")
    layout, names, limits = graph.layout(columns), Names(table, dialect), LIMITS[dialect]
    for group in (list(columns), [column.name for column in layout]):
        if alike := names.alike(group):
            raise UsageError(
                f"The columns {listing(alike)} cannot be exported to SQL, since {dialect} "
                "takes them for one. Give the columns or categories one spelling, or use Ordinal."
            )
    if past := past_nodes(graph):
        check_windows(past, graph.nodes[graph.makers[past[0].keys[0]]], dialect)
    query = Query(columns, names, dialect)
    for node in graph.nodes:
        check_exportable(node, "SQL", MOST_ENTRIES, holds_lists=False)
        query.add(node, lower)
    for column in (*layout, *(x for node in graph.nodes for x in node.reads if x.is_raw)):
        if not names.can_hold(column.name):
            reason = f"{dialect} cannot hold the name {column.name!r}. Rename the column"
            if column.is_raw:
                raise UsageError(f"The scaler cannot be exported to SQL: {reason}.")
            raise refusal(graph.nodes[graph.makers[column]], "SQL", f"{reason}, or use Ordinal")
    if len(layout) > limits.columns:
        widest = max(graph.nodes, key=lambda node: len(node.outputs))
        reason = f"{len(layout):,} columns in all are too many for {dialect}"
        raise refusal(widest, "SQL", f"{reason}. Lower max_categories, or use Ordinal")
    if len(query.tables) > limits.joins:
        raise UsageError(
            f"The query would join {len(query.tables)} tables of parameters, and {dialect} can "
            f"plan {limits.joins}. {_FEWER}"
        )
    select = query.select(layout)
    if dialect in dialects.SPARK:
        select = dialects.escaped_for_spark(select)
    escape(select, dialect)
    for pretty in (True, False):
        text = dialects.written(select, dialect, pretty=pretty)
        if (size := len(text.encode())) <= limits.query_bytes:
            return text
    raise UsageError(
        f"The query would have {size:,} bytes, and {dialect} takes {limits.query_bytes:,}. {_FEWER}"
    )
