"""Categories and group keys: how the distinct ones are numbered, and found in a fixed table.

A *slot* is the number of a group.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import count, repeat
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
import polars as pl

from streamscale.base.arrays import Array
from streamscale.base.arrow import contiguous
from streamscale.base.columns import as_keys, common_key_type, frame_of, is_text, key_type, unnamed
from streamscale.base.loops import rank_codes
from streamscale.base.texts import TextTable, number_texts, order_texts

Value = TypeVar("Value")

# One number or, where values belong to slots, an array with one for each slot.
PerSlot: TypeAlias = Any

_MANY_KEYS = 100_000
_DENSE = 8  # Whole numbers are dense if their range is at most so many times their count.
_INLINE_BYTES = 12  # Polars holds a longer text in a buffer that many rows share.

_FEW_ROWS, _FEW_KEYS = 1024, 100_000
_FEW_BESIDE_C = 256, 10_000  # The same two limits for a `TextTable`, which is quicker to search.


def with_roundings(keys: pl.DataFrame) -> tuple[pl.DataFrame, Array]:
    """Return distinct keys and then their float32 roundings, with the key of each row.

    A rounding that two keys share stands for the nearer.
    """
    table, origins = frame_of(map(str, range(keys.width)), keys), np.arange(len(keys))
    for name in [name for name, dtype in table.schema.items() if dtype == pl.Float64]:
        rounded = _rounding(table[name])
        rows = (rounded - table[name]).abs().arg_sort(nulls_last=True).head(rounded.count())
        table = pl.concat([table, table.with_columns(rounded.alias(name))[rows]])
        is_new = table.select(pl.struct(pl.all()).is_first_distinct()).to_series()
        table, origins = table.filter(is_new), np.append(origins, origins[rows])[is_new.to_numpy()]
    return frame_of(keys.columns, table), origins


def unrounded(values: pl.Series) -> pl.Series:
    """Replace each value that is the float32 rounding of another with that other."""
    if values.dtype != pl.Float64:
        return values
    known = unnamed(values).drop_nulls().unique().sort()
    pairs = pl.DataFrame({"old": _rounding(known), "new": known}).drop_nulls()
    pairs = pairs.unique("old", keep="first", maintain_order=True)
    return unnamed(values).replace(pairs["old"], pairs["new"]).alias(values.name)


class unlocked_property(Generic[Value]):  # noqa: N801
    """A `cached_property` for objects that no two threads share.

    In Python 3.11 all instances of a class share that one's lock, so threads would take turns.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value


@dataclass(frozen=True)
class Slots:
    """The `index` of each value's slot, among `size` slots."""

    index: Array
    size: int

    @unlocked_property
    def sizes(self) -> Array:
        return np.bincount(self.index, minlength=self.size)

    def count(self, chosen: Array) -> Array:
        return np.bincount(self.index[chosen], minlength=self.size)

    def total(self, values: Array) -> Array:
        return np.bincount(self.index, values, self.size)

    def place(self, statistic: Array, empty: float) -> Array:
        """Move each number to the slot that `index` names, and set the other slots to `empty`."""
        placed = np.full((self.size, *statistic.shape[1:]), empty, statistic.dtype)
        placed[self.index] = statistic
        return placed


def factorize(keys: pl.DataFrame) -> tuple[pl.DataFrame, Slots]:
    """Return the distinct keys, and the slot of each row."""
    first, *others = keys.get_columns()
    # Ranking a pair drops the codes that no row has, so only a lone column needs its own ranks.
    distinct, index = (others and dense_codes(first)) or _ranks(first)
    found = [distinct]
    for column in others:
        distinct, minor = dense_codes(column) or _ranks(column)
        width, index = len(distinct), index.astype(np.int64, copy=False)
        if (size := len(found[0]) * width) <= _DENSE * len(keys):
            pairs, index = rank_codes(minor, index, width, size)
        else:
            paired, index = _ranks(pl.Series(index * width + minor))
            pairs = paired.to_numpy()
        major, last = map(pl.Series, np.divmod(pairs, width))
        found = [*(earlier[major] for earlier in found), distinct[last]]
    return frame_of(keys.columns, found), Slots(index, len(found[0]))


def dense_codes(column: pl.Series, *, spread: int = 1) -> tuple[pl.Series, Array] | None:
    """Return a range of whole numbers, with any null first, and each value's place in it.

    Returns None unless the column holds whole numbers that span at most `spread` for each row. Such
    values need no hashing: they index a table.
    """
    if column.null_count() == len(column) or key_type(column.dtype) != pl.Int64:
        return None
    low, high = map(int, (column.min(), column.max()))  # type: ignore[arg-type]
    if high - low >= spread * len(column) or low == -(2**63):
        return None
    first = low - column.has_nulls()  # Null takes the number before the least.
    whole = unnamed(column).cast(pl.Int64).fill_null(first) if first < low else column
    codes = contiguous(whole, np.int32 if whole.dtype == pl.Int32 and not first else np.int64)
    span = pl.Series(np.arange(high - first + 1) + first)
    return span.scatter(0, None) if first < low else span, codes - first if first else codes


def words_of(texts: pl.Series, *, in_order: bool = False) -> tuple[pl.Series, Array]:
    """Return the distinct texts, with any null first, and each row's place among them.

    Work that is done for each word, and not for each row, starts here.
    """
    texts = unnamed(texts).cast(pl.String)
    (firsts, places), nulls = number_texts(texts), int(texts.has_nulls())
    words = texts[pl.Series(firsts)]
    if in_order:
        order, ranks = order_texts(words), np.zeros(len(words) + 1, np.int64)
        ranks[order] = np.arange(nulls, len(words) + nulls)  # Null, at -1, gets the last: 0.
        words, places = words[pl.Series(order)], ranks.take(places, out=places, mode="wrap")
    elif nulls:
        places += 1
    if words.str.len_bytes().to_numpy().max(initial=0) > _INLINE_BYTES:
        words = words + ""  # A copy lets go of the other rows' text.
    return words.clear(1).append(words) if nulls else words, places


def unite(tables: Sequence[pl.DataFrame]) -> tuple[pl.DataFrame, list[Slots]]:
    """Return all the keys of several tables, and where each table's slots go."""
    types = [
        reduce(common_key_type, found) for found in zip(*(t.dtypes for t in tables), strict=True)
    ]
    alike = (frame_of(table.columns, map(pl.Series.cast, table, types)) for table in tables)
    stacked = reduce(pl.DataFrame.vstack, alike)
    is_widened = [pl.Float32 in found for found in zip(*(t.dtypes for t in tables), strict=True)]
    columns = (unrounded(x) if was else x for x, was in zip(stacked, is_widened, strict=True))
    keys, slots = factorize(frame_of(stacked.columns, columns))
    ends = np.cumsum([len(table) for table in tables])
    return keys, [Slots(index, slots.size) for index in np.split(slots.index, ends[:-1])]


class KeyIndex:
    """A hash table that gives a value's position among distinct `keys`, or -1.

    Null finds a null key. Polars' own lookups will not do: `replace_strict` and a cast to `Enum`
    both rebuild their tables for each batch, which takes seconds at five million keys.
    """

    def __init__(self, keys: pl.Series) -> None:
        self.keys, self.dtype = unnamed(keys).rechunk(), keys.dtype
        self._null = self.keys.index_of(None) if keys.has_nulls() else None
        made = TextTable.of(self.keys, distinct=len(keys)) if keys.dtype == pl.String else None
        self._table = made[0] if made else _HashTable(self.keys)

    def __reduce__(self) -> tuple[type["KeyIndex"], tuple[pl.Series]]:
        """Pickle only the keys, since Polars does not promise the same hashes elsewhere."""
        return KeyIndex, (self.keys,)

    @cached_property
    def _dictionary(self) -> dict[object, int]:
        return {key: place for place, key in enumerate(self.keys.to_list())}

    def find(self, values: pl.Series) -> Array:
        if values.is_empty():  # As when only the types of the outputs are wanted.
            return np.empty(0, np.int64)
        dtype = values.dtype
        is_like_python = is_text(dtype) or (dtype.is_integer() and self.dtype.is_integer())
        rows, keys = _FEW_BESIDE_C if isinstance(self._table, TextTable) else (_FEW_ROWS, _FEW_KEYS)
        if is_like_python and len(values) <= rows and len(self.keys) <= keys:
            # A call to Polars costs as much as hundreds of looks here. On 64 rows this saves 91%.
            looks = map(self._dictionary.get, values.to_list(), repeat(-1))
            return np.fromiter(looks, np.int64, len(values))
        if isinstance(dtype, pl.Categorical | pl.Enum):  # One look for each level saves 78%.
            codes = unnamed(values).to_physical()
            level_of: Array = codes.cast(pl.Int64).fill_null(-1).to_numpy()
            if (levels := int(level_of.max()) + 1) < len(values) // 2:
                words = pl.Series(np.arange(levels)).cast(codes.dtype).cat.to(dtype)
                return self.find(words.cast(pl.String).extend_constant(None, 1)).take(level_of)
        values = as_keys(values, dtype)
        if dtype == pl.Null or self.keys.null_count() == len(self.keys):
            found = np.full(len(values), -1)
        else:
            found = self._table.find(self._conform(values))
            if isinstance(self._table, TextTable) and self._null is not None:
                found += found >= self._null  # The table gave null no number.
        if self._null is not None and values.has_nulls():
            found[values.is_null().to_numpy()] = self._null
        return found

    def _conform(self, values: pl.Series) -> pl.Series:
        """Return values in the keys' type, with null where that would change them, as 1.5 to 1."""
        if values.dtype == self.dtype or is_text(values.dtype):
            return values
        if isinstance(self.dtype, pl.Datetime) and self.dtype.time_zone:
            values = values.dt.convert_time_zone(self.dtype.time_zone)
        cast = values.cast(self.dtype, strict=False)
        if self.dtype.is_float():
            return as_keys(cast, self.dtype)
        is_whole = cast.cast(key_type(values.dtype), strict=False) == values
        return pl.select(pl.when(is_whole).then(cast)).to_series()


class _HashTable:
    """The table of a `KeyIndex` for keys of any type. It searches with Polars' hashes and NumPy."""

    def __init__(self, keys: pl.Series) -> None:
        self.keys = keys
        for seed in count():  # Two equal hashes among ten million keys: one chance in 400,000.
            hashes = self.keys.hash(seed).to_numpy()
            if np.diff(np.sort(hashes)).all():
                break
        self._seed, self._hashes = seed, hashes
        # A hash's top bits choose a bucket, whose keys are chained in their own order. So the
        # categories are found at the first try, before the rare values that follow them.
        bits = len(keys).bit_length() + (2 if len(keys) <= _FEW_KEYS else 1)
        self._shift = np.uint64(64 - bits)
        pairs = np.sort(self._buckets(hashes) << 32 | np.arange(len(keys)))
        buckets, places = pairs >> 32, pairs.astype(np.uint32)
        is_first = np.diff(buckets, prepend=-1) > 0
        self._first = np.zeros(1 << bits, np.uint32)
        self._first[buckets[is_first]] = places[is_first]
        self._next = np.zeros(len(keys), np.uint32)  # Key 0 follows no other, so 0 ends a chain.
        self._next[places[:-1]] = places[1:] * ~is_first[1:]

    def _buckets(self, hashes: Array) -> Array:
        return (hashes >> self._shift).view(np.int64)

    def find(self, values: pl.Series) -> Array:
        hashes = values.hash(self._seed).to_numpy()
        found = self._first.take(self._buckets(hashes)).astype(np.int64)
        wrong = np.flatnonzero(self._hashes.take(found) != hashes)
        while len(wrong):
            found[wrong] = tried = self._next.take(found[wrong])
            wrong = wrong[(tried > 0) & (self._hashes.take(tried) != hashes[wrong])]
        # Unlike `gather`, indexing starts no query.
        is_same = self.keys[pl.Series(found.astype(np.uint32))] == values
        is_same = is_same.fill_null(False) if is_same.has_nulls() else is_same
        found[~is_same.to_numpy()] = -1
        return found


class RowIndex:
    """An index that gives a row's position among the distinct rows of `keys`, or -1."""

    def __init__(self, keys: pl.DataFrame) -> None:
        self._levels: list[tuple[KeyIndex, int, KeyIndex | None]] = []
        keys, origins = with_roundings(keys)
        self._origins = np.append(origins, -1) if pl.Float64 in keys.dtypes else None
        known = None
        for column in map(unnamed, keys):
            distinct = column.unique(maintain_order=True)
            index, pairs = KeyIndex(distinct), None
            found = index.find(column)
            if known is not None:  # Pairs are numbered again, so that codes never outgrow 64 bits.
                paired = _paired(known, found, len(distinct))
                pairs = KeyIndex(paired.unique(maintain_order=True))
                found = pairs.find(paired)
            known = found
            self._levels.append((index, len(distinct), pairs))

    def find(self, columns: list[pl.Series]) -> Array:
        known = np.empty(0, np.int64)
        for column, (index, width, pairs) in zip(columns, self._levels, strict=True):
            found = index.find(column)
            known = found if pairs is None else pairs.find(_paired(known, found, width))
        return known if self._origins is None else self._origins.take(known)


def _rounding(values: pl.Series) -> pl.Series:
    """Return each value's float32 rounding, or null if that is the value itself.

    It is null too if it is a whole number, which could be another id.
    """
    rounded = values.cast(pl.Float32).cast(pl.Float64)
    return pl.select(
        pl.when((rounded != values) & (rounded != rounded.floor())).then(rounded)
    ).to_series()


def _ranks(column: pl.Series) -> tuple[pl.Series, Array]:
    """Return the distinct values in order, and each value's place among them."""
    if dense := dense_codes(column, spread=_DENSE):
        span, codes = dense
        used, places = rank_codes(codes, None, 0, len(span))
        return span[pl.Series(used)], places
    column = as_keys(column, column.dtype)
    if column.null_count() == len(column):
        return pl.Series(dtype=pl.Null).clear(min(len(column), 1)), np.zeros(len(column), np.int64)
    if column.dtype == pl.String:
        return words_of(column, in_order=True)
    distinct = column.unique()
    if len(distinct) > max(len(column) // 2, _MANY_KEYS):
        del distinct
        return _ranks_by_sorting(column)
    distinct = distinct.sort()
    if len(distinct) > _MANY_KEYS // 10 and column.dtype == pl.Int64:
        return distinct, KeyIndex(distinct).find(column)  # It is quicker than Polars' lookup.
    present = distinct.drop_nulls()
    found = column.replace_strict(present, pl.int_range(len(present), eager=True))
    return distinct, found.cast(pl.Int64).fill_null(-1).to_numpy() + distinct.null_count()


def _ranks_by_sorting(column: pl.Series) -> tuple[pl.Series, Array]:
    """Do as `_ranks`. Where few values repeat, this takes a third of the time and memory."""
    order = column.arg_sort()
    ordered = column.gather(order)
    is_new = np.append(True, ordered[1:].ne_missing(ordered[:-1]).to_numpy())
    places = np.empty(len(column), np.int64)
    places[order.to_numpy()] = np.cumsum(is_new) - 1
    return ordered.filter(pl.Series(is_new)), places


def _paired(major: Array, minor: Array, width: int) -> pl.Series:
    """Return one number for two positions. If either is -1, it matches no pair of real ones."""
    return pl.Series(major * (width + 1) + minor + 1)
