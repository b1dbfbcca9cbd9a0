"""The overwrites of a Delta table that deltalake's transactions get wrong.

deltalake changes partition keys or features only when it writes the rows itself. It therefore
drafts an overwrite with no rows on a copy of the log, and we add our files to the draft and put it
in the real log. deltalake still checks the protocol, and writes the metadata and the removals.
"""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote, unquote
from uuid import uuid4

import pyarrow as pa
from deltalake import DeltaTable, PostCommitHookProperties, Schema, write_deltalake
from deltalake.transaction import AddAction

from streamscale.core import disk
from streamscale.core.storage import UNFINISHED, Location
from streamscale.sinks.folders import files_in, remove

_VERSIONED = re.compile(r"([0-9]{20})\.(json|checkpoint\..+)")


def paths_in(table: DeltaTable) -> dict[str, str]:
    """The path of each live file, with the log's spelling of it."""
    spelt = pa.table(table.get_add_actions())["path"].to_pylist()
    return {unquote(path): path for path in spelt}


def encoded(path: str) -> str:
    """As deltalake spells one of our paths in the log."""
    return quote(path, safe="/=")


def overwrite(
    root: Location, table: DeltaTable, schema: Schema, keys: list[str], adds: Sequence[AddAction]
) -> None:
    """Commits the version after `table`'s, or raises `FileExistsError` if that exists."""
    version, spellings = table.version(), paths_in(table)
    log, name = root / "_delta_log", f"{version + 1:020}.json"
    with TemporaryDirectory(prefix="streamscale-") as folder:
        copy = Path(folder) / log.name
        _copy_log(log, version, copy)
        write_deltalake(
            folder,
            pa.schema(schema.to_arrow()).empty_table(),
            mode="overwrite",
            schema_mode="overwrite",
            partition_by=keys,
            post_commithook_properties=PostCommitHookProperties(False, False),
        )
        actions = list(map(json.loads, (copy / name).read_bytes().splitlines()))
    for action in actions:
        action.get("commitInfo", {}).pop("operationMetrics", None)  # They count no added rows.
        if removal := action.get("remove"):
            removal["path"] = spellings[unquote(removal["path"])]
    lines = map(json.dumps, [*actions, *map(_added, adds)])
    _put_if_absent(log / name, "\n".join(lines).encode())


def _copy_log(log: Location, version: int, copy: Path) -> None:
    """Copies what a reader of that version needs: the last checkpoint and the commits since."""
    first = 0
    with suppress(FileNotFoundError, ValueError, KeyError):  # The pointer is only a hint.
        first = json.loads(log.fs.cat_file((log / "_last_checkpoint").path))["version"]
    (copy / "_sidecars").mkdir(parents=True)
    for name in files_in(log):
        found = _VERSIONED.fullmatch(name)
        if name.startswith("_sidecars/") or (found and first <= int(found[1]) <= version):
            log.fs.get_file((log / name).path, str(copy / name))


def _added(file: AddAction) -> dict[str, Any]:
    return {
        "add": {
            "path": encoded(file.path),
            "partitionValues": file.partition_values,
            "size": file.size,
            "modificationTime": file.modification_time,
            "dataChange": file.data_change,
            "stats": file.stats,
        }
    }


def _put_if_absent(place: Location, content: bytes) -> None:
    """Delta's writers settle a race by this alone: only one of them can create a version's file."""
    if place.remote is not None:
        place.fs.pipe_file(place.path, content, mode="create")
        return
    hidden = place.parent / f".{uuid4().hex}{UNFINISHED}"
    try:
        Path(hidden.path).write_bytes(content)
        disk.sync([hidden.path])
        os.link(hidden.path, place.path)  # A rename would replace another writer's commit.
    finally:
        remove(place.parent, [hidden.name])
    disk.sync([place.parent.path])
