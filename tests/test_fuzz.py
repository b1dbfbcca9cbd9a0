"""Whatever we parse ourselves gives a right result or one of our errors.

FUZZ_ROUNDS makes it longer. Each round must accept a fifth of its inputs, since a refusal is
checked for nothing but its type.
"""

import copy
import csv
import io
import json
import os
import random
import zipfile
from contextlib import suppress
from urllib.parse import quote

import polars as pl
import pytest

import streamscale as ss
from streamscale.io.lake import hive
from streamscale.steps import KINDS
from tests.saved.every_record import FIXTURES, data, rewrite
from tests.support import put, read, sample

pytestmark = pytest.mark.filterwarnings("ignore::streamscale.StreamscaleWarning")

SAVED = pytest.mark.parametrize(
    "source", sorted(FIXTURES.glob("version-*.scaler")), ids=lambda path: path.stem
)
PATH_BITS = [
    *("k", "j", "=", "=", "/", "%", "%2F", "%FF", "%00", "%3D", "7", "007", "-", ".", "e9", "é"),
    *(" ", "*", "^", "$", "[", "2024-01-01", " 25:00:00", "true", "9" * 30, hive.NULL_PARTITION),
]
ODD_VALUES = [
    *(None, True, 0, -1, 1, 2, 2**31, 2**70, 0.5, 1e308, -0.0, "", "x", "mean", "Float64"),
    *("String", [], [1], [1, 2], ["a"], {}, {"float": "nan"}, {"dtype": "String"}),
    *({"type": "SignedLog"}, {"array": {"dtype": "Int64", "values": [3]}}),
]
CSV_BITS = [
    *(",", ",", ";", "\t", "\n", "\n", "\r\n", '"', " ", "1", "2.5", "1,234", "007", "-", "1e999"),
    *("9" * 25, "NA", "a", "true", "é", "#", "\ufeff", "^a$", "*", "%", "sep=;"),
]
CELLS = [
    lambda chance: chance.randint(-(10 ** chance.randint(1, 18)), 10**6),
    lambda chance: chance.uniform(-1, 1) * 10.0 ** chance.randint(-9, 20),
    lambda chance: chance.random() < 0.5,
    lambda chance: f"w{jumble(chance, CSV_BITS, 3)}z",
]


@pytest.fixture(params=range(int(os.environ.get("FUZZ_ROUNDS", "1"))))
def chance(request):
    return random.Random(request.param)


def fuzz(tries, attempt, check, refusal=ss.StreamscaleError):
    """`attempt` may refuse its input. What it accepts goes to `check`, which may not."""
    accepted = 0
    for number in range(tries):
        try:
            result = attempt(number)
        except refusal:
            continue
        check(*result)
        accepted += 1
    print(f"Accepted {accepted} of {tries}.")
    assert accepted >= tries / 5


def jumble(chance, bits, most):
    return "".join(chance.choices(bits, k=chance.randint(1, most)))


def test_partition_values_stay_apart(chance):
    def attempt(_):
        keys = [hive.parse(f"k={jumble(chance, PATH_BITS, 3)}/f") for _ in range(3)]
        return keys, hive.typed(keys, {})

    def check(keys, typed):
        assert typed["k"].n_unique() == len({found["k"] for found in keys})

    fuzz(1000, attempt, check)


def test_escaped_partition_names_read_back(chance):
    def attempt(_):
        key, value = jumble(chance, PATH_BITS, 3), f"v{jumble(chance, PATH_BITS, 3)}"
        return hive.parse(f"{quote(key, safe='')}={quote(value, safe='')}/f"), {key: value}

    def check(found, expected):
        assert found == expected

    fuzz(300, attempt, check, refusal=())


def test_partition_folders_survive_a_write(chance, tmp_path):
    def attempt(number):
        root, key = tmp_path / str(number), jumble(chance, PATH_BITS, 3)
        for row in range(2):
            key = key if chance.random() < 0.8 else jumble(chance, PATH_BITS, 3)
            put(root / f"d{key}={jumble(chance, PATH_BITS, 3)}" / f"{row}.parquet", {"x": [row]})
        return root, read(root)

    def check(root, frame):
        scaler, out = ss.fit(root, ss.Log("x")), f"{root}-out"
        assert scaler.write(root, out).rows == len(frame)
        assert read(out).sort("x").to_dicts() == scaler.transform(frame).sort("x").to_dicts()

    fuzz(60, attempt, check)


def test_recipes(chance, tmp_path):
    path, frame = tmp_path / "r.toml", sample(30)
    values = [*map(json.dumps, ODD_VALUES), "nan", "inf", "2024-01-01", "9" * 400, '"n"']
    needed = {"hash": "n_buckets = 8\n", "missing": "values = [1]\n", "target": 'target = "x"\n'}

    def attempt(_):
        text = ""
        for kind in chance.choices(list(KINDS), k=chance.choice([1, 1, 2, 3])):
            text += f'[[step]]\nkind = "{kind}"\n'
            text += needed.get(kind, "")
            if chance.random() < 0.5:
                columns = chance.choice(["x", "n", "n", "heavy", "city", "*", "[", "c*"])
                text += f"columns = {json.dumps(columns)}\n"
            if chance.random() < 0.4:
                option = chance.choice([*KINDS[kind].defaults(), "columns"])
                text += f"{option} = {chance.choice(values)}\n"
        if chance.random() < 0.1:
            text = text[: chance.randrange(len(text))] + "[" * chance.choice([1, 5000])
        path.write_text(text)
        return text, ss.fit(frame, ss.read_recipe(path))

    def check(text, scaler):
        expected = scaler.transform(frame)
        assert scaler.transform_row(frame.row(3, named=True)) == expected.row(3, named=True), text
        scaler.save(tmp_path / "saved")
        assert ss.load(tmp_path / "saved").transform(frame).equals(expected), text

    fuzz(300, attempt, check)


def csv_table(chance):
    """Some rows, and one of the ways in which a spreadsheet might save them."""
    makers = chance.choices(CELLS, k=chance.randint(2, 4))
    names = [f"{chance.choice(['a', 'é', '^a$', '*', 'a b'])}{n}" for n in range(len(makers))]
    rows = [
        tuple(
            make(chance) if n == 0 or chance.random() < 0.8 else None
            for n, make in enumerate(makers)
        )
        for _ in range(chance.randint(2, 6))
    ]
    text = io.StringIO()
    text.write(chance.choice(["", "\ufeff"]) + chance.choice(["", "", "\n", "A title\n\n"]))
    csv.writer(
        text,
        delimiter=chance.choice(",;\t|"),
        lineterminator=chance.choice(["\n", "\r\n"]),
        quoting=chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ).writerows([names, *rows])
    return text.getvalue(), [dict(zip(names, row, strict=True)) for row in rows]


def test_csv_tables_read_back(chance, tmp_path):
    path = tmp_path / "a.csv"

    def attempt(_):
        text, rows = csv_table(chance)
        path.write_bytes(text.encode())
        return text, rows, read(path)

    def check(text, rows, frame):
        assert frame.to_dicts() == rows, text

    fuzz(40, attempt, check, refusal=())


def test_damaged_csv_files(chance, tmp_path):
    path = tmp_path / "a.csv"

    def attempt(_):
        text = csv_table(chance)[0] if chance.random() < 0.8 else chance.choice(["", "a,b\n"])
        start, junk = (
            chance.randint(0, len(text)),
            jumble(chance, CSV_BITS, 2 if len(text) > 4 else 14),
        )
        path.write_bytes((text[:start] + junk + text[start + chance.randint(0, 3) :]).encode())
        return read(path), ss.fit(path)

    def check(frame, scaler):
        assert scaler.rows == len(frame), path.read_bytes()
        scaler.write(path, tmp_path / "out", mode="overwrite")
        assert read(tmp_path / "out").equals(scaler.transform(path).collect()), path.read_bytes()

    fuzz(80, attempt, check)


@SAVED
def test_damaged_bytes_never_give_other_numbers(chance, source, tmp_path):
    original, expected = source.read_bytes(), ss.load(source).transform(data())
    with zipfile.ZipFile(source) as archive:  # No checksum covers the members' headers.
        headers = [member.header_offset + n for member in archive.infolist() for n in range(30)]

    def attempt(_):
        if chance.random() < 0.7:
            start, new, lost = chance.choice(headers), 1, 1
        else:
            start = chance.randrange(len(original))
            new, lost = chance.randint(0, 3), chance.choice([1, 3, 10**6])
        damaged = original[:start] + chance.randbytes(new) + original[start + lost :]
        (tmp_path / "bad").write_bytes(damaged)
        return [ss.load(tmp_path / "bad")]

    def check(scaler):
        assert scaler.transform(data()).equals(expected)

    fuzz(100, attempt, check, refusal=ss.SavedFileError)


def places(node):
    for key in (
        node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    ):
        yield node, key
        yield from places(node[key])


def mutate(chance, tree):
    """Change one place in any JSON, mostly to something that might belong there."""
    everywhere = list(places(tree))
    numbers = [(node, key) for node, key in everywhere if isinstance(node[key], int | float)]
    node, key = chance.choice(chance.choice([everywhere, numbers]))
    old, kind = node[key], chance.random()
    if kind < 0.1:
        del node[key]
        return key, old, "deleted"
    if kind < 0.25:
        choices = ODD_VALUES
    elif kind < 0.35:
        choices = [other[name] for other, name in everywhere]
    elif isinstance(old, bool):
        choices = [not old]
    elif isinstance(old, int | float):
        choices = [old + 1, old - 1, old * 2 + 3, -old - 1]
    else:
        choices = [other[name] for other, name in everywhere if name == key and other[name] != old]
    node[key] = copy.deepcopy(chance.choice(choices or ODD_VALUES))
    return key, old, node[key]


@SAVED
def test_edited_manifests(chance, source, tmp_path):
    frame = data(0, 9)
    with zipfile.ZipFile(source) as archive:
        original = archive.read("manifest.json")

    def attempt(_):
        edit = mutate(chance, manifest := json.loads(original))
        scaler = ss.load(rewrite(source, tmp_path / "bad", lambda _: json.dumps(manifest)))
        return edit, scaler, scaler.transform(frame)  # The edit may ask for other data.

    def check(edit, scaler, result):
        assert len(scaler.params) and len(result) == len(frame), edit
        row = pl.DataFrame([scaler.transform_row(frame.row(0, named=True))], result.schema)
        assert row.equals(result[0]), edit
        scaler.save(tmp_path / "again")
        assert ss.load(tmp_path / "again").transform(frame).equals(result), edit
        scaler.report(tmp_path / "page.html")
        with suppress(ss.StreamscaleError):
            scaler.update(frame, where="true")

    fuzz(100, attempt, check)
