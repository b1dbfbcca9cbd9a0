"""Everything that it takes to write a step, a formula or a statistic. See docs/extending.md."""

from streamscale import stats
from streamscale.base.names import publish
from streamscale.extend.checks import check_step
from streamscale.graph import (
    Affine,
    Bucket,
    Clamp,
    Column,
    Fill,
    Formula,
    Interpolate,
    Keyed,
    Map,
    Node,
    Probit,
    Project,
    RowNorm,
    SignedLog,
    Stretch,
    Term,
    maximum,
    minimum,
    where,
)
from streamscale.stats.custom import Statistic
from streamscale.stats.statistic import Question
from streamscale.steps.protocol import AllColumns, Block, Built, EachColumn, Found, Outcome

__all__ = [
    "Affine",
    "AllColumns",
    "Block",
    "Bucket",
    "Built",
    "Clamp",
    "Column",
    "EachColumn",
    "Fill",
    "Formula",
    "Found",
    "Interpolate",
    "Keyed",
    "Map",
    "Node",
    "Outcome",
    "Probit",
    "Project",
    "Question",
    "RowNorm",
    "SignedLog",
    "Statistic",
    "Stretch",
    "Term",
    "check_step",
    "maximum",
    "minimum",
    "stats",
    "where",
]

publish(__name__)
