"""The saved file of a history, which is a zip like a scaler's. See docs/file-format.md."""

import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl

from streamscale.graph import Graph, Node
from streamscale.graph.clock import Clock
from streamscale.graph.rules import check
from streamscale.graph.time import LONGEST, OfPast
from streamscale.past import Past
from streamscale.saved import files
from streamscale.saved.decoding import Decoder
from streamscale.saved.encoding import RECORDS, Encoder
from streamscale.version import __version__

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Outline:
    """What a history is for, which never changes.

    Attributes:
        before: The graph that makes what `nodes` read from a row of the data.
        nodes: The windows and lags.
        lateness: The ticks by which a row may lie before the latest ones.
    """

    clock: Clock
    before: Graph
    nodes: tuple[Node, ...]
    lateness: int

    def __post_init__(self) -> None:
        made = {column.name for column in self.before.outputs}
        check(self.nodes and all(isinstance(x.operation, OfPast) for x in self.nodes), "windows")
        check(all(x.name in made for node in self.nodes for x in node.reads), "their inputs")
        check(0 <= self.lateness < LONGEST, "a lateness that is not negative")


@dataclass(frozen=True, eq=False)
class StoredHistory:
    """A history at one moment: the ticks of its last few rows, and the state of its `Past`."""

    outline: Outline
    recent: tuple[int, ...]
    frames: Mapping[str, pl.DataFrame]

    def to_bytes(self) -> bytes:
        encoder = Encoder(_RECORDS)
        header = {"format": files.HISTORY, "version": FORMAT_VERSION, "written_by": __version__}
        content = header | {"history": encoder.encode(self)} | encoder.finish()
        return files.packed(json.dumps(content, allow_nan=False).encode(), encoder.members)


_RECORDS = RECORDS | {"History": StoredHistory, "Outline": Outline}


def decoded(manifest: Any, members: zipfile.ZipFile) -> StoredHistory:
    decoder = Decoder(manifest, _RECORDS, lambda name: files.member(members, name))
    stored: StoredHistory = decoder.decode(manifest["history"], StoredHistory)
    Past.restored(stored.outline.nodes, stored.frames)  # It refuses frames that do not suit.
    return stored
