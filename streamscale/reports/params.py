"""`params` lays out the fitted parameters as a table, under the names of public steps."""

from collections.abc import Container, Iterator, Mapping
from math import prod
from typing import Any

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.keys import PerSlot
from streamscale.base.shapes import Dimensions
from streamscale.fitting.fitted import Fit, FittedUse
from streamscale.fitting.packed import names_in, tally_of
from streamscale.graph import Affine, ByPosition, Clamp, Fill, Groups, Keyed

_SCHEMA = pl.Schema(
    {
        "step": pl.String,
        "column": pl.String,
        "center": pl.Float64,
        "scale": pl.Float64,
        "count": pl.Int64,
        "missing": pl.Int64,
        "infinite": pl.Int64,
        "rank_error": pl.Float64,
        "note": pl.String,
    }
)
_COUNTS = ("count", "missing", "infinite")
_ADDED = ("element", "overall_center", "overall_scale")


class Treatment:
    """A treatment is what one use did to one of its inputs."""

    def __init__(
        self,
        use: FittedUse,
        place: int,
        affine: Affine | None,
        groups: Groups | None,
        table: ByPosition | None,
    ) -> None:
        self.groups, self.table = groups, table
        self.use, self.affine, self.is_first = use, affine, place == 0
        self.column, self.tally = use.inputs[place], use.tallies[place]

    def row(self) -> dict[str, Any]:
        """Return a single row that sums up the treatment, however many keys it has."""
        use, affine = self.use, self.affine
        note = use.note or use.step.note_on(self.column.name)
        if affine is not None and (keyed := affine.keyed) is not None:
            kind = (
                "elements" if keyed.keys is None else f"groups of {', '.join(keyed.keys.columns)}"
            )
            note = f"{len(keyed.centers):,} {kind}, each with its own parameters"
        if groups := self.groups:
            keys = ", ".join(groups.keys.columns)
            note = f"{note} overall; {len(groups.keys):,} groups of {keys}, each with its own"
        if table := self.table:
            parts = [f"{prod(table.shape):,} positions"] if table.axis else []
            if table.keys is not None:
                parts.append(f"{len(table.keys):,} groups of {', '.join(table.keys.columns)}")
            note = f"{' in '.join(parts)}, each with its own parameters"
        return {
            "step": use.step.public_name,
            "column": self.column.name,
            "center": affine and affine.center,
            "scale": affine and affine.scale,
            **{name: self.tally and np.sum(getattr(self.tally, name)).item() for name in _COUNTS},
            "rank_error": None if use.rank_error is None else float(np.max(use.rank_error)),
            "note": "; ".join(filter(None, [use.reason, note])) or None,
        }

    def keyed_rows(self, affine: Affine, keyed: Keyed, schema: pl.Schema) -> pl.DataFrame:
        """Return a row of scaling parameters for each group or element."""
        table = self._rows(keyed.centers, keyed.scales, schema)
        if keyed.keys is None:
            return table.with_columns(element=pl.int_range(pl.len()))
        return self._with_keys(table, keyed.keys).with_columns(
            overall_center=pl.lit(affine.center, pl.Float64),
            overall_scale=pl.lit(affine.scale, pl.Float64),
        )

    def packed_rows(self, fit: Fit, schema: pl.Schema) -> pl.DataFrame:
        """Return a row for each column of the matrix that a packed fit stands for."""
        keyed, tally = self.affine and self.affine.keyed, tally_of(fit, self.use)
        columns = self.row() | {"column": names_in(fit), "rank_error": self.use.rank_error}
        columns |= {name: tally and getattr(tally, name) for name in _COUNTS}
        if keyed:
            columns |= {"center": keyed.centers, "scale": keyed.scales, "note": None}
        return pl.DataFrame(columns).cast(schema)

    def group_rows(self, groups: Groups, schema: pl.Schema) -> pl.DataFrame:
        """Return a row for each group, with its fill value or its bounds."""
        table = self._with_keys(self._rows(None, None, schema).hstack(groups.values), groups.keys)
        values = (
            pl.col(name).round_sig_figs(6) if dtype.is_float() else name
            for name, dtype in groups.values.schema.items()
        )
        own = pl.format("fills with {}" if "fill" in groups.values else "from {} up to {}", *values)
        return table.with_columns(
            note=pl.concat_str(own, "note", separator="; ", ignore_nulls=True)
        )

    def position_rows(self, table: ByPosition, fit: Fit, schema: pl.Schema) -> pl.DataFrame:
        """Return a row for each position, in each group if there are any."""
        keys, values = positions(table, fit.dimensions.get(self.column.name))
        own = slice(None if table.keys is None else -prod(table.shape))
        if table.kind != "scale":
            return self.group_rows(Groups(keys[own], values[own]), schema)
        centers, scales = values[own]
        rows = self._with_keys(self._rows(centers, scales, schema), keys[own])
        if table.keys is None:
            return rows
        overall = values[own.stop :][np.arange(len(rows)) % prod(table.shape)]
        return rows.hstack(overall.rename(lambda name: f"overall_{name}"))

    def _rows(self, centers: PerSlot, scales: PerSlot, schema: pl.Schema) -> pl.DataFrame:
        columns = {"center": centers, "scale": scales, "rank_error": self.use.rank_error}
        columns |= {name: self.tally and getattr(self.tally, name) for name in _COUNTS}
        texts = {"step": self.use.step.public_name, "column": self.column.name, "note": None}
        return pl.DataFrame(columns | texts).select(schema.names()).cast(schema)

    def _with_keys(self, table: pl.DataFrame, keys: pl.DataFrame) -> pl.DataFrame:
        is_small = pl.col("count") < self.use.step.options.get("min_group_size", 0)
        taken = {*table.columns, *_ADDED}
        if self.table and self.table.axis:
            is_small &= self.table.keys is not None
            taken.remove("element")
        keys = keys.rename(lambda name: f"by_{name}" if name in taken else name)
        return table.hstack(keys).with_columns(
            note=pl.when(is_small).then(pl.lit("a small group, so it has the overall parameters"))
        )


def positions(table: ByPosition, found: Dimensions | None) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the keys and the parameters of each position in each group. Overall ones are last."""
    values = pl.DataFrame(dict(zip(table.names, map(np.ravel, table.parameters), strict=True)))
    groups, element = np.divmod(np.arange(len(values)), prod(table.shape))
    keys = {}
    if table.keys is not None:
        keys = pl.concat([table.keys, table.keys.clear(1)])[groups].to_dict()
    if table.axis:
        keys["element"] = pl.Series(element)
        keys |= axis_labels(element, {a: table.shape[a - 1] for a in table.axis}, found, keys)
    return pl.DataFrame(keys), values


def axis_labels(
    element: Array, lengths: Mapping[int, int], found: Dimensions | None, taken: Container[str]
) -> dict[str, pl.Series]:
    """Return where each element lies along the kept axes, which are the keys of `lengths`.

    An axis has a column if it has a name or coordinates, or is one of several.
    """
    columns = {}
    indices = np.unravel_index(element, tuple(lengths.values()))
    for axis, index in zip(lengths, map(pl.Series, indices), strict=True):
        name, labels = (found.names[axis], found.coordinates[axis]) if found else (None, None)
        if name or labels is not None or len(lengths) > 1:
            name = name if name and name not in taken else f"axis_{axis}"
            columns[name] = index if labels is None else labels.gather(index)
    return columns


def treatments(fit: Fit) -> Iterator[Treatment]:
    """Yield the treatment of each input of each use, in the order of the steps."""
    affines = {
        (node.use, node.inputs[0].name): node.operation
        for node in reversed(fit.graph.nodes)
        if isinstance(node.operation, Affine)
    }
    groups = {
        node.use: node.operation.groups
        for node in fit.graph.nodes
        if isinstance(node.operation, Fill | Clamp)
    }
    tables = {
        node.use: table
        for node in fit.graph.nodes
        if isinstance(table := node.operation, ByPosition) and (table.axis or node.keys)
    }
    for use in fit.uses:
        for place, column in enumerate(use.inputs):
            affine = affines.get((use.key, column.name))
            yield Treatment(use, place, affine, groups.get(use.key), tables.get(use.key))


def params(fit: Fit) -> pl.DataFrame:
    """Return the table that `Scaler.params` gives."""
    are_whole = fit.weights is None or fit.weights.count_whole_rows
    schema = _SCHEMA if are_whole else pl.Schema(_SCHEMA | dict.fromkeys(_COUNTS, pl.Float64))
    if fit.is_packed:
        return pl.concat([x.packed_rows(fit, schema) for x in treatments(fit)], rechunk=True)
    tables: list[pl.DataFrame] = []
    rows: list[dict[str, Any]] = []
    for treatment in treatments(fit):
        use, affine = treatment.use, treatment.affine
        if use.details is not None:
            table = use.details.with_columns(step=pl.lit(use.step.public_name))
            table = table if treatment.is_first else table.clear()
        elif affine is not None and affine.keyed is not None:
            table = treatment.keyed_rows(affine, affine.keyed, schema)
        elif treatment.table and use.step.name == use.step.public_name:  # A variant has one row.
            table = treatment.position_rows(treatment.table, fit, schema)
        elif treatment.groups:
            table = treatment.group_rows(treatment.groups, schema)
        else:
            rows.append(treatment.row())
            continue
        tables += [pl.DataFrame(rows, schema), table]
        rows = []
    return pl.concat([*tables, pl.DataFrame(rows, schema)], how="diagonal_relaxed", rechunk=True)
