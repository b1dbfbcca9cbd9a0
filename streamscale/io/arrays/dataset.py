"""xarray's view of any array source."""

from collections.abc import Mapping
from typing import Any

from streamscale.base.storage import Location, StorageOptions
from streamscale.errors import DataError, SourceError, UsageError, needing_extra
from streamscale.io.arrays.formats import contents
from streamscale.io.arrays.held import variables_of
from streamscale.io.arrays.layout import Choice, Layout
from streamscale.io.arrays.variables import Variable
from streamscale.io.lake.files import REMEDY
from streamscale.io.lake.listing import ARRAY_FORMATS, find
from streamscale.io.reading import ArraySource, is_files
from streamscale.io.source import is_instance
from streamscale.runtime.tuning import TUNING

# The part of xarray's `encoding` that is about the values, whichever format stores them.
PACKING = "dtype", "scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned"


def unpack(variable: Any) -> None:
    """Have an xarray variable stored as it is, where its packing may not hold all its values."""
    variable.encoding = {k: x for k, x in variable.encoding.items() if k not in (*PACKING, "units")}


def dataset_of(data: Any, storage_options: StorageOptions = None) -> Any:
    """Return a lazy, decoded `xarray.Dataset`, whose axes lie as they are stored.

    An array with no name is `x`, and an axis with none is `dim_0`, `dim_1` and so on. Files are
    joined along the rows, whose dimension is named in `encoding["rows"]`.
    """
    with needing_extra("arrays", "Reading arrays with xarray"):
        import xarray as xr
    choice = Choice(data.rows, data.group) if isinstance(data, ArraySource) else Choice()
    data = data.source if isinstance(data, ArraySource) else data
    if is_instance(data, "xarray", "DataArray"):
        data = data.to_dataset(name="x" if data.name in (None, *data.coords) else data.name)
    if is_instance(data, "xarray", "Dataset"):
        result = xr.decode_cf(data.copy(), decode_timedelta=False)
        result.encoding["rows"] = Layout(variables_of(data), choice, "the data").row_dim
        return result
    if not is_files(data):
        return _dataset(Layout(variables_of(data), choice, "the data"), {})
    paths = data if isinstance(data, list | tuple) else [data]
    parts = []
    for entry in find([Location.of(path, storage_options) for path in paths])[1]:
        if entry.format not in ARRAY_FORMATS:
            raise UsageError(f"{entry.location} holds a table, not arrays.")
        with entry.location.reporting(SourceError, "read", REMEDY):
            variables, attrs = contents(entry.location, entry.format)
            parts.append(_dataset(Layout(variables, choice, entry.location), attrs))
    if len(parts) == 1:
        return parts[0]
    rows = parts[0].encoding["rows"]
    result = xr.concat(parts, rows, "minimal", "minimal", "override", join="exact")
    for key, joined in result.variables.items():
        own = [part.variables[key] for part in parts if key in part.variables]
        if len({str([x.attrs.get(name) for name in PACKING]) for x in own}) > 1:
            raise DataError(f"The files pack {key!r} in different ways. Write each on its own.")
        if len({str([x.encoding.get(name) for name in (*PACKING, "units")]) for x in own}) > 1:
            unpack(joined)
    result.encoding["rows"] = rows
    return result


def _dataset(layout: Layout, attrs: Mapping[str, Any]) -> Any:
    import xarray as xr

    stored = {key or "x": _lazy(variable) for key, variable in layout.variables.items()}
    # To mask long integers would make them floats, and so change ids that only pass through.
    long = {key: x for key, x in stored.items() if x.dtype.kind in "iu" and x.dtype.itemsize == 8}
    masks = {key: " since " in str(x.attrs.get("units")) for key, x in long.items()}
    options: dict[str, Any] = {"mask_and_scale": masks, "decode_timedelta": False}
    result = xr.decode_cf(xr.Dataset(stored, attrs=attrs), **options)
    result.encoding["rows"] = layout.row_dim
    return result


def _lazy(variable: Variable) -> Any:
    import dask.array as da
    import numpy as np
    import xarray as xr

    values, encoding = variable.values, {}
    if not isinstance(values, da.Array):
        dtype, shape = np.dtype(values.dtype), variable.shape
        if dtype.kind in "OT" or not shape:
            values = variable.decoded(values[(slice(None),) * len(shape)]) if shape else values[()]
        else:
            limit = TUNING.piece_cells * dtype.itemsize
            chunks = da.core.normalize_chunks("auto", shape, limit, dtype, variable.chunks)
            meta = np.empty((0,) * len(shape), dtype)
            values = da.from_array(values, chunks, name=False, fancy=False, meta=meta)
            encoding = {"preferred_chunks": dict(zip(variable.dims, variable.chunks, strict=True))}
    return xr.Variable(variable.dims, values, variable.attrs, encoding)
