"""Functions that build and load the C loops.

The build runs this file alone, so it imports nothing from the package.
"""

import ctypes
import os
import shlex
import subprocess
from pathlib import Path
from tempfile import NamedTemporaryFile
from zlib import crc32

_HEADER = Path(__file__).with_name("c") / "common.h"
_SOURCES = [_HEADER.with_name(f"{name}.c") for name in ("csv", "numbers", "texts", "windows")]
_FLAGS = "-std=gnu11", "-O3", "-ffp-contract=off", "-shared", "-fPIC"


def _read(path: Path) -> bytes:
    """Read a file of the package, which may be in a zip. In the build there is no loader."""
    loader = globals()["__loader__"]
    return bytes(loader.get_data(str(path))) if loader else path.read_bytes()


# Named for its sources, so that a checkout never loads what an earlier commit left behind.
LIBRARY = _HEADER.with_name(f"loops-{crc32(b''.join(map(_read, [_HEADER, *_SOURCES]))):08x}.so")


def build(target: Path) -> bool:
    """Compile the library. Return False where there is no working C compiler."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    try:
        subprocess.run([*compiler, *_FLAGS, "-o", target, *_SOURCES], check=True)
    except (OSError, subprocess.CalledProcessError):
        return False
    return target.exists()


def load(signatures: dict[str, tuple[type | None, list[type]]]) -> ctypes.CDLL | None:
    """Return the library, whose calls release the GIL, or None if none fits this machine."""
    try:
        library = ctypes.CDLL(str(LIBRARY)) if LIBRARY.exists() else _from_zip()
    except OSError:
        return None
    for name, (result, arguments) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _from_zip() -> ctypes.CDLL:
    """The system loads a library only from a file of its own, which may then be deleted."""
    code = _read(LIBRARY)
    with NamedTemporaryFile(suffix=".so") as file:
        file.write(code)
        file.flush()
        return ctypes.CDLL(file.name)
