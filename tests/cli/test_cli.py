import json
import subprocess

import onnx
import polars as pl
import pyarrow as pa
import pytest

import streamscale as ss
from streamscale.cli import commands
from tests.support import COMMAND, ROOT, contents, put, sample


def test_scale_with_no_flags_explains_itself(cli, lake, tmp_path):
    status, out, err = cli("scale", "lake", "-o", "out")
    assert (status, err) == (0, "")
    assert all(
        words in out
        for words in (
            "named like an id",
            "one_hot",
            "█",
            "Fitted on 2,000 rows in 1 pass.",
            "Wrote 2,000 rows to 4 files",
        )
    )
    assert pl.read_parquet(tmp_path / "out").equals(ss.fit(lake).transform(lake).collect())
    assert "4 more were up to date" in cli("scale", "lake", "-o", "out", "--resume")[1]


def test_fit_show_and_transform(cli, lake, tmp_path):
    flags = [
        "--standard",
        "x",
        "--standard",
        "n",
        "--robust",
        "hea*",
        "--ordinal",
        "*",
        "--dtype",
        "float32",
        "--exact",
    ]
    assert cli(
        "fit", "lake", "-o", "s", *flags, "--where", "day < 3", "--threads", "1", "--quiet"
    ) == (0, "", "")
    expected = ss.fit(
        lake,
        [ss.Standard("x", "n"), ss.Robust("heavy"), ss.Ordinal()],
        where="day < 3",
        dtype="float32",
    )
    assert json.loads(cli("show", "s", "--json")[1]) == expected.params.to_dicts()
    assert (
        cli("show", "s", "--html", "page.html")[0] == 0
        and "<svg" in (tmp_path / "page.html").read_text()
    )
    assert (
        cli("transform", "s", "lake", "-o", "out", "--where", "day = 3", "--columns", "id, c*")[0]
        == 0
    )
    assert cli("transform", "s", "out", "-o", "back", "--inverse", "--columns", "id,city")[0] == 0
    assert (
        pl.read_parquet(tmp_path / "back").drop("day").equals(sample()[1500:].select("id", "city"))
    )


def test_patterns_exclusions_and_literal_names(cli, tmp_path):
    put(tmp_path / "a.parquet", {"f_a": [1], "f_b": [2], "f_kind": ["x"], "[1]": [3], "1": [4]})
    cli("fit", "a.parquet", "-o", "s", "--max-abs", "f_*,[1]", "--exclude", "*_b")
    assert ss.load(tmp_path / "s").input_columns == ["f_a", "[1]"]


def test_csv_flags(cli, tmp_path):
    (tmp_path / "a.txt").write_bytes("é\n1,5\t7\n-999\t8\n".encode("cp1252"))
    flags = [
        "--separator",
        "tab",
        "--decimal-comma",
        "--skip-rows",
        "1",
        "--no-header",
        "--null-values",
        "-999",
        "--text",
        "column_2",
        "--encoding",
        "cp1252",
    ]
    assert cli("scale", "a.txt", "-o", "out", "--max-abs", "*", *flags)[0] == 0
    assert pl.read_parquet(tmp_path / "out").rows() == [(1.0, "7"), (None, "8")]


def test_update_merge_drift_and_export(cli, lake, tmp_path):
    for name, day in (("a", "00"), ("b", "01")):
        cli("fit", f"lake/day={day}", "-o", name, "--standard", "x")
    assert cli("merge", "a", "b", "-o", "c")[:2] == (
        0,
        "Merged 2 scalers, for 1,000 rows in all.\n",
    )
    assert cli("update", "c", "lake")[1] == "Added 1,000 rows, for 2,000 in all.\n"
    assert cli("update", "c", "lake", "-o", "d")[1] == "Added 0 rows, for 2,000 in all.\n"
    assert cli("drift", "d", "lake")[0] == 0
    put(tmp_path / "cm.parquet", sample().with_columns(pl.col("x") * 2.54))
    status, out, _ = cli("drift", "d", "cm.parquet", "--json")
    assert (status, json.loads(out)[0]["drifted"]) == (3, True)
    assert "where a fitted day had" in cli("drift", "d", "cm.parquet")[1]
    assert cli("export", "d", "--sql", "postgres", "--table", "t")[1].strip() == ss.load(
        tmp_path / "d"
    ).to_sql("t", "postgres")
    cli("export", "d", "--onnx", "m.onnx")
    assert onnx.load(tmp_path / "m.onnx").graph.input[0].name == "x"
    cli("export", "d", "--onnx", "m.onnx", "--matrix")
    assert [tensor.name for tensor in onnx.load(tmp_path / "m.onnx").graph.output] == ["features"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("scale nowhere -o out", 1, "no file or folder"),
        ("scale lake -o out --standard hevy", 1, "Did you mean 'heavy'"),
        ("scale lake -o out --max-abs x heavy", 1, "use a comma: --max-abs x,heavy"),
        ("scale lake -o out --robust city", 1, "needs numbers"),
        ("scale lake -o out --fit-where day>9", 1, "no rows"),
        ("scale lake -o lake/out", 1, "inside the source"),
        ("scale lake/day=00 -o lake/day=01", 1, "already exists"),
        ("scale lake -o out --recipe absent.toml", 1, "cannot be read"),
        ("fit lake -o lake", 1, "replace an input"),
        ("fit lake/day=00 -o lake/day=01/part.parquet", 1, "is a data file"),
        ("show lake/day=00/part.parquet", 1, "not a saved scaler"),
        ("transform lake/day=00/part.parquet s -o out", 1, "is a data file"),
        ("scale lake -o out.csv", 1, "a folder of Parquet files"),
        ("show absent", 1, "No such file"),
        ("scale lake", 2, "--output"),
        ("scale -o out", 2, "SOURCE"),
        ("scale lake -o out --standrad x", 2, "--standard"),
        ("scale lake -o out --threads 0", 2, "--threads"),
        ("scale lake -o out --threads 1 --workers 1", 2, "only one of"),
        ("scale lake -o out --overwrite --resume", 2, "only one of"),
        ("scale lake -o out --save out/s", 2, "outside the output"),
        ("scale lake -o out --recipe r --standard x", 2, "cannot be combined"),
        ("merge a a -o b", 2, "named twice"),
        ("export a --sql duckdb", 2, "--table"),
        ("scale lake -o out --compression zstd:99", 2, "no level"),
        ("drift a lake --threshold 0", 2, "--threshold"),
        ("frobnicate", 2, "frobnicate"),
    ],
)
def test_a_failure_is_one_message_and_changes_nothing(
    cli, lake, tmp_path, arguments, status, message
):
    before = contents(tmp_path)
    got, out, err = cli(*arguments.split())
    assert (got, out, err.count("\n")) == (status, "", 1)
    assert err.startswith("error: ") and message in err
    assert contents(tmp_path) == before and not (tmp_path / "out").exists()


def test_a_source_after_a_flag_is_not_taken_for_a_column(cli, lake):
    status, _, err = cli("scale", "--standard", "hevy", "lake", "-o", "out")
    assert status == 1 and "comma" not in err


def test_warnings_go_to_standard_error_and_names_stay_text(cli, tmp_path):
    name = "[bold]:smile:\x1b]0;owned\x07\x9b2J"
    put(tmp_path / "a.parquet", {name: [1, 1, 1, 1, 2]})
    status, out, err = cli("fit", "a.parquet", "-o", "s", "--robust", "*")
    assert status == 0 and err.startswith("warning: ") and r"[bold]:smile:\x1b]0;owned\x07" in out
    assert not {"\x1b", "\x07", "\x9b"} & set(
        out + err + cli("drift", "s", "a.parquet")[1] + cli("show", f"a{name}")[2]
    )


def test_pipes(tmp_path):
    def through(data, *arguments):
        return subprocess.run(
            [*COMMAND, *arguments], input=data, cwd=tmp_path, capture_output=True, check=False
        )

    stream = sample().write_ipc_stream(None).getvalue()
    assert through(stream, "fit", "-", "-o", "s").returncode == 0
    expected = ss.load(tmp_path / "s").transform(sample())
    for arguments in (["transform", "s", "-", "-o", "-"], ["scale", "-", "-o", "-"]):
        assert pl.DataFrame(pa.ipc.open_stream(through(stream, *arguments).stdout)).equals(expected)
    for bad in (stream[:-5000], b"x,y\n1,2\n"):
        result = through(bad, "transform", "s", "-", "-o", "-")
        assert (result.returncode, result.stderr.count(b"\n")) == (1, 1)


def test_the_flags_are_the_listed_ones():
    """Flags may be added to the list, and never removed."""
    assert describe_flags() == (ROOT / "tests/fixtures/public-flags.txt").read_text().splitlines()


def describe_flags():
    names = sorted(name for name in commands.app if not name.startswith("-"))
    return [
        " ".join(
            [
                name,
                *sorted(
                    flag
                    for argument in commands.app[name].assemble_argument_collection(
                        default_parameter=commands.app.default_parameter
                    )
                    for flag in argument.names
                    if flag.startswith("-") and flag != "--*"
                ),
            ]
        )
        for name in names
    ]
