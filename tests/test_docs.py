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
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, flights_lake, tmp_path, monkeypatch):
    run_examples(page, flights_lake, tmp_path, monkeypatch)


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_reach_their_pages_and_headings():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            # A link to a heading that occurs twice may reach the wrong one.
            if not target.exists() or (anchor and anchors(target).count(anchor) != 1):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_readme_leads_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []


def run_examples(page, flights_lake, folder, monkeypatch, with_peers=False):
    """A `python` block needs a heavy peer, so `tests/peers` runs it.

    `sh` is for set-up and benchmark commands, and `text` for what is not code.
    """
    (folder / "flights").symlink_to(flights_lake)
    ss.fit(frame := pl.DataFrame({"x": [1, 2]}), ss.MaxAbs()).write(frame, folder / "scaled")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    blocks, names = BLOCK.findall(page.read_text(encoding="utf-8")), {}
    assert {language for language, _ in blocks} <= {"bash", "pycon", "python", "sh", "text"}
    with patch.dict(CUSTOM):  # A page's steps must not replace other tests' of the same name.
        for language, code in blocks:
            if language == "bash":
                subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True)
            elif language == "python" and with_peers:
                exec(code, names)
            elif language == "pycon":
                session = doctest.DocTestParser().get_doctest(code, {}, page.name, str(page), 0)
                session.globs = names
                runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
                assert not runner.run(session, clear_globs=False).failed


@pytest.mark.parametrize("script", sorted(ROOT.glob("scripts/examples/*.py")), ids=lambda s: s.stem)
def test_example_scripts(script, tmp_path, monkeypatch, capsys):
    """Each script holds its own assertions, and some draw a picture that the docs show."""
    monkeypatch.setattr(sys, "argv", [str(script), str(tmp_path / "plot.png")])
    runpy.run_path(str(script))
    assert capsys.readouterr().out
    picture = ROOT / "docs/images" / f"{script.stem.replace('_', '-')}.png"
    assert (tmp_path / "plot.png").exists() == picture.exists()


def test_training_with_partial_fit(flights_lake):
    assert held_out_score("partial_fit", flights_lake) > 0.8
