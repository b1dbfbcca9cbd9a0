"""The records of format version 1, and their upgrade to today's.

In that version, each column had a chain of steps to itself.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl

from streamscale.base.keys import PerSlot
from streamscale.fitting.fitted import Fit, FittedUse, Settings
from streamscale.fitting.incremental.ledger import Ledger
from streamscale.fitting.plan.assembly import assemble, rounded, wire
from streamscale.fitting.plan.outline import Use, use_key
from streamscale.fitting.plan.unfilled import UnimputedColumns
from streamscale.graph import Column, Fill, Graph, Node, Operation
from streamscale.saved.encoding import SINCE_VERSION_1
from streamscale.stats import ByKey
from streamscale.stats.moments import Extrema, ExtremaOf, Moments, MomentsOf, Tally, TallyOf
from streamscale.stats.statistic import Statistic
from streamscale.stats.tdigest import DigestOf, TDigest
from streamscale.stats.vocabulary import Vocabulary, VocabularyOf
from streamscale.steps import Step
from streamscale.steps.protocol import Block

_FIELDS: dict[type, str] = {
    TallyOf: "tally",
    MomentsOf: "moments",
    ExtremaOf: "extrema",
    DigestOf: "digest",
    VocabularyOf: "vocabulary",
}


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
    """A request to summarise `column` as `operations` leave it. Fills are not among them."""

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


def upgraded(state: State) -> Fit:
    built = [pair for column in state.columns for pair in _uses(column)]
    built.sort(key=lambda pair: pair[0].position)
    uses, chains = [use for use, _ in built], dict[str, list[Node]]()
    for use, nodes in built:
        chains.setdefault(use.inputs[0].name, []).extend(nodes)
    graph = assemble(uses, [node for _, nodes in built for node in nodes], state.schema)
    types = {graph.places[c.name][0]: c.rounding for c in state.columns if c.rounding is not None}

    probing: list[Node] = []
    gathered: dict[Statistic, object] = {}
    for column in state.columns:
        unfilled = _without_fills(chains[column.name])
        streams = [
            Column(column.name, column.dtype),
            *(n.outputs[0] for n in unfilled if n.outputs),
        ]
        probing += unfilled
        for tap in column.taps:
            gathered |= _statistics(tap, streams[len(tap.request.operations)])
    return Fit(
        *(state.settings, state.rows, state.passes),
        rounded(graph, types),
        tuple(uses),
        Graph(tuple(probing)).upstream(x for statistic in gathered for x in statistic.columns),
        gathered,
        state.ledger,
        knows_classes=False,
    )


def _uses(column: FittedColumn) -> Iterator[tuple[FittedUse, list[Node]]]:
    x = Column(column.name, column.dtype)
    for number, stage in enumerate(column.stages):
        use = Use(stage.position, stage.step, use_key(column.name, number), (x,), stage.reason)
        nodes, outputs = wire(use, stage.operations, [x, Block("")])
        said = stage.rank_error, stage.note, stage.warnings
        given = use.position, use.step, use.key, use.inputs, use.reason
        yield FittedUse(*given, outputs, (stage.tally,), *said), nodes
        x = outputs[0] if outputs else x


def _without_fills(chain: list[Node]) -> list[Node]:
    unimputed, nodes = UnimputedColumns(), []
    for node in chain:
        if isinstance(node.operation, Fill):
            unimputed.skip(node.inputs[0], node.outputs[0])
        else:
            nodes += unimputed.follow([node]) or [node]
    return nodes


def _statistics(tap: Tap, x: Column) -> Iterator[tuple[Statistic, object]]:
    request, summary = tap.request, tap.summary
    sizes: dict[type, dict[str, Any]] = {
        TallyOf: {"numbers": request.numbers},
        DigestOf: {"limit": request.digest_limit or 0},
        VocabularyOf: vars(request.counting) if request.counting else {"capacity": 0},
    }
    for kind, field in _FIELDS.items():
        if (value := getattr(summary, field)) is not None:
            by = tuple(map(Column, request.by))
            statistic = kind((x,), by, request.per_element, **sizes.get(kind, {}))
            yield statistic, value if summary.keys is None else ByKey(summary.keys, value)
