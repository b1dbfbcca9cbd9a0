"""Turning paths, folders and globs into an ordered list of data files."""

import json
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from streamscale.base.storage import Location
from streamscale.errors import SourceError, UsageError, suggest
from streamscale.io.lake.files import Entry, Identity
from streamscale.io.lake.hive import key_of

_COMPRESSED = r"(\.(gz|bz2|xz|zst|zip))?$"
_BY_NAME = {
    "parquet": re.compile(r"(?i)\.(parquet|parq|pq|pqt)(\.(gz|gzip|snappy|zstd?|br|lz4))?$"),
    "ipc": re.compile(r"(?i)\.(arrows?|feather|ipc)$"),
    "csv": re.compile(rf"(?i)\.(csv|tsv|tab|psv){_COMPRESSED}"),
    "jsonl": re.compile(rf"(?i)\.(jsonl|ndjson|jsonlines|ldjson){_COMPRESSED}"),
}
_JSON = re.compile(rf"(?i)\.json{_COMPRESSED}")  # Beside other data, this is a side file.
_TEXT_FORMATS = {"csv": "CSV", "jsonl": "JSON Lines"}
_BY_MAGIC = {b"PAR1": "parquet", b"PARE": "parquet", b"ARRO": "ipc", b"\xff\xff\xff\xff": "ipc"}
ARRAY_FORMATS = ("npy", "zarr", "hdf5", "netcdf3")
ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")
_ARRAY_NAME = re.compile(r"(?i)\.(npy|npz|zarr|h5|hdf5?|he5|nc[34]?|cdf|netcdf)$")
_ARRAY_MAGIC = {b"\x93NUM": "npy", b"\x89HDF": "hdf5"} | {
    b"CDF" + bytes([version]): "netcdf3" for version in (1, 2, 5)
}
_TEXT = re.compile(rf"(?i)(\.(txt|dat|data)|^[^.]*){_COMPRESSED}")
_MOST_SUSPECTS = 100
_HIDDEN = re.compile(r"/(?:\.|_[^/=]*/|(?:_|~\$)[^/]*\Z)")
_UNFINISHED = re.compile(r"(?i)\.(tmp|temp|bak|crc|part|inprogress|_copying_)$|~$")
_WILDCARD = re.compile(r"[*?[]")
_TABLE_FORMATS = {
    r"(^|/)_delta_log/": "a Delta table. Pass the table's own folder, and pick rows with where=",
    r"(^|/)\.hoodie/": "a Hudi table. Pass the record batches that a Hudi reader gives",
    r"(^|/)metadata/[^/]*\.metadata\.json(\.gz)?$": (
        "an Iceberg table. Pass ss.iceberg(name, catalog), or iceberg:NAME on the command line"
    ),
}
_SPARK_LOG = "_spark_metadata"
_SPARK_REMEDY = "Remove that folder to read every file beside it, committed by Spark or not."


def find(places: Sequence[Location], *, as_csv: bool = False) -> tuple[Location, list[Entry]]:
    """Return the root, below which folder names are partition keys, and the files in order."""
    if len({repr(place.fs.protocol) for place in places}) > 1:
        raise UsageError("The paths of one source must be on one filesystem. Fit each, then merge.")
    roots: list[str] = []
    found: dict[str, tuple[Location, int, str]] = {}
    for place in places:
        with place.reporting(SourceError, "list"):
            root, files = _expand(place, as_csv)
        roots.append(root.path)
        for location, size, kind in files:  # A file that is named twice is read once.
            found.setdefault(location.path, (location, size, kind))
    if len({kind in ARRAY_FORMATS for _, _, kind in found.values()}) > 1:
        raise UsageError("The paths of one source must all hold tables, or all hold arrays.")
    root = places[0].at(posixpath.commonpath(roots) if len(set(roots)) > 1 else roots[0])
    start = len(root.path.rstrip("/")) + 1 if root.path else 0
    return root, [
        Entry(place, path[start:], size, kind) for path, (place, size, kind) in found.items()
    ]


class _Found(NamedTuple):
    """A local file. `real` has the links among its folders resolved, and `target` its own too."""

    is_hidden: bool
    links: int
    path: str
    size: int
    real: str
    target: str | None


def format_by_name(name: str) -> str | None:
    return next((kind for kind, pattern in _BY_NAME.items() if pattern.search(name)), None)


def holds_data(file: Location) -> bool:
    """Return whether a file's name or first bytes show a format that can be read."""
    return bool(format_by_name(file.name) or {**_BY_MAGIC, **_ARRAY_MAGIC}.get(file.head(4)))


def identities_in(folder: Location) -> dict[str, Identity]:
    """Return the identity of each file below a folder, by its name there and in order."""
    if folder.remote is None:
        found = {path: Identity.of(folder.at(path)) for path in _walk_local(folder, folder)}
    else:
        listed = folder.fs.find(folder.path, detail=True)
        found = {path: Identity.described(info) for path, info in listed.items()}
    return {path[len(folder.path) + 1 :]: found[path] for path in sorted(found)}


def stem(name: str) -> str:
    """Return a data file's path without the ending that gives its format."""
    for pattern in (*_BY_NAME.values(), _JSON, _ARRAY_NAME, re.compile(rf"(?i)\.txt{_COMPRESSED}")):
        if match := pattern.search(name):
            return name[: match.start()]
    return name


def _expand(place: Location, as_csv: bool) -> tuple[Location, list[tuple[Location, int, str]]]:
    """Return the root of one path or glob, and the place, size and format of each of its files."""
    fs = place.fs
    if fs.isfile(place.path):
        named = "csv" if as_csv else _format_of_named(place)
        return place.parent, [(place, fs.size(place.path), named)]
    root = place
    while _WILDCARD.search(root.path) and not fs.isdir(root.path):
        root = root.parent
    is_glob = root is not place
    if not (is_glob or fs.isdir(place.path)):
        raise SourceError(f"There is no file or folder {place}. {_near(place)}".rstrip())

    sizes = dict(_glob(root, place) if is_glob else _walk(place))
    relative = {path: path[len(root.path.rstrip("/")) + 1 :] for path in sorted(sizes)}
    names = list(relative.values())
    stores = _zarr_stores(sizes)
    if place.path in stores:
        return place.parent, [(place, sum(sizes.values()), "zarr")]
    if stores:  # A chunk's first bytes may be anything.
        inside = tuple(f"{store}/" for store in stores)
        relative = {path: name for path, name in relative.items() if not path.startswith(inside)}
    suspects = _may_hold_logs(root, names, is_glob=is_glob)
    _refuse_tables(root, names, suspects)
    for log in _spark_logs(root, names, suspects):
        relative = {path: relative[path] for path in _committed(log, relative)}
    visible = [place.at(path) for path, name in relative.items() if not _is_hidden(name)]
    kinds = ((file, _format_of_found(file, as_csv, is_glob=is_glob)) for file in visible)
    files = [(file, sizes[file.path], kind) for file, kind in kinds if kind]
    if not (files or as_csv):  # Beside tables, arrays are not data.
        arrays = (file for file in visible if _ARRAY_NAME.search(file.name))
        files = [(file, sizes[file.path], _array_format(file)) for file in arrays]
        shown = (x for x in stores if not _is_hidden(f"{x[len(root.path) + 1 :]}/"))
        files += [(place.at(store), stores[store], "zarr") for store in shown]
        root = root.parent if root.path in stores else root
    if not (files or as_csv):
        files = [(file, sizes[file.path], "jsonl") for file in visible if _JSON.search(file.name)]
    if not files:
        raise SourceError(
            f"There are no Parquet, Arrow or CSV files in {place}, no JSON Lines and no arrays."
        )
    one, *others = sorted({_TEXT_FORMATS.get(kind, "Parquet or Arrow") for _, _, kind in files})
    if others:
        raise SourceError(
            f"{place} holds {one} files beside {others[-1]} files, which may be the same rows. "
            f"Pick some with a glob, such as '{root}/**/*.parquet'."
        )
    return root, files


def _zarr_stores(sizes: dict[str, int]) -> dict[str, int]:
    """Return the size of each outermost folder that holds Zarr's metadata."""
    ends = tuple(f"/{name}" for name in ZARR_METADATA)
    marked = {posixpath.dirname(path) for path in sizes if path.endswith(ends)}
    stores: dict[str, int] = {}
    for path in sorted(sizes) if marked else ():
        above = accumulate(path.split("/"), "{}/{}".format)
        if store := next(filter(marked.__contains__, above), None):
            stores[store] = stores.get(store, 0) + sizes[path]
    return stores


def _array_format(file: Location) -> str:
    if file.name.lower().endswith(".npz"):
        raise SourceError(
            f"{file} is a zip archive of arrays, which is not read. Unzip it, and pass a .npy file."
        )
    # An HDF5 file may start with a block of the user's own.
    by_name = "npy" if file.name.lower().endswith(".npy") else "hdf5"
    return _ARRAY_MAGIC.get(file.head(4), by_name)


def _glob(root: Location, pattern: Location) -> Iterator[tuple[str, int]]:
    if root.remote is None:
        yield from _walk_local(root, pattern).items()
        return
    literal = root.path.rstrip("/")
    wild = pattern.path[len(literal) :]
    if not ("**" in wild and root.fs.async_impl):
        _check_readable(root, pattern)
    escaped = _WILDCARD.sub(r"[\g<0>]", literal) + wild
    for path, info in root.fs.glob(escaped, detail=True).items():
        if info["type"] == "directory":
            yield from _walk(root.at(path))
        else:
            yield path, root.fs.size(path) if info.get("islink") else info["size"]


def _walk(folder: Location) -> Iterator[tuple[str, int]]:
    if folder.remote is None:
        yield from _walk_local(folder, folder).items()
        return
    if not folder.fs.async_impl:
        _check_readable(folder, folder)
    listed = folder.fs.find(folder.path, detail=True)
    yield from ((path, info["size"]) for path, info in listed.items() if not path.endswith("/"))


def _walk_local(root: Location, pattern: Location) -> dict[str, int]:
    """Return the size of each file that is, or lies below, a match of the pattern.

    Unlike fsspec's, this walk follows links to folders and does not skip unreadable ones. A file
    that links make visible twice is taken once, by the path with the fewest links, because that
    path has its partition keys.
    """
    from fsspec.utils import glob_translate

    start = len(root.path.rstrip("/"))
    wild = re.compile(glob_translate(pattern.path[start:]))
    found: list[_Found] = []
    # Each folder comes with the real paths of it and those above it, and its count of links.
    waiting = [(root.path, [root.real.path], 0, root is pattern)]
    while waiting:
        parent, reals, links, is_inside = waiting.pop()
        try:
            with os.scandir(parent) as entries:
                for entry in entries:
                    path, is_link = entry.path.replace(os.sep, "/"), entry.is_symlink()
                    real = os.path.join(reals[-1], entry.name)
                    is_taken = is_inside or bool(wild.match(path[start:]))
                    if os.path.isdir(path) if is_link else entry.is_dir():
                        real = os.path.realpath(path) if is_link else real
                        if real not in reals and pattern.matches_below(root.at(path)):
                            waiting.append((path, [*reals, real], links + is_link, is_taken))
                    elif is_taken:
                        is_hidden = _is_hidden(path[start + 1 :])
                        size = 0 if is_hidden else entry.stat().st_size
                        target = os.path.realpath(path) if is_link else None
                        found.append(_Found(is_hidden, links + is_link, path, size, real, target))
        except OSError as error:
            if root is pattern or not _is_hidden(f"{parent[start + 1 :]}/"):
                with root.at(error.filename or parent).reporting(SourceError, "list"):
                    raise
    # Two links to one file that lies elsewhere are two files, as in a store of blobs by content.
    sizes, taken = {}, set[str]()
    for file in sorted(found):
        if file.is_hidden or not {file.real, file.target} & taken:
            sizes[file.path] = file.size
            if not (file.is_hidden or _UNFINISHED.search(file.path)):
                taken.add(file.real)
    return sizes


def _check_readable(folder: Location, pattern: Location) -> None:
    """Refuse a folder that cannot be listed, which fsspec would silently pass over.

    Only an object store's search to any depth needs no check: it is one flat list, or an error.
    """
    listed = []
    with folder.reporting(SourceError, "list"), suppress(FileNotFoundError):
        listed = folder.fs.ls(folder.path, detail=True)
    for info in listed:
        inner = folder.at(info["name"].rstrip("/"))
        is_folder = info["type"] == "directory" and len(inner.path) > len(folder.path)
        if is_folder and not _is_hidden(f"{inner.name}/") and pattern.matches_below(inner):
            _check_readable(inner, pattern)


def _is_hidden(name: str) -> bool:
    """Apply Hadoop's rule, by which `_temporary/` and `.x.crc` are not data but `_key=1/` is."""
    return _HIDDEN.search(f"/{name}") is not None


def _format_by_content(file: Location) -> str | None:
    return _BY_MAGIC.get(file.head(4))


def _format_of_found(file: Location, as_csv: bool, *, is_glob: bool) -> str | None:
    kind = format_by_name(file.name)
    if as_csv:
        return "csv" if kind == "csv" or (is_glob and kind is None) else None
    return kind or (None if _UNFINISHED.search(file.name) else _format_by_content(file))


def _format_of_named(file: Location) -> str:
    kind = _format_by_content(file) or format_by_name(file.name)
    if kind is None and (_ARRAY_NAME.search(file.name) or file.head(4) in _ARRAY_MAGIC):
        return _array_format(file)
    if kind is None and _JSON.search(file.name):
        return "jsonl"
    if kind is None and not _TEXT.search(file.name):
        raise SourceError(
            f"{file} is not a Parquet, Arrow, CSV or JSON Lines file. If it is CSV, pass it "
            "through ss.csv, or give --separator."
        )
    return kind or ("jsonl" if file.head(2) == b'{"' else "csv")


def _may_hold_logs(root: Location, names: list[str], *, is_glob: bool) -> list[Location]:
    """Return folders that were not listed but may hold a log: above the root, or by a match."""
    table = root
    while key_of(table.name):
        table = table.parent
    suspects = [table, table.parent] if table.name == "data" else [table]
    if is_glob:
        below = {str(folder) for name in names for folder in PurePosixPath(name).parents[:-1]}
        plain = sorted((folder for folder in below if "=" not in folder), key=len)
        suspects += [root / folder for folder in plain[:_MOST_SUSPECTS]]
    return suspects


def _refuse_tables(root: Location, names: list[str], suspects: list[Location]) -> None:
    """Refuse a table's folder. Read as plain Parquet, it would bring deleted rows back."""
    for folder in suspects:
        logs = [log for log in ("_delta_log", ".hoodie") if folder.fs.isdir((folder / log).path)]
        names = names + [f"{log}/" for log in logs]
        if folder.fs.isdir((folder / "metadata").path):
            names += folder.fs.ls((folder / "metadata").path, detail=False)
    for pattern, advice in _TABLE_FORMATS.items():
        if any(map(re.compile(pattern).search, names)):
            raise SourceError(
                f"The files in {root} belong to {advice}: read as plain Parquet, they would "
                "include deleted rows."
            )


def _near(place: Location) -> str:
    """Suggest a local name that is close to a missing one."""
    if place.remote is not None or not os.path.isdir(place.parent.path):
        return ""
    advice = suggest(place.name, os.listdir(place.parent.path))
    return advice if advice.startswith("Did") else ""


def _spark_logs(root: Location, names: list[str], suspects: list[Location]) -> list[Location]:
    """Return the logs in which Spark streaming jobs list the files that they have committed."""
    listed = {
        name.partition(f"{_SPARK_LOG}/")[0] + _SPARK_LOG
        for name in names
        if f"/{_SPARK_LOG}/" in f"/{name}"
    }
    others = {(folder / _SPARK_LOG).path for folder in suspects}
    paths = {(root / name).path for name in listed} | set(filter(root.fs.isdir, others))
    return list(map(root.at, sorted(paths)))


def _committed(log: Location, paths: Iterable[str]) -> list[str]:
    """Return the paths, without those in the log's lake that it does not list."""
    names, lake = _names_in_log(log), f"{log.parent.path}/"
    kept = [p for p in paths if not p.startswith(lake) or posixpath.basename(p) in names]
    if not kept:
        raise SourceError(f"{log} lists none of the files. {_SPARK_REMEDY}")
    return kept


def _names_in_log(log: Location) -> set[str]:
    """Return the file names in a log. Spark makes each unique, so they outlast a move.

    There is a log file for each batch. One that ends in `.compact` stands for all before it.
    """
    with log.reporting(SourceError, "read", _SPARK_REMEDY):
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
