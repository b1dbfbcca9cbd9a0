"""Records compared by their logical values, which no library's version can change."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from hashlib import sha256
from itertools import zip_longest

import numpy as np
import polars as pl

from streamscale.base.arrays import Array

_TOLERANCE = 1e-9
_ATOMS = {str, int, float, bool, type(None)}


def content_hash(value: object, *, is_strict: bool = False) -> str:
    """A short name for a value's content. A strict one heeds what equality overlooks."""
    digest = sha256()
    for leaf in _leaves(value, is_strict):
        content = leaf.tobytes() if isinstance(leaf, np.ndarray) else repr(leaf).encode()
        digest.update(b"%d:" % len(content))
        digest.update(content)
    return digest.hexdigest()[:32]


def are_close(one: object, other: object) -> bool:
    """Equal, but for the rounding that another processor may bring."""
    return all(
        _is_close(*pair) for pair in zip_longest(_leaves(one), _leaves(other), fillvalue=...)
    )


def _is_close(one: object, other: object) -> bool:
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray) and one.shape == other.shape:
        size = np.max(abs(one), where=np.isfinite(one), initial=0)
        return np.allclose(one, other, 0, _TOLERANCE * size, equal_nan=True)
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        return False
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=_TOLERANCE)
    return one == other


def _leaves(value: object, is_strict: bool = False) -> Iterator[Array | object]:
    match value:
        case _ if type(value) in _ATOMS:  # Most are, and the other cases take long to rule out.
            yield value
        case np.generic():
            yield value.item()
        case np.ndarray():
            yield from (value.shape, value.astype("<f8"))
        case pl.Series():
            yield from _of_series(value.alias("value"))
        case pl.DataFrame():
            yield from _leaves({column.name: column for column in value})
        case pl.DataType():
            yield repr(value) if is_strict else type(value).__name__
        case Mapping():
            yield from _leaves(list(value.items()), is_strict)
        case list() | tuple():
            yield len(value)
            for item in value:
                yield from _leaves(item, is_strict)
        case _ if is_dataclass(value):
            # Hashes are stored, so a class that is renamed keeps its old name as `stored_name`.
            yield vars(type(value)).get("stored_name", type(value).__name__)
            for field in fields(value):
                # Leaving out defaults lets a record gain a field, and keep its digest.
                held = getattr(value, field.name)
                is_default = type(held) is type(field.default) and held == field.default
                if (field.compare or is_strict) and not is_default:
                    yield field.name
                    yield from _leaves(held, is_strict)
        case _:
            yield value


def _of_series(values: pl.Series) -> Iterator[Array | object]:
    is_whole = values.dtype.is_integer() and (values.cast(pl.Float64).abs() < 2**53).all()
    if values.dtype.is_float() or is_whole:
        yield from _leaves((values.cast(pl.Float64).to_numpy(), values.is_null().to_numpy()))
        return
    if values.dtype == pl.Binary:
        texts = values.bin.encode("hex")
    else:
        texts = (values.to_physical() if values.dtype.is_temporal() else values).cast(pl.String)
    yield from _leaves(texts.str.len_bytes().cast(pl.Int64).fill_null(-1).to_numpy())
    yield texts.str.join("").item()
