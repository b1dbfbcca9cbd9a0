"""Checks that the arrays of new data have the axes by which parameters were fitted."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.shapes import Dimensions, shape_of
from streamscale.errors import DataError, listing
from streamscale.graph.graph import Graph, Node
from streamscale.graph.operations import ByPosition
from streamscale.graph.signatures import takes_flat


def by_position(nodes: Iterable[Node]) -> list[tuple[str, ByPosition]]:
    """Return each operation whose parameters go by position, with the name of its column."""
    found = ((node.inputs[0].name, ByPosition.of(node.operation)) for node in nodes if node.inputs)
    return [(name, table) for name, table in found if table and table.axis]


def check_axes(
    graph: Graph, schema: Mapping[str, pl.DataType], dimensions: Callable[[str], Dimensions | None]
) -> None:
    """Refuse a column if a kept axis has another length, name or coordinates than in the fit."""
    for name, table in by_position(graph.nodes):
        if name not in schema or takes_flat(graph, name, schema[name]):
            continue
        if shape := shape_of(schema[name]):
            table.check_shape(name, shape)
        fitted = (graph.dimensions or {}).get(name)
        if fitted and (found := dimensions(name)):
            for axis in table.axis:
                _check_axis(name, axis, fitted, found)
    for name, fitted in (graph.dimensions or {}).items():
        if name in schema and name in graph.inputs and (found := dimensions(name)):
            ours, theirs = fitted.names[1:], found.names[1:]
            # Pooled axes need their order too, or a matrix would have its features mixed up.
            if ours != theirs and None not in ours and set(ours) == set(theirs):
                raise DataError(
                    f"The dimensions of {name!r} are in another order than in the fit. Transpose "
                    f"them to {listing(map(str, fitted.names))}."
                )


def _check_axis(column: str, axis: int, fitted: Dimensions, found: Dimensions) -> None:
    name, other = fitted.names[axis], found.names[axis]
    if name and name != other and (other or name in found.names):
        raise DataError(
            f"Axis {axis} of {column!r} is {other!r}, but was {name!r} in the fit. Transpose or "
            f"rename its dimensions to {listing(map(str, fitted.names))}."
        )
    ours, theirs = fitted.coordinates[axis], found.coordinates[axis]
    if ours is None or theirs is None:
        return
    are_same = _are_same(ours, theirs)
    if not are_same.all():
        at = int(are_same.argmin())
        raise DataError(
            f"The coordinates of {name or axis!r} in {column!r} differ from the fit's: position "
            f"{at} is {theirs[at]!r}, but was {ours[at]!r}. Select them in the fitted order."
        )


def _are_same(ours: pl.Series, theirs: pl.Series) -> Array:
    if ours.dtype.is_numeric() and theirs.dtype.is_numeric():
        if ours.dtype.is_integer() and theirs.dtype.is_integer():
            return np.asarray(ours.to_numpy() == theirs.to_numpy())
        # A grid is often stored as float32 in one file and as float64 in another.
        is_narrow = pl.Float32 in (ours.dtype, theirs.dtype)
        one, two = (x.to_numpy().astype("f4" if is_narrow else "f8") for x in (ours, theirs))
        return np.asarray(np.isclose(one, two, 1e-6 if is_narrow else 1e-12, 0, equal_nan=True))
    return np.asarray(np.array(ours.to_list(), object) == np.array(theirs.to_list(), object))


def positions_in(fitted: pl.Series, found: pl.Series, subject: str) -> Array:
    """Return where each coordinate lies among the fitted ones, or refuse one that is not there."""
    if len(fitted) == len(found) and _are_same(fitted, found).all():
        return np.arange(len(fitted))
    if fitted.is_duplicated().any():
        raise DataError(f"The fit's coordinates of {subject} repeat, so give just those, in order.")
    if fitted.dtype.is_numeric() and found.dtype.is_numeric():
        order = fitted.arg_sort().to_numpy()
        ranked = fitted.to_numpy()[order].astype("f8")
        places = order[np.searchsorted((ranked[:-1] + ranked[1:]) / 2, found.to_numpy())]
    else:
        index = {label: place for place, label in enumerate(fitted)}
        places = np.array([index.get(label, 0) for label in found], int)
    if not (are_known := _are_same(fitted.gather(places), found)).all():
        raise DataError(
            f"The coordinate {found[int(are_known.argmin())]!r} of {subject} was not in the fit, "
            f"which had {listing(map(str, fitted))}."
        )
    return np.asarray(places)
