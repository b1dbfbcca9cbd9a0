"""A user's step as a saved file holds it. Its class is looked up only to fit again."""

from typing import Any

from streamscale.core.errors import UsageError
from streamscale.steps import registry
from streamscale.steps.base import Step


class StoredStep(Step):
    """`lost` names the options whose values a file cannot hold."""

    def __init__(self, kind: str, given: dict[str, Any], lost: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.kind, self.given, self.lost = kind, given, lost
        vars(self)["name"] = kind.partition(":")[0]

    @property
    def options(self) -> dict[str, Any]:
        return self.given

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(f'{k}={v!r}' for k, v in self.given.items())})"


def live(step: Step) -> Step:
    if not isinstance(step, StoredStep):
        return step
    problem = f"This scaler can transform, but not take in more data, as its step {step.kind!r}"
    if step.kind not in registry.CUSTOM:
        raise UsageError(f"{problem} is not defined here. Import or define its class first.")
    if step.lost:
        raise UsageError(
            f"{problem} had an option that cannot be saved: {step.lost[0]}. Fit again."
        )
    try:
        made: Step = registry.CUSTOM[step.kind](**step.given)
    except TypeError as error:
        raise UsageError(f"{problem} no longer takes its saved options: {error}.") from error
    return made
