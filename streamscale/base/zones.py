"""Time zones that a column loses on its way to Polars, which holds just one named zone for it.

A column's *hidden zone* is a fixed offset such as `+05:30`, or `SEVERAL`, or None if none is lost.
"""

import re
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import pyarrow as pa

from streamscale.base.dates import HOUR, MINUTE
from streamscale.errors import DataError

SEVERAL = "several"

_OFFSET = re.compile(r"([+-])(\d\d):?(\d\d)")
_UTC = re.compile(r"(Etc/)?(UTC|GMT)|Z|tzutc\(\)|(UTC)?[+-]00:?00")


def offset_of(zone: str | None) -> int | None:
    """In microseconds, if the zone is a fixed offset.

    >>> offset_of("-00:01"), offset_of("Europe/Berlin")
    (-60000000, None)
    """
    if not (match := _OFFSET.fullmatch(zone or "")):
        return None
    return int(f"{match[1]}1") * (int(match[2]) * HOUR + int(match[3]) * MINUTE)


def hidden_in_types(dtypes: Iterable[pa.DataType]) -> str | None:
    """Of a column that has these types in its files or batches."""
    plain = (dtype.value_type if pa.types.is_dictionary(dtype) else dtype for dtype in dtypes)
    zones = _distinct(dtype.tz for dtype in plain if pa.types.is_timestamp(dtype) and dtype.tz)
    if len(zones) > 1:
        return SEVERAL
    return next(filter(offset_of, zones), None)


def hidden_in_pandas(column: Any) -> str | None:
    """Arrow gives a column of Python datetimes the zone of the first."""
    from pandas.api.types import infer_dtype

    if column.dtype == object:
        if infer_dtype(column, skipna=True) != "datetime":
            return None
        column = column.dropna()
        if len(_distinct(map(str, map(attrgetter("tzinfo"), column.to_numpy())))) > 1:
            return SEVERAL
    return hidden_in_types([pa.array(column.iloc[:1], from_pandas=True).type])


def lost_zone(column: str, hidden: str, reader: str) -> DataError:
    held = "values in several time zones" if hidden == SEVERAL else f"the fixed offset {hidden}"
    return DataError(
        f"Column {column!r} has {held}, so {reader} would not see the times that its clocks show. "
        "Convert it to one named zone (pandas: pd.to_datetime(column, utc=True).dt.tz_convert"
        "('Asia/Kolkata')), or give Dates the values as text with their offsets (astype(str))."
    )


def _distinct(zones: Iterable[str]) -> set[str]:
    return {"UTC" if _UTC.fullmatch(zone) else zone for zone in set(zones)}
