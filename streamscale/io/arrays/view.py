"""An array source as whole variables, for the calls that give back arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from streamscale.backends.plan import Plan
from streamscale.base.columns import is_sequence
from streamscale.base.storage import StorageOptions
from streamscale.errors import DataError, listing
from streamscale.graph import Graph
from streamscale.io.arrays import dataset_of
from streamscale.io.arrays.held import variables_of
from streamscale.io.arrays.layout import BARE, Choice, Layout
from streamscale.io.arrays.scaled import Decoded, Scaled
from streamscale.io.arrays.variables import Variable
from streamscale.io.frames import is_array
from streamscale.io.reading import ArraySource
from streamscale.io.source import Source, is_instance

# These attributes describe the stored numbers or their units, and are untrue of scaled ones.
_STALE = {
    *("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned", "dtype"),
    *("units", "unit", "GRIB_units", "calendar", "standard_name", "least_significant_digit"),
    *("valid_range", "valid_min", "valid_max", "actual_range", "unpacked_valid_range"),
}
_LINKS = "coordinates", "grid_mapping"  # xarray keeps these attributes in `encoding`.


@dataclass(frozen=True, eq=False)
class View:
    """Variables by name, and the dimension of their rows. A bare array has no `dataset`."""

    variables: dict[str, Variable]
    rows: Any
    dataset: Any = None

    @classmethod
    def of(cls, data: Any, source: Source | None, options: StorageOptions) -> Self | None:
        """Return the view of arrays in memory or in the files of `source`, or None for a table."""
        is_chosen = isinstance(data, ArraySource)
        held, choice = (data.source, Choice(data.rows, data.group)) if is_chosen else (data, None)
        if is_instance(held, "xarray", "DataArray"):
            held = held.to_dataset(name="x" if held.name in (None, *held.coords) else held.name)
        if is_instance(held, "xarray", "Dataset"):
            found = variables_of(held)
            is_one_value = not any(x.shape for x in found.values())
            rows = None if is_one_value else Layout(found, choice or Choice(), "the data").row_dim
            return cls(found, rows, held)
        layouts: list[Any]
        if is_array(held) or hasattr(held, "__array_interface__"):
            layouts = [Layout(variables_of(held), choice or Choice(), "the data")]
        else:
            layouts = [getattr(file, "layout", None) for file in source.files] if source else []
        if not layouts or None in layouts:
            return None
        if BARE not in layouts[0].variables:
            dataset = dataset_of(data, options)
            rows = dataset.encoding.pop("rows")
            return cls(variables_of(dataset), rows, dataset)
        parts, rows = [layout.variables[BARE] for layout in layouts], layouts[0].row_dim
        if parts[0].values.dtype.names:
            return None
        if len(parts) > 1:
            joined = Decoded(parts, parts[0].dims.index(rows))
            return cls({BARE: replace(parts[0], values=joined, attrs={})}, rows)
        return cls({BARE: parts[0]}, rows)

    def is_matrix(self, graph: Graph) -> bool:
        """Return whether it is a bare array that stands for a table's columns."""
        is_flat = self.dataset is None and len(self.variables[BARE].shape) <= 2
        return is_flat and not any(is_sequence(x.dtype) for x in graph.inputs.values())

    def one(self, plan: Plan, name: str = BARE) -> Scaled:
        """Return the result for one array. Its name may differ if the plan takes just one."""
        graph = plan.graph
        taken = [x for x in graph.places if x in graph.inputs and x not in self.variables]
        if name in graph.places:
            column, graph = name, graph.only([name])
        elif len(taken) == 1 and (name not in graph.schema or name in (BARE, "x")):
            [column] = taken
        else:
            what = "one array with no name" if name == BARE else f"the array {name!r}"
            raise DataError(f"The scaler takes {listing(graph.inputs)}, not {what}.")
        variables = self.variables | {column: self.variables[name]}
        outputs = [x for x in graph.layout(list(variables)) if not x.is_raw]
        arrays = sum(is_sequence(x.dtype) for x in outputs)
        is_plain = not is_sequence(graph.inputs[column].dtype)
        if is_plain and name == BARE:
            raise DataError(
                f"The array has the shape {self.variables[name].shape}, but {column!r} was fitted "
                "as a column of single values."
            )
        if not outputs or (len(outputs) > 1 and (arrays or is_plain)):
            raise DataError(
                f"One array cannot hold the outputs {listing(x.name for x in outputs)}. Pass an "
                "xarray Dataset or a frame."
            )
        return Scaled.of(Plan(graph), outputs, variables, self.rows, stacks=True)

    def each(self, plan: Plan) -> dict[str, Scaled | None]:
        """Return the variables that come out of a dataset, in order. None is for one that stays."""
        return {
            x.name: None if x.is_raw else Scaled.of(plan, [x], self.variables, self.rows)
            for x in plan.graph.layout(list(self.variables))
        }

    def assembled(self, made: Mapping[str, Scaled | None]) -> Any:
        """Return the lazy dataset of these variables and of all the coordinates."""
        import xarray as xr

        dataset, variables = self.dataset, {}
        keys = {str(key): key for key in dataset.variables}
        for name, scaled in made.items():
            old = dataset.variables.get(key := keys.get(name, name), xr.Variable((), 0))
            if scaled is not None:
                attrs = {k: value for k, value in old.attrs.items() if k not in _STALE}
                encoding = {k: old.encoding[k] for k in _LINKS if k in old.encoding}
                variables[key] = xr.Variable(scaled.kernel.dims, scaled.lazy(), attrs, encoding)
            elif key in dataset.data_vars:
                variables[key] = old
        result = dataset.drop_vars(list(dataset.data_vars)).assign(variables)
        result.encoding = {k: v for k, v in dataset.encoding.items() if k == "unlimited_dims"}
        return result
