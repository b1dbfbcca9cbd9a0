"""Measures memory: what this process may have, what it has, and what an object takes."""

import ctypes
import os
import re
import sys
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from numbers import Real
from pathlib import Path

import numpy as np
import polars as pl
import psutil
import pyarrow as pa

from streamscale.errors import UsageError, shown

# dask can parse a size and find a container's limit too, but takes longer to import than many a
# fit takes to run.
_SIZE = re.compile(r"\s*(\d{1,20}\.?\d*|\.\d+)\s*(?:([kmgt])(i)?)?b?\s*", re.IGNORECASE | re.ASCII)
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")


def parsed(memory: object) -> int:
    """Return the bytes in a size.

    >>> parsed("1.5 GB"), parsed("2KiB"), parsed(4e9)
    (1500000000, 2048, 4000000000)
    """
    size = 0.0
    if isinstance(memory, str) and (match := _SIZE.fullmatch(memory)):
        number, prefix, is_binary = match.groups("")
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = float(number) * (1024 if is_binary else 1000) ** power
    elif isinstance(memory, Real) and not isinstance(memory, bool):
        size = float(memory)
    if not 1 <= size < float("inf"):
        raise UsageError(
            f"memory takes a size, such as '2GB' or '512MiB', or a number of bytes; not "
            f"{shown(memory)}."
        )
    return int(size)


def spelled(size: float) -> str:
    """Return a size as text for a message, in a form that `parsed` takes.

    >>> spelled(700), spelled(712_345_678), spelled(25.5e9)
    ('700 B', '712 MB', '25.5 GB')
    """
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def allowed() -> int:
    """Return the machine's memory, or the least limit of this process's control groups."""
    limits = [psutil.virtual_memory().total]
    for file in _limit_files(_OWN_GROUPS, _GROUPS):
        with suppress(OSError, ValueError):  # No limit is written as "max".
            limits.append(int(file.read_text()))
    return int(min(limits))


@cache
def _limit_files(own_groups: Path, groups: Path) -> list[Path]:
    """List the files that may hold a limit. A container's is at the root, a service's deeper."""
    folders = {groups, groups / "memory"}
    with suppress(OSError, ValueError):
        for line in own_groups.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in ("", "memory"):
                own = Path(path.lstrip("/"))
                folders |= {groups / controller / folder for folder in (own, *own.parents)}
    return [folder / name for folder in folders for name in _LIMITS if (folder / name).exists()]


@cache
def _process(pid: int) -> psutil.Process:
    return psutil.Process(pid)


def resident() -> int:
    return int(_process(os.getpid()).memory_info().rss)


def mapped() -> int:
    """Return the part of `resident` that is pages of files, which the kernel can take back."""
    return int(getattr(_process(os.getpid()).memory_info(), "shared", 0))


def give_back() -> None:
    """Ask the allocators to return freed memory. Polars' does so unasked, within seconds."""
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def compacted(frame: pl.DataFrame) -> pl.DataFrame:
    """Return the frame with its text copied, since picked rows keep all the old text alive."""
    return frame.with_columns(pl.col(pl.String) + "")


def bytes_in(value: object, seen: set[int]) -> int:
    """Return the bytes of a record's arrays and frames, except those whose ids are in `seen`."""
    if isinstance(value, np.ndarray | pl.Series | pl.DataFrame):
        if id(value) in seen:
            return 0
        seen.add(id(value))
        return value.nbytes if isinstance(value, np.ndarray) else _frame_bytes(pl.DataFrame(value))
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    return sum(bytes_in(part, seen) for part in value) if isinstance(value, list | tuple) else 0


def _frame_bytes(frame: pl.DataFrame) -> int:
    """Return a frame's bytes. Polars' estimate leaves out the 16 that point to each text."""
    return int(frame.estimated_size()) + 16 * len(frame) * frame.dtypes.count(pl.String())
