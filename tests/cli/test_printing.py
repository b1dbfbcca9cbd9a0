import json
import sys

import duckdb
import polars as pl
import pytest

import streamscale as ss
from streamscale.cli.commands import app
from tests.backends.cases import CONTROLS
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
    "describe lake --columns x": {"column": "x", "count": 2000},
    "history lags lake/day=00 -o h": {"rows": 2},
    "prune lake": {"removed": 0},
}


@pytest.fixture
def scalers(lake, tmp_path):
    for day in range(2):
        ss.fit(lake / f"day=0{day}", ss.Standard("x")).save(tmp_path / str(day))
    ss.fit(lake, ss.Lag("x"), time="id").save(tmp_path / "lags")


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


def is_safe(text):
    return text.replace("\n", "").isprintable()


def test_a_query_never_steers_the_terminal_and_is_still_right(cli, monkeypatch):
    data = pl.DataFrame({"c": CONTROLS})
    export = ["export", "s", "--table", "data", "--sql"]
    reasons = dict.fromkeys(["duckdb", "sqlite"], "redirect the output")
    reasons["mysql"] = "cannot hold the name"
    for step in (ss.Ordinal("c"), ss.OneHot("c")):
        (scaler := ss.fit(data, step)).save("s")
        assert duckdb.sql(cli(*export, "duckdb")[1]).pl().rows() == scaler.transform(data).rows()
        with monkeypatch.context() as patch:
            patch.setattr(sys.stdout, "isatty", lambda: True)
            for dialect in ("duckdb", "sqlite", "mysql", "postgres", "spark", "bigquery"):
                status, out, err = cli(*export, dialect)
                reason = reasons.get(dialect, "") if step.name == "one_hot" else ""
                assert status == bool(reason) and reason in err
                assert is_safe(out + err)


def test_no_command_prints_the_control_characters_of_data(cli, tmp_path):
    odd = "\x1b[2J\x9b\u202e\x07"
    for name, words in (("old", CONTROLS[:3]), ("new", CONTROLS[2:])):
        columns = {f"c{odd}": words * 30, f"x{odd}": range(len(words) * 30), name + odd: 1}
        put(tmp_path / name / f"k{odd}={name}{odd}" / f"{odd}.parquet", pl.DataFrame(columns))
    (tmp_path / "bad.csv").write_text(f"x{odd}\n" + "1\n" * 20 + f"{odd}\n")
    steps = "--one-hot c* --standard x*"
    for status, line in [
        (0, f"fit old -o 0 --one-hot c* --weight x{odd}"),
        (0, f"fit old -o 0 {steps}"),
        (0, f"scale new -o out{odd} --save 1 {steps}"),
        (0, "show 0"),
        (0, "show 0 --json"),
        (0, "diff 0 1"),
        (3, "drift 0 new"),
        (0, "transform 0 new -o again"),
        (0, "update 0 new -o 2"),
        (0, "merge 0 1 -o 2"),
        (0, "export 0 --sql duckdb --table t --json"),
        (1, "fit old -o 2 --standard c"),
        (1, "fit bad.csv -o 2"),
        (2, f"show 0 --{odd}"),
    ]:
        found, out, err = cli(*line.split(" "))
        assert (found, is_safe(out + err)) == (status, True), line
