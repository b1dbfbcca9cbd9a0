"""One file of a cache: what some statistics found in one portion of a lake."""

import io
import json
import zipfile
from dataclasses import dataclass
from typing import IO, Any

from streamscale.accumulators.specimen import Specimen
from streamscale.accumulators.weights import Weights
from streamscale.accumulators.windows import Distances, Windows
from streamscale.saved import archive
from streamscale.saved.decoding import Decoder
from streamscale.saved.encoding import Encoder
from streamscale.saved.records import RECORDS
from streamscale.stats.ranks import CloseUp

_HEADER = {"format": "streamscale cache", "version": 1}


@dataclass(frozen=True, eq=False)
class CacheEntry:
    """`taken` has the rows that passed the filter in each file. Answers go by their keys."""

    portion: str
    rows: int
    taken: tuple[int, ...]
    weights: Weights | None
    answers: dict[str, object]


_RECORDS = RECORDS | {
    "CacheEntry": CacheEntry,
    "CloseUp": CloseUp,
    "Windows": Windows,
    "Distances": Distances,
    "Specimen": Specimen,
}


def packed(entry: CacheEntry) -> bytes:
    encoder = Encoder(_RECORDS, compresses=False)
    content = {"keys": list(entry.answers), "entry": encoder.encode(entry)} | encoder.finish()
    return archive.packed(json.dumps(_HEADER | content).encode(), encoder.members)


def unpacked(content: bytes) -> CacheEntry:
    with zipfile.ZipFile(io.BytesIO(content)) as members:
        manifest = _manifest(members)
        decoder = Decoder(manifest, _RECORDS, lambda name: archive.member(members, name))
        entry: CacheEntry = decoder.decode(manifest["entry"], CacheEntry)
    return entry


def keys_in(file: IO[bytes]) -> frozenset[str]:
    with zipfile.ZipFile(file) as members:
        return frozenset(_manifest(members)["keys"])


def _manifest(members: zipfile.ZipFile) -> Any:
    manifest = json.loads(archive.member(members, archive.MANIFEST))
    if any(manifest[name] != value for name, value in _HEADER.items()):
        raise ValueError("its manifest is of another kind")
    return manifest
