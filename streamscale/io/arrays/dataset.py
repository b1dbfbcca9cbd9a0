"""xarray's view of any array source."""

from collections.abc import Mapping
from typing import Any

from streamscale.base.storage import Location, StorageOptions
from streamscale.errors import SourceError, UsageError, needing_extra
from streamscale.io.arrays.formats import contents
from streamscale.io.arrays.held import variables_of
from streamscale.io.arrays.layout import Choice, Layout
from streamscale.io.arrays.variables import Variable
from streamscale.io.lake.files import REMEDY
from streamscale.io.lake.listing import ARRAY_FORMATS, find
from streamscale.io.reading import ArraySource, is_files
from streamscale.io.source import is_instance
from streamscale.runtime.tuning import TUNING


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
    result.encoding["rows"] = rows
    return result


def _dataset(layout: Layout, attrs: Mapping[str, Any]) -> Any:
    import xarray as xr

    stored = {key or "x": _lazy(variable) for key, variable in layout.variables.items()}
    result = xr.decode_cf(xr.Dataset(stored, attrs=attrs), decode_timedelta=False)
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
