"""Tests beside other programs. Each skips where its program is not installed."""

import os
import socket
import sys
import warnings
from importlib.util import find_spec

import pytest


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    """A local session that listens on loopback alone."""
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    settings = {
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.session.timeZone": "Asia/Tokyo",  # In UTC, a lost zone would not show.
        "spark.sql.shuffle.partitions": "1",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
    }
    if find_spec("grpc"):  # It also serves Spark Connect, to a client in another process.
        with socket.create_server(("127.0.0.1", 0)) as free:
            settings["spark.connect.grpc.binding.port"] = str(free.getsockname()[1])
        settings["spark.connect.grpc.binding.address"] = "127.0.0.1"
        settings["spark.plugins"] = "org.apache.spark.sql.connect.SparkConnectPlugin"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
        builder = pytest.importorskip("pyspark.sql").SparkSession.builder
        if port := os.environ.get("TEST_SPARK_CONNECT_PORT"):
            session = builder.remote(f"sc://127.0.0.1:{int(port)}").getOrCreate()
        else:
            session = builder.master("local[1]").config(map=settings).getOrCreate()
    yield session
    session.stop()
