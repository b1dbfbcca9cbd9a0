"""One file of a cache: what some statistics found in one portion of a lake."""

import io
import json
import zipfile
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import IO, Any

import numpy as np

from streamscale.accumulators.specimen import Specimen
from streamscale.accumulators.weights import Weights
from streamscale.accumulators.windows import Distances, Windows
from streamscale.saved import archive
from streamscale.saved.decoding import Decoder
from streamscale.saved.encoding import Encoder
from streamscale.saved.records import RECORDS
from streamscale.stats.ranks import CloseUp

_HEADER = {"format": "streamscale cache", "version": 1}
_NUMBERS = "numbers"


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


class _RawEncoder(Encoder):
    """Arrays go end to end as they lie in memory. A fit reads hundreds of entries, so they must
    cost next to nothing to decode.
    """

    def __init__(self) -> None:
        super().__init__(_RECORDS)
        self.numbers = bytearray()

    def _array(self, array: np.ndarray) -> dict[str, Any]:
        kind, start = array.dtype.kind, len(self.numbers)
        self.numbers += array.astype(f"<{kind}8", copy=False).tobytes()
        return {"raw": [kind, start, *array.shape]}


class _RawDecoder(Decoder):
    @cached_property
    def _numbers(self) -> bytes:
        return self._read(_NUMBERS)

    def _bulk(self, encoded: dict[str, Any]) -> Any:
        match encoded:
            case {"raw": ["i" | "f" as kind, int(start), *shape]}:
                return np.frombuffer(self._numbers, f"<{kind}8", prod(shape), start).reshape(shape)
        return super()._bulk(encoded)


def packed(entry: CacheEntry) -> bytes:
    encoder = _RawEncoder()
    content = {"keys": list(entry.answers), "entry": encoder.encode(entry)} | encoder.finish()
    members = encoder.members | {_NUMBERS: bytes(encoder.numbers)}
    return archive.packed(json.dumps(_HEADER | content).encode(), members)


def unpacked(content: bytes) -> CacheEntry:
    with zipfile.ZipFile(io.BytesIO(content)) as members:
        manifest = _manifest(members)
        decoder = _RawDecoder(manifest, _RECORDS, lambda name: archive.member(members, name))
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
