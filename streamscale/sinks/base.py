"""What every sink is: somewhere that takes parts one by one, and then commits them together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from streamscale.sources.files import File


class Tokens(NamedTuple):
    """Names for a job. A resume refuses the parts of any other job.

    `outdated` names the same job with served values of a target in place of out-of-fold ones. Its
    parts hold a leak, and are written again.
    """

    current: str
    outdated: str


@dataclass(frozen=True)
class Part:
    """An output file. `version` changes when its content would; `number` is within a piece.

    `file` is the input, and `is_first` says whether this part begins it.
    """

    name: str
    input: str | None = None
    version: str | None = None
    number: int = 0
    file: File | None = None
    is_first: bool = True


class PartWriter(Protocol):
    """The side of a sink that is sent to threads or workers."""

    def write(self, part: Part, tables: Iterable[pa.Table]) -> Any:
        """Gives what `commit` needs to know of the part. Writing one twice must do no harm."""


class Sink(Protocol):
    @property
    def options(self) -> Sequence[object]:
        """Those that change what is written, and so belong in the token."""

    def begin(
        self, schema: pa.Schema, parts: Sequence[Part], tokens: Tokens
    ) -> tuple[PartWriter, set[str]]:
        """A writer, and the names of the parts already finished. Tidies up itself if it fails."""

    def commit(self, records: Sequence[Any]) -> None:
        """`records` are what the writer gave, in the order of the parts."""

    def abort(self, error: BaseException) -> None:
        """Tidy up after a failure, and perhaps add a note on how to go on."""
