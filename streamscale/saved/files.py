"""The zip of a saved file, and guards against replacing data or another job's work."""

import io
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Literal, Self, TypeAlias

from streamscale.base import storage
from streamscale.base.storage import Location
from streamscale.errors import WriteError
from streamscale.io.claims import claiming
from streamscale.io.lake.listing import holds_data

MANIFEST = "manifest.json"
HISTORY = "streamscale history"  # The format that its manifest names.
LARGEST_MANIFEST = 128 * 2**20

Kind: TypeAlias = Literal["scaler", "history", "report", "model"]

_ENDINGS = {"scaler": ".scaler", "history": ".history", "report": ".html", "model": ".onnx"}
_ZIP = b"PK\3\4"

Revision: TypeAlias = list[tuple[str, int, int]]


def packed(manifest: bytes, members: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        # ZipInfo's fixed date makes equal contents equal files.
        archive.writestr(zipfile.ZipInfo(MANIFEST), manifest, zipfile.ZIP_DEFLATED)
        for name, table in members.items():
            archive.writestr(zipfile.ZipInfo(name), table)
    return buffer.getvalue()


def member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Read a member. Only the manifest is compressed, and it is bounded, so none is a zip bomb."""
    info = archive.getinfo(name)
    allowed = zipfile.ZIP_DEFLATED if info.file_size <= LARGEST_MANIFEST else None
    if info.compress_type not in (zipfile.ZIP_STORED, allowed):
        raise ValueError(f"{name} is too large, or compressed in an unknown way")
    with archive.open(info) as opened:
        return opened.read(info.file_size)


def check_replaceable(place: Location, kind: Kind) -> None:
    """Refuse a path where saving would lose something, as with the slip `-o data.parquet`."""
    with place.reporting(WriteError, "save"):
        if place.fs.isdir(place.path):
            raise WriteError(
                f"{place} is a folder. A {kind} is saved as one file, such as "
                f"{place.name}{_ENDINGS[kind]}."
            )
        if not place.fs.isfile(place.path):
            return
        if holds_data(place):
            raise WriteError(f"{place} is a data file. Save the {kind} under another name.")
        if _is_history(place):
            if kind != "history":
                raise WriteError(f"{place} is a saved history. Save the {kind} under another name.")
        elif kind != "scaler" and place.head(len(_ZIP)) == _ZIP:
            raise WriteError(
                f"{place} is a saved scaler, or another archive. Save the {kind} under another "
                "name."
            )


def _is_history(place: Location) -> bool:
    start = f'{{"format": "{HISTORY}"'.encode()
    with (
        suppress(zipfile.BadZipFile, KeyError, zlib.error),
        place.open() as file,
        zipfile.ZipFile(file) as archive,
        archive.open(MANIFEST) as manifest,
    ):
        return manifest.read(len(start)) == start
    return False


@contextmanager
def replacing(
    place: Location, kind: Kind, last_check: Callable[[], None] = lambda: None
) -> Iterator[IO[bytes]]:
    check_replaceable(place, kind)
    with place.reporting(WriteError, "save"):
        if place.remote is None:
            storage.make_folder(place.real.parent.path)
        with place.create(last_check=last_check) as file:
            yield file
        if place.remote is None:
            storage.sync([place.real.parent.path])


@dataclass(eq=False)
class _Origin:
    """A file as it was loaded, or as it was last saved by any scaler that came from that load."""

    url: str
    revision: Revision


@dataclass(frozen=True)
class Lineage:
    """The files that a scaler was loaded from, by which a save detects a concurrent update."""

    origins: tuple[_Origin, ...] = ()
    has_grown: bool = False  # Saving a scaler as it was loaded is how one rolls back.

    @classmethod
    def of(cls, place: Location, file: IO[bytes]) -> Self:
        return cls((_Origin(place.real.url, _revision(file)),))

    def grown(self, other: "Lineage | None" = None) -> Self:
        """Return the lineage after an update, or after a merge with `other`."""
        origins = self.origins + (other.origins if other else ())
        return type(self)(tuple(dict.fromkeys(origins)), has_grown=True)

    @contextmanager
    def replacing(self, place: Location, content: bytes) -> Iterator[Callable[[], None]]:
        """Refuse a file that changed since it was loaded, and yield a check for the last moment."""
        origins = [origin for origin in self.origins if origin.url == place.real.url]
        if origins and self.has_grown:
            with claiming(place) as claim:
                _check_unchanged(place, [origin.revision for origin in origins])
                yield claim.confirm
        else:
            yield lambda: None
        for origin in origins:
            origin.revision = _revision(io.BytesIO(content))


def _check_unchanged(place: Location, known: list[Revision]) -> None:
    with place.reporting(WriteError, "save"), suppress(FileNotFoundError, zipfile.BadZipFile):
        place.fs.invalidate_cache()
        with place.open() as file:
            if _revision(file) not in known:
                raise WriteError(
                    f"{place} has changed since it was loaded, and saving would undo that change. "
                    "Nothing was saved. Load it and add the data again, or save under another "
                    "name."
                )


def _revision(file: IO[bytes]) -> Revision:
    """Return the zip's own index, which has a checksum of every member."""
    with zipfile.ZipFile(file) as archive:
        return [(member.filename, member.CRC, member.file_size) for member in archive.infolist()]
