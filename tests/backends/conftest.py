import getpass
import glob
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from streamscale.steps import KINDS
from tests.backends import engines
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


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="session")
def postgres():
    """A connection to a PostgreSQL server of our own, on loopback."""
    import psycopg

    found = glob.glob("/usr/lib/postgresql/*/bin/initdb") or [shutil.which("initdb")]
    if found[-1] is None:
        pytest.skip("PostgreSQL's server is not installed")
    programs = os.path.dirname(found[-1])
    port = free_port()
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
        settings = ["-h", "127.0.0.1", "-p", str(port), "-k", "", "-F", "-c", "TimeZone=Asia/Tokyo"]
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


@pytest.fixture(scope="session")
def trino(tmp_path_factory):
    """A connection to a Trino server of our own, on loopback, with its tables in memory."""
    if not (home := os.environ.get("TRINO_HOME")):
        pytest.skip("TRINO_HOME does not name the folder of Trino's server")
    import trino

    folder, port = tmp_path_factory.mktemp("trino"), free_port()
    (folder / "plugins").mkdir()  # To load them all would take a minute.
    (folder / "plugins/memory").symlink_to(Path(home, "plugin/memory").absolute())
    (folder / "etc/catalog").mkdir(parents=True)
    settings = {
        "jvm.config": ["-Xmx2G", "-XX:TieredStopAtLevel=1", "-XX:ReservedCodeCacheSize=256M"],
        "node.properties": [
            "node.environment=test",
            "node.bind-ip=127.0.0.1",
            "node.internal-address=127.0.0.1",
            f"plugin.dir={folder}/plugins",
        ],
        "config.properties": [
            f"http-server.http.port={port}",
            f"discovery.uri=http://127.0.0.1:{port}",
        ],
        "catalog/memory.properties": ["connector.name=memory"],
    }
    for name, lines in settings.items():
        (folder / "etc" / name).write_text("\n".join(lines))
    command = [sys.executable, f"{home}/bin/launcher.py", "run"]
    command += [f"--etc-dir={folder}/etc", f"--data-dir={folder}/data"]
    place = {"catalog": "memory", "schema": "default", "timezone": "Asia/Tokyo"}
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
        trino.dbapi.connect("127.0.0.1", port, "test", max_attempts=1, **place) as connection,
    ):
        try:
            for _ in range(600):
                assert server.poll() is None, (folder / "log").read_text()[-3000:]
                with suppress(trino.exceptions.Error):
                    connection.cursor().execute("CREATE TABLE ready AS SELECT 1 x").fetchall()
                    break
                time.sleep(0.5)
            yield connection
        finally:
            server.kill()


@contextmanager
def connected(request):
    """Gives a dialect, and what runs a scaler's query over a frame for the names and the rows."""
    import duckdb

    dialect = request.param
    if dialect in ("duckdb", "sqlite"):
        opened = closing(duckdb.connect() if dialect == "duckdb" else sqlite3.connect(":memory:"))
    else:
        opened = nullcontext(request.getfixturevalue(dialect))
    with opened as connection:
        yield dialect, partial(engines.run, connection, dialect)


@pytest.fixture(params=["duckdb", "sqlite", "postgres"])
def database(request):
    """A database that needs no server but PostgreSQL's."""
    with connected(request) as found:
        yield found


@pytest.fixture(params=["duckdb", "sqlite", "postgres", "mysql", "trino"])
def engine(request):
    """Any database but Spark, which is among the peers."""
    with connected(request) as found:
        yield found
