"""Writing a scaler, a report or a model: one file, which must not take the place of data."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Literal, TypeAlias

from streamscale.core import disk
from streamscale.core.errors import WriteError
from streamscale.core.storage import Location
from streamscale.sources.listing import holds_data

Kind: TypeAlias = Literal["scaler", "report", "model"]

_ENDINGS = {"scaler": ".scaler", "report": ".html", "model": ".onnx"}
_ZIP = b"PK\3\4"


def check_replaceable(place: Location, kind: Kind) -> None:
    """A slip of the hand, such as `-o data.parquet`, must not lose anything."""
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
        if kind != "scaler" and place.head(len(_ZIP)) == _ZIP:
            raise WriteError(
                f"{place} is a saved scaler, or another archive. Save the {kind} under another "
                "name."
            )


@contextmanager
def replacing(
    place: Location, kind: Kind, last_check: Callable[[], None] = lambda: None
) -> Iterator[IO[bytes]]:
    check_replaceable(place, kind)
    with place.reporting(WriteError, "save"):
        if place.remote is None:
            disk.make_folder(place.real.parent.path)
        with place.create(last_check=last_check) as file:
            yield file
        if place.remote is None:
            disk.sync([place.real.parent.path])
