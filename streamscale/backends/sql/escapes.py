"""Spelling out the control characters of a query, so that it is safe to show and means the same."""

import re
from functools import reduce

from sqlglot import exp

from streamscale.backends.sql.syntax import Sql, call, literal

# Those that steer a terminal or reorder a line. A tab and a line feed do neither.
CONTROL = re.compile("([\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069])")


def escape(select: Sql, dialect: str) -> None:
    """Text has escapes in every dialect, but a name has them only in some."""
    for text in list(select.find_all(exp.Literal)):
        # In MySQL, what a backslash means depends on the server's mode.
        if CONTROL.search(text.name) or (dialect == "mysql" and "\\" in text.name):
            text.replace(_text(text.name, dialect))
    for name in list(select.find_all(exp.Identifier)):
        if not CONTROL.search(name.name):
            continue
        if dialect == "postgres":
            name.replace(exp.var('U&"' + _numbered(name.name, "\\{:04X}") + '"'))
        elif dialect == "bigquery":
            name.replace(exp.var("`" + _numbered(name.name, "\\u{:04X}") + "`"))


def _text(text: str, dialect: str) -> Sql:
    if dialect == "mysql":
        return exp.var(f"_utf8mb4 X'{text.encode().hex()}'")
    function = "CHAR" if dialect == "sqlite" else "CHR"
    parts = [
        call(function, literal(ord(part))) if CONTROL.match(part) else literal(part)
        for part in filter(None, CONTROL.split(text))
    ]
    return exp.paren(reduce(lambda a, b: exp.DPipe(this=a, expression=b), parts), copy=False)


def _numbered(name: str, form: str) -> str:
    """Quotes and backslashes are escaped too, since they would end the name or start an escape."""
    return re.sub(f'{CONTROL.pattern}|["`\\\\\n]', lambda found: form.format(ord(found[0])), name)
