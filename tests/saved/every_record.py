"""A fit that uses every kind of record in the saved file.

To keep a fixture of a new format version: python -m tests.saved.every_record
"""

import json
import zipfile
from datetime import date
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

import streamscale as ss
from streamscale.saved import FORMAT_VERSION
from tests.extend.steps import EveryOperator, Share
from tests.support import ROOT, fit, lake_of

FIXTURES = ROOT / "tests/fixtures"
STEPS = [
    ss.Impute("a", indicator=True),
    ss.Log("a"),
    ss.Standard("a"),
    ss.Robust("b", by="word"),
    ss.MinMax("c", feature_range=(-1, 1), clip=True),
    ss.Quantile("d", output="normal", n_quantiles=50),
    ss.Bins("e"),
    ss.Clip("f"),
    ss.MaxAbs("pair", per_element=True),
    ss.Scale("money", center="median", scale="l1"),
    ss.OneHot("word", max_categories=3),
    ss.Ordinal("when", start=2, unknown_value=0, missing_value=1),
]
SINCE_VERSION_2 = [
    ss.Impute("h", "i", strategy="constant", indicator=True),
    ss.PCA("h", "i", n_components=1, whiten=True),
    ss.Normalize("j", "h_missing"),
    ss.Impute("k", by="word"),
    ss.Power("k"),
    EveryOperator("k"),
    ss.Dates("written", parts=["day", "epoch"], cyclic=True),
    ss.Derive(half="l / 2", is_big="l > 0 AND shop LIKE '%1'"),
    Share("l"),
    ss.Missing("aisle", values=[3, "?", date(9999, 12, 31)]),
    ss.Cross("aisle", "shop", name="shelf"),
    ss.Hash("shelf", n_buckets=3),
    ss.OneHot("shelf"),
    ss.Target("shop", target="id", fold_by="when"),
    ss.Auto("g", "m", "town", model="tree", target="id"),
]


def data(start=0, rows=90, version=FORMAT_VERSION):
    """From arithmetic alone, so that it never changes with a random generator."""
    numbers = range(start, start + rows)
    columns = {
        name: [None if n % 9 == 4 else (n * (7 + k)) % 41 - 9.5 for n in numbers]
        for k, name in enumerate("abcdefg" if version == 1 else "abcdefghijklm")
    }
    if version > 1:
        columns["written"] = [f"{1 + n % 28}/2/2024 8:{n % 60:02}+01:00" for n in numbers]
        columns["shop"] = [f"s{n % 10}" for n in numbers]
        columns["aisle"] = [n % 4 for n in numbers]
        columns["town"] = [f"t{n % 43}" for n in numbers]
    return pl.DataFrame(
        columns
        | {
            "id": numbers,
            "pair": [[n % 5, -n] for n in numbers],
            "money": [Decimal(n * n % 97) / 4 for n in numbers],
            "word": [["x", "y", "x", "é", None, "y", "rare"][n % 7] for n in numbers],
            "when": [date(2024, 1, 1 + n % 3) for n in numbers],
        }
    )


def fitted(folder, version=FORMAT_VERSION):
    steps = STEPS + ([ss.Auto()] if version == 1 else SINCE_VERSION_2)
    return fit(lake_of(folder, data(version=version), 2), steps, where="id >= 10")


def rewrite(source, target, change):
    """Copy a saved file, with `change` applied to the text of its manifest."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(
                name, change(old.read(name).decode()) if name == "manifest.json" else old.read(name)
            )
    return target


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        scaler = fitted(Path(folder))
    scaler.save(FIXTURES / f"version-{FORMAT_VERSION}.scaler")
    answers = {
        "params": scaler.params.to_dict(as_series=False),
        "rows": scaler.transform(data(85, 12)).to_dict(as_series=False),
    }
    (FIXTURES / f"version-{FORMAT_VERSION}.json").write_text(json.dumps(answers) + "\n")
