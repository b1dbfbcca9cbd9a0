"""What an output file records of its input, and whether that input is still the same."""

import json
from collections.abc import Mapping, Sequence
from hashlib import file_digest, sha256
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_128

from streamscale.core.errors import SourceError
from streamscale.core.storage import Location
from streamscale.executors import Executor
from streamscale.sinks.base import Part
from streamscale.sources import Lake, Source
from streamscale.sources.files import File
from streamscale.sources.parquet import FOOTER_KEY, read_tail


def origin_of(part: Part) -> dict[str, str | None]:
    """A copy has another modification time, so a file's first part also keeps a hash of it.

    An ETag needs none, which spares a download of the columns that are not written.
    """
    origin = {"input": part.input, "version": part.version}
    if (file := part.file) is not None and not file.is_fingerprinted_whole:
        origin["revision"] = file.identity.revision
        if part.is_first and not file.identity.survives_copying:
            origin["hash"] = _hash(file)
    return origin


def up_to_date(
    parts: Sequence[Part], found: Mapping[str, Mapping[str, Any]], executor: Executor
) -> set[str]:
    """The parts that were written from their inputs as they are now. `found` has their origins."""
    done = {part.name for part in parts if found.get(part.name, {}).get("version") == part.version}
    # Version 1 recorded no revisions, so its parts go by the fingerprint alone.
    touched = [
        (part.name, part.file, revision)
        for part in parts
        if part.name in done and part.file is not None
        if (revision := found[part.name].get("revision")) not in (None, part.file.identity.revision)
    ]
    then = {
        (file, old): found[name]["hash"] for name, file, old in touched if "hash" in found[name]
    }
    now = executor.map(_hashes, [file for file, _ in then])
    unchanged = {key for key, hashed in zip(then, now, strict=True) if then[key] == hashed}
    return done - {name for name, file, old in touched if (file, old) not in unchanged}


def _hashes(files: list[File]) -> list[str]:
    return list(map(_hash, files))


def _hash(file: File) -> str:
    place = file.entry.location
    with place.reporting(SourceError, "read"), place.open() as opened:
        digest = file_digest(opened, xxh3_128)  # type: ignore[call-overload]
    file.check_unchanged()
    return str(digest.hexdigest())


def source_mark(source: Source) -> str:
    places = source.places if isinstance(source, Lake) else []
    return sha256("\n".join(map(str, places)).encode()).hexdigest()[:16]


def read_stamps(files: list[tuple[Location, int]]) -> list[dict[str, Any] | None]:
    stamps: list[dict[str, Any] | None] = []
    for place, size in files:
        try:
            footer = pq.read_metadata(pa.BufferReader(read_tail(place, size)))
            stamps.append(dict(json.loads(footer.metadata[FOOTER_KEY]), rows=footer.num_rows))
        except (OSError, ValueError, KeyError, TypeError):
            stamps.append(None)
    return stamps
