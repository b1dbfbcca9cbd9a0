"""The base of the steps that take `axis`, and so have parameters for each position in an array."""

from collections.abc import Sequence
from copy import copy
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import polars as pl

from streamscale.base import options
from streamscale.base.arrays import Array
from streamscale.base.columns import is_sequence
from streamscale.base.keys import PerSlot
from streamscale.base.options import Axis, Columns, GroupBy
from streamscale.base.shapes import shape_of
from streamscale.errors import DataError, listing
from streamscale.graph import ByPosition, Column
from streamscale.stats import ByKey
from streamscale.stats.statistic import bare
from streamscale.steps.protocol import EachColumn


class Learnt(NamedTuple):
    """What a step learnt in one scope: a `ByKey` of tallies, and an entry for each key."""

    tallies: ByKey
    parameters: Sequence[Array]
    rank_error: PerSlot


class AlongAxes(EachColumn):
    """A step whose parameters may go by group, and by position along some axes.

    The engine calls `on_axes` for each column, after which `axis` counts from 1 and has no name.
    """

    def __init__(
        self, columns: tuple[Columns, ...], axis: Axis, by: GroupBy, min_group_size: int
    ) -> None:
        super().__init__(*columns)
        self.axis = options.axes(axis)
        self.by = options.group_keys(by)
        self.min_group_size = options.whole("min_group_size", min_group_size, 1)

    @property
    def axes(self) -> tuple[Any, ...]:
        return () if self.axis is None else self.axis if type(self.axis) is tuple else (self.axis,)

    @property
    def keeps_axes(self) -> bool:
        return bool(self.axes)

    def on_axes(self, x: Column, names: Sequence[str | None]) -> Self:
        # Plain numbers are the columns of a matrix, which are its axis 1, and are fitted apart.
        count, numbers = len(shape_of(x.dtype)) or 1, set()
        for axis in self.axes:
            if isinstance(axis, str) and axis not in names:
                known = listing(name for name in names if name) or "no names, so give a number"
                raise DataError(f"Column {x.name!r} has no axis {axis!r}. Its axes have {known}.")
            number = names.index(axis) if isinstance(axis, str) else axis + (axis < 0) * (count + 1)
            if not 0 < number <= count:
                raise DataError(
                    f"axis={axis!r} is {'out of range' if number else 'the rows'} for column "
                    f"{x.name!r}, which holds {x.dtype}. Axis 0 is the rows, which cannot keep "
                    f"their own parameters, and the last axis is {count}."
                )
            numbers.add(number)
        if numbers and self.by and isinstance(x.dtype, pl.List):
            raise DataError(
                f"axis= with by= needs arrays of a fixed size, but {x.name!r} holds {x.dtype}. "
                "Cast it to an Array."
            )
        bound = copy(self)
        bound.axis = options.axes(sorted(numbers)) if is_sequence(x.dtype) else None
        return bound

    def scopes(self, x: Column) -> list[dict[str, Any]]:
        """Return the arguments for statistics: those overall and then any by group."""
        is_list = bool(self.axes) and isinstance(x.dtype, pl.List)
        overall: dict[str, Any] = {"per_element": True} if is_list else {"axis": self.axes}
        return [overall, overall | {"by": self.by}] if self.by else [overall]

    def by_position(
        self,
        x: Column,
        kind: Literal["scale", "clamp", "fill"],
        learnt: Sequence[Learnt],
        when_empty: Sequence[float],
        indicator: str | None = None,
    ) -> tuple[ByPosition, PerSlot]:
        """Return the operation and its rank error, given what was learnt in each of `scopes`."""
        overall, own = learnt[0], learnt[-1]
        is_empty, size = bare(overall.tallies).count == 0, len(overall.tallies.keys)
        if not size:
            raise DataError(f"Column {x.name!r} has no elements, so axis= has no positions.")
        table = np.where(is_empty, np.array(when_empty)[:, None], overall.parameters)[:, None]
        keys, rank_error = None, overall.rank_error
        if len(learnt) > 1:
            is_small = bare(own.tallies).count.reshape(-1, size) < self.min_group_size
            grouped = np.where(is_small, table, np.reshape(own.parameters, (len(table), -1, size)))
            table, keys = np.hstack([grouped, table]), own.tallies.keys[::size, :-1]
            if rank_error is not None:
                rank_error = np.where(
                    is_small, rank_error, own.rank_error.reshape(-1, size)
                ).ravel()
        whole = shape_of(x.dtype) or (size,)
        shape = [length if a in self.axes else 1 for a, length in enumerate(whole, 1)]
        parameters = table.reshape(*table.shape[:2], *shape)
        return ByPosition(kind, parameters, self.axes, keys, indicator), rank_error


def empty_positions(x: Column, tallies: ByKey, consequence: str) -> list[str]:
    """Return a warning if some positions have no values."""
    count = np.count_nonzero(bare(tallies).count == 0)
    where = f"at {count:,} of its {len(tallies.keys):,} positions"
    return [f"Column {x.name!r} has no values {where}, so there {consequence}."] if count else []
