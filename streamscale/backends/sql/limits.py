"""What each database takes: its names, and the width and length of a query."""

import csv
import math
import re
import unicodedata
from typing import NamedTuple

from streamscale.errors import UsageError


class Limits(NamedTuple):
    """The limits that a database's makers publish, or that it has by default."""

    columns: float = math.inf  # In any one SELECT.
    name_bytes: float = math.inf  # PostgreSQL and Redshift would cut a longer name silently.
    name_characters: float = math.inf
    query_bytes: float = math.inf
    joins: float = math.inf
    tells_case: bool = False  # Whether quoted names that differ only by case are two names.


LIMITS = {
    "bigquery": Limits(columns=10_000, name_characters=300, query_bytes=1_024_000),
    "databricks": Limits(query_bytes=16 * 2**20),
    "duckdb": Limits(),
    "mysql": Limits(columns=4096, name_bytes=255, query_bytes=64 * 2**20),
    "postgres": Limits(columns=1664, name_bytes=63, tells_case=True),
    "redshift": Limits(columns=1600, name_bytes=127, query_bytes=16 * 10**6),
    "snowflake": Limits(name_characters=255, tells_case=True),
    "spark": Limits(),
    "sqlite": Limits(columns=2000),
    "trino": Limits(query_bytes=10**6, joins=70),  # A join can take two of its 150 stages.
}

_UNQUOTED = re.compile("[A-Za-z_][A-Za-z0-9_$]*")
_BIGQUERY_SIGNS = "&%=+:'<>#|"
_BIGQUERY_KINDS = ("L", "N", "M", "Pc", "Pd", "Zs")  # These are Unicode's categories.
_BIGQUERY_PREFIXES = (
    "_TABLE_", "_FILE_", "_PARTITION", "_ROW_TIMESTAMP", "__ROOT__", "_COLIDENTIFIER",
)  # fmt: skip


class Names:
    """The names that a table and its columns have in a database.

    Snowflake stores a name in capitals unless it was quoted. If the table's own name is quoted,
    its columns are taken to have been quoted too.
    """

    def __init__(self, table: str, dialect: str) -> None:
        parts = next(csv.reader([table], delimiter=".")) if table.isprintable() else []
        if not (1 <= len(parts) <= 3 and all(parts)):
            raise UsageError(f"{table!r} is not a table's name, such as trips or sales.trips.")
        if dialect == "snowflake":
            parts = [part if f'"{part}"' in table else _in_capitals(part) for part in parts]
        self.table, self._dialect = parts, dialect
        self._is_folded = dialect == "snowflake" and not table.endswith('"')

    def of(self, column: str) -> str:
        if self._dialect == "bigquery":
            return "".join(x if _suits_bigquery(x) else "_" for x in column)
        return _in_capitals(column) if self._is_folded else column

    def can_hold(self, column: str) -> bool:
        name, limits = self.of(column), LIMITS[self._dialect]
        if not name or "\0" in name:
            return False
        if self._dialect == "bigquery" and name.upper().startswith(_BIGQUERY_PREFIXES):
            return False
        if self._dialect == "mysql" and (max(name) > "\uffff" or name[0] <= " "):
            return False  # It would change these.
        return len(name) <= limits.name_characters and len(name.encode()) <= limits.name_bytes

    def alike(self, columns: list[str]) -> list[str]:
        """Return some columns that the database would take for one, if there are any."""
        spellings: dict[str, list[str]] = {}
        for column in columns:
            name = self.of(column) if LIMITS[self._dialect].tells_case else self.of(column).lower()
            spellings.setdefault(name, []).append(column)
        return next((alike for alike in spellings.values() if len(alike) > 1), [])


def _in_capitals(name: str) -> str:
    return name.upper() if _UNQUOTED.fullmatch(name) else name


def _suits_bigquery(character: str) -> bool:
    kind = unicodedata.category(character)
    return character in _BIGQUERY_SIGNS or kind.startswith(_BIGQUERY_KINDS)
