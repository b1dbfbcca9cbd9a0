"""The operations that turn categories into codes, indicators or numbers by way of a table.

`Fold`, `FoldMap` and `LeakCheck` keep a row's own target out of its features. Only the graphs for
training have them, but for a `FoldMap` whose folds go by a category alone.
"""

from dataclasses import dataclass, replace
from math import isfinite

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.columns import is_plain, label
from streamscale.base.keys import factorize, with_roundings
from streamscale.graph.rules import check, floats, hold


@dataclass(frozen=True, eq=False)
class Lookup:
    """A category's code, which is `start` plus its position in `categories`.

    A null in `categories` holds the place of `rare_code` or `missing_code`. The `rare` values
    share `rare_code`. A code of None gives null. If `strict`, an unknown value is an error, and
    so is a missing one if `missing_is_unknown`.
    """

    categories: pl.Series
    rare: pl.Series
    start: int = 0
    rare_code: int | None = None
    missing_code: int | None = None
    unknown_code: int | None = None
    missing_is_unknown: bool = False
    strict: bool = False

    def __post_init__(self) -> None:
        dtype = self.categories.dtype
        check(dtype == self.rare.dtype and is_plain(dtype), "categories of one plain type")
        check(self.rare.is_empty() or self.rare_code is not None, "a code for rare values")
        stop = self.start + len(self.categories)
        codes = (self.start, stop, self.rare_code, self.missing_code, self.unknown_code)
        check(all(abs(code or 0) < 2**31 for code in codes), "codes within 32 bits")

    @property
    def forgets_rare(self) -> bool:
        """Whether there were too many rare values to list, so that they now look unknown."""
        return self.rare_code is not None and self.rare.is_empty()

    @property
    def code_when_missing(self) -> int | None:
        return self.unknown_code if self.missing_is_unknown else self.missing_code

    def holds_places(self) -> bool:
        """Return whether each null in `categories` is at the rare or the missing code."""
        places = self.categories.is_null().arg_true().cast(pl.Int64) + self.start
        return len(places) <= 2 and set(places) <= {self.rare_code, self.missing_code}

    def essential(self) -> "Lookup":
        """Return the lookup without its rare values, if they get the unknown code anyway."""
        is_redundant = self.rare_code == self.unknown_code
        return replace(self, rare=self.rare.clear()) if is_redundant else self

    def listed(self) -> tuple[pl.Series, pl.Series]:
        """Return every known value, and their codes."""
        places = self.categories.is_not_null().arg_true().cast(pl.Int32)
        codes = (places + self.start).cast(pl.Int32)
        shared = pl.repeat(self.rare_code, len(self.rare), dtype=pl.Int32, eager=True)
        return pl.concat([self.categories.drop_nulls(), self.rare]), codes.append(shared)

    def table(self) -> tuple[pl.Series, pl.Series]:
        """Return the known values and their codes, with each float's rounding to float32."""
        known, codes = self.listed()
        if known.dtype != pl.Float64:
            return known, codes
        keys, origins = with_roundings(known.to_frame())
        return keys.to_series(), codes.gather(origins)

    def labels(self) -> list[str]:
        """Return the text for each position, for use in a column's name."""
        reserved = {self.rare_code: "infrequent", self.missing_code: "null"}
        return [
            reserved[code] if value is None else label(value, self.categories.dtype)
            for code, value in enumerate(self.categories, self.start)
        ]


@dataclass(frozen=True)
class Indicators:
    """A column of 0 or 1 for each code that has a name. With `multi_hot`, a row lists codes."""

    names: tuple[str | None, ...]
    multi_hot: bool = False

    def named(self) -> list[tuple[int, str]]:
        return [(code, name) for code, name in enumerate(self.names) if name is not None]


@dataclass(frozen=True, eq=False)
class Map:
    """A table from keys to numbers. A missing input matches a null key.

    Args:
        keys: A series of distinct keys, or a frame with a column for each input.
        values: A finite number for each key.
        default: The result for any other key. None gives null.

    >>> sizes = Map(pl.Series(["S", "M", "L"]), [1, 2, 3], default=0)
    """

    keys: pl.DataFrame
    values: Array
    default: float | None = None

    def __post_init__(self) -> None:
        default = None if self.default is None else float(self.default)
        table = self.keys.to_frame() if isinstance(self.keys, pl.Series) else self.keys
        check(table.width and all(map(is_plain, table.dtypes)), "keys of plain types")
        keys, slots = factorize(table)
        check(np.shape(self.values) == (len(table),) == (len(keys),), "one value for each key")
        # Operations that hold the very same frame share one index.
        keys = table if keys.equals(table) and keys.schema == table.schema else keys
        hold(self, keys=keys, values=slots.place(floats(self.values), 0), default=default)
        check(np.isfinite(self.values).all() and isfinite(default or 0), "finite parameters")


@dataclass(frozen=True)
class Fold:
    """A row's fold, which is one of `count` codes that a hash of the inputs gives.

    `precisions` gives the float type to which each input's numbers are rounded first.
    """

    count: int
    precisions: tuple[pl.DataType, ...] = ()

    def __post_init__(self) -> None:
        check(1 < self.count < 2**31, "several folds")


@dataclass(frozen=True, eq=False)
class FoldMap:
    """A table from a category and a fold, which are its two inputs, to a number.

    `values` has a row for each row of `keys`, and a column for each fold. A category that is not
    among the keys gives `default`.
    """

    keys: pl.DataFrame
    values: Array
    default: float

    def __post_init__(self) -> None:
        hold(self, values=floats(self.values), default=float(self.default))
        check(self.keys.width == 1 and is_plain(self.keys.dtypes[0]), "keys of one plain type")
        check(self.values.ndim == 2 and len(self.values) == len(self.keys), "a row for each key")
        check(np.isfinite(self.values).all() and np.isfinite(self.default), "finite parameters")


@dataclass(frozen=True, eq=False)
class LeakCheck:
    """A check that no row is encoded by its own target. It passes on its first input.

    Such a leak happens to fitted rows whose folds cannot be found again, because a hashed column
    has changed or is absent. The other inputs are the category, the target and, if known, the fold.

    The arrays describe the fitted targets, in multiples of `unit`. They have a row for each row of
    `keys`. Column `f` leaves fold `f` out, and the last column leaves nothing out. A target of
    classes counts as 1 if it is among `classes`, and otherwise as 0. It is never saved.
    """

    keys: pl.DataFrame
    counts: Array
    means: Array
    squares: Array
    unit: float
    classes: pl.Series | None
    hashed: tuple[str, ...]
    is_cumulative: bool = False  # Whether it judges all the batches of a job together.
