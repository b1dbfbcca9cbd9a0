"""Helpers for operations to validate their fields, which come from users' steps and saved files."""

from typing import Any, Literal, TypeAlias

import numpy as np

from streamscale.base.arrays import Array
from streamscale.errors import DataError, warn

# What becomes of text that cannot be read. With "warn" it is null too.
Invalid: TypeAlias = Literal["error", "warn", "null"]
INVALID: tuple[Invalid, ...] = ("error", "warn", "null")


class BrokenRuleError(ValueError):
    """An operation was given invalid fields. The message says what it needs."""


def check(condition: object, rule: str) -> None:
    if not condition:
        raise BrokenRuleError(f"an operation needs {rule}")


def reject(invalid: Invalid, fault: DataError, column: str, kind: str) -> None:
    """Raise, warn or do nothing for a text that cannot be read. A column has just one warning."""
    if invalid == "error":
        raise fault
    if invalid == "warn":
        warn(f"Column {column!r} is read as {kind}, but holds other text too, which became gaps.")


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
