"""The backends, which run a graph: NumPy, lazy Polars, plain Python, SQL, ONNX and PyTorch.

Each has a table with a rule for each class of operation. This module finds a node's rule, and
refuses a node that a backend cannot run.
"""

from collections.abc import Mapping
from typing import TypeVar

import polars as pl

from streamscale import graph as op
from streamscale.base.columns import is_sequence
from streamscale.errors import UsageError
from streamscale.graph.past import past_nodes

Rule = TypeVar("Rule")


def rule_for(rules: Mapping[type, Rule], node: op.Node, action: str) -> Rule:
    """Return the rule for a node's operation, or refuse the `action`, as in "run on a record"."""
    for kind in type(node.operation).__mro__:
        if kind in rules:
            return rules[kind]
    name = type(node.operation).__name__
    raise UsageError(f"{node.subject} cannot {action}: there is no rule for its operation {name}.")


def refusal(node: op.Node, language: str, reason: str) -> UsageError:
    """Return the error for a node that cannot be exported to SQL, ONNX or PyTorch."""
    return UsageError(f"{node.subject} cannot be exported to {language}: {reason}.")


def check_row_wise(graph: op.Graph, language: str) -> None:
    """Refuse a graph with features of the past, for a language that sees one row at a time."""
    for node in past_nodes(graph)[:1]:
        reason = "it reads earlier rows. Serve it with a history, or leave the column out with drop"
        raise refusal(node, language, reason)


def check_exportable(node: op.Node, language: str, most_entries: int, *, holds_lists: bool) -> None:
    """Refuse what neither SQL nor ONNX can express."""
    operation, dtype = node.operation, node.inputs[0].dtype
    entries, key_types = _table_of(operation)
    if isinstance(operation, op.Nullify) and (entries := len(operation.held_by(dtype))):
        key_types = [dtype]
    if is_sequence(dtype) and (not holds_lists or isinstance(operation, op.Lookup | op.Map)):
        reason = f"it works on {dtype}. Leave the column out with drop"
    elif isinstance(operation, op.Lookup) and operation.strict:
        reason = "it cannot raise an error on an unknown value. Fit with unknown='ignore'"
    elif isinstance(operation, op.Tokenize | op.MeasureText):
        reason = "it takes text apart. Leave the column out with drop"
    elif isinstance(operation, op.HashCode):
        reason = (
            "it needs MurmurHash3, which is not built in there. Use Ordinal with max_categories"
        )
    elif entries > most_entries:
        reason = (
            f"its table has {entries:,} entries, and the limit is {most_entries:,}. Use fewer "
            "groups, components or quantiles, or max_categories with unknown='infrequent'"
        )
    elif odd := [dtype for dtype in key_types if not _is_portable(dtype)]:
        reason = f"it looks up values of type {odd[0]}. Cast them to text or numbers before the fit"
    else:
        return
    raise refusal(node, language, reason)


def _is_portable(dtype: pl.DataType) -> bool:
    return dtype.is_numeric() or dtype in (pl.String, pl.Boolean, pl.Date, pl.Null)


def _table_of(operation: op.Operation) -> tuple[int, list[pl.DataType]]:
    """Return the number of entries in an operation's table, and the types of its keys."""
    match operation:
        case op.Lookup():
            return len(operation.essential().table()[0]), [operation.categories.dtype]
        case op.Affine(keyed=op.Keyed(centers=centers, keys=keys)):
            return len(centers), [] if keys is None else keys.dtypes
        case op.ByPosition(parameters=parameters, keys=keys):
            return parameters[0].size, [] if keys is None else keys.dtypes
        case op.Interpolate(points) | op.Bucket(points):
            return len(points), []
        case op.Map(keys) | op.Fill(groups=op.Groups(keys)) | op.Clamp(groups=op.Groups(keys)):
            return len(keys), keys.dtypes
        case op.Project(axes=axes):
            return axes.size, []
    return 0, []
