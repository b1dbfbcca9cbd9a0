"""Columns, and the nodes that put an operation between them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import polars as pl

from streamscale.operations import kinds as op
from streamscale.operations.lookups import Indicators

Role: TypeAlias = Literal["value", "code", "indicator"]

_FLOAT = pl.Float64()


@dataclass(frozen=True)
class Column:
    """A column at one point of a graph. `made_by` tells it from others of the same name.

    It is empty for a column of the data. Codes and indicators are not rounded to floats, and later
    steps take them only by name. During a fit, `codes` says how many buckets a hash has.
    """

    name: str
    dtype: pl.DataType = field(default=_FLOAT, compare=False)
    role: Role = field(default="value", compare=False)
    made_by: str = ""
    codes: int | None = field(default=None, compare=False, repr=False, kw_only=True)

    @property
    def is_raw(self) -> bool:
        return not self.made_by


Named: TypeAlias = Column | str | Iterable[Column | str]


def columns_of(named: Named) -> tuple[Column, ...]:
    items = [named] if isinstance(named, Column | str) else named
    return tuple(Column(item) if isinstance(item, str) else item for item in items)


@dataclass(frozen=True, eq=False, init=False)
class Node:
    """An operation with its columns. `keys` pick a keyed operation's parameters for each row.

    A step gives only the first three, and may leave out the outputs if they keep the inputs'
    names. `step` is then set for messages, and `use` to say which use of it made the node.
    """

    operation: op.Operation
    inputs: tuple[Column, ...]
    outputs: tuple[Column, ...]
    keys: tuple[Column, ...]
    step: str
    use: str

    def __init__(
        self,
        operation: op.Operation,
        inputs: Named,
        outputs: Named = (),
        keys: Named = (),
        step: str = "",
        use: str = "",
    ) -> None:
        vars(self).update(
            operation=operation,
            inputs=columns_of(inputs),
            outputs=columns_of(outputs),
            keys=columns_of(keys),
            step=step,
            use=use,
        )

    @property
    def reads(self) -> tuple[Column, ...]:
        return self.inputs + self.keys

    @property
    def subject(self) -> str:
        """How a message names it."""
        return f"The {self.step} step on {self.inputs[0].name!r}"

    def making(self, wanted: set[Column]) -> "Node":
        """The same node, but without the outputs that are not wanted, where that saves work."""
        outputs = [column for column in self.outputs if column in wanted]
        if len(outputs) < len(self.outputs):
            match self.operation:
                case Indicators(names, multi_hot):
                    kept = {column.name for column in outputs}
                    few = Indicators(tuple(n if n in kept else None for n in names), multi_hot)
                    return replace(self, operation=few, outputs=tuple(outputs))
                case op.Project(center, axes):
                    rows = axes[[column in wanted for column in self.outputs]]
                    return replace(self, operation=op.Project(center, rows), outputs=tuple(outputs))
        return self
