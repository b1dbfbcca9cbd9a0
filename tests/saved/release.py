"""What a release leaves on users' disks: saved scalers, pickles and a half-written lake.

To keep fixtures of a new format version: python -m tests.saved.release
It uses public names alone, so it runs on any release. Never rewrite a released version's folder.
"""

import json
import pickle
import zipfile
from datetime import date
from decimal import Decimal
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import joblib
import polars as pl
from sklearn.pipeline import make_pipeline

import streamscale as ss
from streamscale.sklearn import Transformer
from streamscale.stats.moments import Moments
from streamscale.stats.tdigest import TDigest
from streamscale.stats.vocabulary import Vocabulary
from tests.support import ROOT, fit, lake_of, quietly

FIXTURES = ROOT / "tests/fixtures"
ONE_PASS = {
    "scales": (
        [
            ss.Standard("a", ddof=1),
            ss.Robust("b"),
            ss.MinMax("c", feature_range=(-1, 1), clip=True),
            ss.MaxAbs("single"),
            ss.Scale("money", center="median", scale="l1"),
            ss.Scale("count", scale="nonzero_median"),
        ],
        {},
    ),
    "filled": (
        [
            ss.Impute("a", indicator=True),
            ss.Clip("a", lower=-5),
            ss.Log("a"),
            ss.Standard("a"),
            ss.Impute("count", "word", strategy="most_frequent"),
            ss.OneHot("word", drop="first"),
            ss.Log("b"),
            ss.Impute("b", strategy="mean"),
            ss.Robust("b", by="when"),
        ],
        {"dtype": "float32"},
    ),
    "encoded": (
        [
            ss.OneHot("word", max_categories=3),
            ss.Ordinal("when", start=2, unknown_value=0, missing_value=1),
            ss.Ordinal("token", min_frequency=2),
            ss.OneHot("count"),
            ss.Bins("a"),
            ss.Quantile("b", output="normal", n_quantiles=50),
            ss.Clip("c"),
        ],
        {},
    ),
    "profiled": ([ss.Standard("a"), ss.Log("b"), ss.Ordinal("word")], {"profile": True}),
    "grouped": ([ss.Standard("a", by="word"), ss.Robust("b", "pair", by=["word", "when"])], {}),
    "per_element": ([ss.Log("pair"), ss.Robust("pair", per_element=True)], {}),
    "auto": ([ss.Impute("a"), ss.Auto()], {"exclude": "c"}),
}
SEVERAL_PASSES = {
    "several_passes": (
        [
            ss.Clip("a"),
            ss.Standard("a"),
            ss.Bins("b"),
            ss.OneHot("b"),
            ss.Ordinal("word"),
            ss.MinMax("word"),
            ss.Standard("c", by="when"),
            ss.Quantile("c", n_quantiles=20),
        ],
        {},
    ),
    "exact": ([ss.Robust("a"), ss.Scale("b", center="median", scale="l1")], {"exact": True}),
}
CASES = ONE_PASS | SEVERAL_PASSES
PIPELINE = [ss.Impute("a"), ss.Standard("a"), ss.Robust(pl.selectors.by_name("b")), ss.OneHot()]
RESUMED = [ss.Standard("a", by="word"), ss.Quantile("b", n_quantiles=40), ss.Ordinal("token")]


def data(start=0, rows=90):
    """From arithmetic alone, so that it never changes with a random generator."""
    numbers = range(start, start + rows)
    columns = {
        name: [None if n % 9 == 4 else (n * (7 + k)) % 41 / 3 - 9.5 for n in numbers]
        for k, name in enumerate("abc")
    }
    return pl.DataFrame(
        columns
        | {
            "id": numbers,
            "single": pl.Series([n * n % 31 / 7 for n in numbers], dtype=pl.Float32),
            "count": [None if n % 11 == 0 else n * n % 5 for n in numbers],
            "pair": [[n % 5, -n] for n in numbers],
            "money": [Decimal(n * n % 97) / 4 for n in numbers],
            "word": [["x", "y", "x", "é", None, "y", f"w{n // 90}"][n % 7] for n in numbers],
            "token": [f"t{n % 53}" for n in numbers],
            "when": [date(2024, 1, 1 + n % 3) for n in numbers],
        }
    )


UNSEEN, MORE = data(80, 24), data(200, 40)


def answers(scaler, can_update):
    """All that a scaler gives, by name."""
    found = {
        "params": scaler.params,
        "rows": scaler.transform(UNSEEN),
        "drift": scaler.drift(MORE),
    }
    if can_update:
        grown = quietly(scaler.update, MORE)
        found |= {"updated_params": grown.params, "updated_rows": grown.transform(UNSEEN)}
    return found


def read_answers(folder, case):
    with zipfile.ZipFile(folder / "answers.zip") as archive:
        names = [name for name in archive.namelist() if name.startswith(f"{case}/")]
        return {name.split("/")[1]: pl.read_ipc(BytesIO(archive.read(name))) for name in names}


def _pin_scalers(folder, lake):
    with zipfile.ZipFile(folder / "answers.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for case, (steps, options) in CASES.items():
            scaler = fit(lake, steps, **options)
            scaler.save(folder / f"{case}.scaler")
            for name, frame in answers(scaler, case in ONE_PASS).items():
                archive.writestr(f"{case}/{name}", frame.write_ipc(None).getvalue())


def _pin_pickles(folder, lake):
    scalers = {case: ss.load(folder / f"{case}.scaler") for case in ("encoded", "auto")}
    scalers["grouped"] = fit(lake, CASES["grouped"][0])
    others = {
        "steps": [step for steps, _ in CASES.values() for step in steps],
        "recipe": ss.read_recipe(folder / "recipe.toml"),
        "accumulators": [Moments.of([1, 2, 6]), TDigest.of([1, 2, 6]), Vocabulary.of(["a", "a"])],
        "error": ss.DataError("kept"),
        "csv": ss.csv("table.csv", separator=";"),
    }
    (folder / "objects.pickle").write_bytes(pickle.dumps(scalers | others))
    pipeline = make_pipeline(Transformer(PIPELINE)).fit(data()["a", "b", "word"])
    (folder / "pipeline.pickle").write_bytes(pickle.dumps(pipeline))
    joblib.dump(pipeline, folder / "pipeline.joblib")
    matrix = pipeline.transform(UNSEEN["a", "b", "word"])
    (folder / "pipeline.json").write_text(json.dumps(matrix.tolist()) + "\n")


def _pin_half_written_lake(folder):
    source = lake_of(folder / "lake", data()["id", "a", "b", "word", "token"], 3)
    scaler = fit(source, RESUMED)
    scaler.save(folder / "resumed.scaler")
    scaler.write(source, folder / "half_written")
    (folder / "half_written/_SUCCESS").unlink()
    (folder / "half_written/day=02/part.parquet").unlink()
    (folder / "half_written/day=02").rmdir()


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        probe, lake = Path(temporary, "probe"), lake_of(Path(temporary, "lake"), data(), 2)
        fit(data(), ss.Log("a")).save(probe)
        version = json.loads(zipfile.Path(probe, "manifest.json").read_text())["version"]
        (folder := FIXTURES / f"version-{version}").mkdir()
        (folder / "recipe.toml").write_text('[[step]]\nkind = "robust"\ncolumns = ["[ab]"]\n')
        _pin_scalers(folder, lake)
        _pin_pickles(folder, lake)
        _pin_half_written_lake(folder)
