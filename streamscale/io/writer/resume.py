"""Resuming a write: what each part records of its origin, and which parts are still up to date.

A part's *stamp* is a JSON note in its Parquet footer. It names the job, the source and the input.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from hashlib import file_digest, sha256
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_128

from streamscale.base.arrow import to_polars
from streamscale.base.storage import Location
from streamscale.errors import SourceError, WriteError, listing
from streamscale.io.lake.files import File, Identity
from streamscale.io.parquet.read import FOOTER_KEY, read_tail
from streamscale.io.source import Source, recut
from streamscale.io.writer.sink import Part, Tokens
from streamscale.runtime.executor import Executor
from streamscale.runtime.tuning import TUNING

Stamps: TypeAlias = Mapping[str, Mapping[str, Any]]  # These go by the names of their parts.

REPLACE = "Replace it with mode='overwrite' (--overwrite)."


def finished_parts(
    destination: object,
    found: Stamps,
    source: Source,
    parts: Sequence[Part],
    tokens: Tokens,
    executor: Executor,
    *,
    is_complete: bool,
) -> set[str]:
    """Return the names of the `parts` that a destination, which holds `found`, has up to date.

    A resume is refused if it would mix two scales, or delete rows that the source cannot give
    again. `is_complete` says whether the last write was committed.
    """
    # Version 1's stamps have neither key. Their tokens cannot be reproduced, so they are redone.
    jobs = {stamp.get("job") for stamp in found.values() if "format" in stamp or "part" in stamp}
    if not jobs <= {*tokens}:
        raise WriteError(
            f"Cannot resume {destination}: it was written by another scaler or with other options, "
            f"and its rows would be on two scales. {REPLACE}"
        )
    comparison = _Comparison(source, parts, found, executor)
    # A source without files can only start again, so it has nothing to add to a complete output.
    if foreign := list(found) if is_complete and not parts else comparison.foreign():
        inputs = list(dict.fromkeys(found[name].get("input") or name for name in foreign))
        raise WriteError(
            f"Cannot resume {destination}: it holds rows from another source "
            f"({listing(inputs, most=3)}). They are not in this source, so resuming would delete "
            f"them. To add rows, resume with a source that holds both the old files and the new. "
            f"{REPLACE}"
        )
    return {name for name in comparison.up_to_date() if found[name].get("job") == tokens.current}


def outline(file: File) -> str:
    """Return a file's size and fingerprint, with which each of its parts' versions begins."""
    return f"{file.entry.size} {file.footer.fingerprint}"


def origin_of(part: Part) -> dict[str, str | None]:
    """Return what a part's stamp says of its input.

    A copy of a file has another revision, so its first part also keeps a hash of it. An ETag needs
    none, which spares a download of the columns that are not written.
    """
    origin = {"input": part.input, "version": part.version}
    if (file := part.file) is None:
        return origin
    origin["place"] = _place_mark(file)
    if not file.is_fingerprinted_whole:
        origin["revision"] = file.identity.revision
        if part.is_first and not file.identity.survives_copying and (hashed := _hash(file)):
            origin["hash"] = hashed
    return origin


class _Comparison:
    """The parts that a destination holds, beside the files that the source has now."""

    def __init__(
        self, source: Source, parts: Sequence[Part], found: Stamps, executor: Executor
    ) -> None:
        self._parts, self._found, self._marks = parts, found, _source_marks(source)
        self._files = {part.input: part.file for part in parts}
        # These parts have an input of the same size and fingerprint as before.
        alike = {
            name: file
            for name, stamp in found.items()
            if (file := self._files.get(stamp.get("input")))
            if str(stamp.get("version")).startswith(f"{outline(file)} ")
        }
        # Of those, these inputs have another revision, so only a hash can clear them.
        touched = {
            name: (file, revision)
            for name, file in alike.items()
            if not file.is_fingerprinted_whole
            if (revision := found[name].get("revision")) != file.identity.revision or not revision
        }
        then = {key: found[name]["hash"] for name, key in touched.items() if "hash" in found[name]}
        now = executor.map(_hashes, [file for file, _ in then])
        is_same = {key: then[key] == hashed for key, hashed in zip(then, now, strict=True)}
        self._doubtful = {name for name, key in touched.items() if not is_same.get(key)}
        self._alike = alike.keys() - {n for n, key in touched.items() if is_same.get(key) is False}

    def up_to_date(self) -> set[str]:
        """Return the parts that were written from their inputs as those are now."""
        versions = {name: stamp.get("version") for name, stamp in self._found.items()}
        done = {part.name for part in self._parts if versions.get(part.name) == part.version}
        return done - self._doubtful

    def foreign(self) -> list[str]:
        """Return the parts from another source, whose rows this one would not give again.

        A file that has changed where it lay was corrected. A different file of the same name in
        another place counts as a correction only if that place holds a copy of the lake, which
        shows in that at least half of the inputs are the same.
        """
        away = {n: s for n, s in self._found.items() if s.get("source") not in self._marks}
        gone = [name for name, stamp in away.items() if stamp.get("input") not in self._files]
        replaced = [
            name
            for name, stamp in away.items()
            if name not in self._alike and stamp["rows"]
            if (file := self._files.get(stamp.get("input")))
            if stamp.get("place") != _place_mark(file)
        ]
        kept = [name for name in self._alike if self._found[name]["rows"]]
        same, other = ({self._found[name]["input"] for name in names} for names in (kept, replaced))
        return gone + (replaced if len(other) > len(same) else [])


def _hashes(files: list[File]) -> list[str | None]:
    return list(map(_hash, files))


def _hash(file: File) -> str | None:
    """Hash a file. Return None if its status has changed, since other bytes may have been read."""
    place = file.entry.location
    with place.reporting(SourceError, "read"):
        with place.open() as opened:
            hashed = file_digest(opened, xxh3_128)  # type: ignore[call-overload]
        if Identity.now(place).revision == file.identity.revision:
            return str(hashed.hexdigest())
    file.check_unchanged()
    return None


def source_mark(source: Source) -> str:
    """Return the hash of where a source lies. Links are followed, since they may be repointed."""
    return _source_marks(source)[0]


def _source_marks(source: Source) -> tuple[str, str]:
    """Hash the source's paths with links followed, and as given, which earlier releases stored."""
    return _mark(place.real for place in source.places), _mark(source.places)


def _place_mark(file: File) -> str:
    place = file.entry.location
    return _mark([place.parent.real / place.name])


def _mark(places: Iterable[Location]) -> str:
    text = "\n".join(map(str, places))
    return sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


def begins_with(new: Location, old: Location) -> bool:
    """Return whether one Parquet file starts with all the rows of another."""
    with new.open() as one, old.open() as other:
        files = pq.ParquetFile(one), pq.ParquetFile(other)
        if files[0].metadata.num_rows < files[1].metadata.num_rows:
            return False
        rows = min(TUNING.batch_rows, TUNING.batch_cells // files[1].metadata.num_columns or 1)
        batches = (recut(map(pa.table, file.iter_batches(rows)), rows) for file in files)
        pairs = zip(*batches, strict=False)
        return all(to_polars(now[: len(then)]).equals(to_polars(then)) for now, then in pairs)


def read_stamps(files: Mapping[str, tuple[Location, int]], executor: Executor) -> Stamps:
    """Read the stamps of files, given their places and sizes. Those without one are left out."""
    stamps = executor.near(len(files)).map(_stamps_or_none, list(files.values()))
    return {name: stamp for name, stamp in zip(files, stamps, strict=True) if stamp}


def _stamps_or_none(files: list[tuple[Location, int]]) -> list[dict[str, Any] | None]:
    stamps: list[dict[str, Any] | None] = []
    for place, size in files:
        try:
            footer = pq.read_metadata(pa.BufferReader(read_tail(place, size)))
            stamps.append(dict(json.loads(footer.metadata[FOOTER_KEY]), rows=footer.num_rows))
        except (OSError, ValueError, KeyError, TypeError):
            stamps.append(None)
    return stamps
