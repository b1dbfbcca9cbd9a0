"""The export of a graph as one SQL query. It is built as a tree, so names and values stay text."""

import math
from collections.abc import Sequence

from sqlglot import exp

from streamscale import graph as op
from streamscale.backends import check_exportable, refusal
from streamscale.backends.sql import dialects
from streamscale.backends.sql.lowering import lower
from streamscale.backends.sql.query import NAN_TESTS, Query, raw
from streamscale.backends.sql.syntax import escape
from streamscale.backends.sql.windows import check_windows
from streamscale.base.columns import alike_but_for_case
from streamscale.errors import UsageError, listing, suggest
from streamscale.graph.past import past_nodes

MOST_ENTRIES = 10_000

_LONGEST_NAME = {"postgres": 63, "redshift": 127}  # These cut a name of more bytes silently.
_TELL_CASE = ("postgres", "snowflake")  # These tell upper from lower case in quoted names.
_MOST_COLUMNS = {"postgres": 1664, "redshift": 1600, "sqlite": 2000}


def to_sql(graph: op.Graph, columns: Sequence[str], table: str, dialect: str) -> str:
    dialect = {"postgresql": "postgres"}.get(dialect.lower(), dialect.lower())
    if dialect not in NAN_TESTS:
        raise UsageError(f"The SQL dialect {dialect!r} is not known. {suggest(dialect, NAN_TESTS)}")
    layout, query = graph.layout(columns), Query(columns, dialect)
    for names in (columns, [column.name for column in layout]):
        if dialect not in _TELL_CASE and (alike := alike_but_for_case(names)):
            raise UsageError(
                f"The columns {listing(alike[0])} cannot be exported to SQL, since {dialect} "
                "takes them for one. Give the columns or categories one spelling, or use Ordinal."
            )
    if past := past_nodes(graph):
        check_windows(past, graph.nodes[graph.makers[past[0].keys[0]]], dialect)
    for node in graph.nodes:
        check_exportable(node, "SQL", MOST_ENTRIES, holds_lists=False)
        query.add(node, lower)
        _check_names(node, dialect)
    if len(layout) > _MOST_COLUMNS.get(dialect, math.inf):
        widest = max(graph.nodes, key=lambda node: len(node.outputs))
        reason = f"{len(layout):,} columns in all are too many for {dialect}"
        raise refusal(widest, "SQL", f"{reason}. Lower max_categories, or use Ordinal")
    selected = [
        exp.alias_(raw(c.name) if c.is_raw else query.value_of(c), c.name, quoted=True)
        for c in layout
    ]
    select = query.select(selected, table)
    if dialect in dialects.SPARK:
        select = dialects.escaped_for_spark(select)
    escape(select, dialect)
    return str(select.sql(dialect, copy=False, pretty=True))


def _check_names(node: op.Node, dialect: str) -> None:
    for name in (column.name for column in node.inputs + node.outputs):
        if not name or "\0" in name or len(name.encode()) > _LONGEST_NAME.get(dialect, math.inf):
            reason = f"{dialect} cannot hold the name {name!r}. Rename the column, or use Ordinal"
            raise refusal(node, "SQL", reason)
