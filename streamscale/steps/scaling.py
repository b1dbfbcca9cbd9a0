"""What `Scale` and its presets share: groups, elements and the checks on the result."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from streamscale import stats
from streamscale.accumulators.slots import PerSlot
from streamscale.core.columns import element_type, is_sequence
from streamscale.core.errors import DataError, UsageError
from streamscale.operations import Affine, Column, Keyed, Operation
from streamscale.stats.base import bare
from streamscale.steps import options
from streamscale.steps.base import EachColumn, holds_numeric_elements
from streamscale.steps.method import Measures, Method
from streamscale.steps.options import GroupBy
from streamscale.steps.outcome import Found, Outcome, no_values
from streamscale.steps.selection import Columns

_LARGE = 100


class Scaling(EachColumn):
    def __init__(
        self, columns: tuple[Columns, ...], by: GroupBy, min_group_size: int, per_element: bool
    ) -> None:
        super().__init__(*columns)
        self.by = options.group_keys(by)
        self.min_group_size = options.whole("min_group_size", min_group_size, 1)
        self.per_element = options.flag("per_element", per_element)
        if self.by and self.per_element:
            raise UsageError("A step takes either by= or per_element=True, not both.")

    @property
    def method(self) -> Method:
        raise NotImplementedError

    @property
    def afterwards(self) -> tuple[Operation, ...]:
        return ()

    def accepts(self, dtype: pl.DataType) -> bool:
        return holds_numeric_elements(dtype)

    def suits(self, dtype: pl.DataType) -> bool:
        return is_sequence(dtype) == self.per_element and element_type(dtype).is_numeric()

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        """The overall questions and then, if there are keys, the same for each."""
        if self.per_element and not is_sequence(x.dtype):
            raise DataError(
                f"per_element=True is for lists and arrays, but {x.name!r} holds {x.dtype}."
            )
        overall = self.method.questions(x)
        keyed = self.method.questions(x, by=self.by, per_element=self.per_element)
        return [*overall.values(), *(keyed.values() if self.by or self.per_element else ())]

    def build(self, x: Column, found: Found) -> Outcome:
        names = list(self.method.questions(x))
        by_key = found.answers[len(names) :]
        measures = overall = Measures(**dict(zip(names, found, strict=False)))
        center, scale, flat = self.method.parameters(overall)
        centers, scales, rank_error, keyed = center, scale, overall.rank_error, None
        if by_key and len(by_key[0].keys):
            measures = Measures(**dict(zip(names, map(bare, by_key), strict=True)))
            small = measures.tally.count < (1 if self.per_element else self.min_group_size)
            centers, scales, flat = self.method.parameters(measures)
            fallback = (0.0, 1.0) if self.per_element else (center, scale)
            centers = np.where(small, fallback[0], centers)
            scales = np.where(small, fallback[1], scales)
            flat = flat & ~small
            if rank_error is not None:
                rank_error = np.where(small, rank_error, measures.rank_error)
        if not all(np.isfinite(parameter).all() for parameter in (center, scale, centers, scales)):
            raise DataError(
                f"The values of {x.name!r} are too far apart for float64, so the "
                f"{self.name} step has no finite parameters. Divide the column, or use Log first."
            )
        if measures is not overall:
            keyed = Keyed(centers, scales, None if self.per_element else by_key[0].keys)
        operations = (Affine(center, scale, keyed), *self.afterwards)
        if not overall.tally.count:
            doubts = [no_values(x.name, "it keeps centre 0 and scale 1")]
        else:
            doubts = self._doubts(x.name, measures, centers, scales, flat)
        return Outcome(operations, rank_error, warnings=doubts)

    @np.errstate(over="ignore")
    def _doubts(
        self, column: str, found: Measures, centers: PerSlot, scales: PerSlot, flat: PerSlot
    ) -> list[str]:
        doubts = list(options.doubts_of_percentages(self.method.quantile_range))
        if flat.any():
            kind = "elements" if self.per_element else "groups"
            place = f" in {flat.sum():,} of its {kind}" if flat.ndim else ""
            doubts.append(
                f"Column {column!r} varies but its {self.method.scale} is zero{place}, so it keeps "
                "scale 1. Use MaxAbs, Scale(scale='nonzero_median') or a wider quantile_range."
            )
        reach = np.maximum(found.extrema.max - centers, centers - found.extrema.min) / scales
        largest = np.max(reach, where=~flat, initial=0)
        if self.method.scale is not None and largest > _LARGE:
            doubts.append(
                f"Column {column!r} has scaled values as large as {largest:,.4g}. If the model "
                "minds outliers, put Clip or Log before this step, or use Quantile."
            )
        return doubts
