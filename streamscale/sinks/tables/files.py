"""A table's data files. They count for nothing until a commit lists them."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote

import pyarrow as pa

from streamscale.core.storage import Location
from streamscale.sinks.base import Part
from streamscale.sinks.origins import origin_of
from streamscale.sinks.pages import Compression
from streamscale.sinks.parquet import creating, encode
from streamscale.sinks.tables.statistics import ColumnStatistics, count_nans, statistics_of
from streamscale.sinks.tables.widening import stored
from streamscale.sources.hive import NULL_PARTITION
from streamscale.sources.parquet import FOOTER_KEY

_NAME = re.compile(r"(?:^|/)part-\d{6,}-([0-9a-f]{16})-[^/]+\.parquet$")
_LONGEST_SPELLING = 100  # Of a key or its value. File systems allow a name of 255 bytes.


class NewFile(NamedTuple):
    """`path` is within the data folder, and `origin` is the number of the source's file."""

    path: str
    origin: int
    size: int
    rows: int
    statistics: dict[str, ColumnStatistics]


@dataclass(frozen=True, eq=False)
class TableFiles:
    """Every name holds `job`, so no write can replace a file that some version lists."""

    folder: Location
    job: str
    schema: pa.Schema
    keys: Sequence[str]
    stamp: dict[str, object]
    compression: Compression

    def write(self, part: Part, tables: Iterable[pa.Table]) -> NewFile:
        origin, values = (part.file.number, part.file.keys) if part.file else (0, {})
        folders = [f"{_spelt(key)}={_spelt(values[key])}" for key in self.keys]
        path = "/".join([*folders, f"part-{origin:06d}-{self.job}-{part.name}"])
        place, nans = self.folder / path, Counter[str]()

        def counted() -> Iterator[pa.Table]:
            for table in (stored(table, self.schema) for table in tables):
                nans.update(count_nans(table))
                yield table
                del table

        def notes() -> dict[bytes, str | bytes]:
            return {FOOTER_KEY: json.dumps(self.stamp | origin_of(part) | {"part": part.name})}

        with creating(place) as file:
            footer = encode(file, counted(), self.schema, self.compression, notes)
            size = file.tell()
        return NewFile(
            path, origin, size, footer.num_rows, statistics_of(footer, self.schema, nans)
        )


def job_of(path: str) -> str | None:
    """The write that made a data file, if it was one of ours."""
    return found[1] if (found := _NAME.search(path)) else None


def _spelt(value: object) -> str:
    """For people to read. Programs take a file's keys from the table's log."""
    if value is None:
        return NULL_PARTITION
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return re.sub("%.?$", "", quote(text, safe="")[:_LONGEST_SPELLING])
