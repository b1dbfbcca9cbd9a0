"""The package runs from a zip, as Spark's `--py-files` ships it."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import streamscale as ss
from streamscale.base import compiled

PROGRAM = """
import polars as pl, streamscale as ss
from streamscale.base import loops
scaler = ss.fit(pl.DataFrame({"x": [10, 20, 30]}), ss.Standard())
scaler.report("fit.html")
print(".zip" in ss.__file__, loops._C is not None, scaler.params["center"][0])
"""


@pytest.mark.parametrize("left_out", [{".pyc"}, {".pyc", ".so"}], ids=["compiled", "pure"])
def test_a_fit_and_its_report(tmp_path, left_out):
    package = Path(ss.__file__).parent
    with zipfile.ZipFile(path := tmp_path / "streamscale.zip", "w") as archive:
        for file in package.rglob("*"):
            if file.is_file() and file.suffix not in left_out:
                archive.write(file, file.relative_to(package.parent))
    printed = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(path)}
    )
    is_compiled = compiled.LIBRARY.exists() and ".so" not in left_out
    assert printed.decode().split() == ["True", str(is_compiled), "20.0"]
