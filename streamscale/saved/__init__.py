"""The saved file: a zip of `manifest.json` and Parquet tables. See docs/file-format.md."""

import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from typing import IO, Any

import numpy as np
import polars as pl

from streamscale.base.storage import Location
from streamscale.errors import (
    SavedFileError,
    StreamscaleError,
    UsageError,
    WriteError,
    first_line,
    shown,
)
from streamscale.fitting.fitted import Fit
from streamscale.io.lake.listing import holds_data
from streamscale.saved import files, history, version1
from streamscale.saved.checks import check_consistent
from streamscale.saved.decoding import Decoder
from streamscale.saved.encoding import RECORDS, Encoder
from streamscale.saved.files import Lineage, replacing
from streamscale.saved.history import StoredHistory
from streamscale.steps import Step
from streamscale.steps.protocol import is_built_in
from streamscale.version import __version__

FORMAT = "streamscale"
FORMAT_VERSION = 2


def save(fit: Fit, place: Location, lineage: Lineage) -> None:
    content = to_bytes(fit)
    _check_loads(fit, content, place)
    with (
        lineage.replacing(place, content) as last_check,
        replacing(place, "scaler", last_check) as file,
    ):
        file.write(content)


def metadata_text(metadata: object) -> str:
    if not isinstance(metadata, Mapping) or not all(isinstance(key, str) for key in metadata):
        raise UsageError(f"metadata takes a dict whose keys are text, not {shown(metadata)}.")
    try:
        return json.dumps(dict(metadata), allow_nan=False, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"metadata must hold what JSON can: {first_line(error)}.") from None


def _plain(value: object) -> object:
    """Return a NumPy number, such as a model's score, as Python's own."""
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return value.item()
    raise TypeError(f"{shown(value)} is not text, a number, a list or a dict")


def to_bytes(fit: Fit) -> bytes:
    encoder = Encoder()
    header = {"format": FORMAT, "version": FORMAT_VERSION, "written_by": __version__}
    content = header | {"scaler": encoder.encode(fit)} | encoder.finish()
    manifest = json.dumps(content, allow_nan=False, check_circular=False).encode()
    if len(manifest) > files.LARGEST_MANIFEST:
        raise WriteError(
            "The scaler has too many columns for one file. Save parts of it, with select."
        )
    return files.packed(manifest, encoder.members)


def unsaved_steps(fit: Fit) -> dict[str, Step]:
    """Return the steps that `to_bytes` does not keep whole, by the key of their use."""
    live = {use.key: use.step for use in fit.uses if not is_built_in(type(use.step))}
    return {key: step for key, step in live.items() if Encoder().encode(step)["lost"]}


def from_bytes(content: bytes, steps: dict[str, Step]) -> Fit:
    fit = _read(io.BytesIO(content), "The pickled scaler")
    assert isinstance(fit, Fit)
    uses = (replace(use, step=steps[use.key]) if use.key in steps else use for use in fit.uses)
    return replace(fit, uses=tuple(uses))


def history_from_bytes(content: bytes) -> StoredHistory:
    stored = _read(io.BytesIO(content), "The pickled history")
    assert isinstance(stored, StoredHistory)
    return stored


def load(place: Location) -> tuple[Fit | StoredHistory, Lineage]:
    with place.reporting(SavedFileError, "open"), place.open() as file:
        try:
            return _read(file, place), Lineage.of(place, file)
        except SavedFileError:
            raise
        except (Exception, pl.exceptions.PanicException) as error:
            if isinstance(error, OSError) and place.remote is not None:
                raise
            if holds_data(place):
                raise SavedFileError(f"{place} is a data file, not a saved scaler.") from error
            is_worded = isinstance(error, ValueError | zipfile.BadZipFile | StreamscaleError)
            reason = first_line(error) if is_worded else repr(error)[:200]
            raise SavedFileError(
                f"{place} is damaged, or is not a saved scaler ({reason}). Restore it, or fit "
                "again."
            ) from error


def _check_loads(fit: Fit, content: bytes, place: Location) -> None:
    """Refuse to save what would not load. Decoding is slow, so it runs only before a replace."""
    with place.reporting(WriteError, "save"):
        is_replacing = place.fs.isfile(place.path)
    try:
        if is_replacing:
            _read(io.BytesIO(content), place)
        else:
            check_consistent(fit)
    except MemoryError:
        raise
    except (Exception, pl.exceptions.PanicException) as error:
        raise WriteError(
            f"The scaler would not load again ({first_line(error)}), so it was not saved to "
            f"{place}. Fit again, and report this as a fault in streamscale."
        ) from error


def _read(file: IO[bytes], place: object) -> Fit | StoredHistory:
    with zipfile.ZipFile(file) as members:
        manifest = json.loads(files.member(members, files.MANIFEST))
        if manifest["format"] == files.HISTORY:
            _check_version(manifest, place, files.HISTORY, history.FORMAT_VERSION)
            return history.decoded(manifest, members)
        _check_version(manifest, place, FORMAT, FORMAT_VERSION)
        is_first = manifest["version"] == 1
        records = version1.RECORDS if is_first else RECORDS
        decoder = Decoder(manifest, records, lambda name: files.member(members, name))
        found = decoder.decode(manifest["scaler"], version1.State if is_first else Fit)
    fit: Fit = version1.upgraded(found) if is_first else found
    check_consistent(fit)
    return fit


def _check_version(manifest: Any, place: object, kind: str, newest: int) -> None:
    version = manifest["version"]
    if manifest["format"] != kind or type(version) is not int or version < 1:
        raise ValueError("its manifest is of another kind")
    if version > newest:
        raise SavedFileError(
            f"{place} has format version {version}, from a newer release; streamscale "
            f"{__version__} reads up to version {newest}. Upgrade streamscale."
        )
