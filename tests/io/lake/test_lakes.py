import os
import shutil
from datetime import UTC, date, datetime
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamscale as ss
from tests.support import PASS_THROUGH, fit, param, public_data, put, quietly, read, sample


def test_schemas_that_drift_are_unified(tmp_path):
    put(
        tmp_path / "1.parquet",
        {
            "n": pa.array([1], pa.int8()),
            "f": pa.array([0.5], pa.float32()),
            "z": pa.nulls(1),
            "c": pa.array(["a"]).dictionary_encode(),
            "gone": [7],
        },
    )
    put(
        tmp_path / "2.parquet",
        {
            "c": pa.array(["b"], pa.large_string()),
            "z": [2.5],
            "f": [0.1],
            "n": [2**40],
            "new": ["x"],
        },
    )
    put(
        tmp_path / "3.parquet",
        {
            "n": pa.array([1.5], pa.float32()),
            "c": pa.DictionaryArray.from_arrays(pa.array([1], pa.int8()), ["q", "a"]),
        },
    )
    expected = {
        "n": [1, 2**40, 1.5],
        "f": [0.5, 0.1, None],
        "z": [None, 2.5, None],
        "c": ["a", "b", "a"],
        "gone": [7, None, None],
        "new": [None, "x", None],
    }
    assert read(tmp_path).to_dict(as_series=False) == expected
    scaler = ss.fit(tmp_path, [ss.MaxAbs("z"), ss.Ordinal("c")])
    assert (param(scaler, "missing", "z"), scaler.categories("c")) == (2, ["a", "b"])


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        (pa.array([1], pa.uint8()), pa.array([-1], pa.int8()), [1, -1]),
        ([Decimal("1.5")], [Decimal("100.25")], [Decimal("1.5"), Decimal("100.25")]),
        ([Decimal("1.5")], [2.25], [1.5, 2.25]),
        (
            [date(2024, 1, 1)],
            [datetime(2024, 1, 2, 3)],
            [datetime(2024, 1, 1), datetime(2024, 1, 2, 3)],
        ),
        (
            pa.array([0], pa.timestamp("ms", "Asia/Tokyo")),
            pa.array([0], pa.timestamp("us", "UTC")),
            [datetime(1970, 1, 1, tzinfo=UTC)] * 2,
        ),
        ([[1]], [[2.5]], [[1], [2.5]]),
        ([[]], [[2]], [[], [2]]),
        ([{"a": 1}], [{"b": "x", "a": 2}], [{"a": 1, "b": None}, {"a": 2, "b": "x"}]),
    ],
)
def test_types_widen_without_changing_values(tmp_path, one, other, expected):
    put(tmp_path / "1.parquet", {"x": one})
    put(tmp_path / "2.parquet", {"x": other})
    assert read(tmp_path)["x"].to_list() == expected


def test_a_true_conflict_names_both_files_and_the_column(tmp_path):
    put(tmp_path / "jan.parquet", {"fare": [1.0]})
    put(tmp_path / "feb.parquet", {"fare": ["1"]})
    with pytest.raises(ss.DataError, match=r"'fare'.*feb\.parquet.*jan\.parquet"):
        ss.fit(tmp_path)
    put(tmp_path / "feb.parquet", {"fare": [2**60 + 1]})
    with pytest.raises(ss.DataError, match=r"'fare'.*feb\.parquet.*would change"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["k=01", "k=12", "k=__HIVE_DEFAULT_PARTITION__"], [1, 12, None]),
        (["k=007", "k=7"], ["007", "7"]),
        (["k=-1.5", "k=2"], [-1.5, 2]),
        (["k=0.25", "k=2.0"], [0.25, 2]),
        (["k=00", "k=23"], [0, 23]),
        (["k=02134", "k=10001"], ["02134", "10001"]),
        (["k=007"], ["007"]),
        (["k=+47"], ["+47"]),
        (["k=%2B47"], ["+47"]),
        (["k=-0"], ["-0"]),
        (["k=1e5"], ["1e5"]),
        (["k=0x1F"], ["0x1F"]),
        (["k=1.10", "k=1.9"], ["1.10", "1.9"]),
        (["k=01.5"], ["01.5"]),
        (["k=0.12345678901234567891"], ["0.12345678901234567891"]),
        (["k=9223372036854775807"], [2**63 - 1]),
        (["k=9223372036854775808"], [str(2**63)]),
        (["k=2024-01-31"], [date(2024, 1, 31)]),
        (["k=2024-01-31 10%3A30%3A00"], [datetime(2024, 1, 31, 10, 30)]),
        (["k=2024-13-45"], ["2024-13-45"]),
        (["k=false", "k=true"], [False, True]),
        (["k=12345678901234567890123"], ["12345678901234567890123"]),
        (["k=A%2FB", "k=a=b", "k=caf%C3%A9 [1]+", "k=é"], ["A/B", "a=b", "café [1]+", "é"]),
        (["j=1/k=2", "k=3/extra", "old"], [2, 3, None]),
    ],
)
def test_partition_keys(tmp_path, folders, expected):
    root = tmp_path / "above=1" / "lake"
    for folder in folders:
        put(root / folder / "part.parquet", {"x": [1]})
    frame = read(root)
    assert frame["k"].to_list() == expected
    assert "above" not in frame.columns
    assert fit(root, ss.Ordinal("k")).categories("k") == sorted(set(expected) - {None})


def test_a_key_fitted_as_text_is_read_as_text_again(tmp_path):
    for name in ("both/k=007", "both/k=7", "one/k=007"):
        put(tmp_path / name / "part.parquet", {"x": [1]})
    assert ss.fit(tmp_path / "both", ss.Ordinal("k")).transform(tmp_path / "one").collect()[
        "k"
    ].to_list() == [0]


def lake_with(root, key, *values):
    for number, value in enumerate(values):
        put(root / f"{key}={value}/a.parquet", {"x": [number]})
    return root


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("month", ["01", "1", "09", "12"]),
        ("mes", ["01", "09", "12"]),
        ("hour", ["00", "23"]),
        ("day_of_year", ["001", "099", "366"]),
    ],
)
def test_padded_parts_of_a_date_are_numbers_whichever_folders_are_read(tmp_path, key, values):
    lake = lake_with(tmp_path, key, *values)
    assert sorted(read(lake)[key]) == sorted(map(int, values))
    for value in values:
        assert read(f"{lake}/*={value}/*")[key].to_list() == [int(value)]
    assert fit(lake, ss.MaxAbs("x"), where=f"{key} <= 9").rows == sum(int(v) <= 9 for v in values)


def test_a_zip_code_is_fitted_served_and_written_as_text(tmp_path):
    lake = lake_with(tmp_path / "lake", "zip", "02134", "10001")
    scaler = ss.fit(lake, ss.OneHot("zip"))
    assert scaler.transform_row({"zip": "02134"}) == {"zip_02134": 1, "zip_10001": 0}
    assert scaler.transform(f"{lake}/zip=1*/*").collect()["zip_10001"].to_list() == [1]
    assert fit(lake, ss.Ordinal("zip"), where="zip = '02134'").categories("zip") == ["02134"]
    PASS_THROUGH.write(lake, tmp_path / "out")
    PASS_THROUGH.write(lake, ss.delta(tmp_path / "table"))
    for written in ("out", "table"):
        assert sorted(read(tmp_path / written)["zip"]) == ["02134", "10001"]
    with pytest.raises(ss.UsageError, match="zip = '02134'"):
        scaler.drift(lake, where="zip <> 2134")


@pytest.mark.parametrize(("fitted", "folder"), [(2134, "02134"), ("10001", "10001")])
def test_a_key_has_its_fitted_kind_in_an_inverse_and_for_kept_codes(tmp_path, fitted, folder):
    lake = lake_with(tmp_path / "lake", "zip", folder)
    data = pl.DataFrame({"zip": [fitted] * 2, "x": [1, 5]})
    grouped = ss.fit(data, ss.Standard("x", by="zip"))
    grouped.write(lake, tmp_path / "out", inverse=True)
    assert grouped.inverse_transform(lake).collect().rows() == [(3, fitted)]
    assert read(tmp_path / "out")["x"].to_list() == [3]
    refitted = ss.fit(lake, ss.Ordinal("zip"), keep_codes=ss.fit(data, ss.Ordinal("zip")))
    assert refitted.categories("zip") == [fitted]


def test_a_key_that_was_fitted_as_a_number_stays_one(tmp_path):
    """An earlier release fitted `zip=02134` so, and so does any on `zip=10001` alone."""
    lake = lake_with(tmp_path, "zip", "02134", "10001")
    scaler = ss.fit(pl.DataFrame({"zip": [2134, 10001]}), ss.Ordinal("zip"))
    assert scaler.transform(lake).collect()["zip"].to_list() == [0, 1]
    assert param(ss.fit(lake, ss.MaxAbs("zip")), "scale") == 10001


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("shard <> 3", [0, 2]),
        ("shard <= 3", [0, 1]),
        ("shard NOT IN (1, 10) OR x > 5", [1]),
        (pl.col("shard").is_in([1, 10]), [0, 2]),
        ("shard <> '0003'", [0, 2]),
    ],
)
def test_a_filter_may_compare_a_padded_key_with_numbers_or_with_text(tmp_path, where, kept):
    lake = lake_with(tmp_path, "shard", "0001", "0003", "0010")
    assert fit(lake, ss.Ordinal("x"), where=where).categories("x") == kept


def test_a_key_may_be_in_the_file_too_but_not_disagree(tmp_path):
    put(tmp_path / "k=1/a.parquet", {"k": pa.array([1], pa.int32()), "x": [1]})
    put(tmp_path / "k=2/a.parquet", {"x": [2]})
    assert read(tmp_path).rows() == [(1, 1), (2, 2)]
    put(tmp_path / "k=3/a.parquet", {"k": [4], "x": [3]})
    with pytest.raises(ss.DataError, match="disagrees with the folder's k=3"):
        read(tmp_path)


def test_a_write_does_not_drop_a_key_that_disagrees(tmp_path):
    put(tmp_path / "lake/day=1/a.parquet", {"x": [1.0], "day": [2]})
    with pytest.raises(ss.DataError, match="disagrees"):
        PASS_THROUGH.write(tmp_path / "lake", tmp_path / "out")


def test_a_text_key_in_the_file_keeps_its_zeros(tmp_path):
    put(tmp_path / "zip=00501/a.parquet", {"zip": ["00501"], "x": [1]})
    assert read(tmp_path).rows() == [("00501", 1)]


def test_only_data_files_are_read_whatever_their_names(tmp_path):
    root = tmp_path / "my läke [1]"
    for name in ("a[1].parquet", "a1.parquet", "b ç/000000_0", "_k=1/c.parq"):
        put(root / name, {"x": [1]})
    for name in (
        "_temporary/0/a.parquet",
        ".hidden.parquet",
        ".trash/a.parquet",
        "_metadata",
        "d.parquet.tmp",
    ):
        put(root / name, {"x": [100]})
    for name in (
        "_SUCCESS",
        ".a.parquet.crc",
        "README.md",
        "LICENSE",
        "manifest.json",
        "b_$folder$",
    ):
        (root / name).write_text("" if name[0] in "_b" else "text")
    assert read(root)["x"].to_list() == [1] * 4
    assert [
        len(read(source))
        for source in (root / "a[1].parquet", f"{root}/a*", [root, root / "a1.parquet"])
    ] == [1, 2, 4]
    assert ss.fit(root / "a[1].parquet", ss.Log()).rows == 1


def test_linked_folders_are_followed(tmp_path, lake):
    (tmp_path / "view").mkdir()
    (tmp_path / "view/day=01").symlink_to(lake / "day=01")
    assert read(tmp_path / "view")["day"].to_list() == [1] * 500


@pytest.mark.parametrize("pattern", ["", "/*", "/*/*.parquet", "/**/*.parquet"])
def test_links_neither_lose_nor_double_rows(tmp_path, pattern):
    lake = lake_with(tmp_path / "lake", "day", 1, 2)
    (lake / "current").symlink_to(lake / "day=2")
    (lake / "day=1/loop").symlink_to(lake)
    (lake / "day=1/0-latest.parquet").symlink_to("a.parquet")
    (lake / "day=7").symlink_to(put(tmp_path / "elsewhere/a.parquet", {"x": [7]}).parent)
    blob = put(tmp_path / "blobs/abc", {"x": [8]})
    for day in (8, 9):
        (lake / f"day={day}").mkdir()
        (lake / f"day={day}/a.parquet").symlink_to(blob)
    assert read(f"{lake}{pattern}").rows() == [(0, 1), (1, 2), (7, 7), (8, 8), (8, 9)]
    assert read(f"{lake}/c*/*.parquet").rows() == [(1,)]


@pytest.mark.parametrize(
    "where", ["day < 2 AND n > 1", (pl.col("n") > 1) & pl.col("day").is_in([0, 1])]
)
def test_a_filter_prunes_partitions_unread(lake, where):
    (lake / "day=03/part.parquet").write_bytes(b"not read")
    expected = sample()[:1000].filter(pl.col("n") > 1)
    scaler = ss.fit(lake, ss.Standard("x"), where=where)
    assert (scaler.rows, param(scaler, "center")) == (
        len(expected),
        pytest.approx(expected["x"].mean()),
    )


def test_sql_filters_compare_dates(tmp_path):
    for day in (1, 2):
        put(
            tmp_path / f"d=2024-01-0{day}/a.parquet",
            {"x": [1, 2], "t": [datetime(2024, 5, 1), datetime(2024, 5, 2, 12)]},
        )
    (tmp_path / "d=2024-01-02/a.parquet").write_bytes(b"not read")
    assert (
        ss.fit(tmp_path, ss.MaxAbs("x"), where="d <= '2024-01-01' AND t > '2024-05-02'").rows == 1
    )


@pytest.mark.parametrize(
    ("folder", "where"),
    [
        ("t=2024-01-0{} 00%3A00%3A00", "t <= '2024-01-02'"),
        ("t=2024-01-0{} 00%3A00%3A00", "t >= '2024-01-02T00:00:00' AND x > 0"),
        ("t=2024-01-0{}", "t IN ('2024-01-01', '2024-01-03')"),
        ("t=2024-01-0{}", "t IN ('2024-01-01', '2024-01-03') AND x > 0"),
    ],
)
def test_pruning_by_time_keeps_every_row_that_passes(folder, where, tmp_path):
    for day in (1, 2, 3):
        time = datetime(2024, 1, day)
        stored = {"x": [day], "t": [time if "%" in folder else time.date()]}
        put(tmp_path / folder.format(day) / "a.parquet", stored)
    assert ss.fit(tmp_path, ss.MaxAbs("x"), where=where).rows == 2


def test_a_filter_with_or_prunes_nothing(lake):
    assert ss.fit(lake, ss.MaxAbs("x"), where="day = 0 OR id >= 1990").rows == 510


@pytest.mark.parametrize(
    ("where", "message"),
    [
        (pl.col("x") > pl.col("x").mean(), "more than one row"),
        (pl.col("day") < pl.col("day").max(), "more than one row"),
        ("x > AVG(x)", "more than one row|failed|not a SQL"),
        ("dya < 2", "Did you mean 'day'"),
        ("x >", "not a SQL condition"),
        ("x + 1", "true or false"),
        (pl.col("city") > 3, "failed"),
        (3, "where takes"),
    ],
)
def test_bad_filters_are_explained(lake, where, message):
    with pytest.raises(ss.StreamscaleError, match=message):
        ss.fit(lake, ss.Standard("x"), where=where)


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[:-40],
        lambda b: b"",
        lambda b: b[:4] + bytes(6000) + b[6004:],
        lambda b: b[3000:],
    ],
)
def test_a_damaged_file_is_named(lake, damage):
    path = lake / "day=02/part.parquet"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ss.SourceError, match=r"day=02/part\.parquet"):
        ss.fit(lake, ss.Standard())


def test_absent_and_mixed_sources_are_explained(lake):
    with pytest.raises(ss.SourceError, match="Did you mean 'lake'"):
        ss.fit(lake.with_name("laek"))
    with pytest.raises(ss.SourceError, match="no Parquet, Arrow or CSV files"):
        ss.fit(f"{lake}/*.nothing")
    (lake / "export.csv").write_text("x\n1\n")
    with pytest.raises(ss.SourceError, match="CSV files beside Parquet"):
        ss.fit(lake)


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("spark-hive-split", {"cat", "catnum"}),
        ("spark-empty-part", set()),
        ("added-column", {"email"}),
    ],
)
def test_public_lakes(name, columns, tmp_path):
    root = public_data(f"lakes/{name}")
    rows = sum(pq.read_metadata(path).num_rows for path in root.rglob("[!.]*.parquet"))
    quietly(fit(root).write, root, tmp_path / "out")
    assert len(read(root)) == len(pl.read_parquet(tmp_path / "out")) == rows
    assert columns <= set(read(root).columns)


@pytest.mark.parametrize(
    "name",
    [
        "removed-file",
        "many-versions",
        "deletion-vector",
        "column-mapping",
        "with-checkpoint",
        "null-partition",
        "escaped-partition",
    ],
)
def test_delta_tables_are_read_by_their_log(name, tmp_path):
    from deltalake import DeltaTable

    root = public_data(f"delta/{name}")
    expected = pl.DataFrame(DeltaTable(root).scan())
    assert len(expected) == {"removed-file": 4, "many-versions": 3, "deletion-vector": 8}.get(
        name, len(expected)
    )
    PASS_THROUGH.write(root, tmp_path / "out")
    for frame in (read(root), read(tmp_path / "out")):
        assert (
            frame.select(expected.columns).sort(expected.columns).rows()
            == expected.sort(expected.columns).rows()
        )
    assert fit(root).rows == len(expected)


def test_table_formats_are_never_read_as_plain_parquet(tmp_path):
    iceberg, delta = public_data("iceberg"), public_data("delta/null-partition")
    put(tmp_path / "hudi/a.parquet", {"x": [1]})
    os.mkdir(tmp_path / "hudi/.hoodie")
    shutil.copytree(delta, tmp_path / "tables/one")
    sources = {
        "ss.iceberg": [iceberg, iceberg / "data", f"{iceberg}/**/*.parquet"],
        "Hudi reader": [tmp_path / "hudi"],
        "Delta table": [
            delta / "k=A",
            f"{delta}/*/*.parquet",
            tmp_path / "tables",
            f"{tmp_path}/tables/**/*.parquet",
        ],
    }
    for advice, paths in sources.items():
        for path in paths:
            with pytest.raises(ss.SourceError, match=advice):
                ss.fit(path)
