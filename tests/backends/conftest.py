import glob
import os
import shutil
import socket
import subprocess
import tempfile
import time

import pytest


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
        subprocess.run(
            [
                f"{programs}/initdb",
                "-D",
                "data",
                "-U",
                "test",
                "-A",
                "trust",
                "-E",
                "UTF8",
                "--no-locale",
                "--no-sync",
            ],
            check=True,
            **quietly,
        )
        with subprocess.Popen(
            [
                f"{programs}/postgres",
                "-D",
                "data",
                "-h",
                "127.0.0.1",
                "-p",
                str(port),
                "-k",
                "",
                "-F",
                "-c",
                "jit=off",
            ],
            **quietly,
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
