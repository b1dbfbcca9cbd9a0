"""How a frame gets into each database, and a scaler's query is run on it."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import polars as pl

TABLE = 'my "table'
TYPES = {
    pl.String: "TEXT",
    pl.Float64: "DOUBLE PRECISION",
    pl.Float32: "REAL",
    pl.Datetime: "TIMESTAMP",
    "zoned": "TIMESTAMPTZ",
    pl.Time: "TIME",
    pl.Duration: "INTERVAL",
    pl.Date: "DATE",
    pl.Boolean: "BOOLEAN",
    pl.Decimal: "DECIMAL(9, 2)",
}
OWN_TYPES = {
    "mysql": {
        pl.Float32: "FLOAT",
        pl.Datetime: "DATETIME(6)",
        "zoned": "DATETIME(6)",
        pl.Time: "TIME(6)",
    },
    "trino": {
        pl.String: "VARCHAR",
        pl.Float64: "DOUBLE",
        pl.Datetime: "TIMESTAMP(6)",
        "zoned": "TIMESTAMP(6) WITH TIME ZONE",
        pl.Time: "TIME(6)",
        pl.Duration: "INTERVAL DAY TO SECOND",
    },
}


def run(connection, dialect, scaler, data, **own_types):
    """Return the names and the rows of the result, in the order of its first column."""
    mark = "`" if dialect == "mysql" else '"'
    known = TYPES | OWN_TYPES.get(dialect, {})
    types = [
        own_types.get(name)
        or known.get("zoned" if getattr(dtype, "time_zone", None) else dtype.base_type(), "BIGINT")
        for name, dtype in data.schema.items()
    ]
    table, *names = (mark + x.replace(mark, mark * 2) + mark for x in (TABLE, *data.columns))
    cursor = connection.cursor()
    cursor.execute(f"DROP TABLE IF EXISTS {table}")
    columns = ", ".join(map(" ".join, zip(names, types, strict=True)))
    cursor.execute(f"CREATE TABLE {table} ({columns})" + " ENGINE MyISAM" * (dialect == "mysql"))
    if dialect == "duckdb":
        cursor.execute("SET TimeZone = 'Asia/Tokyo'")
        cursor.register("given", data.to_arrow().rename_columns(list(map(str, range(data.width)))))
        cursor.execute(f"INSERT INTO {table} FROM given")
    elif dialect == "trino":
        rows = ", ".join(f"ROW({', '.join(map(in_trino, row))})" for row in data.rows())
        casts = ", ".join(f"CAST(c{n} AS {kind})" for n, kind in enumerate(types))
        places = ", ".join(f"c{n}" for n in range(data.width))
        cursor.execute(f"INSERT INTO {table} SELECT {casts} FROM (VALUES {rows}) t({places})")
        cursor.fetchall()
    else:
        if dialect == "mysql":
            cursor.execute("SET time_zone = '+00:00'")
        marks = ", ".join(["?" if dialect == "sqlite" else "%s"] * data.width)
        rows = [[stored(value, dialect) for value in row] for row in data.rows()]
        cursor.executemany(f"INSERT INTO {table} VALUES ({marks})", rows)
        if (
            dialect == "postgres"
        ):  # Without statistics it expects many rows, and compiles the query.
            cursor.execute(f"ANALYZE {table}")
    cursor.execute(scaler.to_sql(TABLE, dialect))
    rows = sorted(map(tuple, cursor.fetchall()), key=lambda row: row[0])
    return [field[0] for field in cursor.description], rows


def stored(value, dialect):
    if isinstance(value, datetime) and value.tzinfo:
        # Old zones have offsets with seconds, which SQLite does not read.
        is_plain = dialect == "sqlite" and not value.utcoffset() % timedelta(minutes=1)
        value = value if is_plain else value.astimezone(UTC)
    return str(value) if dialect == "sqlite" and isinstance(value, date | time | Decimal) else value


def in_trino(value):
    if isinstance(value, timedelta):
        return f"INTERVAL '0.001' SECOND * {value // timedelta(milliseconds=1)}"
    if isinstance(value, float):
        value = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}.get(str(value), value)
    return "NULL" if value is None else "'" + str(stored(value, "trino")).replace("'", "''") + "'"
