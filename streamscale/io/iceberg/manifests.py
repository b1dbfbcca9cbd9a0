"""What an Iceberg table's manifests say of the values in its files: partitions and bounds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from pyiceberg import transforms, types
from pyiceberg.conversions import from_bytes
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFile
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.types import IcebergType, NestedField

from streamscale.io.tables.ranges import Ranges

_INTEGERS = (types.IntegerType, types.LongType)
_FLOATS = (types.FloatType, types.DoubleType)
_TICKS: dict[type, str] = {
    types.DateType: "D",
    types.TimestampType: "us",
    types.TimestamptzType: "us",
}
_KEYS = (*_INTEGERS, *_TICKS, types.StringType, types.BooleanType, types.DecimalType)
_PERIODS: dict[type, str] = {
    transforms.YearTransform: "Y",
    transforms.MonthTransform: "M",
    transforms.DayTransform: "D",
    transforms.HourTransform: "h",
}


class Manifests:
    def __init__(
        self, files: Sequence[DataFile], schema: Schema, specs: Mapping[int, PartitionSpec]
    ) -> None:
        self._files, self._specs = files, specs
        self._fields = {field.name: field for field in schema.fields}

    def fills(self, file: DataFile) -> dict[int, object]:
        """By field id, the partition values that stand in for columns which the file lacks."""
        return {id: value for id, value in self._identities(file).items() if value is not None}

    def keys(self) -> pl.DataFrame:
        """The columns by which every file is partitioned, whatever its spec."""
        identities = list(map(self._identities, self._files))
        first = identities[0] if identities else {}
        by_id = {field.field_id: field for field in self._fields.values()}
        columns: dict[str, Any] = {}
        for field in (by_id[id] for id in first if id in by_id):
            pairs = zip(self._files, identities, strict=True)
            is_key = all(_is_constant(file, field.field_id, own) for file, own in pairs)
            if is_key and isinstance(field.field_type, _KEYS):
                columns[field.name] = _series([own[field.field_id] for own in identities], field)
        return pl.DataFrame(columns)

    def ranges(self, name: str) -> Ranges | None:
        field = self._fields.get(name)
        if field is None or not isinstance(field.field_type, _KEYS + _FLOATS):
            return None
        lowers, uppers = [], []
        for file in self._files:
            known = [_recorded(file, field)]
            known += [_spanned(*pair, field.field_type) for pair in self._partitions(file, field)]
            lowers.append(max((low for low, _ in known if low is not None), default=None))
            uppers.append(min((high for _, high in known if high is not None), default=None))
        may_hold = partial(self._may_hold, field)
        return Ranges(_series(lowers, field), _series(uppers, field), may_hold)

    def _may_hold(self, field: NestedField, value: Any) -> pl.Series:
        """Buckets say nothing of a range, but any one value belongs to just one of them."""
        if isinstance(value, int) and value.bit_length() > 63:
            return pl.Series([True])
        return pl.Series(
            all(
                transform.transform(field.field_type)(value) == partition
                for transform, partition in self._partitions(file, field)
                if isinstance(transform, transforms.BucketTransform | transforms.TruncateTransform)
            )
            for file in self._files
        )

    def _partitions(self, file: DataFile, field: NestedField) -> Iterator[tuple[Any, Any]]:
        """The transforms of a column by which the file is partitioned, with their known values."""
        for place, part in enumerate(self._specs[file.spec_id].fields):
            if part.source_id == field.field_id and file.partition[place] is not None:
                yield part.transform, file.partition[place]

    def _identities(self, file: DataFile) -> dict[int, Any]:
        return {
            part.source_id: file.partition[place]
            for place, part in enumerate(self._specs[file.spec_id].fields)
            if isinstance(part.transform, transforms.IdentityTransform)
        }


def _is_constant(file: DataFile, id: int, identities: Mapping[int, Any]) -> bool:
    """`add_files` takes a partition value from the bounds, which overlook nulls or are absent."""
    nulls = (file.null_value_counts or {}).get(id, 0)
    return id in identities and nulls == (file.record_count if identities[id] is None else 0)


def _recorded(file: DataFile, field: NestedField) -> tuple[Any, Any]:
    stored = [(side or {}).get(field.field_id) for side in (file.lower_bounds, file.upper_bounds)]
    lower, upper = (None if raw is None else _decoded(raw, field.field_type) for raw in stored)
    if isinstance(field.field_type, _FLOATS):
        if any(bound is not None and math.isnan(bound) for bound in (lower, upper)):
            return None, None
        if (file.nan_value_counts or {}).get(field.field_id) != 0:
            return lower, None
    return lower, upper


def _decoded(raw: bytes, dtype: IcebergType) -> Any:
    """A bound keeps the type that its column had when the file was written."""
    if len(raw) == 4 and isinstance(dtype, types.LongType):
        dtype = types.IntegerType()
    elif len(raw) == 4 and isinstance(dtype, types.DoubleType):
        dtype = types.FloatType()
    elif len(raw) == 4 and isinstance(dtype, types.TimestampType):
        return None
    return from_bytes(dtype, raw) if isinstance(dtype, types.PrimitiveType) else None


def _spanned(transform: Any, value: Any, dtype: IcebergType) -> tuple[Any, Any]:
    """The least and the greatest value that fall in a partition."""
    if isinstance(transform, transforms.IdentityTransform) and not isinstance(dtype, _FLOATS):
        return value, value
    if isinstance(transform, transforms.TruncateTransform) and isinstance(dtype, _INTEGERS):
        last = value + transform.width - 1
        return (value, last) if last <= dtype.max else (None, None)  # The least values wrap round.
    period, tick = _PERIODS.get(type(transform)), _TICKS.get(type(dtype))
    if period and tick and value > 0:  # Early writers put times before 1970 one period too late.
        ends = np.array([value, value + 1], f"datetime64[{period}]").astype(f"datetime64[{tick}]")
        start, stop = ends.astype(np.int64).tolist()
        return start, stop - 1
    return None, None


def _series(values: list[Any], field: NestedField) -> pl.Series:
    return pl.Series(pa.array(values, schema_to_pyarrow(field.field_type)))
