"""Hashes of operations and statistics are stored in caches and in written files' footers.

They take in the names of classes and fields, so a class that is renamed must keep its old name as
`stored_name`. To pin those of a new format version: python -m tests.saved.test_tokens
"""

import json

import streamscale as ss
from streamscale.base.hashing import content_hash
from streamscale.saved import FORMAT_VERSION
from tests.saved.every_record import FIXTURES

PINNED = FIXTURES / "tokens.json"


def tokens(version):
    fit = ss.load(FIXTURES / f"version-{version}.scaler")._fit
    nodes = (*fit.graph.nodes, *fit.graph.held_out, *fit.probe.nodes)
    return {
        "places": content_hash(fit.graph.places),
        "nodes": [
            content_hash(node)[:12] + content_hash(node, is_strict=True)[:12] for node in nodes
        ],
        "statistics": [content_hash(s.cache_key, is_strict=True)[:12] for s in fit.gathered],
    }


def test_the_stored_hashes_never_change():
    for version, pinned in json.loads(PINNED.read_text()).items():
        assert tokens(version) == pinned


if __name__ == "__main__":
    pinned = json.loads(PINNED.read_text()) if PINNED.exists() else {}
    PINNED.write_text(json.dumps({str(FORMAT_VERSION): tokens(FORMAT_VERSION)} | pinned) + "\n")
