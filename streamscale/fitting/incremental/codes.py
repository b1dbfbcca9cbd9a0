"""A new fit can keep an earlier scaler's codes, so that an embedding table outlives that scaler."""

from collections.abc import Sequence
from dataclasses import replace

from streamscale.errors import UsageError, listing, warn
from streamscale.fitting.fitted import Fit
from streamscale.fitting.plan.outline import Use
from streamscale.graph import Lookup, Operation
from streamscale.steps.protocol import Step, live


class KeptCodes:
    """The earlier scaler's encoders. They go by column, so the other steps may change."""

    def __init__(self, earlier: Fit) -> None:
        self._encoders = _encoders(earlier)
        # A folder or a CSV cell such as `10001` must be read as the kind that has the codes.
        self.hints = {name: x.dtype for name, x in earlier.taken.items() if name in self._encoders}

    def restored(self, use: Use) -> Use:
        """Return the use with the earlier encoder, if `Auto` chose to skip its column.

        `Auto` would otherwise give up on a column that happens to be constant in the new data.
        """
        earlier = self._encoders.get(use.inputs[0].name)
        if earlier is None or not use.is_skipped:
            return use
        return replace(use, step=live(earlier[0]), reason="encoded as before, to keep its codes")

    def built_before(self, use: Use) -> tuple[Operation, ...]:
        """Return the earlier encoder's operations, if this use has the same step."""
        found = [self._encoders[x.name] for x in use.inputs if x.name in self._encoders]
        return found[0][1] if found and found[0][0].name == use.step.name else ()

    def check(self, fit: Fit) -> None:
        """Refuse a fit that changed an earlier code, and warn of columns that lost theirs."""
        encoders = _encoders(fit)
        for name in self._encoders.keys() & encoders.keys():
            (old_step, old), (new_step, new) = self._encoders[name], encoders[name]
            if old_step.name != new_step.name or not _extends(new, old):
                raise UsageError(
                    f"The codes of {name!r} cannot be kept, because it had {old_step!r} and now "
                    f"has {new_step!r}. Give it the same step, or leave it out of the old scaler "
                    "with drop."
                )
        if lost := [name for name in self._encoders if name not in encoders]:
            warn(
                f"The old scaler has codes for {listing(lost)}, which this fit does not encode. "
                "To keep them, name the column in an Ordinal or a OneHot."
            )


def _encoders(fit: Fit) -> dict[str, tuple[Step, tuple[Operation, ...]]]:
    """Return, by column, the first step that gives it codes, and that step's operations."""
    return {
        column.name: (use.step, fit.operations[use.key])
        for use in reversed(fit.uses)
        if isinstance(next(iter(fit.operations[use.key]), None), Lookup)
        for column in use.inputs
    }


def _extends(new: Sequence[Operation], old: Sequence[Operation]) -> bool:
    ours, theirs = new[0], old[0]
    assert isinstance(ours, Lookup) and isinstance(theirs, Lookup)
    kept = ours.categories.head(len(theirs.categories))
    return ours.start == theirs.start and kept.equals(theirs.categories.cast(kept.dtype))
