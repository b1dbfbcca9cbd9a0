"""Listing and emptying folders, on any filesystem."""

import os
from collections.abc import Sequence
from contextlib import suppress

from streamscale.core.storage import Location


def files_in(folder: Location) -> dict[str, int]:
    folder.fs.invalidate_cache()
    found = folder.fs.find(folder.path, detail=True)
    start = len(folder.path.rstrip("/")) + 1
    return {
        path[start:]: info["size"]
        for path, info in found.items()
        if path[start:] and not path.endswith("/")
    }


def remove(folder: Location, names: Sequence[str]) -> None:
    for name in names:  # One by one, since fsspec's `rm` reads brackets in names as patterns.
        with suppress(FileNotFoundError):
            folder.fs.rm_file((folder / name).path)
    prune(folder, keep_top=True)


def remove_tree(folder: Location) -> None:
    remove(folder, list(files_in(folder)))
    prune(folder, keep_top=False)


def prune(folder: Location, *, keep_top: bool) -> None:
    """Remove empty folders."""
    for path, _, _ in os.walk(folder.path, topdown=False) if folder.remote is None else ():
        if path != folder.path or not keep_top:
            with suppress(OSError):
                os.rmdir(path)
