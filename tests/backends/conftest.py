import getpass
import glob
import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing
from datetime import date
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from streamscale.steps import KINDS
from tests.backends.cases import CHAINS, NAMES, column
from tests.support import fit


@pytest.fixture(scope="session", params=range(3))
def case(request, tmp_path_factory):
    """A saved and loaded scaler, data that it has and has not seen, and the plan's result."""
    random = np.random.default_rng(request.param)
    names = random.permutation(
        NAMES + [f"c{n}" for n in range(len(CHAINS) + 2 - len(NAMES))]
    ).tolist()
    kinds = dict(zip(names, ["text", "whole", *(kind for kind, _ in CHAINS)], strict=True))
    kinds |= {"amount": "whole", "class": "text"}  # The targets.
    train, new = (
        pl.DataFrame({name: column(kind, random, 150, is_new) for name, kind in kinds.items()})
        for is_new in (False, True)
    )
    steps = [
        step
        for name, (_, make) in zip(names[2:], CHAINS, strict=True)
        for step in make(name, names[:2])
    ]
    tested_apart = {"cross", "dates", "hash", "lag", "tokens", "window"}
    assert {step.name for step in steps} >= set(KINDS) - tested_apart
    path = tmp_path_factory.mktemp("targets") / "saved"
    fit(train.with_row_index("row"), steps).save(path)
    scaler, data = ss.load(path), pl.concat([train, new]).with_row_index("row")
    return scaler, data, scaler.transform(data, training=False)


@pytest.fixture(scope="session")
def postgres():
    """A connection to a PostgreSQL server of our own, on loopback."""
    import psycopg

    found = glob.glob("/usr/lib/postgresql/*/bin/initdb") or [shutil.which("initdb")]
    if found[-1] is None:
        pytest.skip("PostgreSQL's server is not installed")
    programs = os.path.dirname(found[-1])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        user = "nobody" if os.geteuid() == 0 else None  # The server will not run as root.
        if user:
            shutil.chown(folder, user)
        quietly = {
            "user": user,
            "cwd": folder,
            "stdout": subprocess.DEVNULL,
            "stderr": subprocess.DEVNULL,
        }
        settings = ["-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run([f"{programs}/initdb", "-D", "data", *settings], check=True, **quietly)
        settings = ["-h", "127.0.0.1", "-p", str(port), "-k", "", "-F", "-c", "jit=off"]
        with subprocess.Popen(
            [f"{programs}/postgres", "-D", "data", *settings], **quietly
        ) as server:
            try:
                for _ in range(300):
                    try:
                        connection = psycopg.connect(
                            host="127.0.0.1",
                            port=port,
                            user="test",
                            dbname="postgres",
                            autocommit=True,
                        )
                        break
                    except psycopg.OperationalError:
                        time.sleep(0.1)
                with connection:
                    yield connection
            finally:
                server.terminate()


@pytest.fixture(scope="session")
def mysql():
    """A connection to a MySQL server of our own, which listens on a Unix socket alone."""
    program = os.environ.get("MYSQLD")
    if not program:
        pytest.skip("MYSQLD does not name MySQL's server")
    import pymysql

    with tempfile.TemporaryDirectory() as folder:
        command = [program, "--no-defaults", f"--user={getpass.getuser()}", f"--datadir={folder}/d"]
        subprocess.run([*command, "--initialize-insecure"], check=True, capture_output=True)
        command += [f"--socket={folder}/s", "--skip-networking", "--mysqlx=OFF", "--skip-log-bin"]
        with subprocess.Popen([*command, f"--log-error={folder}/log"]) as server:
            try:
                for _ in range(600):
                    if os.path.exists(f"{folder}/s"):
                        break
                    time.sleep(0.1)
                with pymysql.connect(unix_socket=f"{folder}/s", user="root") as connection:
                    connection.query("CREATE DATABASE test")
                    connection.select_db("test")
                    yield connection
            finally:
                server.kill()


def quoted(name):
    return '"' + name.replace('"', '""') + '"'


@pytest.fixture(params=["duckdb", "sqlite", "postgres"])
def database(request):
    """Runs a scaler's query over a frame, and gives the names and the rows."""
    import duckdb

    dialect = request.param
    types = {
        pl.String: "TEXT",
        pl.Float64: "DOUBLE PRECISION",
        pl.Float32: "REAL",
        pl.Datetime("us"): "TIMESTAMP",
        pl.Datetime("us", "Europe/Paris"): "TIMESTAMPTZ",
        pl.Time: "TIME",
        pl.Duration: "INTERVAL",
        pl.Date: "DATE",
        pl.Boolean: "BOOLEAN",
        pl.Decimal: "DECIMAL(9, 2)",
    }

    def run(connection, scaler, data):
        columns = ", ".join(
            f"{quoted(name)} {types.get(dtype) or types.get(dtype.base_type(), 'BIGINT')}"
            for name, dtype in data.schema.items()
        )
        cursor, rows = connection.cursor(), data.rows()
        if dialect == "sqlite":
            rows = [
                [str(value) if isinstance(value, date | Decimal) else value for value in row]
                for row in rows
            ]
        cursor.execute('DROP TABLE IF EXISTS "my ""table"')
        cursor.execute(f'CREATE TABLE "my ""table" ({columns})')
        if dialect == "duckdb":
            cursor.register(
                "given", data.to_arrow().rename_columns(list(map(str, range(data.width))))
            )
            cursor.execute('INSERT INTO "my ""table" FROM given')
        else:
            marks = ", ".join(["%s" if dialect == "postgres" else "?"] * data.width)
            cursor.executemany(f'INSERT INTO "my ""table" VALUES ({marks})', rows)
        cursor.execute(scaler.to_sql('my "table', dialect))
        return [field[0] for field in cursor.description], sorted(
            cursor.fetchall(), key=lambda row: row[0]
        )

    if dialect == "postgres":
        server = request.getfixturevalue("postgres")
        yield dialect, lambda *arguments: run(server, *arguments)
        return
    with closing(
        duckdb.connect() if dialect == "duckdb" else sqlite3.connect(":memory:")
    ) as connection:
        yield dialect, lambda *arguments: run(connection, *arguments)
