import bz2
import csv
import gzip
import io
import lzma
import random
import zipfile
from collections import Counter

import polars as pl
import pyarrow as pa
import pytest

import streamscale as ss
from streamscale.io.csv import CsvOptions, plain
from streamscale.io.csv.blocks import CsvFile, Dialect, matches
from streamscale.io.csv.cells import CellCounts
from streamscale.io.csv.inference import _CellCounter
from tests.support import fit, param, read, set_tuning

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
    set_tuning(monkeypatch, csv_sample_bytes=300, csv_block_bytes=900, csv_task_bytes=5000)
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
        ("p\n$5\n€6.50\n", "utf-8", r"(?s)looks numeric.*'\$5'.*mixes units"),
    ],
)
def test_bad_files_are_explained(saved, text, encoding, message):
    with pytest.raises(ss.StreamscaleError, match=message):
        ss.fit(saved(text, encoding=encoding))


def test_a_long_row_is_found_at_the_start_of_any_block(saved, monkeypatch):
    set_tuning(monkeypatch, csv_sample_bytes=40, csv_block_bytes=400)
    for place in (99, 100, 101, 102):
        rows = ["1,2"] * 250
        rows[place] = "1,2,3,4"
        with pytest.raises(ss.SourceError, match="Quote cells"):
            read(saved("\n".join(["a,b", *rows])))


@pytest.fixture(params=["whole", "in blocks"])
def either_way(request, monkeypatch):
    """In blocks, even a few rows are sampled, cut and matched as a large file's are."""
    if request.param == "in blocks":
        set_tuning(monkeypatch, csv_sample_bytes=1, csv_block_bytes=4, csv_task_bytes=16)


@pytest.mark.parametrize("name", VARIANTS)
def test_blocks_change_nothing(saved, monkeypatch, name):
    set_tuning(monkeypatch, csv_sample_bytes=1, csv_block_bytes=1, csv_task_bytes=7)
    assert read(saved(VARIANTS[name])).equals(EXPECTED)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (
            ['id,v\n1,"1.250,50"\n2,"749,50"\n', "id,v\n3,2.000\n4,4.000\n"],
            [1250.5, 749.5, 2e3, 4e3],
        ),
        (["id,v\n1,2.000\n", 'id,v\n2,"0,5"\n'], [2000, 0.5]),
        (['id,v\n1,"2,000"\n', "id,v\n2,0.5\n"], [2000, 0.5]),
        (["id,v\n1,0.5\n", "id;v\n2;1,5\n"], [0.5, 1.5]),
    ],
)
def test_the_decimal_mark_is_settled_for_a_source(saved, either_way, texts, expected):
    paths = [saved(text, f"{number}.csv") for number, text in enumerate(texts)]
    assert read(paths)["v"].to_list() == expected


@pytest.mark.parametrize(
    ("fitted", "later", "expected"),
    [
        ('id,v\n1,"1.250,50"\n', "id,v\n3,2.000\n", 2000),
        ('id,v\n1,"1.250,50"\n', 'id,v\n3,"2,000"\n', 2),
        ('id,v\n1,"1.250,50"\n', "id,v\n3,2.5\n", 2.5),
        ("id;v\n1;0.5\n", "id;v\n3;2.000\n", 2),
        ("id,v\n1,0.5\n", 'id,v\n3,"2,000"\n', 2000),
    ],
)
def test_a_scaler_remembers_the_decimal_mark(saved, tmp_path, fitted, later, expected):
    ss.fit(saved(fitted), ss.Scale("v")).save(tmp_path / "saved")
    ss.load(tmp_path / "saved").write(path := saved(later, "b.csv"), tmp_path / "out")
    assert pl.read_parquet(tmp_path / "out")["v"].item() == expected
    assert ss.load(tmp_path / "saved").transform(path).collect()["v"].item() == expected


def test_the_mark_is_learnt_by_updates_and_merges_and_doubted_beside_semicolons(saved):
    whole, comma = saved("id,v\n1,7\n"), saved("id;v\n2;0,5\n", "b.csv")
    one, other = ss.fit(whole, ss.Scale("v")), ss.fit(comma, ss.Scale("v"))
    for scaler in (one.update(comma), one.merge(other)):
        assert scaler.transform(saved("id,v\n3,2.000\n", "c.csv")).collect()["v"].item() == 2000
    with pytest.raises(ss.DataError, match="decimal_comma"):
        ss.fit(saved("id,v\n1,0.5\n"), ss.Scale("v")).update(saved("id;v\n2;1,234\n", "d.csv"))


def test_a_telephone_number_keeps_its_plus(saved, either_way):
    frame = read(saved("change,phone\n+5,112\n-3,+4712345678\n"))
    assert frame.rows() == [(5, "112"), (-3, "+4712345678")]


def test_a_null_value_with_an_exponent_covers_a_whole_number(saved):
    source = ss.csv(saved("x\n999\n5\n"), null_values=["9.99e2", "5.5", "none"])
    assert read(source)["x"].to_list() == [None, 5]


def test_a_file_between_two_decimal_marks_is_in_doubt(saved, either_way):
    texts = ["id,v\n1,0.5\n", "id;v\n2;1,5\n", "id,v\n3,2.000\n"]
    with pytest.raises(ss.DataError, match=r"'2\.000'.*decimal_comma"):
        ss.fit([saved(text, f"{number}.csv") for number, text in enumerate(texts)])


@pytest.mark.parametrize(
    ("text", "null", "expected"),
    [
        ("v,t\n1.5,a\n-200.0,-200.0\n-2e2,-200\n", "-200", [1.5, None, None]),
        ("v,t\n1,a\n-200,-200\n-200,-200.0\n", "-200.0", [1, None, None]),
        ("v;t\n1,5;a\n-200,0;-200,0\n-2000;-200.0\n", "-200.0", [1.5, None, -2000]),
        ("v;t\n1,5;a\n-9,50;-9,50\n-9,5;-9,5\n", "-9,5", [1.5, None, None]),
    ],
)
def test_null_values_are_compared_as_numbers_among_numbers(saved, either_way, text, null, expected):
    frame = read(ss.csv(saved(text), null_values=[null]))
    assert frame["v"].to_list() == expected
    assert frame["t"].is_null().to_list() == [False, False, True]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("12E345 77E1", ["12E345", "77E1"]),
        ("1234 77e1 1E5", ["1234", "77e1", "1E5"]),
        ("1e5 2E-3 30", [1e5, 2e-3, 30]),
        ("1e-5 25e3", [1e-5, 25e3]),
        ("0.5 77E1", [0.5, 770]),
    ],
)
def test_ids_with_an_e_are_text(saved, either_way, cells, expected):
    assert read(saved("\n".join(["id", *cells.split()])))["id"].to_list() == expected


@pytest.mark.parametrize(
    "text",
    [
        "39,clerk,7.5\n50,nurse,8.25\n38,clerk,9.5\n",
        "39,clerk,7\n50,nurse,8\n38,clerk,9\n",
        "ann,NA,7\nbob,2,8\ncy,3,9\n",
        "ann,2019\nbob,2020\ncy,1999\n",
        "39,7\n50,8\n38,9\n",
        "1,ann,2\n2,bob,5\n3,cy,1\n",
    ],
)
def test_a_first_row_like_the_others_is_no_header(saved, text):
    with pytest.raises(ss.SourceError, match="has_header"):
        read(saved(text))
    assert len(read(ss.csv(saved(text), has_header=False))) == 3
    assert len(read(ss.csv(saved(text), skip_rows=0))) == 2


@pytest.mark.parametrize(
    "text",
    [
        "1,2,3\n4,5,6\n7,8,9\n",
        ",1.5,a\n3,2.5,b\n4,2.5,c\n",
        "true,a\nfalse,b\nfalse,c\n",
        "red,small\nblue,large\nred,large\n",
        "2024-01-05,ann\n2024-02-11,bob\n2024-02-12,cy\n",
    ],
)
def test_less_telling_first_rows_are_no_header_either(saved, text):
    with pytest.raises(ss.SourceError, match="has_header"):
        read(saved(text))
    assert len(read(ss.csv(saved(text), has_header=False))) == 3


@pytest.mark.parametrize(
    "text",
    [
        "a,b\nx,y\na,b\n",
        "smoker,age\nsmoker,30\nno,40\n",
        "q1,q2\nq2,q3\nq4,q1\n",
        "other,b,c\nother,x,y\nnone,z,y\n",
    ],
)
def test_a_name_may_also_be_a_value(saved, text):
    assert len(read(saved(text))) == 2


@pytest.mark.parametrize("header", ["land,2019,2021", "0,1,2", "name,1,2", ",5,3", "id,0.25,0.5"])
def test_numbers_may_name_columns(saved, header):
    label = "a" if header[0] in "ln" else "7"
    assert read(saved(f"{header}\n{label},4,9\n{label},5,8\n")).columns[1:] == header.split(",")[1:]


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ('"a","b"\n"r1",1,10\n"r2",2,20\n', ("r2", 2, 20)),
        ('"a" "b"\n"r 1" 1 10\n"r 2" 2 20\n', ("r 2", 2, 20)),
        ("a\tb\nr1\t1\t10\nr2\t2\t20\n", ("r2", 2, 20)),
        ('"a","b"\n"r1","u","v"\n"r2","w","x"\n', ("r2", "w", "x")),
        ('"a"\n"r1",1.5\n"r2",2.5\n', ("r2", 2.5)),
    ],
)
def test_a_header_one_cell_short_leaves_out_the_row_labels(saved, text, row):
    frame = read(saved(text))
    assert frame.columns == ["__index_level_0__", "a", "b"][: len(row)]
    assert (len(frame), frame.row(1)) == (2, row)


def test_unquoted_decimal_commas_are_not_taken_for_row_labels(saved):
    with pytest.raises(ss.SourceError):
        read(saved("name,price\nann,1,5\nbob,2,25\n"))


@pytest.mark.parametrize("steps", [None, ss.Standard(), ss.Standard(pl.selectors.numeric())])
def test_one_message_names_every_doubtful_column(saved, steps):
    with pytest.raises(ss.DataError, match=r"(?s)'x' looks.*'12kg'.*'y' looks.*'tbd'"):
        ss.fit(saved("x,y\n1,1\n2,2\n3,3\n12kg,4\n5,tbd\n"), steps)


COLUMNS = [
    ["1", "-20", "300", ""],
    ["1.5", "-0.25", "3e-07", "4"],
    ["1,5", "-0,25", "4"],
    ["1.250", "12.500"],
    ["007", "120"],
    ["true", "FALSE"],
    ["NA", "2", "-", "."],
    ["ann", "b, c", 'say "so"', " x ", "2024-01-31", "é"],
    ["two\nlines", '\n"1",2\n', "one"],
    [""],
]
SURPRISES = [
    "0.5",
    "007",
    "77E1",
    "9" * 20,
    "x",
    "NA",
    " 4",
    "1,234",
    "nan",
    "true",
    "",
    " ",
    "-0",
    "1 200",
]


@pytest.mark.parametrize("seed", range(25))
def test_tidy_blocks_read_as_cell_by_cell(saved, monkeypatch, seed):
    chance, text = random.Random(seed), io.StringIO()
    kinds = [["1", "2"], *chance.sample(COLUMNS, 3)]
    rows = [[chance.choice(kind) for kind in kinds] for _ in range(60)]
    rows[chance.randrange(30, 60)][chance.randrange(4)] = chance.choice(SURPRISES)
    rows.insert(chance.randrange(30, 60), [""] * 4)
    quoting = chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(text, delimiter=chance.choice(",;\t"), quoting=quoting).writerows(["abcd", *rows])
    expected = read(path := saved(text.getvalue()))
    set_tuning(monkeypatch, csv_sample_bytes=200, csv_block_bytes=100, csv_task_bytes=250)
    frame = read(path)
    assert len(frame) == 60 and frame.schema == expected.schema and frame.equals(expected)
    (packed := path.with_suffix(".csv.gz")).write_bytes(gzip.compress(path.read_bytes()))
    assert read(packed).equals(expected)
    monkeypatch.setattr(plain, "_C", None)
    assert read(path).equals(expected)


@pytest.mark.parametrize(
    "kinds", ["whole", "point", "whole marker", "whole point", "text", "text point", "padded"]
)
def test_the_c_loop_takes_only_rows_that_the_pattern_takes(kinds):
    sample = {"a": Counter(whole=9), "b": Counter(kinds.split())}
    counter = _CellCounter(CsvOptions(), {n: CellCounts(x) for n, x in sample.items()}, 9)
    tidy, chance = counter._tidy(CsvFile(None, None, Dialect(), ("a", "b"))), random.Random(0)
    pieces = [*'0017..-+eE x,"\n\ré', '""', "NA", "12345678", "123456789", "e-5"]
    taken = {}
    for _ in range(20_000):
        cell = "".join(chance.choices(pieces, k=chance.randrange(5)))
        row = chance.choice(["1,{}\n", '-20,"{}"\r\n', "{},\n"]).format(cell)
        if rows := plain.plain_rows(row.encode(), tidy.kinds, ",")[0]:
            taken[row] = rows
    text = "".join(taken)
    assert len(taken) > 20 and matches(text.encode(), tidy.pattern)
    cells = list(csv.reader(io.StringIO(text, newline="")))
    breaks = sum(cell.count("\n") for row in cells for cell in row)
    assert plain.plain_rows(text.encode(), tidy.kinds, ",") == (len(cells), breaks)
    assert sum(taken.values()) == len(cells)


@pytest.mark.parametrize("ending", ["gz", "bz2"])
def test_a_long_packed_file_is_read_whole_or_refused(tmp_path, monkeypatch, ending):
    set_tuning(monkeypatch, csv_sample_bytes=200, csv_block_bytes=300)
    frame = pl.select(n=pl.int_range(2000)).with_columns(note=pl.format('a "{}",\nb', "n"))
    packed = {"gz": gzip, "bz2": bz2}[ending].compress(frame.write_csv().encode())
    (path := tmp_path / f"a.csv.{ending}").write_bytes(packed)
    assert read(path).equals(frame)
    path.write_bytes(packed[:-500])
    with pytest.raises(ss.SourceError, match="Cannot read"):
        read(path)


def test_text_in_the_first_rows_does_not_hide_a_column_of_numbers(saved, monkeypatch):
    set_tuning(monkeypatch, csv_sample_bytes=20, csv_block_bytes=100)
    with pytest.raises(ss.DataError, match="'x' looks numeric"):
        ss.fit(saved("x,y\n" + "tbd,1\n2,1\n" * 5 + "3,2\n" * 500))


@pytest.mark.parametrize("first", ["1 200", "1'200", '"1,200"', "+1200", "1200,"])
def test_odd_numbers_and_ragged_rows_in_a_regular_block(saved, first):
    assert read(
        ss.csv(saved(f"a,b,c\n0\n0.5,{first}\n2,3,4,\n5,6,7\n6,7,8\n"), skip_rows=0)
    ).rows() == [
        (0, None, None),
        (0.5, 1200, None),
        (2, 3, 4),
        (5, 6, 7),
        (6, 7, 8),
    ]


def test_a_large_file_fits_alike_on_any_number_of_threads(saved, monkeypatch):
    set_tuning(
        monkeypatch,
        csv_sample_bytes=99,
        csv_block_bytes=500,
        csv_task_bytes=2000,
        piece_rows=300,
    )
    lines = [f'{n / 7},"a\n{n % 3}"\n' if n % 400 > 350 else f"{n / 7},b\n" for n in range(1000)]
    path = saved("x,note\n" + "".join(lines))
    one, three = (ss.fit(path, ss.Standard("x"), threads=threads) for threads in (1, 3))
    assert one.params.equals(three.params)
    assert (one.rows, param(one, "center")) == (1000, pytest.approx(999 / 14))
    with pytest.raises(ss.DataError, match="'oops' in row 1,001"):
        ss.fit(saved("x,note\n" + "".join(lines) + "oops,b\n"), ss.Standard("x"))


@pytest.mark.parametrize("change", ["none", "load", "update", "merge", "select"])
def test_unused_text_stays_text(saved, tmp_path, change):
    scaler = fit(saved("x,region,version,n\n1,EU,1.9,1\n2,NA,2.0b,2\n"), ss.MaxAbs("x"))
    later = saved("x,region,version,n\n2,NA,1.10,0.5\n1,NA,1.20,1\n", "later.csv")
    scaler.save(tmp_path / "saved")
    scaler = {
        "none": lambda: scaler,
        "load": lambda: ss.load(tmp_path / "saved"),
        "update": lambda: scaler.update(later),
        "merge": lambda: fit(later, ss.MaxAbs("x")).merge(scaler),
        "select": lambda: scaler.select("x"),
    }[change]()
    scaler.write(later, tmp_path / "out")
    assert read(tmp_path / "out").row(0) == (1, "NA", "1.10", 0.5)


@pytest.mark.parametrize(("row", "expected"), [(10_000, "1.10"), (10_001, 1.1)])
def test_only_the_first_rows_make_an_unused_column_text(saved, monkeypatch, row, expected):
    set_tuning(monkeypatch, csv_sample_bytes=1000, csv_block_bytes=9000)
    first = saved("x,v\n" + "1,1.5\n" * 6000, "1.csv")
    second = saved("x,v\n" + "1,1.5\n" * (row - 6001) + "2,2.0b\n", "2.csv")
    scaler = fit([first, second], ss.MaxAbs("x"))
    assert scaler.transform(saved("x,v\n1,1.10\n")).collect()["v"].item() == expected
