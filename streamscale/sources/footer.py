"""What is known of a file before its rows are read, and the interface of a file format."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Protocol

import pyarrow as pa

from streamscale.core.budget import BUDGET
from streamscale.sources.listing import Entry
from streamscale.sources.repeats import Repeats, widest_among


@dataclass(frozen=True, eq=False)
class Footer:
    schema: pa.Schema
    groups: tuple[int, ...]  # The rows of each stretch that can be read on its own.
    fingerprint: str
    sizes: Mapping[str, int] = field(default_factory=dict)  # Stored bytes a row, where known.
    details: Any = None  # Whatever else the format's own reader needs.
    hidden: Mapping[str, int] = field(default_factory=dict)  # Bytes a row that decoding adds.
    narrow_keys: tuple[str, ...] = ()  # Keys of its folders that its writer had as Int32.
    reading: object = ()  # All that decides its values, besides its bytes.
    repeats: Repeats | None = None  # Where decoding may add yet more.

    def cells(self, column: str) -> int:
        hidden = self.hidden.get(column, 0) + widest_among([self.repeats], column)
        return max(self.sizes.get(column, 0) // 8, 1) + hidden // 8


class FileFormat(Protocol):
    def inspect(self, entry: Entry) -> Footer: ...

    def read(
        self, entry: Entry, footer: Footer, groups: range, wanted: pa.Schema, rows: int
    ) -> Iterator[pa.Table]:
        """Tables of at most about `rows` rows, in the wanted types or the file's own."""


def fingerprint(*parts: bytes) -> str:
    return sha256(b"".join(parts)).hexdigest()[:32]


def fingerprint_of_ends(entry: Entry) -> str:
    """For formats whose footer, if any, says little about the values."""
    with entry.location.open(cache_type="none") as file:
        head = file.read(BUDGET.fingerprint_bytes)
        file.seek(max(entry.size - BUDGET.fingerprint_bytes, 0))
        return fingerprint(head, file.read())
