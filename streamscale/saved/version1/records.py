"""Its records, which its files and its pickles both decode to."""

from dataclasses import dataclass

import polars as pl

from streamscale.accumulators import Extrema, Moments, TDigest, Vocabulary
from streamscale.accumulators.slots import PerSlot
from streamscale.accumulators.tally import Tally
from streamscale.fitting.fitted import Settings
from streamscale.fitting.ledger import Ledger
from streamscale.operations import Operation
from streamscale.saved.records import SINCE_VERSION_1
from streamscale.steps import Step


@dataclass(frozen=True)
class Counting:
    capacity: int
    refusal: str | None = None
    glance: bool = False


@dataclass(frozen=True, eq=False)
class Summary:
    tally: Tally
    moments: Moments | None = None
    extrema: Extrema | None = None
    digest: TDigest | None = None
    vocabulary: Vocabulary | None = None
    keys: pl.DataFrame | None = None


@dataclass(frozen=True, eq=False)
class Request:
    """Summarise `column`, as `operations` leave it. Fills are not among them."""

    column: str
    dtype: pl.DataType
    operations: tuple[Operation, ...]
    by: tuple[str, ...]
    per_element: bool
    numbers: bool
    moments: bool
    digest_limit: int | None = None
    counting: Counting | None = None


@dataclass(frozen=True, eq=False)
class Tap:
    request: Request
    summary: Summary


@dataclass(frozen=True, eq=False)
class Stage:
    position: int
    step: Step
    reason: str | None
    operations: tuple[Operation, ...]
    tally: Tally | None
    rank_error: PerSlot
    note: str | None
    warnings: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class FittedColumn:
    name: str
    dtype: pl.DataType
    stages: tuple[Stage, ...]
    taps: tuple[Tap, ...]
    rounding: pl.DataType | None


@dataclass(frozen=True, eq=False)
class State:
    schema: tuple[str, ...]
    settings: Settings
    rows: int
    passes: int
    columns: tuple[FittedColumn, ...]
    ledger: Ledger


RECORDS = SINCE_VERSION_1 | {
    record.__name__: record
    for record in (State, FittedColumn, Stage, Tap, Request, Counting, Summary)
}
