"""One category made of several."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from streamscale.core.errors import UsageError, listing
from streamscale.operations import Column, Join, Node
from streamscale.steps.base import AllColumns, OnCategories
from streamscale.steps.outcome import Found, Outcome, Outputs
from streamscale.steps.selection import Columns


class Cross(OnCategories, AllColumns):
    """Add a text column, `<a>_x_<b>` or `name`, with a value for each combination of the columns.

    A later encoder takes it by that name. The columns themselves stay.
    """

    name = "cross"
    prepares = adds = True

    def __init__(self, *columns: Columns, name: str | None = None) -> None:
        super().__init__(*columns)
        if not (name is None or (isinstance(name, str) and name)):
            raise UsageError(f"name must be the name of the new column, not {name!r}.")
        self.output = name

    @property
    def options(self) -> dict[str, str | None]:
        """The attribute `name` is the step's own."""
        return {"name": self.output}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).pop("name", None)

    def select(self, columns: Sequence[Column]) -> list[tuple[Column, ...]]:
        names = [column.name for column in columns]
        if len(names) < 2:
            raise UsageError(
                f"Cross needs two columns or more, but has {listing(names) or 'none'}."
            )
        if self.output in names:
            raise UsageError(f"Cross keeps {self.output!r}, so give the new column another name.")
        return [tuple(columns)]

    def _name_for(self, xs: tuple[Column, ...]) -> str:
        return self.output or "_x_".join(x.name for x in xs)

    def outputs(self, xs: tuple[Column, ...]) -> Outputs:
        return [*xs, Column(self._name_for(xs), pl.String())]

    def build(self, xs: tuple[Column, ...], found: Found) -> Outcome:
        name = self._name_for(xs)
        return Outcome([Node(Join(), xs, name)], note=f"part of {name}")
