"""The log in which a Spark streaming job lists the files that it has committed."""

import json
import posixpath
from collections.abc import Iterable
from urllib.parse import unquote

from streamscale.base.storage import Location
from streamscale.errors import SourceError

_LOG = "_spark_metadata"
_REMEDY = "Remove that folder to read every file beside it, committed by Spark or not."


def logs_of(root: Location, names: list[str], suspects: list[Location]) -> list[Location]:
    """Those that a listing of `root` shows, and any in the folders where it did not look."""
    listed = {name.partition(f"{_LOG}/")[0] + _LOG for name in names if f"/{_LOG}/" in f"/{name}"}
    others = {(folder / _LOG).path for folder in suspects}
    paths = {(root / name).path for name in listed} | set(filter(root.fs.isdir, others))
    return list(map(root.at, sorted(paths)))


def committed(log: Location, paths: Iterable[str]) -> list[str]:
    """The paths, less those in the log's lake that it does not list."""
    names, lake = _names_in(log), f"{log.parent.path}/"
    kept = [p for p in paths if not p.startswith(lake) or posixpath.basename(p) in names]
    if not kept:
        raise SourceError(f"{log} lists none of the files. {_REMEDY}")
    return kept


def _names_in(log: Location) -> set[str]:
    """Spark gives each file a unique name, which still holds after the lake is moved.

    There is a log file for each batch. One that ends in `.compact` stands for all before it.
    """
    with log.reporting(SourceError, "read", _REMEDY):
        found = map(posixpath.basename, log.fs.ls(log.path, detail=False))
        batches = {int(n): name for name in found if (n := name.removesuffix(".compact")).isdigit()}
        first = max((n for n, name in batches.items() if name.endswith(".compact")), default=0)
        names = set()
        for number in range(first, max(batches, default=-1) + 1):
            if number not in batches:
                raise ValueError(f"its list of batch {number} is missing")
            version, *lines = log.fs.cat_file((log / batches[number]).path).splitlines()
            if version != b"v1":
                raise ValueError(f"its list of batch {number} is not in a known format")
            names |= {unquote(posixpath.basename(json.loads(line)["path"])) for line in lines}
    return names
