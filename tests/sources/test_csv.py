import bz2
import gzip
import lzma
import zipfile

import polars as pl
import pyarrow as pa
import pytest

import streamscale as ss
from tests.support import fit, param, read, set_budget

CLEAN = 'name,n,price\nann,1,1.5\n"b, c",2,\nNA,3,1200.25\n'
EXPECTED = pl.DataFrame(
    {"name": ["ann", "b, c", "NA"], "n": [1, 2, 3], "price": [1.5, None, 1200.25]}
)
VARIANTS = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "tabs": "name\tn\tprice\nann\t1\t1.5\nb, c\t2\t\nNA\t3\t1200.25\n",
    "semicolons and decimal commas": "name;n;price\nann;1;1,5\nb, c;2;\nNA;3;1.200,25\n",
    "Excel's hint": "sep=;\nname;n;price\nann;1;1,5\nb, c;2;\nNA;3;1 200,25\n",
    "thousands": CLEAN.replace("1200.25", '"1,200.25"'),
    "spaces": 'name, n, price \nann, 1, 1.5\n "b, c", 2, \nNA , 3, 1200.25\n',
    "blank and empty rows": "\n" + CLEAN.replace("ann,1,1.5\n", "\nann,1,1.5\n,,\n  \n") + ",,\n\n",
    "title": "Prices, 2024\nExported on Monday\n\n" + CLEAN,
    "padded title": "Prices,,\n,,\n" + CLEAN,
    "comment": "# made by a script, on Monday, at noon, twice\n" + CLEAN,
    "markers": CLEAN.replace("2,\n", "2,n/a\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": CLEAN.replace("\n", ",\n").replace("price,", "price"),
    "short rows": CLEAN.replace("2,\n", "2\n"),
    "all quoted": '"name","n","price"\n"ann","1","1.5"\n"b, c","2",""\n"NA","3","1200.25"\n',
}


@pytest.fixture
def saved(tmp_path):
    def save(text, name="a.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save


@pytest.mark.parametrize("name", VARIANTS)
def test_files_as_people_save_them(saved, name):
    frame = read(saved(VARIANTS[name]))
    assert frame.equals(EXPECTED) and frame.schema == EXPECTED.schema


@pytest.mark.parametrize("ending", ["gz", "bz2", "xz", "zst", "zip"])
def test_compressed_files(tmp_path, ending):
    path = tmp_path / f"a.csv.{ending}"
    if ending == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("a.csv", CLEAN)
    else:
        compress = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}.get(
            ending, lambda data: pa.compress(data, "zstd", asbytes=True)
        )
        path.write_bytes(compress(CLEAN.encode()))
    assert read(path).equals(EXPECTED)
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(ss.SourceError, match=r"a\.csv"):
        read(path)


def test_types_come_from_every_cell(saved, monkeypatch):
    set_budget(monkeypatch, csv_chunk_cells=1)
    rows = [f"{n},{10**19 + n},{n:08d},{n:05d},true" for n in range(1000)] + [
        "40.5,1,04e09220,00501,FALSE"
    ]
    frame = read(saved("\n".join(["late,id,hash,zip,flag", *rows])))
    assert frame.row(-1) == (40.5, "1", "04e09220", "00501", False)
    assert frame["id"][7] == "10000000000000000007"


def test_padded_numbers_are_numbers_when_a_step_asks(saved):
    path = saved("hour\n01\n23\n")
    assert ss.fit(path, ss.MaxAbs("hour")).transform(path).collect()["hour"].to_list() == [
        1 / 23,
        1,
    ]


def test_text_that_was_fitted_stays_text(saved):
    scaler = ss.fit(saved("size\n8\nS\nM\nL\n"), ss.Ordinal())
    assert scaler.transform(saved("size\n8\n", "b.csv")).collect()["size"].to_list() == [0]


def test_several_files_share_their_types(saved, tmp_path):
    saved("a,b\n1,7\n", "1.csv")
    saved("b;a\n007;2,5\n", "2.csv")
    assert read(tmp_path).rows() == [(1.0, "7"), (2.5, "007")]


@pytest.mark.parametrize(
    "steps",
    [None, ss.Standard(), ss.Standard("x"), ss.Standard(pl.selectors.numeric()), ss.OneHot()],
)
def test_nearly_all_numbers_is_never_silently_text(saved, steps):
    path = saved("x,y,c\n" + "".join(f"{n}.5,{n},a\n" for n in range(30)) + "12kg,1,a\n")
    with pytest.raises(
        ss.DataError, match=r"'x' looks numeric.*'12kg' in row 31 of .*a\.csv.*null_values"
    ):
        ss.fit(path, steps)
    assert param(fit(ss.csv(path, null_values=["12kg"]), ss.Standard("x")), "missing") == 1
    assert len(ss.fit(ss.csv(path, schema={"x": pl.String}), ss.OneHot()).categories("x")) == 31


def test_a_doubtful_column_that_only_passes_through_warns(saved, tmp_path):
    path = saved("x,y\n1,1\n2,2\n3,3\noops,4\n")
    with pytest.warns(ss.StreamscaleWarning, match="'oops'.*written as text"):
        ss.fit(path, ss.MaxAbs(), exclude="x").write(path, tmp_path / "out")


@pytest.mark.parametrize(
    ("text", "option", "expected"),
    [
        ("x;y\n1,234;a\n2,500;b\n", {"decimal_comma": True}, [1.234, 2.5]),
        ('x,y\n"1,234",a\n12,b\n', {"decimal_comma": False}, [1234, 12]),
        ("x;y\n1.234;a\n12;b\n", {"decimal_comma": True}, [1234, 12]),
        ("x\n1,5\n2,25\n", {"decimal_comma": True}, [1.5, 2.25]),
        ("1.5,2\n2.5,3\n", {"has_header": False}, [1.5, 2.5]),
    ],
)
def test_what_is_ambiguous_names_the_option_that_settles_it(saved, text, option, expected):
    with pytest.raises(ss.StreamscaleError, match=next(iter(option))):
        ss.fit(saved(text))
    assert read(ss.csv(saved(text), **option)).to_series().to_list() == expected


def test_a_row_of_totals_is_not_taken_for_data(saved):
    path = saved("brand,litres\nAgip,1\nEsso,2\nTotal,3\n\n")
    with pytest.raises(ss.SourceError, match=r"labelled 'Total'.*schema"):
        ss.fit(path)
    assert len(read(ss.csv(path, schema={"brand": pl.String}))) == 3
    assert len(read(saved("brand,litres\nTotal,1\nEsso,2\nTotal,3\n"))) == 3


def test_options_are_obeyed(saved):
    path = saved("a:b\nc:d\nwhen:café\n2024-01-31:-999\n", "export.log", "cp1252")
    frame = read(
        ss.csv(
            path,
            separator=":",
            skip_rows=2,
            encoding="cp1252",
            null_values="-999",
            schema={"when": pl.Date},
        )
    )
    assert (frame.columns, str(frame.item(0, 0)), frame.item(0, 1)) == (
        ["when", "café"],
        "2024-01-31",
        None,
    )


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("a,b\ncafé,1\n", "cp1252", "--encoding"),
        ("a,b\n1,2\n", "utf-16", "--encoding"),
        ("a,b\n1,2\n3,4\n5,6,7\n", "utf-8", "5,6,7.*more cells"),
        ("a,b\n1,2\n3,4\n5,6,7,8,9\n", "utf-8", "Quote cells"),
        ('a,b\n1,2\n3,4\n"5,6\n', "utf-8", "EOF inside string"),
        ("a,a\n1,2\n", "utf-8", "named 'a'"),
        ("a,b\n", "utf-8", "no rows|No column"),
        ("", "utf-8", "empty"),
        ("p\n$5\n$6.50\n", "utf-8", r"looks numeric.*'\$5'"),
    ],
)
def test_bad_files_are_explained(saved, text, encoding, message):
    with pytest.raises(ss.StreamscaleError, match=message):
        ss.fit(saved(text, encoding=encoding))


def test_a_long_row_is_found_at_the_start_of_any_chunk(saved, monkeypatch):
    set_budget(monkeypatch, csv_chunk_cells=1)
    for place in (98, 99, 100):
        rows = ["1,2"] * 250
        rows[place] = "1,2,3,4"
        with pytest.raises(ss.SourceError, match="Quote cells"):
            read(saved("\n".join(["a,b", *rows])))
