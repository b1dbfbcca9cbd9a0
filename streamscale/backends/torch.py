"""The backend for PyTorch: a graph's numeric steps as a module, with a layer for each node.

A layer computes from its buffers alone, so a loaded `state_dict` takes effect. NaN is the only
missing value. The axes of a cell are a tensor's last, and any number may come before them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, Self

import polars as pl

from streamscale import graph as op
from streamscale.backends import check_row_wise, refusal
from streamscale.backends.arithmetic import DEFINITIONS, evaluate, tree_of
from streamscale.base.columns import is_sequence, require
from streamscale.base.shapes import shape_of
from streamscale.base.vectors import wrong_length
from streamscale.errors import DataError, UsageError, listing, needing_extra, shown
from streamscale.graph.codes import is_for_matrix
from streamscale.graph.expression.formula import Term
from streamscale.graph.inverse import inverse

with needing_extra("torch", "to_torch"):
    import torch
    from torch import Tensor, nn


class Transform(nn.Module):  # type: ignore[misc]
    """A scaler as a module. Each of `orders` names the columns of a matrix that it takes."""

    def __init__(
        self, graph: op.Graph, orders: Sequence[Sequence[str]], dtype: pl.DataType | None
    ) -> None:
        super().__init__()
        check_row_wise(graph, "PyTorch")
        orders = [order for order in orders if graph.inputs.keys() <= {*order}]
        rounding = dtype and (torch.float32 if dtype == pl.Float32 else torch.float64)
        self.steps = _Layers(graph, orders, rounding)
        try:
            made = [[column.name for column in graph.layout(order)] for order in orders]
            self.undo: _Layers | str = _Layers(inverse(graph), made, None)
        except UsageError as error:
            self.undo = str(error)

    def forward(self, data: Any) -> Any:
        """Transform a tensor, or a dict with one for each column."""
        return self.steps(data)

    def inverse(self, data: Any) -> Any:
        """Undo `forward`."""
        if isinstance(self.undo, str):
            raise UsageError(self.undo)
        return self.undo(data)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep the parameters out of a model's cast to 16 bits, in which 101,325 is infinite."""

        def apply(buffer: Tensor) -> Tensor:
            return made if (made := fn(buffer)).itemsize >= 4 else buffer.to(made.device)

        super()._apply(apply, recurse)
        return self


class _Layers(nn.ModuleList):  # type: ignore[misc]
    """The layers of a graph, with the rules for what goes in and what comes out."""

    def __init__(self, graph: op.Graph, orders: Sequence[Sequence[str]], dtype: Any) -> None:
        super().__init__(map(_layer, graph.nodes))
        self.graph, self.orders, self.dtype = graph, orders, dtype
        self.roots = {column: graph.roots([column]) for column in graph.outputs}

    def forward(self, data: Any) -> Any:
        if isinstance(data, Mapping):
            return {column.name: value for column, value in self._run(data).items()}
        if not isinstance(data, Tensor):
            raise UsageError(f"The module takes a tensor or a dict of them, not {shown(data)}.")
        first, *others = self.graph.inputs.values() or [op.Column("")]
        is_column = not others and (is_sequence(first.dtype) or data.ndim < 2)
        made = self._run({first.name: data} if is_column else self._columns(data))
        if len(made) == 1 and (is_column or is_sequence(next(iter(made)).dtype)):
            return next(iter(made.values()))
        _check_plain([*made])
        return torch.stack(torch.broadcast_tensors(*made.values()), -1)

    def _columns(self, matrix: Tensor) -> dict[str, Tensor]:
        _check_plain([*self.graph.inputs.values()])
        for order in self.orders:
            if matrix.shape[-1:] == (len(order),):
                return dict(zip(order, matrix.unbind(-1), strict=True))
        raise DataError(
            f"The tensor has the shape {tuple(matrix.shape)}, but its last axis should hold the "
            f"columns {listing(self.orders[0])}."
        )

    def _run(self, data: Mapping[str, Any]) -> dict[op.Column, Any]:
        require(self.graph.inputs, list(map(str, data)), "the dict")
        values = {column: data[name] for name, column in self.graph.inputs.items()}
        for column, value in values.items():
            if not isinstance(value, Tensor):
                raise DataError(f"{column.name!r} should be a tensor, but is {shown(value)}.")
        for node, layer in zip(self.graph.nodes, self, strict=True):
            values.update(zip(node.outputs, layer(*map(values.get, node.inputs)), strict=True))
        return {
            column: data[column.name]
            if column.is_raw
            else values[column].to(self._type(column, data))
            for column in self.graph.layout(list(data))
        }

    def _type(self, output: op.Column, data: Mapping[str, Tensor]) -> Any:
        """Return the type asked for at the fit, or else that of the floats that came in."""
        floats = [data[name].dtype for name in self.roots[output] if data[name].is_floating_point()]
        return self.dtype or reduce(torch.promote_types, floats or [torch.get_default_dtype()])


def _check_plain(columns: Sequence[op.Column]) -> None:
    if cells := [column.name for column in columns if is_sequence(column.dtype)]:
        raise UsageError(
            f"One tensor cannot hold the arrays of {listing(cells)} beside other columns. Pass a "
            "dict with a tensor for each column."
        )


class _Layer(nn.Module):  # type: ignore[misc]
    """A function of a node's inputs and then its parameters, in the float type of its buffers."""

    def __init__(self, function: Callable[..., Any], **parameters: Any) -> None:
        super().__init__()
        self.function, self.subject, self.casts = function, "", True
        for name, value in parameters.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float64))
        self.register_buffer("like", torch.zeros((), dtype=torch.float64), persistent=False)

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        *parameters, like = self.buffers()
        made = self.function(*(x.to(like.dtype) if self.casts else x for x in inputs), *parameters)
        return [made] if isinstance(made, Tensor) else made

    def extra_repr(self) -> str:
        return self.subject


def _layer(node: op.Node) -> _Layer:
    undone = node.operation.operation if isinstance(node.operation, op.Undo) else None
    rules, operation = (_INVERSES, undone) if undone else (_RULES, node.operation)
    rule = next((rules[kind] for kind in type(operation).__mro__ if kind in rules), None)
    advice = "Apply it before the data becomes tensors, and leave the column out with drop"
    if node.keys:
        raise refusal(node, "PyTorch", f"its parameters go by group. {advice}")
    if not rule or not all(is_for_matrix(x.dtype) for x in node.inputs):
        raise refusal(node, "PyTorch", f"it is not plain arithmetic on numbers. {advice}")
    layer = rule(node, operation)
    layer.subject = f"{node.step} {node.inputs[0].name!r}".strip()
    return layer


def _cell_axes(column: op.Column) -> int:
    return len(shape_of(column.dtype)) or is_sequence(column.dtype)


def _arithmetic(node: op.Node, operation: op.Operation) -> _Layer:
    """Return the layer of a tree, whose constants become further inputs."""
    tree, parameters, new = tree_of(operation), dict[str, Any](), dict[Term, Term]()
    for term in tree.walk():
        if term.operator in ("number", "table"):
            new[term] = Term.input(len(node.inputs) + len(parameters))
            parameters[f"{term.operator}_{len(parameters)}"] = term.value
        else:
            arguments = tuple(new[argument] for argument in term.arguments)
            new[term] = Term(term.operator, arguments) if arguments else term
    return _Layer(partial(_evaluate, new[tree]), **parameters)


def _evaluate(tree: Term, *inputs: Tensor) -> Tensor:
    return evaluate(tree, inputs, _PRIMITIVES | {"number": partial(inputs[0].new_full, ())})


def _affine(node: op.Node, affine: op.Affine) -> _Layer:
    """Return a layer with both parameters. A tree has no scale of 1, so could not load another."""
    if table := op.ByPosition.of(affine):
        return _by_position(node, table)
    return _Layer(_scale, center=affine.center, scale=affine.scale)


def _by_position(node: op.Node, table: op.ByPosition) -> _Layer:
    function: Callable[..., Any]
    function = _fill_and_flag if table.indicator else _AT_A_POSITION[table.kind]
    function = _unscale if isinstance(node.operation, op.Undo) else function
    checked = partial(_in_shape, node.inputs[0].name, table, function)
    return _Layer(checked, **dict(zip(table.names, table.parameters[:, 0], strict=True)))


def _in_shape(
    name: str, table: op.ByPosition, function: Callable[..., Any], x: Tensor, *parameters: Tensor
) -> Any:
    if table.axis:  # Or an axis of length 1 would be broadcast.
        table.check_shape(name, tuple(x.shape[-len(table.shape) :]))
    return function(x, *parameters)


def _scale(x: Tensor, center: Tensor, scale: Tensor) -> Tensor:
    return (x - center) / scale


def _unscale(x: Tensor, center: Tensor, scale: Tensor) -> Tensor:
    return x * scale + center


def _fill(x: Tensor, fill: Tensor) -> Tensor:
    return torch.where(x.isnan(), fill, x)


def _fill_and_flag(x: Tensor, fill: Tensor) -> list[Tensor]:
    return [_fill(x, fill), x.isnan()]


def _unfill(x: Tensor, flag: Tensor) -> Tensor:
    return torch.where(flag == 0, x, math.nan)


def _nullify(_: op.Node, operation: op.Nullify) -> _Layer:
    layer = _Layer(_without, stand_ins=operation.held_by(pl.Float64()).to_list())
    layer.casts = False  # A stand-in such as 0.1 is found at the precision of the data.
    return layer


def _without(x: Tensor, stand_ins: Tensor) -> Tensor:
    x = x if x.is_floating_point() else x.to(stand_ins.dtype)
    return torch.where(torch.isin(x, stand_ins.to(x.dtype)), math.nan, x)


def _bucket(x: Tensor, edges: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, torch.bucketize(x.contiguous(), edges, right=True))


def _as_matrix(column: op.Column, inputs: Sequence[Tensor]) -> Tensor:
    """Return the inputs, or the elements of the one cell, along the last axis."""
    axes = _cell_axes(column)
    return inputs[0].flatten(-axes) if axes else torch.stack(list(inputs), -1)


def _project(column: op.Column, *arguments: Tensor) -> Sequence[Tensor]:
    *inputs, center, axes = arguments
    if (matrix := _as_matrix(column, inputs)).shape[-1] != len(center):
        raise wrong_length(column.name, matrix.shape[-1], len(center))
    return list(((matrix - center) @ axes.T).unbind(-1))


def _unproject(shape: tuple[int, ...], *arguments: Tensor) -> Tensor:
    *inputs, center, axes = arguments
    return (torch.stack(inputs, -1) @ axes.T + center).unflatten(-1, shape or (-1,))


def _as_array(column: op.Column, shape: tuple[int, ...], x: Tensor) -> Tensor:
    if (matrix := _as_matrix(column, [x])).shape[-1] != math.prod(shape):
        raise wrong_length(column.name, matrix.shape[-1], math.prod(shape))
    return matrix.unflatten(-1, shape)


def _normalize(column: op.Column, norm: str, *inputs: Tensor) -> Any:
    matrix = _as_matrix(column, inputs)
    for order in (math.inf, *{"l1": [1], "l2": [2], "max": []}[norm]):
        length = torch.linalg.vector_norm(matrix.nan_to_num(0, 0, 0), order, -1, keepdim=True)
        matrix = matrix / torch.where(length > 0, length, 1)
    return matrix.reshape(inputs[0].shape) if _cell_axes(column) else matrix.unbind(-1)


def _same(x: Tensor) -> Tensor:
    return x


def _passing(*_: object) -> _Layer:
    layer = _Layer(_same)
    layer.casts = False
    return layer


def _inverse_signed_log(y: Tensor) -> Tensor:
    return torch.where(y < 0, -(-y).expm1(), y.expm1())


def _inverse_interpolation(y: Tensor, knots: Tensor) -> Tensor:
    place = y.nan_to_num().clamp(0, 1) * (len(knots) - 1)
    below = place.long()
    between = torch.lerp(knots[below], knots[(below + 1).clamp(max=len(knots) - 1)], place.frac())
    return torch.where(y.isfinite(), between, y)


def _inverse_power(signed: bool, y: Tensor, arms: Tensor) -> Tensor:
    is_negative = (y < arms[:, -1].sum()) & signed
    start, unit, exponent, weight, offset = (torch.where(is_negative, *pair) for pair in arms.T)
    curve = (y - offset) / weight
    level = torch.where(exponent == 0, curve, (exponent * curve).log1p() / exponent)
    size = start + unit * level.expm1() if signed else unit * level.exp()
    return torch.where(y.isinf(), y, torch.where(is_negative, -size, size))


def _inverse_probit(z: Tensor) -> Tensor:
    level = torch.special.ndtr(z)
    edge = op.Probit.MARGIN * 1.0001  # The ends were held at the margin, then perhaps rounded.
    level = torch.where((level < edge) | (level >= 1 - edge), level.round(), level)
    return torch.where(z.isfinite(), level, z)


_PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in ("abs", "sqrt", "log", "log1p", "exp", "sin", "cos")},
    "+": torch.add,
    "-": torch.sub,
    "*": torch.mul,
    "/": lambda a, b: a / (b + 0.0),
    "divide": torch.div,
    "pow": lambda a, b: (a + 0.0) ** b,
    "floor": torch.floor,
    "less": torch.lt,
    "equal": torch.eq,
    "is_nan": torch.isnan,
    "or": torch.logical_or,
    "choose": torch.where,
    "search": lambda x, table: torch.bucketize(x.contiguous(), table, right=True) - 1,
    "pick": lambda index, table: table[index],
}

_AT_A_POSITION: dict[str, Callable[..., Any]] = {
    "scale": _scale,
    "clamp": torch.clamp,
    "fill": _fill,
}

_RULES: dict[type, Callable[[op.Node, Any], _Layer]] = {
    **dict.fromkeys(DEFINITIONS, _arithmetic),
    op.Affine: _affine,
    op.AsArray: lambda node, x: _Layer(partial(_as_array, node.inputs[0], x.shape)),
    op.Bucket: lambda _, bucket: _Layer(_bucket, edges=bucket.edges),
    op.ByPosition: _by_position,
    op.Copy: _passing,
    op.Fill: lambda _, x: _Layer(_fill_and_flag if x.indicator else _fill, fill=x.value.item()),
    op.Nearest: lambda *_: _Layer(torch.round),
    op.Nullify: _nullify,
    op.Project: lambda node, x: _Layer(
        partial(_project, node.inputs[0]), center=x.center, axes=x.axes
    ),
    op.ReadNumber: _passing,  # A tensor holds the numbers already.
    op.Round: _passing,
    op.RowNorm: lambda node, x: _Layer(partial(_normalize, node.inputs[0], x.norm)),
    op.Unproject: lambda _, x: _Layer(
        partial(_unproject, shape_of(x.dtype)), center=x.center, axes=x.axes
    ),
}

_INVERSES: dict[type, Callable[[op.Node, Any], _Layer]] = {
    op.Affine: _affine,
    op.ByPosition: _by_position,
    op.Fill: lambda *_: _Layer(_unfill),
    op.Interpolate: lambda _, x: _Layer(_inverse_interpolation, knots=x.knots),
    op.PowerTransform: lambda _, x: _Layer(partial(_inverse_power, x.signed), arms=x.arms),
    op.Probit: lambda *_: _Layer(_inverse_probit),
    op.SignedLog: lambda *_: _Layer(_inverse_signed_log),
}
