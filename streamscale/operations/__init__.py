"""Frozen, row-wise arithmetic as plain data, and the graph that wires it to columns."""

from streamscale.operations.categories import HashCode, Join
from streamscale.operations.dates import DateParts
from streamscale.operations.expression import RowExpression
from streamscale.operations.folds import Fold, FoldMap, LeakCheck
from streamscale.operations.formula import Formula
from streamscale.operations.graph import Graph
from streamscale.operations.groups import Groups
from streamscale.operations.kinds import (
    Affine,
    Bucket,
    Clamp,
    Copy,
    Elementwise,
    Fill,
    ForTraining,
    Interpolate,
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
from streamscale.operations.lookups import Indicators, Lookup, Map
from streamscale.operations.nodes import Column, Node
from streamscale.operations.nullify import Nullify
from streamscale.operations.power import Bend

__all__ = [
    "Affine",
    "Bend",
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
    "Probit",
    "Project",
    "Round",
    "RowExpression",
    "RowNorm",
    "SignedLog",
    "Stretch",
    "Undo",
]
