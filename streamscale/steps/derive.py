"""The step that adds columns from SQL expressions."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import polars as pl

from streamscale.base.columns import holds_numbers, is_plain
from streamscale.base.dates import lost_zone
from streamscale.errors import UsageError, shown
from streamscale.graph import Column, Copy, Formula, Node, Operation, RowExpression, Term
from streamscale.graph.expression.parsing import names_in, parse
from streamscale.graph.rules import BrokenRuleError
from streamscale.graph.signatures import result_roles, result_types
from streamscale.steps.protocol import AllColumns, Found, Outcome, Outputs

_CLOCK_READERS = ("extract", "datediff", "cast", "trycast", "dpipe", "concat")
# Saved scalers hold a `Formula` for exactly these, and an update must build the same operation.
_PLAIN_ARITHMETIC = ("+", "-", "*", "/", "abs", "sqrt", "log", "exp")


class Derive(AllColumns):
    """Add a column for each keyword, computed from a SQL expression on one row.

    The columns that it reads stay as they are. See docs/derived-columns.md for the functions.

    Args:
        **expressions: The name of each new column, with its expression. An expression may name an
            earlier keyword.

    >>> import streamscale as ss
    >>> trips = pl.DataFrame({"fare": [6.0, 20.0], "miles": [1, 10]})
    >>> ss.fit(trips, ss.Derive(per_mile="fare / miles")).transform(trips)["per_mile"].to_list()
    [6.0, 2.0]
    """

    name = "derive"
    leaves_unscaled = True
    keeps_inputs = True
    wants = "one value a row"

    def __init__(self, /, *columns: object, **expressions: str) -> None:
        if columns or not expressions:
            raise UsageError(
                "Derive takes no columns, but a name and an expression for each new one, as in "
                "Derive(per_mile='fare / distance')."
            )
        read: list[str] = []
        for place, (name, text) in enumerate(expressions.items()):
            names = names_in(_checked(name, text))
            if later := [found for found in names if found in list(expressions)[place:]]:
                raise UsageError(
                    f"Derive cannot make {name!r} from {later[0]!r}, which it has not made yet. "
                    "Give each new column a new name, and put it before those that use it."
                )
            read += [found for found in names if found not in expressions]
        super().__init__(*dict.fromkeys(read))
        self.expressions = expressions

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.expressions)

    def accepts(self, dtype: pl.DataType) -> bool:
        return is_plain(dtype)

    def outputs(self, xs: tuple[Column, ...]) -> Outputs:
        return [*xs, *(node.outputs[0] for node in self._nodes(xs))]

    def build(self, xs: tuple[Column, ...], found: Found) -> Outcome:
        notes = [f"= {text}" for text in self.expressions.values()]
        details = pl.DataFrame({"column": list(self.expressions), "note": notes})
        nodes = list(self._nodes(xs))
        for x in xs:
            if hidden := found.hidden_zone(x.name):
                for node, text in zip(nodes, self.expressions.values(), strict=True):
                    is_moment = node.outputs[0].dtype == pl.Datetime  # Dates may read it next.
                    if x in node.inputs and (is_moment or _reads_clock(parse(text), x.name)):
                        raise lost_zone(x.name, hidden, "Derive")
        return Outcome(nodes, details=details)

    def sources(self, output: str, inputs: Sequence[str]) -> Sequence[str]:
        if output not in self.expressions:
            return [output]
        read = names_in(parse(self.expressions[output]))
        return [source for name in read for source in self.sources(name, inputs)]

    def note_on(self, column: str) -> str:
        reached = {column: ""}
        for name, text in self.expressions.items():
            if reached.keys() & names_in(parse(text)):
                reached[name] = f"{name} = {text}"
        return f"read for {'; '.join(filter(None, reached.values()))}"

    def _nodes(self, xs: Sequence[Column]) -> Iterator[Node]:
        known = {x.name: x for x in xs}
        for name, text in self.expressions.items():
            inputs = [known[found] for found in names_in(parse(text))]
            operation = _operation(text, inputs)
            [dtype] = result_types(operation, [x.dtype for x in inputs])
            known[name] = Column(name, dtype, *result_roles(operation, inputs[0].role, 1))
            yield Node(operation, inputs, known[name])

    def _with_options(self, options: Mapping[str, Any]) -> Self:
        return type(self)(**options)

    def __repr__(self) -> str:
        given = ", ".join(f"{name}={text!r}" for name, text in self.expressions.items())
        are_words = all(name.isidentifier() for name in self.expressions)
        return f"{type(self).__name__}({given if are_words else f'**{self.expressions!r}'})"


def _checked(name: str, text: object) -> Term:
    if not isinstance(text, str):
        raise UsageError(f"Derive takes SQL as text, but {name!r} is {shown(text)}.")
    try:
        tree = parse(text)
    except UsageError as error:
        raise UsageError(f"Derive cannot make {name!r} from {text[:200]!r}: {error}.") from error
    if not names_in(tree):
        raise UsageError(
            f"Derive would make {name!r} a constant, since {text[:200]!r} reads no column. In SQL, "
            "double quotes name a column, and single ones hold text."
        )
    return tree


def _reads_clock(tree: Term, column: str) -> bool:
    """Return whether the result may depend on the column's zone, and not just on its instants."""
    calls = (term for term in tree.walk() if term.operator in _CLOCK_READERS)
    return any(column in names_in(call) and not _is_epoch(call.arguments[0]) for call in calls)


def _is_epoch(term: Term) -> bool:
    return (term.operator, term.value) == ("constant", "epoch")


def _operation(text: str, inputs: Sequence[Column]) -> Operation:
    """Return an expression's operation. A formula is preferred: it is faster, and exports."""
    tree, names = parse(text), [x.name for x in inputs]
    if tree.operator == "column":
        return Copy()
    if all(holds_numbers(x.dtype) for x in inputs):
        with suppress(BrokenRuleError):
            return Formula(_as_formula(tree, names), len(inputs))
    return RowExpression(text, tuple(x.dtype for x in inputs))


def _as_formula(tree: Term, names: list[str]) -> Term:
    """Return a parsed tree with inputs for its columns, if it is plain arithmetic."""
    parts = tuple(_as_formula(part, names) for part in tree.arguments)
    match tree:
        case Term("column", value=str(name)):
            return Term.input(names.index(name))
        case Term("constant", value=int() | float() as number):
            return Term("number", value=float(number))
        case Term("neg", [_]):
            return -parts[0]
        case Term("pow", [_, Term("constant", value=2)]):
            return parts[0] * parts[0]
        case Term(operator) if operator in _PLAIN_ARITHMETIC:
            return Term(operator, parts)
    raise BrokenRuleError("a formula is plain arithmetic")
