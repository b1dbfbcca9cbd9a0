"""Whatever we parse ourselves gives a result or one of our errors. FUZZ_ROUNDS makes it longer."""

import copy
import json
import os
import random
import zipfile
from contextlib import suppress

import pytest

import streamscale as ss
from streamscale.sources import hive
from streamscale.steps import KINDS
from tests.saved.every_record import FIXTURES, data
from tests.saved.test_saved import rewrite
from tests.support import put, read, sample

pytestmark = pytest.mark.filterwarnings("ignore::streamscale.StreamscaleWarning")

SEEDS = range(int(os.environ.get("FUZZ_ROUNDS", "1")))
PATH_BITS = [
    "k",
    "j",
    "=",
    "=",
    "/",
    "%",
    "%2F",
    "%FF",
    "%00",
    "%3D",
    "7",
    "007",
    "-",
    ".",
    "e9",
    "é",
    " ",
    "*",
    "^",
    "$",
    "[",
    "2024-01-01",
    " 25:00:00",
    "true",
    "9" * 30,
    hive.NULL_PARTITION,
]
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    1,
    2,
    2**31,
    2**70,
    0.5,
    1e308,
    -0.0,
    "",
    "x",
    "mean",
    "Float64",
    "String",
    [],
    [1],
    [1, 2],
    ["a"],
    {},
    {"float": "nan"},
    {"dtype": "String"},
    {"type": "SignedLog"},
    {"array": {"dtype": "Int64", "values": [3]}},
]
CSV_BITS = [
    ",",
    ",",
    ";",
    "\t",
    "\n",
    "\n",
    "\r\n",
    '"',
    " ",
    "1",
    "2.5",
    "1,234",
    "007",
    "-",
    "1e999",
    "9" * 25,
    "NA",
    "a",
    "true",
    "é",
    "#",
    "\ufeff",
    "^a$",
    "*",
    "%",
    "sep=;",
]


def jumble(chance, bits, most):
    return "".join(chance.choices(bits, k=chance.randint(1, most)))


@pytest.mark.parametrize("seed", SEEDS)
def test_partition_paths(seed, tmp_path):
    chance = random.Random(seed)
    for _ in range(1000):
        with suppress(ss.StreamscaleError):
            keys = [hive.parse(f"k={jumble(chance, PATH_BITS, 3)}/f") for _ in range(3)]
            assert hive.typed(keys, {})["k"].n_unique() == len({found["k"] for found in keys})
    for number in range(60):
        root = tmp_path / str(number)
        for name in ("a", "b"):
            put(
                root
                / f"d{jumble(chance, PATH_BITS, 3)}={jumble(chance, PATH_BITS, 3)}"
                / f"{name}.parquet",
                {"x": [1]},
            )
        with suppress(ss.StreamscaleError):
            rows = len(read(root))
            assert (
                ss.fit(root, ss.Log("x")).write(root, tmp_path / f"out{number}").rows
                == rows
                == len(read(tmp_path / f"out{number}"))
            )


@pytest.mark.parametrize("seed", SEEDS)
def test_recipes(seed, tmp_path):
    chance, path, frame, accepted = random.Random(seed), tmp_path / "r.toml", sample(30), 0
    for _ in range(400):
        text = ""
        for kind in chance.choices(list(KINDS), k=chance.randint(1, 3)):
            text += f'[[step]]\nkind = "{kind}"\n'
            if chance.random() < 0.5:
                text += (
                    f"columns = {json.dumps(chance.choice(['x', 'n', 'city', '*', '[', 'c*']))}\n"
                )
            if chance.random() < 0.4:
                value = chance.choice(
                    [*map(json.dumps, ODD_VALUES), "nan", "inf", "2024-01-01", "9" * 400, '"n"']
                )
                text += f"{chance.choice([*KINDS[kind].defaults(), 'columns'])} = {value}\n"
        path.write_text(
            text
            if chance.random() < 0.9
            else text[: chance.randrange(len(text))] + "[" * chance.choice([1, 5000])
        )
        with suppress(ss.StreamscaleError):
            scaler = ss.fit(frame, ss.read_recipe(path))
            assert scaler.transform_row(frame.row(3, named=True)) == scaler.transform(frame).row(
                3, named=True
            ), text
            scaler.save(tmp_path / "saved")
            accepted += 1
        if accepted:
            ss.load(tmp_path / "saved")
    assert accepted > 40


@pytest.mark.parametrize("seed", SEEDS)
def test_csv_files(seed, tmp_path):
    chance, path = random.Random(seed), tmp_path / "a.csv"
    for _ in range(150):
        path.write_bytes(("a,b\n" * chance.randint(0, 1) + jumble(chance, CSV_BITS, 14)).encode())
        with suppress(ss.StreamscaleError):
            assert ss.fit(path).rows == len(read(path))


@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_bytes_never_give_other_numbers(seed, tmp_path):
    chance, original = random.Random(seed), (FIXTURES / "version-1.scaler").read_bytes()
    expected = ss.load(FIXTURES / "version-1.scaler").transform(data())
    for _ in range(100):
        start = chance.randrange(len(original))
        damaged = (
            original[:start]
            + chance.randbytes(chance.randint(0, 3))
            + original[start + chance.choice([1, 3, 10**6]) :]
        )
        (tmp_path / "bad").write_bytes(damaged)
        with suppress(ss.SavedFileError):
            assert ss.load(tmp_path / "bad").transform(data()).equals(expected)


def places(node):
    for key in (
        node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    ):
        yield node, key
        yield from places(node[key])


@pytest.mark.parametrize("seed", SEEDS)
def test_edited_manifests(seed, tmp_path):
    chance, source, frame = random.Random(seed), FIXTURES / "version-1.scaler", data(0, 9)
    with zipfile.ZipFile(source) as archive:
        original = json.loads(archive.read("manifest.json"))
    for _ in range(150):
        manifest = copy.deepcopy(original)
        (node, key), (other, other_key) = chance.choices(list(places(manifest)), k=2)
        if chance.random() < 0.15:
            del node[key]
        else:
            node[key] = copy.deepcopy(chance.choice([chance.choice(ODD_VALUES), other[other_key]]))
        with suppress(ss.StreamscaleError):
            scaler = ss.load(
                rewrite(source, tmp_path / "bad", lambda _, edited=manifest: json.dumps(edited))
            )
            assert len(scaler.params) and len(scaler.transform(frame)) == len(frame)
            scaler.transform_row(frame.row(0, named=True))
            scaler.report(tmp_path / "page.html")
            scaler.update(frame, where="true")
