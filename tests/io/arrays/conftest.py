import logging

import pytest
from distributed import Client, LocalCluster


@pytest.fixture(scope="package")
def client():
    """One worker for all these tests, since it takes seconds to start and to import xarray."""
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "n_workers": 1}
    with (
        LocalCluster(silence_logs=logging.CRITICAL, threads_per_worker=2, **options) as workers,
        Client(workers, set_as_default=False) as client,
    ):
        yield client
