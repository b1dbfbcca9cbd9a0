"""The engine knows steps only by the protocol, and users see only public ones."""

import ast
import importlib

import polars as pl
import pytest

import streamscale as ss
from streamscale.steps import KINDS
from streamscale.steps.protocol import BUILT_IN
from tests.support import ROOT, lake_of, quietly

ENGINE = ["fitting/**/*.py", "reports/**/*.py", "saved/**/*.py", "scaler.py"]
SHARED = {f"streamscale.steps.{name}" for name in ("protocol", "cells", "axes", "blocks")}
SHARED.add("streamscale.steps.readers")
HOMES = {step.__module__ for step in BUILT_IN.values()}  # Later, docstrings' examples add to it.
PRIVATE = ["popularity", "copy", "slope", "squash", "target_mean", "duplicate", "targetbeside"]
PRIVATE += ["fixed_size", "element_scores"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, "__name__") for alias in node.names)


def test_the_engine_imports_no_particular_step():
    paths = [path for pattern in ENGINE for path in (ROOT / "streamscale").glob(pattern)]
    assert len(paths) > 20
    assert not SHARED & HOMES
    for path in paths:
        for module, name in imports(path):
            if module.startswith("streamscale.steps") and module not in SHARED:
                home = getattr(importlib.import_module(module), name)
                home = getattr(home, "__module__", None) or home.__name__
                assert home in {*SHARED, "streamscale.steps"} and name != "__name__", (path, name)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("linear", {"x": ["impute", "scale", "piecewise"], "zone": ["frequency", "target"]}),
        ("embedding", {"x": ["impute", "robust"], "zone": ["ordinal"]}),
    ],
)
def test_only_public_steps_are_shown(model, expected, tmp_path, cli):
    rows = pl.int_range(600)
    data = pl.select(x=rows.sqrt(), zone=pl.format("z{}", rows % 53), y=rows.sin(), same=pl.lit(1))
    for part in "ab":
        lake_of(tmp_path / "lake" / f"part={part}", data, 1)
    scaler = quietly(ss.fit, tmp_path / "lake", ss.Auto(model=model, target="y"))
    scaler.save("new.scaler")
    ss.fit(data, ss.Standard("x")).save("old.scaler")

    for params in scaler.params, ss.load("new.scaler").params:
        assert set(params["step"]) <= {*KINDS, "leave", "drop"}
        for column, steps in (expected | {"part": ["derive"], "same": ["drop"]}).items():
            assert params.filter(column=column)["step"].to_list()[: len(steps)] == steps
    shown = cli("show", "new.scaler", "--html", "page.html")[1] + cli("show", "new.scaler")[1]
    shown += cli("diff", "old.scaler", "new.scaler")[1] + (tmp_path / "page.html").read_text()
    assert "variant of" in shown
    words = shown.lower().replace("a slope, and ramps", "")  # That is a note, and names no step.
    assert [name for name in PRIVATE if name in words] == []
