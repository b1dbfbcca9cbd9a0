"""The arithmetic of each elementwise operation, written once as an expression tree.

A backend runs a tree by supplying these primitives:

    number, table            a constant, and a constant array
    + - * / pow              IEEE arithmetic, which never raises an error
    divide                   division by a value that is known not to be zero
    abs sqrt log exp sin cos floor
    less equal is_nan or     tests; `less` is false for NaN, and `equal` is never given two
    choose                   the second argument where the test holds, and otherwise the third
    search, pick             the index of a table's last entry at or below a value; an entry

It may also supply any operator in `_DERIVED`, if it has a faster or more exact one. Saved scalers
must keep their bits, so the order of the arithmetic here must never change.

`RowNorm` and `Project` are not here, since they work across a matrix or a list of any length.
"""

import math
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from functools import lru_cache, partial, reduce
from typing import Any, TypeAlias

from streamscale import graph as op
from streamscale.graph.expression.formula import Operand, Term, apply

Primitives: TypeAlias = Mapping[str, Callable[..., Any]]

# `compiled` writes these primitives in line, since NumPy's arrays and Python's floats share them.
INFIX = {
    **{sign: f"({{}} {sign} {{}})" for sign in "+-*"},
    "divide": "({} / {})",
    "less": "({} < {})",
    "equal": "({} == {})",
    "or": "({} | {})",
}
_LONGEST_LINE = 500  # Python's parser stops at 200 nested brackets.

# In a power transform near zero, short series replace log1p and expm1, which SQL and ONNX lack.
# Polynomials list their highest power first.
_NEAR_ZERO = 1e-3
_LOG1P = (-1 / 4, 1 / 3, -1 / 2, 1.0)
_EXPM1 = (1 / 24, 1 / 6, 1 / 2, 1.0)

# These are the constants of log1p in Sun's fdlibm (1993): the logarithm of 2 in two parts, and a
# polynomial for the rest, with its lowest power first.
_LN2 = (6.93147180369123816490e-01, 1.90821492927058770002e-10)
_ATANH = (
    6.666666666666735130e-01, 3.999999999940941908e-01, 2.857142874366239149e-01,
    2.222219843214978396e-01, 1.818357216161805012e-01, 1.531383769920937332e-01,
    1.479819860511658591e-01,
)  # fmt: skip

# These come from Wichura, "Algorithm AS 241: The percentage points of the normal distribution"
# (1988). Its third branch, for the far tails, is not needed within `Probit.MARGIN`.
_CENTRAL = (
    (2509.0809287301226727, 33430.575583588128105, 67265.770927008700853, 45921.953931549871457,
     13731.693765509461125, 1971.5909503065514427, 133.14166789178437745, 3.3871328727963666080),
    (5226.4952788528545610, 28729.085735721942674, 39307.895800092710610, 21213.794301586595867,
     5394.1960214247511077, 687.18700749205790830, 42.313330701600911252, 1.0),
)  # fmt: skip
_TAIL = (
    (7.74545014278341407640e-4, 2.27238449892691845833e-2, 0.241780725177450611770,
     1.27045825245236838258, 3.64784832476320460504, 5.76949722146069140550,
     4.63033784615654529590, 1.42343711074968357734),
    (1.05075007164441684324e-9, 5.47593808499534494600e-4, 1.51986665636164571966e-2,
     0.148103976427480074590, 0.689767334985100004550, 1.67638483018380384940,
     2.05319162663775882187, 1.0),
)  # fmt: skip

_less, _equal, _divide = partial(apply, "less"), partial(apply, "equal"), partial(apply, "divide")
_choose = partial(apply, "choose")


def tree_of(operation: op.Operation) -> Term:
    """Return the tree for an operation that is in `DEFINITIONS`.

    A `Clamp` by group takes the row's bounds as its second and third inputs.
    """
    define = next(DEFINITIONS[kind] for kind in type(operation).__mro__ if kind in DEFINITIONS)
    return define(operation, Term.input(0))


def evaluate(
    tree: Term,
    inputs: Sequence[Any],
    primitives: Primitives,
    share: Callable[[Any], Any] = lambda value: value,
) -> Any:
    """Return a tree's value in a backend. `share` names a value that is used more than once."""
    terms = _expanded(tree, primitives).walk()
    readers = Counter(argument for term in terms for argument in term.arguments)
    values: dict[Term, Any] = {}
    for term in terms:
        if term.operator == "input":
            value = inputs[int(term.value)]  # type: ignore[arg-type]
        elif not term.arguments:
            value = primitives[term.operator](term.value)
        else:
            value = primitives[term.operator](*map(values.get, term.arguments))
            value = share(value) if readers[term] > 1 else value
        values[term] = value
    return value


def compiled(
    tree: Term, inputs: int, primitives: Mapping[str, Callable[..., Any] | str]
) -> Callable[..., Any]:
    """Return a Python function for a tree. A primitive is a function, or a template of source.

    On one record, that is 7 to 18 times as fast as calling a function for each term. The source
    holds only those templates and numbered names, and nothing from a saved file.
    """
    constants: list[object] = []
    lines: list[str] = []

    def constant(value: object) -> str:
        constants.append(value)
        return f"c{len(constants) - 1}"

    def variable(source: str) -> str:
        lines.append(f"v{len(lines)} = {source}")
        return f"v{len(lines) - 1}"

    def write(operator: str, *arguments: Any) -> str:
        if isinstance(meaning := primitives[operator], str):
            source = meaning.format(*arguments)
        elif operator in ("number", "table"):
            source = constant(meaning(*arguments))
        else:
            source = f"{constant(meaning)}({', '.join(arguments)})"
        return variable(source) if len(source) > _LONGEST_LINE else source

    names = [f"x{position}" for position in range(inputs)]
    result = evaluate(tree, names, {name: partial(write, name) for name in primitives}, variable)
    body = "; ".join([*lines, f"return {result}"])
    return _factory(len(constants), ", ".join(names), body)(*constants)


@lru_cache(maxsize=256)
def _factory(constants: int, parameters: str, body: str) -> Callable[..., Callable[..., Any]]:
    """Return what makes a function from its constants. Columns with one shape of tree share it."""
    names = ", ".join(f"c{number}" for number in range(constants))
    scope: dict[str, Any] = {"__name__": __name__}
    exec(f"def make({names}):\n def run({parameters}): {body}\n return run", scope)
    make: Callable[..., Callable[..., Any]] = scope["make"]
    return make


def _expanded(tree: Term, known: Container[str]) -> Term:
    """Return the tree with a definition in place of each derived operator that is not known."""
    new: dict[Term, Term] = {}
    for term in tree.walk():
        arguments = tuple(new[argument] for argument in term.arguments)
        if term.operator in _DERIVED and term.operator not in known:
            new[term] = _DERIVED[term.operator](*arguments)
        else:
            new[term] = Term(term.operator, arguments) if arguments else term
    return new[tree]


def _affine(affine: op.Affine, x: Term) -> Term:
    return x - affine.center if affine.scale == 1 else _divide(x - affine.center, affine.scale)


def _clamp(clamp: op.Clamp, x: Term) -> Term:
    if clamp.groups:
        return _clamped(x, Term.input(1), Term.input(2))
    return _clamped(x, clamp.lower, clamp.upper)


def _clamped(x: Term, lower: "Operand | None", upper: "Operand | None") -> Term:
    """Bound a value. Unlike NumPy's `clip`, this keeps the sign of a zero at a bound of zero."""
    capped = x if upper is None else _choose(_less(upper, x), upper, x)
    return capped if lower is None else _choose(_less(x, lower), lower, capped)


def _interpolate(interpolate: op.Interpolate, x: Term) -> Term:
    segments = interpolate.segments()
    knots, at, after, slopes = (Term("table", value=tuple(part.tolist())) for part in segments)
    first, last = segments[0][[0, -1]]
    held = apply("clip", x, first, last)
    pick = partial(apply, "pick", apply("search", held, knots))
    beyond = held - pick(knots)
    level = _choose(_equal(beyond, 0), pick(at), pick(after) + beyond * pick(slopes))
    return _if_finite(x, _choose(_less(last, x), 1, level))


def _probit(probit: op.Probit, x: Term) -> Term:
    def ratio(polynomials: Sequence[Sequence[float]], t: Term) -> Term:
        return _divide(*(_polynomial(coefficients, t) for coefficients in polynomials))

    level = apply("clip", x, probit.MARGIN, 1 - probit.MARGIN)
    q = level - 0.5
    depth = (-(apply("lesser", level, 1 - level).log())).sqrt()
    tail = apply("copysign", ratio(_TAIL, depth - 1.6), q)
    central = q * ratio(_CENTRAL, 0.180625 - q * q)
    return _if_finite(x, _choose(_less(0.425, abs(q)), tail, central))


def _power(transform: op.PowerTransform, x: Term) -> Term:
    is_negative, size = _less(x, 0), abs(x)

    def by_sign(below: float, above: float) -> Operand:
        return below if below == above else _choose(is_negative, below, above)

    start, unit, exponent, weight, offset = map(by_sign, *transform.arms)
    # The series serves an exponent of zero, so any divisor will do there.
    divisor = by_sign(*(arm.exponent or 1.0 for arm in transform.arms))
    step = _divide(size - start, unit)
    logarithm = _divide(size + 1 if transform.signed else size, unit).log()
    level = _choose(_less(abs(step), _NEAR_ZERO), step * _polynomial(_LOG1P, step), logarithm)
    power = exponent * level
    series, exact = level * _polynomial(_EXPM1, power), _divide(power.exp() - 1, divisor)
    curve = _choose(_less(abs(power), _NEAR_ZERO), series, exact)
    curve = curve * weight + offset if transform.signed else _choose(_less(0, x), curve, math.nan)
    return _choose(_less(size, math.inf), curve, x)


def _log1p(x: Term) -> Term:
    """Return `log(1 + x)` by the steps of the GNU C library, and so with the bits of Polars there.

    To be accurate is not enough. If values differ only in their ninth digit, a later scaling
    magnifies the last bit of their logarithms to 1e-6.
    """
    is_ordinary = _choose(_less(x, 2.0**-29), 0, _choose(_less(x, math.inf), 1, 0))
    held = _choose(_equal(is_ordinary, 1), x, 1)
    whole = held + 1
    # The sum is 2**k * (1 + f), and `lost` is the share of it that rounding took.
    k = apply("floor", _divide(whole.log(), math.log(2)) + 0.5)
    f = _choose(_equal(k, 0), held, whole * apply("pow", 0.5, k) - 1)
    lost = _choose(_equal(k, 0), 0, _divide(held - (whole - 1), whole))
    s, half_square = _divide(f, f + 2), 0.5 * f * f
    z, (a, b, c, d, e, g, h) = s * s, _ATANH
    z2 = z * z
    rest = z * a + z2 * (z * c + b) + z2 * z2 * (z * e + d) + z2 * z2 * z2 * (z * h + g)
    small = s * (half_square + rest) + (k * _LN2[1] + lost)
    logarithm = k * _LN2[0] - (half_square - small - f)
    return _choose(_equal(is_ordinary, 1), logarithm, _choose(_less(x, 1), x * (1 - 0.5 * x), x))


def _formula(formula: op.Formula, _: Term) -> Term:
    """Keep a missing input from being lost in a branch that is not taken, or in `1 ** x`."""
    if all(term.operator not in ("where", "pow") for term in formula.result.walk()):
        return formula.result
    return _unless_nan(formula.result, *map(Term.input, range(formula.inputs)))


def _polynomial(coefficients: Sequence[float], x: Term) -> Term:
    first, second, *rest = coefficients
    return reduce(lambda total, coefficient: total * x + coefficient, rest, first * x + second)


def _if_finite(x: Term, result: Term) -> Term:
    return _choose(apply("is_finite", x), result, x)


def _unless_nan(result: Term, *terms: Term) -> Term:
    """Return `result` unless a term is missing. Their sum is then null in SQL if one is null."""
    tests = [apply("is_nan", term) for term in terms if term.operator != "number"]
    if not tests:
        return result
    return _choose(reduce(partial(apply, "or"), tests), reduce(partial(apply, "+"), terms), result)


DEFINITIONS: dict[type, Callable[[Any, Term], Term]] = {
    op.Affine: _affine,
    op.Stretch: lambda stretch, x: x * stretch.width + stretch.addend,
    op.Clamp: _clamp,
    op.SignedLog: lambda _, x: apply("copysign", apply("log1p", abs(x)), x),
    op.Interpolate: _interpolate,
    op.Probit: _probit,
    op.PowerTransform: _power,
    op.Formula: _formula,
}

_DERIVED: dict[str, Callable[..., Term]] = {
    "<": lambda a, b: _unless_nan(_choose(_less(a, b), 1, 0), a, b),
    "<=": lambda a, b: _unless_nan(_choose(_less(b, a), 0, 1), a, b),
    "==": lambda a, b: _unless_nan(_choose(_equal(a, b), 1, 0), a, b),
    "min": lambda a, b: _unless_nan(_choose(_less(b, a), b, a), a, b),
    "max": lambda a, b: _unless_nan(_choose(_less(a, b), b, a), a, b),
    "where": lambda test, a, b: _unless_nan(_choose(_equal(test, 0), b, a), test),
    "is_finite": lambda x: _less(abs(x), math.inf),
    # These two may give a zero either sign.
    "clip": _clamped,
    "lesser": lambda a, b: _choose(_less(b, a), b, a),
    # The first argument of these two is never negative. Adding 1 would round a small one away.
    "copysign": lambda size, x: size * _choose(_less(x, 0), -1, 1),
    "log1p": _log1p,
}
