"""The steps in docs/extending.md pass mypy, and a slip in reading a result does not."""

import doctest
import re
import subprocess
import sys

from tests.support import ROOT


def test_mypy_passes_the_page_and_catches_slips(tmp_path):
    page = (ROOT / "docs/extending.md").read_text().partition("## Checking it")[0]
    code = "".join(example.source for example in doctest.DocTestParser().get_examples(page))
    slips = code.replace("moments.mean", "moments.meen").replace(
        "count, total =", "count, _, total ="
    )
    (tmp_path / "page.py").write_text(code)
    (tmp_path / "slips.py").write_text(slips)
    # In the project's folder, mypy uses its strict settings and its cache.
    command = [sys.executable, "-m", "mypy", tmp_path / "page.py", tmp_path / "slips.py"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout
    errors = re.findall(r"(\w+)\.py:\d+: error: (.*)", output)
    assert [file for file, _ in errors] == ["slips", "slips"], output
    assert '"Moments" has no attribute "meen"' in errors[0][1]
    assert "values to unpack" in errors[1][1]
