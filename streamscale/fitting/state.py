"""Everything that a fit leaves behind. A scaler is a front for one `State`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from streamscale.accumulators.slots import PerSlot
from streamscale.accumulators.summary import Summary
from streamscale.accumulators.tally import Tally
from streamscale.core.errors import DataError, listing
from streamscale.fitting.chains import Chain, Link
from streamscale.fitting.ledger import Ledger
from streamscale.fitting.request import Request
from streamscale.operations import Operation, Track
from streamscale.steps import Step
from streamscale.steps.selection import Columns, expand, flatten


@dataclass(frozen=True, eq=False)
class Stage:
    """One step, fitted to one column. `reason` is set if `Auto` chose the step.

    `tally` and `rank_error` have one slot for each key of a keyed operation.
    """

    position: int
    step: Step
    reason: str | None
    operations: tuple[Operation, ...]
    tally: Tally | None
    rank_error: PerSlot
    note: str | None
    warnings: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Tap:
    """A summary from the first pass, with the request that gathers more of the same."""

    request: Request
    summary: Summary


@dataclass(frozen=True, eq=False)
class FittedColumn:
    """The first of `taps`, if there are any, summarises the column as it came."""

    name: str
    dtype: pl.DataType
    stages: tuple[Stage, ...]
    taps: tuple[Tap, ...]
    rounding: pl.DataType | None

    @property
    def track(self) -> Track:
        operations = tuple(operation for stage in self.stages for operation in stage.operations)
        steps = tuple(stage.step.name for stage in self.stages for _ in stage.operations)
        return Track(self.name, self.dtype, operations, steps, self.rounding)

    @property
    def chain(self) -> Chain:
        links = tuple(Link(stage.position, stage.step, stage.reason) for stage in self.stages)
        return Chain(self.name, self.dtype, links)


@dataclass(frozen=True)
class Settings:
    exact: bool = False
    profile: bool = False
    dtype: pl.DataType | None = None


@dataclass(frozen=True, eq=False)
class State:
    """`schema` names all the columns of the data that was fitted, in order."""

    schema: tuple[str, ...]
    settings: Settings
    rows: int
    passes: int
    columns: tuple[FittedColumn, ...]
    ledger: Ledger

    def __post_init__(self) -> None:
        tracks = self.tracks
        replaced = {track.column for track in tracks}
        makers = [(name, track.column) for track in tracks for name in track.outputs]
        names = Counter(
            [name for name, _ in makers] + [name for name in self.schema if name not in replaced]
        )
        for name, column in makers:
            if names[name] > 1:
                raise DataError(
                    f"The output name {name!r}, made from column {column!r}, collides with another "
                    f"column or category. Rename the column or the value, or use Ordinal."
                )
        if len({column.name for column in self.columns}) < len(self.columns):
            raise ValueError(f"a column is fitted twice among {listing(replaced)}")

    @property
    def tracks(self) -> list[Track]:
        """Columns that are left alone have none."""
        return [track for column in self.columns if (track := column.track).operations]

    @property
    def hints(self) -> dict[str, pl.DataType]:
        """The types that were fitted, so that text sources are read the same way again."""
        tracks = self.tracks
        keys = {name: dtype for track in tracks for name, dtype in track.group_keys.items()}
        return keys | {track.column: track.dtype for track in tracks}

    def matching(self, columns: Sequence[Columns]) -> set[str]:
        fitted = {column.name: column.dtype for column in self.columns}
        schema = pl.Schema({name: fitted.get(name, pl.Null()) for name in self.schema})
        return {name for item in flatten(columns) for name in expand(item, schema)}

    def keeping(self, names: set[str]) -> Self:
        """Just these columns, and in the schema the keys that they are grouped by."""
        columns = tuple(column for column in self.columns if column.name in names)
        names = names | {key for column in columns for key in column.track.group_keys}
        schema = tuple(name for name in self.schema if name in names)
        return replace(self, columns=columns, schema=schema)
