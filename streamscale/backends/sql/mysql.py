"""What MySQL needs said in its own way: it has no infinity, and it compares text loosely."""

import sys

from sqlglot import exp

from streamscale.backends.sql.syntax import Sql, call, is_zero, literal, non_finite

_ADVICE = "MySQL cannot hold this infinite result. Guard a divisor or a logarithm with NULLIF"


def exact(text: Sql) -> Sql:
    """MySQL's default collation ignores case and accents, and older ones ignore final spaces."""
    charset = exp.DataType(this=exp.DataType.Type.CHARACTER_SET, kind=exp.var("utf8mb4"))
    converted = exp.Cast(this=text.copy(), to=charset)
    return exp.Collate(this=converted, expression=exp.var("utf8mb4_0900_bin"))


def overflow() -> Sql:
    """Stops the query, with an error that quotes this expression and so gives the advice.

    A null in place of an infinity would be imputed by a later step, and would not be clipped.
    """
    return call("EXP", literal(1000) + call("LENGTH", literal(_ADVICE)))


def may_overflow(value: Sql) -> bool:
    return any(text.name == _ADVICE for text in value.find_all(exp.Literal))


def remove_infinities(value: Sql) -> bool:
    """Rewrites each test against an infinity for finite data. False if any other is left."""
    for constant, number in non_finite(value):
        test, side = constant.parent, constant.arg_key
        largest = literal(sys.float_info.max if number > 0 else -sys.float_info.max)
        beyond, within = (exp.GT, exp.LTE) if number > 0 else (exp.LT, exp.GTE)
        if isinstance(test, exp.Mul) and is_zero(test.expression):  # This spells NaN.
            test.replace(exp.null())
        elif isinstance(test, exp.If) and side == "this":  # A category, which no row can have.
            constant.replace(exp.null())
        elif isinstance(test, exp.In) and side == "expressions" and len(test.expressions) > 1:
            constant.pop()
        elif isinstance(test, exp.In | exp.EQ) and side != "this":
            test.replace(beyond(this=test.this, expression=largest))
        elif isinstance(test, exp.LT) and side == "expression" and number > 0:
            test.replace(within(this=test.this, expression=largest))
        else:
            return False
    return True
