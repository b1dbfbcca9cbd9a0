"""Every example in the docs runs, in order, in a folder like the one that the demo leaves."""

import doctest
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import polars as pl
import pytest

import streamscale as ss
from streamscale.steps.protocol import CUSTOM
from tests.support import ROOT, held_out_score

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_and_links(page, flights_lake, tmp_path, monkeypatch):
    (tmp_path / "flights").symlink_to(flights_lake)
    ss.fit(frame := pl.DataFrame({"x": [1, 2]}), ss.MaxAbs()).write(frame, tmp_path / "scaled")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    text = page.read_text(encoding="utf-8")
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    # `sh` is for set-up and benchmark commands, and `text` for what is not code.
    assert {language for language, _ in blocks} <= {"bash", "pycon", "sh", "text"}
    for language, code in blocks:
        if language == "bash":
            subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True)
    session = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    with patch.dict(CUSTOM):  # A page's steps must not replace other tests' of the same name.
        assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(session).failed
    for target in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("script", sorted(ROOT.glob("scripts/examples/*.py")), ids=lambda s: s.stem)
def test_why_scale_at_all(script, tmp_path, monkeypatch, capsys):
    """Each script holds its own assertions."""
    monkeypatch.setattr(sys, "argv", [str(script), str(tmp_path / "plot.png")])
    runpy.run_path(str(script))
    assert capsys.readouterr().out
    assert (tmp_path / "plot.png").exists() == (script.stem == "gradient_descent")


def test_training_with_partial_fit(flights_lake):
    assert held_out_score("partial_fit", flights_lake) > 0.8
