"""A pipeline that holds a scaler is logged with MLflow, and served by it."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from importlib.util import find_spec

import numpy as np
import pytest

from tests.support import run_python, sample

pytestmark = pytest.mark.skipif(not find_spec("mlflow"), reason="MLflow is not installed")

LOG = """
import json, mlflow, pandas as pd, streamscale as ss
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from streamscale.sklearn import Transformer

data = pd.read_parquet("data.parquet")
features = data[["x", "city"]]
scaler = ss.fit(features, [ss.Standard("x"), ss.OneHot("city")])
model = make_pipeline(Transformer.from_scaler(scaler), Ridge()).fit(features, data["heavy"])
logged = mlflow.sklearn.log_model(
    model,
    name="model",
    input_example=features[:2],
    serialization_format="cloudpickle",
    pip_requirements=["streamscale[sklearn]"],
)
print(json.dumps([logged.model_uri, model.predict(features[:5]).tolist()]))
"""


@contextmanager
def serving(uri, **options):
    """The port of a model server on loopback, once it listens."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "models", "serve", "--env-manager=local"]
    command += [f"--model-uri={uri}", "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen(command, start_new_session=True, **options) as server:
        try:
            deadline = time.monotonic() + 180
            while True:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            yield port
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)


def test_a_served_model_predicts_as_the_pipeline_did(tmp_path):
    (data := sample()).write_parquet(tmp_path / "data.parquet")
    environment = os.environ | {
        "DO_NOT_TRACK": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
    }
    options = {"cwd": tmp_path, "env": environment}
    uri, expected = json.loads(run_python(LOG, **options).splitlines()[-1])
    request = json.dumps({"dataframe_records": data[:5, ["x", "city"]].to_dicts()})
    with serving(uri, **options) as port:
        connection = HTTPConnection("127.0.0.1", port, timeout=120)
        connection.request("POST", "/invocations", request, {"Content-Type": "application/json"})
        answer = json.load(connection.getresponse())
        connection.close()
    np.testing.assert_allclose(answer["predictions"], expected, rtol=1e-12)
