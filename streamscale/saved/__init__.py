"""The saved file: a zip of `manifest.json` and Parquet tables. See docs/file-format.md."""

import json
import zipfile
from typing import Any

import polars as pl

from streamscale.core.errors import SavedFileError, StreamscaleError, WriteError, first_line
from streamscale.core.storage import Location
from streamscale.fitting.state import State
from streamscale.saved.artefacts import replacing
from streamscale.saved.checks import check_consistent
from streamscale.saved.codec import Decoder, Encoder
from streamscale.sources.listing import holds_data
from streamscale.version import __version__

FORMAT = "streamscale"
FORMAT_VERSION = 1
LARGEST_MANIFEST = 128 * 2**20
_MANIFEST = "manifest.json"


def save(state: State, place: Location) -> None:
    encoder = Encoder()
    header = {"format": FORMAT, "version": FORMAT_VERSION, "written_by": __version__}
    content = header | {"scaler": encoder.encode(state)}
    manifest = json.dumps(content, indent=1, allow_nan=False).encode()
    if len(manifest) > LARGEST_MANIFEST:
        raise WriteError(
            "The scaler has too many columns for one file. Save parts of it, with select."
        )
    with replacing(place, "scaler") as file, zipfile.ZipFile(file, "w") as archive:
        # ZipInfo's fixed date makes equal scalers equal files.
        archive.writestr(zipfile.ZipInfo(_MANIFEST), manifest, zipfile.ZIP_DEFLATED)
        for name, table in encoder.members.items():
            archive.writestr(zipfile.ZipInfo(name), table)


def load(place: Location) -> State:
    with place.reporting(SavedFileError, "open"), place.open() as file:
        try:
            with zipfile.ZipFile(file) as archive:
                manifest = json.loads(_member(archive, _MANIFEST))
                _check_version(manifest, place)
                decoder = Decoder(lambda name: _member(archive, name))
                state: State = decoder.decode(manifest["scaler"], State)
            check_consistent(state)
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
    return state


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Only the manifest is compressed, and it is bounded, so no member can be a zip bomb."""
    info = archive.getinfo(name)
    allowed = zipfile.ZIP_DEFLATED if info.file_size <= LARGEST_MANIFEST else None
    if info.compress_type not in (zipfile.ZIP_STORED, allowed):
        raise ValueError(f"{name} is too large, or compressed in an unknown way")
    with archive.open(info) as member:
        return member.read(info.file_size)


def _check_version(manifest: Any, place: Location) -> None:
    version = manifest["version"]
    if manifest["format"] != FORMAT or type(version) is not int or version < 1:
        raise ValueError("its manifest is of another kind")
    if version > FORMAT_VERSION:
        raise SavedFileError(
            f"{place} has format version {version}, from a newer release; streamscale "
            f"{__version__} reads up to version {FORMAT_VERSION}. Upgrade streamscale."
        )
