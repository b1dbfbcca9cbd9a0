"""Listing, emptying, syncing and replacing folders, on any filesystem."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress

from streamscale.core import disk
from streamscale.core.storage import UNFINISHED, Location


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


def remove_tree(folder: Location) -> None:
    remove(folder, list(files_in(folder)))
    prune(folder, keep_top=False)


def prune(folder: Location, *, keep_top: bool) -> None:
    """Remove empty folders."""
    for path, _, _ in () if folder.is_object_store else folder.fs.walk(folder.path, topdown=False):
        with suppress(OSError):
            # Arrow's `rmdir` would take the contents too.
            if (path != folder.path or not keep_top) and not folder.fs.ls(path):
                folder.fs.rmdir(path)


def sync(folder: Location, files: Sequence[str] = ()) -> None:
    """The names at every depth, and the content of `files`. Remote stores sync on their own."""
    if folder.remote is None:
        disk.sync((folder / name).path for name in files)
        disk.sync(path for path, _, _ in os.walk(folder.path))


def swap_in(new: Location, place: Location, aside: Location) -> None:
    """Put one local folder in the place of another, which ends up at `new` or at `aside`."""
    shutil.copymode(place.path, new.path)
    if not disk.exchange(new.path, place.path):
        remove_tree(aside)
        os.rename(place.path, aside.path)
        os.rename(new.path, place.path)
    disk.sync([place.parent.path])


def bring(file: Location, place: Location) -> None:
    """Move a file or, on a filesystem that cannot, copy it."""
    place.make_parent()
    if place.remote is None:
        os.replace(file.path, place.path)
    elif place.publishes_by_renaming:
        place.fs.mv(file.path, place.path)
    else:
        place.fs.cp_file(file.path, place.path)


def holds_files(folder: Location) -> bool:
    return any(UNFINISHED not in name for name in files_in(folder))
