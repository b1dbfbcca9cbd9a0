"""The steps that a sparse matrix can take."""

from collections.abc import Sequence

from streamscale.errors import UsageError
from streamscale.steps import Auto, Clip, Impute, Log, MaxAbs, Missing, Normalize, Step
from streamscale.steps.scale import Scaling


def may_keep_zeros(step: Step) -> bool:
    """Return whether zero may stay zero. For some steps, only their fitted parameters can tell."""
    if isinstance(step, Scaling):
        return step.method.center is None and not step.by
    is_known = isinstance(step, Normalize | Log | Clip | Impute | Missing)
    return step == Auto() or (is_known and not step.by_names)


def for_sparse(steps: Sequence[Step]) -> list[Step]:
    """Return the steps with `MaxAbs` in place of `Auto()`, or refuse one that would fill zeros."""
    for step in steps:
        if not may_keep_zeros(step):
            centres = isinstance(step, Scaling) and step.method.center
            fault = "centres the columns, which would fill" if centres else "cannot keep"
            raise UsageError(
                f"{step!r} {fault} the zeros of a sparse matrix. Use MaxAbs, "
                "Standard(center=False), Robust(center=False) or Normalize, or make it dense."
            )
    return [MaxAbs() if isinstance(step, Auto) else step for step in steps]


def on_packed(steps: Sequence[Step], column: str) -> list[Step] | None:
    """Return steps that do the same to one column of whole rows, or None if there are none."""
    packed = [step.bare() for step in steps]
    for step, twin in zip(steps, packed, strict=True):
        is_by_position = step.options.get("per_element") or step.options.get("axis") is not None
        if step.columns or is_by_position or not isinstance(step, Scaling | Normalize | Log):
            return None
        twin.columns = (column,)
        if isinstance(twin, Scaling):
            twin.per_element = True
    return packed
