import json

import polars as pl
import pytest

import streamscale as ss
from streamscale.cli.commands import app
from tests.support import put

COMMANDS = {
    "scale lake -o out --standard x": {
        "rows": 2000,
        "written": {"files": 4, "skipped": 0, "rows": 2000},
    },
    "fit lake -o s --standard x": {"rows": 2000, "passes": 1, "output_columns": ["x"]},
    "transform 0 lake/day=01 -o out": {"written": {"files": 1, "skipped": 0, "rows": 500}},
    "show 0": {"column": "x", "count": 500},
    "update 0 lake": {"added": 1500, "rows": 2000},
    "merge 0 1 -o s": {"scalers": 2, "rows": 1000},
    "drift 0 lake": {"column": "x", "drifted": False},
    "diff 0 1": {"changed": True, "old": {"rows": 500, "filters": []}},
    "export 0 --onnx m.onnx": {},
    "prune lake": {"removed": 0},
}


@pytest.fixture
def scalers(lake, tmp_path):
    for day in range(2):
        ss.fit(lake / f"day=0{day}", ss.Standard("x")).save(tmp_path / str(day))


def test_every_command_is_listed():
    assert {line.split()[0] for line in COMMANDS} == {name for name in app if name[0] != "-"}


@pytest.mark.parametrize("line", COMMANDS)
@pytest.mark.parametrize("more", [[], ["--quiet"]])
def test_json_is_one_document(cli, scalers, line, more):
    status, out, err = cli(*line.split(), "--json", *more)
    document = json.loads(out)
    first = document[0] if isinstance(document, list) else document
    assert (status, err) == (0, "")
    assert first
    assert {key: first[key] for key in COMMANDS[line]} == COMMANDS[line]


@pytest.mark.parametrize("line", COMMANDS)
def test_quiet_prints_nothing(cli, scalers, line):
    assert cli(*line.split(), "-q") == (0, "", "")


def test_a_query_is_printed_however_quiet(cli, scalers):
    line, query = ["export", "0", "--sql", "duckdb", "--table", "t"], ss.load("0").to_sql("t")
    assert cli(*line, "--quiet")[1] == query + "\n"
    assert json.loads(cli(*line, "--json")[1]) == {"sql": query}


def test_a_failure_prints_no_document(cli, scalers):
    assert cli("scale", "lake", "-o", "-", "--json")[:2] == (2, "")
    assert cli("scale", "lake", "-o", "out", "--columns", "nothing", "--json")[:2] == (1, "")


def test_users_text_is_escaped(cli, tmp_path):
    name = 'é\x1b[31m"\u202e'
    put(tmp_path / "odd.parquet", pl.DataFrame({name: [1.5, 2.5, 4.0]}))
    out = cli("fit", "odd.parquet", "-o", "s", "--standard", "*", "--json")[1]
    assert out.isascii()
    assert out.strip().isprintable()
    assert json.loads(out)["columns"][0]["column"] == name
