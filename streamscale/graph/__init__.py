"""Frozen, row-wise arithmetic as plain data, and the graph that wires it to columns."""

from streamscale.graph.dates import DateParts
from streamscale.graph.expression.evaluation import RowExpression
from streamscale.graph.expression.formula import Formula, Term, maximum, minimum, where
from streamscale.graph.folds import Fold, FoldMap, LeakCheck
from streamscale.graph.graph import Column, Graph, Node
from streamscale.graph.lookups import Indicators, Lookup, Map
from streamscale.graph.nullify import Nullify
from streamscale.graph.operations import (
    Affine,
    Bucket,
    Clamp,
    Copy,
    Elementwise,
    Fill,
    ForTraining,
    Groups,
    HashCode,
    Interpolate,
    Join,
    Keyed,
    Nearest,
    Operation,
    Probit,
    Project,
    Round,
    RowNorm,
    SignedLog,
    Stretch,
    Undo,
)
from streamscale.graph.power import PowerTransform

__all__ = [
    "Affine",
    "Bucket",
    "Clamp",
    "Column",
    "Copy",
    "DateParts",
    "Elementwise",
    "Fill",
    "Fold",
    "FoldMap",
    "ForTraining",
    "Formula",
    "Graph",
    "Groups",
    "HashCode",
    "Indicators",
    "Interpolate",
    "Join",
    "Keyed",
    "LeakCheck",
    "Lookup",
    "Map",
    "Nearest",
    "Node",
    "Nullify",
    "Operation",
    "PowerTransform",
    "Probit",
    "Project",
    "Round",
    "RowExpression",
    "RowNorm",
    "SignedLog",
    "Stretch",
    "Term",
    "Undo",
    "maximum",
    "minimum",
    "where",
]
