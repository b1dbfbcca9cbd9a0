"""The files that a scaler grew from, so that saving it cannot undo another job's update."""

import io
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Self, TypeAlias

from streamscale.core.claims import claiming
from streamscale.core.errors import WriteError
from streamscale.core.storage import Location

Revision: TypeAlias = list[tuple[str, int, int]]


@dataclass(eq=False)
class _Origin:
    """A file as it was loaded, or as last saved by any scaler that came from that load."""

    url: str
    revision: Revision


@dataclass(frozen=True)
class Lineage:
    origins: tuple[_Origin, ...] = ()
    has_grown: bool = False  # Saving a scaler as it was loaded is how one rolls back.

    @classmethod
    def of(cls, place: Location, file: IO[bytes]) -> Self:
        return cls((_Origin(place.real.url, _revision(file)),))

    def grown(self, other: "Lineage | None" = None) -> Self:
        """After an update, or a merge with `other`."""
        origins = self.origins + (other.origins if other else ())
        return type(self)(tuple(dict.fromkeys(origins)), has_grown=True)

    @contextmanager
    def replacing(self, place: Location, content: bytes) -> Iterator[Callable[[], None]]:
        """Refuses a file that changed since it was loaded. Gives a check for the last moment."""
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
    """The archive's own index has a checksum of every member."""
    with zipfile.ZipFile(file) as archive:
        return [(member.filename, member.CRC, member.file_size) for member in archive.infolist()]
