"""The options of `fit` that a recipe brings with its steps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar, cast

from streamscale.errors import UsageError

Function = TypeVar("Function", bound=Callable[..., Any])

_EXECUTORS = {"threads", "scheduler"}


@dataclass(frozen=True)
class FitOptions:
    """A recipe's `[fit]` table.

    It is an item of the list of steps, so that `[*recipe, step]` cannot lose `exclude`.
    """

    values: Mapping[str, Any]


def parted(steps: Any) -> tuple[Any, dict[str, Any]]:
    """Return the steps proper, and the options that came among them."""
    items = steps if isinstance(steps, list | tuple) else ()
    if not (tables := [item.values for item in items if isinstance(item, FitOptions)]):
        return steps, {}
    options = {name: value for table in tables for name, value in table.items()}
    for name, value in options.items():
        if any(table.get(name, value) != value for table in tables):
            raise UsageError(f"Two recipes give {name} different values. Keep it in one of them.")
    return [item for item in items if not isinstance(item, FitOptions)] or None, options


def taking_recipes(fit: Function) -> Function:
    """Let a recipe's options stand in for the arguments that are not given, or are None."""

    @wraps(fit)
    def call(source: Any, steps: Any = None, **arguments: Any) -> Any:
        steps, options = parted(steps)
        given = {name: value for name, value in arguments.items() if value is not None}
        if given.keys() & _EXECUTORS:  # Either of these rules out the other.
            options = {name: options[name] for name in options.keys() - _EXECUTORS}
        return fit(source, steps, **(arguments | options | given))

    return cast(Function, call)
