"""What `os` lacks for local folders: syncing them, and swapping two in one step."""

import ctypes
import errno
import os
import sys
from collections.abc import Iterable
from pathlib import Path

# Windows, some network filesystems, and folders that we may enter but not read.
_CANNOT_SYNC = {errno.EINVAL, errno.ENOTSUP, errno.EBADF, errno.EACCES, errno.EPERM, errno.EROFS}
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def sync(paths: Iterable[str | Path]) -> None:
    """Wait until these files, or the names in these folders, would survive a power cut."""
    for path in paths:
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno not in _CANNOT_SYNC:
                raise


def make_folder(path: str | Path) -> None:
    """With its parents, all of them synced."""
    absent = [folder for folder in (Path(path), *Path(path).parents) if not folder.exists()]
    os.makedirs(path, exist_ok=True)
    sync(folder.parent for folder in absent)


def exchange(one: str, other: str) -> bool:
    """Swap two folders atomically. False, with nothing changed, where the system cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    names = _AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other)
    return rename is not None and rename(*names, _RENAME_EXCHANGE) == 0
