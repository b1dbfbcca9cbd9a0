"""How the command line spells a table, as a source or as a destination."""

import os
import re

from streamscale.sources.handles import DeltaHandle, IcebergHandle, delta, iceberg

_SPELLING = re.compile(r"(?s)(delta|iceberg):(.+?)(?:@([0-9]+))?")


def table_or_path(text: str, catalog: str | None) -> DeltaHandle | IcebergHandle | str:
    """`delta:PATH[@VERSION]` or `iceberg:NAME[@SNAPSHOT]`, unless a file has that very name."""
    if os.path.lexists(text) or not (spelt := _SPELLING.fullmatch(text)):
        return text
    kind, name, digits = spelt.groups()
    number = None if digits is None else int(digits)
    return delta(name, number) if kind == "delta" else iceberg(name, catalog, number)
