import polars as pl
import pytest

from tests.io.tables.support import (
    Delta,
    Iceberg,
    add_day,
)


@pytest.fixture
def delta(tmp_path):
    return Delta(tmp_path / "table")


@pytest.fixture
def iceberg(tmp_path):
    made = Iceberg(tmp_path / "table")
    yield made
    made.catalog.close()


@pytest.fixture(params=["delta", "iceberg"])
def table(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def days(tmp_path):
    lake = tmp_path / "days"
    return lake, pl.concat([add_day(lake, day) for day in (1, 2, 3)])
