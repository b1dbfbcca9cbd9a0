import logging
import os
from uuid import uuid4

import pytest

from streamscale.cli import main
from tests.support import FLIGHTS, lake_of, sample

# No test may find real credentials, or go looking for them on the network.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_DEFAULT_REGION="us-east-1",
    NO_PROXY="127.0.0.1",
    no_proxy="127.0.0.1",
)


@pytest.fixture
def lake(tmp_path):
    return lake_of(tmp_path / "lake", sample(), 4)


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command line in the test's folder; gives the status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def s3_options():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    port = server.get_host_and_port()[1]
    yield {
        "key": "DUMMYKEY123",
        "secret": "dummy-secret-456",
        "endpoint_url": f"http://127.0.0.1:{port}",
    }
    server.stop()


@pytest.fixture
def bucket(s3_options):
    """An empty bucket's URL, and a filesystem that reaches it."""
    import s3fs

    fs, name = s3fs.S3FileSystem(**s3_options, use_listings_cache=False), uuid4().hex
    fs.mkdir(name)
    return f"s3://{name}", fs


@pytest.fixture(scope="session")
def flights_lake(tmp_path_factory):
    FLIGHTS["build"](root := tmp_path_factory.mktemp("flights"))
    return root
