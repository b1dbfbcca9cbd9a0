"""What surrounds a table in a file, and the other ways of parting its cells."""

import gzip

import pytest

import streamscale as ss
from tests.support import read, set_tuning

SHOP = "item,amount\ntea,2\njam,3\nrye bread,4\n"
SHOP_ROWS = [("tea", 2), ("jam", 3), ("rye bread", 4)]
DAYS = "day,a,b\n" + "".join(f"2024-01-{n % 28 + 1:02},{n},{n % 7}.5\n" for n in range(60))
DAYS_ROWS = [(f"2024-01-{n % 28 + 1:02}", n, n % 7 + 0.5) for n in range(60)]
LONG = "a,b\n" + "".join(f"{n},{n + 1000}\n" for n in range(49_000, 49_999))


@pytest.fixture(params=["a.csv", "a.csv.gz", "in blocks"])
def saved(request, tmp_path, monkeypatch):
    if request.param == "in blocks":
        set_tuning(monkeypatch, csv_sample_bytes=800, csv_block_bytes=900, csv_task_bytes=2000)

    def save(text):
        path = tmp_path / request.param.replace("in blocks", "b.csv")
        path.write_bytes((gzip.compress if path.suffix == ".gz" else bytes)(text.encode()))
        return path

    return save


@pytest.mark.parametrize(
    "footer",
    [
        "Total,9\nPage 1 of 1\n",
        "Page 1 of 1",
        "\nGRAND TOTAL:,9\n\n",
        "Total sales,9\nAverage,3\nMax,4\n",
        "\nSource: ONS, 2020, table 3\n* provisional\n",
        ",\nNotes:,\nPrices are in euros.,\n",
        '\n"One note\nof two lines"\n',
        "# written by a script\n",
        "END\n",
        "Source: ONS,\n",
        "----,---\nTotal,9\n====,===\n",
    ],
)
def test_notes_and_totals_are_left_out(saved, footer):
    assert read(saved(SHOP + footer)).rows() == SHOP_ROWS


@pytest.mark.parametrize(
    "footer",
    ["(60 rows affected)\n", "\n(60 rows)", "Exported by Ann,,\n", "Total,1770,\n", "Fin\n"],
)
def test_a_footer_does_not_spoil_a_column(saved, footer):
    assert read(saved(DAYS + footer)).rows() == DAYS_ROWS


def test_a_footer_below_one_column(saved):
    assert read(saved("x\n---\n1\n2\n\n(2 rows affected)\n")).rows() == [(1,), (2,)]
    assert len(read(saved("x\nsmall\nlarge\nnot at all sure\n"))) == 3


@pytest.mark.parametrize(
    ("text", "cause", "rows"),
    [
        (SHOP + "Total,10\n", "labelled 'Total'", 3),
        (SHOP + "Average,3\n", "labelled 'Average'", 3),
        (SHOP + ",9\n", "sum of the rows", 3),
        (DAYS + "Yhteensä,1770,204\n", "sum of the rows", 60),
        (DAYS + "TRAILER,60\n", "footer", 60),
        (DAYS + "Generated on,2024-01-05,by Ann\n", "footer", 60),
        (DAYS + "2024-01-05,60,4.", "cut short", 60),
        (SHOP + "ry", "cut short", 3),
        (DAYS + "2024-0", "cut short", 60),
        (LONG + "4999", "cut short", 999),
        (LONG + "4999\n", "cut short", 999),
        (LONG + "49999,", "cut short", 999),
        (LONG + "49999,509", "cut short", 999),
    ],
    ids=lambda value: str(value)[-12:],
)
def test_a_last_row_in_doubt_names_the_option(saved, text, cause, rows):
    with pytest.raises(ss.SourceError, match=f"{cause}.*skip_footer=1"):
        read(saved(text))
    assert len(read(ss.csv(saved(text), skip_footer=1))) == rows
    assert len(read(ss.csv(saved(text), skip_footer=0))) == rows + 1


@pytest.mark.parametrize(
    "row",
    ["green tea\n", "green tea,\n", "Total Recall,7\n", "Max,9\n", "ham,9", "\nham,1\n", "7 Up,\n"],
)
def test_a_last_row_that_is_data_is_kept(saved, row):
    assert len(read(saved(SHOP + row))) == 4


@pytest.mark.parametrize(
    "units",
    [
        ",degC,m/s",
        "yyyy-mm-dd,Celsius,knots",
        "[-],[°C],[1/s]",
        ",,%",
        ",furlongs,",
        "TS,degC,m/s\n,Avg,Max",
        "----------,---,---",
        "10d,5n,14n",
    ],
)
def test_units_below_the_header_are_left_out(saved, units):
    frame = read(saved(DAYS.replace("\n", f"\n{units}\n", 1)))
    assert (frame.columns, frame.rows()) == (["day", "a", "b"], DAYS_ROWS)


@pytest.mark.parametrize("row", ["ann,absent,sick", "ann,NA,-", "ann,12kg,3m/s", "ann,1,m/s"])
def test_a_first_row_that_may_be_data_is_kept(saved, row):
    path = saved(f"name,a,b\n{row}\nbob,1,2\ncy,3,4\ndi,5,6\n")
    assert len(read(path)) == 4
    assert read(ss.csv(path, header_rows=2))["a"].to_list() == [1, 3, 5]


@pytest.mark.parametrize("before", [0, 900])
@pytest.mark.parametrize(
    "names", [['"Big lid', "cup", 'pan 9"', "pot"], ['"Big lid', "cup", "pan", "pot"]]
)
def test_stray_quotes_join_no_rows(saved, names, before):
    rows = [(name, n % 5) for n, name in enumerate(["mug"] * before + names)]
    text = "name\tn\n" + "".join(f"{name}\t{n}\n" for name, n in rows)
    assert read(saved(text)).rows() == rows
    with pytest.raises(ss.SourceError, match="quoted=False"):
        read(saved(text.replace("\t", ",")))
    assert read(ss.csv(saved(text.replace("\t", ",")), quoted=False)).rows() == rows


def test_stray_quotes_join_no_cells(saved):
    assert read(saved('a\tb\tc\nx\ty\t1\n"lid\t9"\t2\n')).row(1) == ('"lid', '9"', 2)
    assert read(saved('a\tb\nx\t1\n"lid\t9"\t2\n')).row(1) == ("lid\t9", 2)


def test_quoted_line_ends_stay_in_their_cells(saved):
    assert read(saved('n\tnote\n1\t"a\nb"\n2\tc\n')).rows() == [(1, "a\nb"), (2, "c")]
    assert read(saved('n,note\n1,"a\nb, c"\n2,d\n')).rows() == [(1, "a\nb, c"), (2, "d")]
    assert read(ss.csv(saved('n\tnote\n1\t"a\n2\tb"\n'), quoted=True)).rows() == [(1, "a\n2\tb")]


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("a b c\n1 2.5 3\n10 -4 6\n", 1),
        ("   a      b  c \n   1    2.5  3 \n  10     -4  6 \n", 1),
        ("a   b    c\r\n1\t 2.5  3\r\n\r\n10  -4 \t 6\r\n", 1),
        ("a b c\n1 2,5 3\n10 -4,0 6\n", 1),
        ("# made on Monday\n# a b c\n1 2.5 3\n10 -4 6\n", 1),
        ("Readings\na b c\nx 2.5 3\ny -4 6\n(2 rows)\n", "x"),
        ('a       b   c\n"x y"   2.5 3\nz       -4  6\n', "x y"),
        ("a          b    c\nNew York   2.5  3\nOslo       -4   6\n", "New York"),
    ],
)
def test_columns_parted_by_spaces(saved, text, first):
    frame = read(saved(text))
    assert (frame.columns, len(frame), frame.row(0)) == (["a", "b", "c"], 2, (first, 2.5, 3))


@pytest.mark.parametrize(
    "text",
    [
        "full name\nAnn Lee\nBob Ray\n",
        "start time\n2024-01-31 10:00\n2024-02-01 11:00\n",
        "date of birth\n16 Jan 21\n17 Feb 22\n",
        "engine power\n74 bhp\n90 bhp\n",
    ],
)
def test_the_words_of_one_column_are_not_columns(saved, text):
    assert read(saved(text)).shape == (2, 1)


def test_a_gap_among_spaces_shifts_no_value(saved):
    with pytest.raises(ss.SourceError, match="lacks a cell"):
        read(saved("a   b   c\n1   2   3\n4       6\n7   8   9\n"))
