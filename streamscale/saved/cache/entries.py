"""One file of a cache, and the keys that name all that its answers depend on."""

import io
import json
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from math import prod
from typing import IO, Any

import numpy as np

from streamscale.base.hashing import content_hash
from streamscale.fitting.scan.strips import ColumnGroup
from streamscale.graph import Graph
from streamscale.io.lake.files import FilePiece, bundled
from streamscale.io.lake.lake import Lake
from streamscale.io.reading import Reading
from streamscale.runtime.tuning import TUNING, even_size
from streamscale.saved import files
from streamscale.saved.decoding import Decoder
from streamscale.saved.encoding import Encoder
from streamscale.saved.records import RECORDS
from streamscale.stats.quantiles.ranks import CloseUp, Distances, Windows
from streamscale.stats.specimen import Specimen
from streamscale.stats.statistic import Statistic
from streamscale.stats.weights import Weights


def portions(lake: Lake) -> Iterator[FilePiece]:
    """What has an entry of its own: a file, part of a long one, or a partition's small files.

    No portion depends on what the rest of the lake holds.
    """
    files = (file for file in lake.files if file.rows)
    for _, together in groupby(files, lambda file: file.keys or file.number):
        spans = (span for file in together for span in file.spans(TUNING.bulk_rows))
        yield from (FilePiece(some, lake.unified) for some in bundled(spans, TUNING.piece_rows))


def row_keys(reading: Reading, lake: Lake, cut: Sequence[FilePiece]) -> list[str | None]:
    """For the rows of each portion that count, or None if a change to them would not show."""
    left: Sequence[object] = [True] * len(cut)
    types = {} if reading.weight is None else {reading.weight: lake.schema[reading.weight]}
    columns: list[str] = []
    if (where := reading.where) is not None:
        left = where.remainders(lake.fixed_keys([part.spans[0].file for part in cut]))
        columns = [name for name in where.columns(lake.schema) if name not in lake.partition_keys]
    filtered = {name: lake.schema[name] for name in sorted(columns)}
    return [
        content_hash(
            ([(span.file.signature, span.start, span.rows) for span in part.spans], types)
            + (() if remainder is True else (remainder, filtered)),
            is_strict=True,
        )
        if all(span.file.identity.revision for span in part.spans)
        else None
        for part, remainder in zip(cut, left, strict=True)
    ]


def portion_key(rows: str, part: FilePiece, strip: ColumnGroup) -> str:
    """The last bit of a sum depends on how its rows were cut into batches."""
    cuts = [(p.rows, even_size(p.rows, strip.batch_rows)) for p in part.cut(strip.piece_rows)]
    is_pooled = strip.pooled > 1 and any(whole > batch for whole, batch in cuts)
    return content_hash((rows, cuts, strip.pooled) if is_pooled else (rows, cuts))


def statistic_keys(statistics: Sequence[Statistic], probe: Graph, lake: Lake) -> list[str]:
    """A later pass reads what earlier results make, so those results are part of its keys."""
    inputs = {}
    for reads in dict.fromkeys(statistic.reads for statistic in statistics):
        graph = probe.upstream(reads)
        names = [*(column.name for column in reads if column.is_raw), *graph.inputs]
        types = [lake.schema[name] for name in names]
        inputs[reads] = content_hash((graph.nodes, types), is_strict=True)
    return [content_hash((s.essence, inputs[s.reads]), is_strict=True) for s in statistics]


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
    return files.packed(json.dumps(_HEADER | content).encode(), members)


def unpacked(content: bytes) -> CacheEntry:
    with zipfile.ZipFile(io.BytesIO(content)) as members:
        manifest = _manifest(members)
        decoder = _RawDecoder(manifest, _RECORDS, lambda name: files.member(members, name))
        entry: CacheEntry = decoder.decode(manifest["entry"], CacheEntry)
    return entry


def keys_in(file: IO[bytes]) -> frozenset[str]:
    with zipfile.ZipFile(file) as members:
        return frozenset(_manifest(members)["keys"])


def _manifest(members: zipfile.ZipFile) -> Any:
    manifest = json.loads(files.member(members, files.MANIFEST))
    if any(manifest[name] != value for name, value in _HEADER.items()):
        raise ValueError("its manifest is of another kind")
    return manifest
