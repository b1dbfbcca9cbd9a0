"""Helpers for operations to validate their fields, which come from users' steps and saved files."""

from typing import Any

import numpy as np

from streamscale.base.arrays import Array


class BrokenRuleError(ValueError):
    """An operation was given invalid fields. The message says what it needs."""


def check(condition: object, rule: str) -> None:
    if not condition:
        raise BrokenRuleError(f"an operation needs {rule}")


def hold(operation: object, **fields: Any) -> None:
    """Set fields of a frozen record while it is being made."""
    for name, value in fields.items():
        object.__setattr__(operation, name, value)


def floats(values: Any) -> Array:
    return np.asarray(values, np.float64)


def rises(values: Array) -> bool:
    """Return whether the values are a flat array of finite numbers that never decrease."""
    is_flat = values.ndim == 1
    return is_flat and bool(np.isfinite(values).all() and (values[1:] >= values[:-1]).all())
