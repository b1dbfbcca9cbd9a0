import gzip
import json

import polars as pl
import pyarrow as pa
import pytest

import streamscale as ss
from tests.support import fit, read, set_tuning

DRIFTING = [
    *({"x": n, "note": None, "device": None, "tags": [], "extra": {}} for n in range(20)),
    *({"device": {"ram": n}, "x": n, "at": "2024-01-31T10:00:00+02:00"} for n in range(20)),
    {},
    *({"device": {}, "x": 1, "note": None} for _ in range(9)),
    *(
        {"x": n / 4, "device": {"ram": 0.5, "os": "é"}, "tags": ["a"], "note": "b"}
        for n in range(9)
    ),
]


@pytest.fixture(params=[1, 200, 1 << 22], autouse=True)
def blocks(request, monkeypatch):
    set_tuning(monkeypatch, csv_block_bytes=request.param)


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("a.jsonl", bytes),
        ("a.txt", bytes),
        ("a.ndjson", lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n\r\n").rstrip()),
        ("a.json.gz", gzip.compress),
        ("a.jsonl.zst", lambda text: pa.compress(text, "zstd", asbytes=True)),
    ],
)
def test_types_that_drift_are_unified(tmp_path, name, stored):
    (tmp_path / name).write_bytes(stored(lines(DRIFTING)))
    frame = read(tmp_path / name)
    assert frame.columns == ["x", "note", "device", "tags", "at"]
    expected = pl.read_ndjson(lines(DRIFTING), infer_schema_length=None)
    assert frame.to_dicts() == expected.select(frame.columns).to_dicts()
    assert fit(tmp_path / name, ss.Standard("device.ram")).params["center"].item() == pytest.approx(
        (190 + 4.5) / 29
    )


def test_a_folder_is_a_lake(tmp_path, cli):
    for day, records in enumerate([DRIFTING[:20], [], DRIFTING[20:50], DRIFTING[50:]]):
        (tmp_path / f"log/day={day}").mkdir(parents=True)
        (tmp_path / f"log/day={day}/part.json").write_bytes(lines(records))
    cli("scale", "log", "-o", "out", "--max-abs", "device.ram")
    ram = [(record.get("device") or {}).get("ram") for record in DRIFTING]
    written = pl.read_parquet(tmp_path / "out")
    assert written["device.ram"].to_list() == pytest.approx([x and x / 19 for x in ram])
    assert (tmp_path / "out/day=3/part.parquet").exists()
    pl.DataFrame({"x": [7]}).write_parquet(tmp_path / "log/a.parquet")
    assert read(tmp_path / "log")["x"].to_list() == [7]
    (tmp_path / "log/b.jsonl").write_bytes(lines(DRIFTING))
    with pytest.raises(ss.SourceError, match="JSON Lines files beside Parquet"):
        read(tmp_path / "log")


def test_long_integers_are_kept_whole(tmp_path):
    records = [{"id": 2**64 - n, "user": {"id": 2**63 + n}, "f": 1e30} for n in (1, 2)]
    records.append({"id": 7, "user": {"id": 2**62 + 1}, "f": 0.5})
    (path := tmp_path / "a.jsonl").write_bytes(lines(records))
    assert read(path).to_dicts() == records


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'{"a": {"b": 1}}\n{"a": {"b": "1"}}\n', r"Column 'a.*(row 2|from 2)"),
        (b'{"a": 1}\n{"a": true}\n', "Column 'a'"),
        (b'{"a": 1}\n{"a": 2', "one whole object"),
        (b'[{"a": 1}, {"a": 2}]', "one whole object"),
        (b'{"a": "caf\xe9"}\n', "UTF-8"),
        (b"{}\n", "all empty"),
    ],
)
def test_bad_files_are_explained(tmp_path, text, message):
    (path := tmp_path / "a.jsonl").write_bytes(text)
    with pytest.raises(ss.StreamscaleError, match=message):
        read(path)
