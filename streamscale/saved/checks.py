"""Checks that a decoded fit holds together, so that a damaged file fails on load and not later."""

import math
from typing import Any

import numpy as np
import polars as pl

from streamscale import graph as op
from streamscale.base.columns import element_type, holds_numbers, is_plain, is_sequence
from streamscale.fitting.fitted import Fit, FittedUse
from streamscale.graph.axes import by_position
from streamscale.graph.signatures import conversions, group_keys, result_types, takes
from streamscale.graph.time import OfPast
from streamscale.stats import ByKey
from streamscale.stats.amounts import NumberForms
from streamscale.stats.comoments import Comoments
from streamscale.stats.custom import CustomOf
from streamscale.stats.elements import ElementSums, ElementSumsOf
from streamscale.stats.moments import Extrema, Moments, Tally, TallyOf
from streamscale.stats.periods import Periods, PeriodsOf
from streamscale.stats.statistic import Statistic, bare
from streamscale.stats.summaries import HIGH, Summaries, SummariesOf
from streamscale.stats.tdigest import DigestOf, TDigest
from streamscale.stats.vocabulary import Vocabulary, VocabularyOf


def check_consistent(fit: Fit) -> None:
    known, graph = set(fit.schema), fit.graph
    _check(len(known) == len(fit.schema) and fit.rows > 0 and fit.passes > 0, "its counts")
    changed = {name for name, place in graph.places.items() if place}
    _check(changed <= graph.inputs.keys() <= known and not graph.reorders, "its columns")
    made = _check_graph(graph)
    served = (node.operation for node in graph.nodes if not isinstance(node.operation, op.FoldMap))
    _check(not any(isinstance(operation, op.ForTraining) for operation in served), "its folds")
    _check(_have_every_fold(graph.nodes), "its folds")
    for variant in {graph, graph.given(known)}:
        if variant.held_out:
            _check_graph(variant.for_training())
            _check(_have_every_fold(variant.held_out), "its folds")
    _check(graph.time in (None, *known), "its times")
    for name, place in graph.places.items():
        _check(all(_is_among(x, made) or x == op.Column(name) for x in place), "its outputs")
    for name, table in by_position(graph.nodes):
        if found := fit.dimensions.get(name):
            sizes = [x if x is None else len(x) for x in found.coordinates[1:]]
            _check(len(found.names) - 1 == len(sizes) == len(table.shape), "its axes")
            _check(all(sizes[a - 1] in (None, table.shape[a - 1]) for a in table.axis), "its axes")
    _check(len({use.key for use in fit.uses}) == len(fit.uses), "its steps")
    for use in fit.uses:
        _check(_is_complete(use, fit, made), f"the parts of step {use.key!r}")
        _check(all(x.name in known for x in use.inputs if x.is_raw), "its steps")
    probed = _check_graph(fit.probe)
    for statistic, answer in fit.gathered.items():
        _check(all(x.is_raw or _is_among(x, probed) for x in statistic.reads), "its statistics")
        tally = bare(fit.gathered.get(TallyOf(*statistic.scope)))
        _check(_answers(statistic, answer, tally), "its statistics")


def _check(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} do not fit together")


def _have_every_fold(nodes: tuple[op.Node, ...]) -> bool:
    counts = {
        n.outputs: n.operation.count
        for n in nodes
        if isinstance(n.operation, op.Fold | op.Blocks | op.HashCode)
    }
    for node in nodes:  # A fold that is a category's hash puts the gaps in fold 0.
        if isinstance(fill := node.operation, op.Fill) and node.inputs in counts:
            counts |= {node.outputs: counts[node.inputs]} if set(fill.fills()) == {0} else {}
    return all(
        node.operation.values.shape[1] == counts.get(node.inputs[1:])
        for node in nodes
        if isinstance(node.operation, op.FoldMap)
    )


def _is_among(column: op.Column, made: dict[op.Column, op.Column]) -> bool:
    found = made.get(column)
    return found is column or (found is not None and found.dtype == column.dtype)


def _check_graph(graph: op.Graph) -> dict[op.Column, op.Column]:
    """Check a graph, and return the columns that it makes."""
    made: dict[op.Column, op.Column] = {}
    given = {column: column for column in graph.inputs.values()}
    for node in graph.nodes:
        operation, dtypes = node.operation, [column.dtype for column in node.inputs]
        table = group_keys(operation)
        keys = [] if table is None else [op.Column(*key) for key in table.schema.items()]
        if isinstance(operation, OfPast):
            ticks = [n.outputs for n in graph.nodes if isinstance(n.operation, op.Ticks)]
            _check(ticks == [node.keys[:1]], "its times")
            keys = list(node.keys)
        _check(
            all(
                _is_among(x, given if x.is_raw else made) or (x.is_raw and x.dtype == pl.Null)
                for x in node.inputs
            )
            and takes(operation, dtypes)
            and [column.dtype for column in node.outputs] == result_types(operation, dtypes)
            and [key.name for key in node.keys] == [key.name for key in keys]
            and all(
                key.dtype == own.dtype if key.is_raw else _is_among(key, made)
                for key, own in zip(node.keys, keys, strict=True)
            )
            and not any(column.is_raw or column in made for column in node.outputs)
            and len(set(node.outputs)) == len(node.outputs)
            and (not isinstance(operation, op.Lookup) or operation.holds_places()),
            f"the operations of the {node.step} step",
        )
        made |= {column: column for column in node.outputs}
    conversions(graph, {name: column.dtype for name, column in graph.inputs.items()})
    return made


def _is_complete(use: FittedUse, fit: Fit, made: dict[op.Column, op.Column]) -> bool:
    operations = fit.operations[use.key]
    keyed = [o.keyed for o in operations if isinstance(o, op.Affine) and o.keyed]
    tables = [keys for keys in map(group_keys, operations) if keys is not None]
    shapes = {(), *(table.centers.shape for table in keyed), *((len(keys),) for keys in tables)}
    for table in (o for o in operations if isinstance(o, op.ByPosition)):
        shapes.add((math.prod(table.shape) * (1 if table.keys is None else len(table.keys)),))
    return (
        len(use.tallies) == len(use.inputs) > 0
        and all(x.is_raw or _is_among(x, made) for x in use.inputs + use.outputs)
        and np.shape(use.rank_error) in shapes
        and all(t is None or any(_is_tally(t, shape) for shape in shapes) for t in use.tallies)
        and (use.details is None or "column" in use.details.columns)
    )


def _is_tally(tally: Tally, shape: tuple[int, ...]) -> bool:
    return all(_are_counts(counts, shape) for counts in vars(tally).values())


def _are_counts(counts: Any, shape: tuple[int, ...]) -> bool:
    """Return whether they are finite and not negative. Sums of weights may be fractions."""
    if not _has_shape(counts, shape):
        return False
    ends = (counts.min(initial=0), counts.max(initial=0)) if shape else (counts, counts)
    return bool(ends[0] >= 0 and ends[1] < np.inf)


def _has_shape(numbers: Any, shape: tuple[int, ...]) -> bool:
    return numbers is not None and numbers.shape == shape


def _answers(statistic: Statistic, answer: Any, tally: Any) -> bool:
    value, columns = bare(answer), statistic.columns
    if not (columns and isinstance(value, statistic.accumulator)):
        return False
    if isinstance(statistic, CustomOf):
        return not statistic.is_keyed and value is answer
    if isinstance(value, Periods) and isinstance(statistic, PeriodsOf):
        names = [] if value.keys is None else value.keys.columns
        is_alike = isinstance(value.value, statistic.each.accumulator)
        return is_alike and names == [key.name for key in statistic.by] and value.is_intact
    if isinstance(value, Summaries) and isinstance(statistic, SummariesOf):
        return value.is_intact and (len(value.table) > HIGH + 1) == (statistic.kind == "category")
    if isinstance(value, ElementSums) and isinstance(statistic, ElementSumsOf):
        return value.is_intact(statistic.folds)
    if isinstance(value, NumberForms):
        return not statistic.is_keyed and value.units.keys() == value.examples.keys()
    if isinstance(value, Comoments):
        width = len(value.origin) if is_sequence(columns[0].dtype) else len(columns)
        shapes = [value.origin.shape, value.offset.shape, value.products.shape]
        return value.count >= 0 and shapes == [(width,), (width,), (width, width)]
    shape = (len(answer.keys),) if isinstance(answer, ByKey) else ()
    names = ["element"] if statistic.per_element else [key.name for key in statistic.by]
    names += ["element"] if statistic.axis else []
    dtype = columns[0].dtype
    is_keyed_alike = names == (answer.keys.columns if isinstance(answer, ByKey) else [])
    is_tallied = isinstance(tally, Tally) and _is_tally(tally, shape)
    may_lack_tally = tally is None and statistic.by and isinstance(value, Moments)  # Of a target.
    if not (is_keyed_alike and (is_tallied or may_lack_tally)):
        return False
    if len(columns) > 1 or (statistic.per_element and not is_sequence(dtype)):
        return False
    if isinstance(value, Vocabulary) and isinstance(statistic, VocabularyOf):
        sizes = (value.missing, value.error, (value.capacity or 1) - 1, statistic.capacity - 1)
        return min(sizes) >= 0 and is_plain(value.counts["value"].dtype)
    if isinstance(value, TDigest) and isinstance(statistic, DigestOf):
        is_alike = value.slotted == bool(shape) and min(value.limit, statistic.limit) >= 4
        rounding = 0 if value.centroids.are_whole else 1e-9
        return (
            is_alike
            and _is_digest(value)
            and np.shape(count := value.count) == shape
            and bool((abs(count - tally.count) <= rounding * tally.count).all())
        )
    if isinstance(value, Moments | Extrema):
        is_counted = isinstance(value, Extrema) or _are_counts(value.count, shape)
        has_shape = all(_has_shape(numbers, shape) for numbers in vars(value).values())
        return is_counted and has_shape and holds_numbers(element_type(dtype))
    return True


def _is_digest(digest: TDigest) -> bool:
    centroids = digest.centroids
    arrays = (centroids.means, centroids.weights, centroids.lows, centroids.highs)
    offsets = centroids.offsets
    return bool(
        {array.shape for array in arrays} == {(offsets[-1],)}
        and _are_counts(centroids.weights, centroids.means.shape)
        and _are_counts(np.diff(offsets), (centroids.slots,))
        and offsets.dtype == np.int64
        and offsets[0] == 0
        and 0 <= digest.lightest <= 1
    )
