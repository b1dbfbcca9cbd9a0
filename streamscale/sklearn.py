"""A scikit-learn transformer that fits streamscale's steps."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod
from types import MappingProxyType
from typing import Any, Literal, Self

import numpy as np
import polars as pl
import pyarrow as pa

from streamscale.backends.eager import through
from streamscale.base import options, shapes
from streamscale.base.arrow import from_pandas, to_polars
from streamscale.base.columns import element_type, require, unnamed
from streamscale.base.durations import Duration
from streamscale.base.shapes import shape_of
from streamscale.base.vectors import as_matrix
from streamscale.errors import UsageError, listing, needing_extra
from streamscale.fitting.options import parted
from streamscale.graph import Column
from streamscale.graph.codes import is_for_matrix
from streamscale.graph.labels import made_only_from
from streamscale.graph.past import past_nodes
from streamscale.io.frames import from_numpy
from streamscale.io.source import check_distinct, is_instance
from streamscale.io.sparse import SparseRows
from streamscale.scaler import Scaler, fit
from streamscale.stats.weights import Weights
from streamscale.steps import Derive, Step, may_keep_zeros, steps_from

with needing_extra("sklearn", "The scikit-learn transformer"):
    from scipy import sparse
    from scipy.sparse import issparse
    from sklearn import get_config
    from sklearn.base import BaseEstimator, TransformerMixin
    from sklearn.utils.validation import (
        _check_feature_names_in,
        _check_sample_weight,
        check_array,
        check_is_fitted,
        column_or_1d,
        validate_data,
    )

__all__ = ["Transformer"]

_WEIGHT = "__sample_weight__"


class Transformer(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A scikit-learn transformer that fits steps. Columns that no step takes pass through.

    A step's target is `y`, or a column of `X`, which is then left out of the result. An array's
    columns are named `x0`, `x1`, and so on. A column `v` of arrays, or of lists of one length, is
    spread into `v_0`, `v_1`, and so on. A sparse matrix stays sparse, if the steps keep its zeros.
    The fitted scaler is `scaler_`. For `Window` and `Lag`, the fitted rows are the past of any that
    come after them.

    Args:
        steps, time, label_delay, exact, dtype: As for `streamscale.fit`.
        frozen: A scaler to use in place of a fit. `from_scaler` sets it.
        sparse_output: Whether the result is a CSR matrix, with indicators that are never dense.

    >>> import streamscale as ss
    >>> Transformer(ss.MinMax()).fit_transform([[10], [20], [30]]).tolist()
    [[0.0], [0.5], [1.0]]
    """

    sparse_output = False  # These defaults are for a pickle made before there were such options.
    time: str | None = None
    label_delay: Duration | None = None
    _log: "_Log | None" = None
    _vectors: Mapping[str, pl.DataType] = MappingProxyType({})  # The outputs that are spread.

    def __init__(
        self,
        steps: Step | Sequence[Step] | None = None,
        *,
        time: str | None = None,
        label_delay: Duration | None = None,
        exact: bool = False,
        dtype: Literal["float32", "float64"] | None = None,
        frozen: Scaler | None = None,
        sparse_output: bool = False,
    ) -> None:
        self.steps = steps
        self.time = time
        self.label_delay = label_delay
        self.exact = exact
        self.dtype = dtype
        self.frozen = frozen
        self.sparse_output = sparse_output

    @classmethod
    def from_scaler(cls, scaler: Scaler, *, sparse_output: bool = False) -> Self:
        """Wrap a scaler that was fitted elsewhere. It survives `clone`, and is never refitted."""
        transformer = cls(frozen=scaler, sparse_output=sparse_output)
        transformer.scaler_, transformer._names = scaler, None
        transformer._vectors = _vectors_of(scaler, pl.DataFrame())
        return transformer

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters. In a list of steps, an option is named like `steps__0__n_bins`."""
        params: dict[str, Any] = super().get_params(deep)
        for prefix, step in self._listed().items() if deep else ():
            params |= {prefix + name: value for name, value in step.get_params().items()}
        return params

    def set_params(self, **params: Any) -> Self:
        numbered = {name: x for name, x in params.items() if re.match(r"steps__\d+__", name)}
        super().set_params(**{name: x for name, x in params.items() if name not in numbered})
        for prefix, step in self._listed().items():
            if own := [name for name in numbered if name.startswith(prefix)]:
                step.set_params(**{name.removeprefix(prefix): numbered.pop(name) for name in own})
        if numbered:
            raise UsageError(f"{listing(numbered)} names no step in the list {self.steps!r}.")
        return self

    def _listed(self) -> dict[str, Step]:
        steps = self.steps if isinstance(self.steps, list | tuple) else ()
        return {f"steps__{n}__": step for n, step in enumerate(steps) if isinstance(step, Step)}

    def fit(self, X: Any, y: object = None, sample_weight: Any = None) -> Self:
        if parted(self.steps)[1]:  # A column that `exclude` names would pass on to the model.
            raise UsageError(
                "A Transformer takes only a recipe's steps, as in recipe[:-1], and not its [fit] "
                "table. Choose its rows and columns yourself."
            )
        frame, weight = self._frame(X, reset=True), None if sample_weight is None else _WEIGHT
        data = self._with_target(frame, y)
        data = data if weight is None else _with_weights(data, sample_weight)
        self.scaler_ = self.frozen or fit(
            data,
            self.steps,
            weight=weight,
            time=self.time,
            label_delay=self.label_delay,
            exact=self.exact,
            dtype=self.dtype,
            progress=False,
        )
        has_past = self.frozen is None and past_nodes(self.scaler_._state.graph)
        self._log = (
            _Log(self.scaler_, self.scaler_._fit.fields.unnested(data)) if has_past else None
        )
        names = map("x{}".format, range(X.shape[1])) if issparse(X) else map(str, frame.columns)
        self._names: list[str] | None = list(names)
        frame = self.scaler_._fit.fields.unnested(frame) if _is_named(frame) else frame
        self._unnested = list(map(str, frame.columns)) if _is_named(frame) else self._names
        self._vectors = {} if issparse(X) else _vectors_of(self.scaler_, frame)
        return self

    def partial_fit(self, X: Any, y: object = None, sample_weight: Any = None) -> Self:
        if self.frozen is not None or not hasattr(self, "scaler_"):
            return self.fit(X, y, sample_weight)
        if self._log is not None:
            raise UsageError("With Window or Lag, the rows are fitted all at once. Call fit.")
        frame, state = self._with_target(self._frame(X, reset=False), y), self.scaler_._state
        if sample_weight is not None and state.weights is None:
            state = replace(state, weights=Weights.of_ones(_WEIGHT, state.rows))
        data = frame if state.weights is None else _with_weights(frame, sample_weight)
        self.scaler_ = Scaler(state).update(data, progress=False)
        return self

    def fit_transform(self, X: Any, y: object = None, **given: Any) -> Any:
        """Fit and then transform, so that no row is encoded by its own target."""
        return self.fit(X, y, **given)._transformed(X, training=True)

    def transform(self, X: Any) -> Any:
        check_is_fitted(self)
        return self._transformed(X, training=None)

    def _with_target(self, frame: Any, y: Any) -> Any:
        """Return the frame with `y` as a column, if the steps name a target that it lacks."""
        if issparse(frame):
            return frame
        steps = self.steps if isinstance(self.steps, list | tuple) else [self.steps]
        names = {getattr(step, "target", None) for step in steps} - {None, *frame.columns}
        names.difference_update(*(step.options for step in steps if isinstance(step, Derive)))
        if y is None or len(names) != 1:
            return frame
        return _beside(frame, str(*names), column_or_1d(np.asarray(y), warn=True))

    @property
    def _features(self) -> Scaler:
        """The scaler without any step on a target, which is never a feature."""
        state = self.scaler_._fit
        if past_nodes(state.graph):  # The past of a target is a feature.
            return Scaler(replace(state, graph=state.features))
        return self.scaler_ if state.features is state.graph else self.scaler_.drop(*state.targets)

    def _transformed(self, X: Any, *, training: bool | None) -> Any:
        frame = self._frame(X, reset=False)
        if issparse(frame):
            return _as_configured(self.scaler_.transform(frame))
        frame = self.scaler_._fit.fields.unnested(frame)
        frame, history = (frame, None) if self._log is None else self._log.placed(frame)
        if options.flag("sparse_output", self.sparse_output):
            start = self.scaler_._start(history)
            return _as_configured(self.scaler_._matrices.sparse(frame, training, start))
        if (targets := self.scaler_._fit.targets).isdisjoint(frame.columns):
            result = self.scaler_.transform(frame, training=training, history=history)
        else:
            result = self._features.transform(frame, training=training, history=history)
            result = result[[name for name in result.columns if name not in targets]]
        is_own = self._names is not None
        result = _spread(result, self._vectors if is_own else _vectors_of(self.scaler_, frame))
        own_setting = getattr(self, "_sklearn_output_config", {}).get("transform")
        wanted = own_setting or get_config()["transform_output"]
        # Converting here, rather than through an array, keeps each column's own type.
        if wanted == "polars":
            return result if isinstance(result, pl.DataFrame) else pl.from_pandas(result)
        if wanted == "pandas" and isinstance(result, pl.DataFrame):
            index = X.index if hasattr(X, "iloc") else range(len(result))
            return result.to_pandas().set_axis(index)
        return result if wanted == "pandas" else np.array(result.to_numpy())

    def inverse_transform(self, X: Any) -> Any:
        """Undo `transform`. A frame gives a frame, and an array gives an array."""
        check_is_fitted(self)
        if _is_named(X):
            return self._features.inverse_transform(_gathered(X, self._vectors))
        if issparse(X) and not self.sparse_output:
            return _as_configured(self.scaler_.inverse_transform(X))
        array = _as_array(X.toarray() if issparse(X) else X)
        names = list(self.get_feature_names_out())
        if array.shape[1] != len(names):
            raise ValueError(
                f"X has {array.shape[1]} features, but the transformer gives {len(names)}."
            )
        data = self._features.inverse_transform(_gathered(from_numpy(array, names), self._vectors))
        return np.array(_spread(data, _vectors_in(data, data.columns)).to_numpy())

    def get_feature_names_out(self, input_features: Any = None) -> Any:
        check_is_fitted(self)
        own = self._names or self.scaler_.input_columns
        state = self.scaler_._state
        is_renamed = input_features is not None and self._names is not None
        given = _check_feature_names_in(self, input_features) if is_renamed else own
        if self._names and (unnested := vars(self).get("_unnested", own)) != own:
            own = given = unnested
        # An array's columns may be given other names, which then prefix their outputs.
        labels = made_only_from(state.graph, map(Column, state.targets))
        # A target that came as `y` stands last, and gives only the features of its past.
        apart = [name for name in state.schema if name in state.targets and name not in own]
        names = [
            new + name.removeprefix(old) if f"{name}_".startswith(f"{old}_") else name
            for old, new in zip([*own, *apart], [*given, *apart], strict=True)
            for x in state.graph.places.get(old, [Column(old)])
            if old not in state.targets or x not in labels
            for name in _names_of(x.name, self._vectors)
        ]
        return np.array(names, object)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "scaler_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        with suppress(UsageError):  # Wrong steps are for `fit` to refuse.
            tags.input_tags.sparse = all(map(may_keep_zeros, steps_from(self.steps)))
        tags.transformer_tags.preserves_dtype = (
            [self.dtype] if self.dtype else ["float64", "float32"]
        )
        return tags

    def _frame(self, X: Any, *, reset: bool) -> Any:
        if self.frozen is not None and isinstance(X, pa.Table | pa.RecordBatch):
            X = pl.DataFrame(X)  # As an array, it would be matched by position.
        is_named = _is_named(X)
        data = X if is_named or issparse(X) else _as_array(X)
        if reset or self._names is not None:
            validate_data(self, data, reset=reset, skip_check_array=True)
        if issparse(X):
            return X
        if is_named and (reset or self._names is None or hasattr(self, "feature_names_in_")):
            return data if reset or self._names is not None else _in_order(data, self.scaler_)
        names = None if reset else self._names
        if names is None and self.frozen is not None:
            names = next(
                (order for order in self.frozen._orders if len(order) == data.shape[1]), None
            )
        return from_numpy(np.asarray(data), names)


class _Log:
    """The fitted rows, in the columns that windows and lags read."""

    def __init__(self, scaler: Scaler, data: Any) -> None:
        stage, self._clock = scaler._plan.stage, scaler._state.clock
        assert stage is not None
        self._rows = _in_polars(data[list(stage.before.inputs)])
        self._targets = [name for name in self._rows.columns if name in scaler._state.targets]
        self._history = scaler.history(self._rows)

    def placed(self, frame: Any) -> tuple[Any, Any]:
        """Return the frame with any target that is known, and the history that comes before it."""
        fitted, ticks = self._ticks(self._rows), self._ticks(frame)
        others = self._rows.drop(self._targets)
        if ticks.equals(fitted) and _in_polars(frame[others.columns]).equals(others):
            for name in (name for name in self._targets if name not in frame.columns):
                frame = _beside(frame, name, self._rows[name].to_numpy())
            return frame, None
        if (start := ticks.min()) is None or (fitted <= start).all():
            return frame, self._history
        if (fitted < start).any():
            raise UsageError(
                "These rows start among the fitted ones, so neither has its whole past. With "
                "Window or Lag, split the rows by time, as TimeSeriesSplit does."
            )
        return frame, None

    def _ticks(self, frame: Any) -> pl.Series:
        assert self._clock is not None
        require([name := self._clock.name], frame.columns)
        return through([self._clock.operation], _in_polars(frame[[name]]).to_series())


def _vectors_of(scaler: Scaler, frame: Any) -> dict[str, pl.DataType]:
    """Return the array type of each output that holds vectors. `frame` shows that of lists."""
    graph = scaler._fit.graph
    lists = [x.name for x in graph.outputs if isinstance(x.dtype, pl.List) and x.role == "value"]
    found = _vectors_in(frame, [x for x in frame.columns if x in lists or x not in graph.places])
    return found | {x.name: x.dtype for x in graph.outputs if _is_vector(x.dtype)}


def _vectors_in(frame: Any, names: Sequence[str]) -> dict[str, pl.DataType]:
    if not isinstance(frame, pl.DataFrame):  # In pandas, a list is an object.
        cells = {x: frame[x].dropna()[:1].tolist() for x in names if frame[x].dtype.kind == "O"}
        names = [x for x, cell in cells.items() if cell and isinstance(cell[0], list | np.ndarray)]
        frame = to_polars(from_pandas(frame, names))
    types = {name: frame.schema[name] for name in names}
    for name in (name for name in names if isinstance(types[name], pl.List)):
        if len(lengths := set(unnamed(frame[name]).list.len().unique()) - {0, None}) == 1:
            types[name] = pl.Array(element_type(types[name]), *lengths)
    return {name: dtype for name, dtype in types.items() if _is_vector(dtype)}


def _is_vector(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.Array) and is_for_matrix(dtype)


def _names_of(name: str, vectors: Mapping[str, pl.DataType]) -> list[str]:
    if name not in vectors:
        return [name]
    return [f"{name}_{place}" for place in range(prod(shape_of(vectors[name])))]


def _spread(frame: Any, vectors: Mapping[str, pl.DataType]) -> Any:
    """Return the frame with a column for each element of its vectors. It is then one of Polars."""
    if vectors.keys().isdisjoint(frame.columns):
        return frame
    columns: list[pl.Series] = []
    for x in _in_polars(frame):
        if x.name in vectors:
            names = _names_of(x.name, vectors)
            columns += from_numpy(as_matrix(x.name, x, len(names)), names).get_columns()
        else:
            columns.append(x)
    check_distinct([column.name for column in columns], "the result")
    return pl.DataFrame(columns)


def _gathered(frame: Any, vectors: Mapping[str, pl.DataType]) -> Any:
    """Return the frame with each vector in one column again, as the inverse of `_spread`."""
    for name in (name for name in vectors if f"{name}_0" in frame.columns):
        first, *others = names = _names_of(name, vectors)
        cells = frame[names].to_numpy().reshape(len(frame), *shape_of(vectors[name]))
        column = pl.Series(shapes.from_numpy(cells))
        if isinstance(frame, pl.DataFrame):
            frame = frame.drop(others).with_columns(column.alias(first)).rename({first: name})
        else:
            frame = frame.drop(columns=others).assign(**{first: column.to_list()})
            frame = frame.rename(columns={first: name})
    return frame


def _in_polars(frame: Any) -> pl.DataFrame:
    if isinstance(frame, pl.DataFrame):
        return frame
    return to_polars(from_pandas(frame, list(frame.columns)))


def _with_weights(frame: Any, sample_weight: Any) -> Any:
    """Return the frame with a column of weights. None gives each row a weight of 1."""
    weights = _check_sample_weight(sample_weight, np.empty(frame.shape[0]), dtype=np.float64)
    if issparse(frame):
        return SparseRows.of(frame, [frame], pl.Series(_WEIGHT, weights))
    return _beside(frame, _WEIGHT, weights)


def _beside(frame: Any, name: str, values: Any) -> Any:
    if isinstance(frame, pl.DataFrame):
        return frame.hstack(from_numpy(values, [name]))
    return frame.assign(**{name: values})


def _in_order(frame: Any, scaler: Scaler) -> Any:
    """Put the fitted columns in their fitted order, since a matrix has only positions."""
    present, fitted = set(frame.columns), set(scaler._fit.schema)
    ordered = (name for name in scaler._fit.schema if name in present)
    return frame[[next(ordered) if name in fitted else name for name in frame.columns]]


def _as_configured(matrix: Any) -> Any:
    """Return a sparse result as a matrix or an array, as the setting `sparse_interface` asks."""
    kind = "array" if get_config()["sparse_interface"] == "sparray" else "matrix"
    return getattr(sparse, f"{matrix.format}_{kind}")(matrix)


def _is_named(X: Any) -> bool:
    is_frame = isinstance(X, pl.DataFrame) or is_instance(X, "pandas", "DataFrame")
    return is_frame and all(isinstance(name, str) for name in X.columns)


def _as_array(X: Any) -> Any:
    if isinstance(X, list):  # NumPy would turn the numbers in a mixed row into text.
        X = np.array(X, object if np.asarray(X).dtype.kind == "U" else None)
    return check_array(X, dtype=None, ensure_all_finite=False)
