"""The examples in the docs that need a heavy peer."""

import pytest

from tests.test_docs import PAGES, run_examples

pytest.importorskip("torch")
WITH_PEERS = [page for page in PAGES if "```python" in page.read_text(encoding="utf-8")]


@pytest.mark.parametrize("page", WITH_PEERS, ids=lambda page: page.name)
def test_examples(page, flights_lake, tmp_path, monkeypatch):
    run_examples(page, flights_lake, tmp_path, monkeypatch, with_peers=True)
