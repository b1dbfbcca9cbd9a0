"""Text that the scaler reads as numbers or dates, and the share of it that cannot be read."""

from collections.abc import Sequence
from dataclasses import replace

from streamscale.base.columns import is_text
from streamscale.fitting.fitted import Fit
from streamscale.graph import DateParts, Node, ReadNumber
from streamscale.reports.drift.columns import Measure, change_of_share
from streamscale.stats.moments import Tally, TallyOf


def with_lenient_readers(fit: Fit) -> Fit:
    """Return the fit with a probe that gives a gap wherever a transform could not read the text.

    The probe may hold only a draft of the reader, which takes any unit.
    """
    built = {node.outputs: node.operation for node in fit.graph.nodes}

    def lenient(node: Node) -> Node:
        final = built.get(node.outputs)
        reader = final if isinstance(final, ReadNumber) else node.operation
        if isinstance(reader, ReadNumber | DateParts):
            return replace(node, operation=replace(reader, invalid="null"))
        return node

    return replace(fit, probe=replace(fit.probe, nodes=tuple(map(lenient, fit.probe.nodes))))


def tallies(fit: Fit) -> dict[str, list[TallyOf]]:
    """Return the fitted tally of each such column's text, and then those of what is read of it."""
    fitted = {s.columns[0]: s for s in fit.gathered if isinstance(s, TallyOf) and not s.is_keyed}
    found: dict[str, list[TallyOf]] = {}
    for node in fit.probe.nodes:
        text, read = node.inputs[0], [fitted[x] for x in node.outputs if x in fitted]
        is_reader = isinstance(node.operation, ReadNumber | DateParts) and is_text(text.dtype)
        if is_reader and read and text in fitted:
            found.setdefault(text.name, [fitted[text]]).append(read[0])
    return found


def unreadable(old: Sequence[Tally], new: Sequence[Tally]) -> Measure:
    """Compare the share of the rows whose text gives no value. Only a rise counts."""
    totals = [float(own[0].total) or 1 for own in (old, new)]
    before, now = (
        float(text.count - sum(tally.count for tally in read)) / total
        for (text, *read), total in zip((old, new), totals, strict=True)
    )
    what = "text that cannot be read"
    return replace(change_of_share("format", what, before, now, totals), size=now - before)
