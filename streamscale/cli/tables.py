"""How the command line spells a table, as a source or as a destination."""

import os
import re
from collections.abc import Iterable
from glob import glob
from typing import Any

from streamscale.core.storage import Location
from streamscale.sources.handles import DeltaHandle, IcebergHandle, delta, iceberg

_SPELLING = re.compile(r"(?s)(delta|iceberg):(.+?)(?:@([0-9]+))?")


def table_or_path(text: str, catalog: str | None) -> DeltaHandle | IcebergHandle | str:
    """`delta:PATH[@VERSION]` or `iceberg:NAME[@SNAPSHOT]`, unless a file has that very name."""
    if not (spelt := _SPELLING.fullmatch(text)) or os.path.lexists(text) or glob(text):
        return text
    kind, name, digits = spelt.groups()
    if kind == "delta" and os.path.isdir(whole := text.removeprefix("delta:")):
        return delta(whole)
    number = None if digits is None else int(digits)
    return delta(name, number) if kind == "delta" else iceberg(name, catalog, number)


def places_of(sources: Iterable[str]) -> list[Location]:
    """Those that are known without asking a catalog."""
    named = (table_or_path(source, None) for source in sources)
    paths = (x.path if isinstance(x, DeltaHandle) else x for x in named)
    return [Location.of(path) for path in paths if not isinstance(path, IcebergHandle)]


def pinned(source: Any) -> Any:
    """A table as it is now, however often it is then read. Any other source stays as it is."""
    match source:
        case IcebergHandle(snapshot=None):
            return source.load()
        case DeltaHandle(path, None) | [str(path)] if delta(path).exists(None):
            return delta(path, delta(path).load(None).version())
    return source
