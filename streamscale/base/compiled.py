"""Functions that build and load `loops.c`. The build runs this file alone, so it imports none."""

import ctypes
import os
import shlex
import subprocess
from pathlib import Path
from tempfile import NamedTemporaryFile
from zlib import crc32

_SOURCE = Path(__file__).with_name("loops.c")
_FLAGS = "-std=gnu11", "-O3", "-ffp-contract=off", "-shared", "-fPIC"


def _read(path: Path) -> bytes:
    """Read a file of the package, which may be in a zip. In the build there is no loader."""
    loader = globals()["__loader__"]
    return bytes(loader.get_data(str(path))) if loader else path.read_bytes()


# Named for its source, so that a checkout never loads what an earlier commit left behind.
LIBRARY = _SOURCE.with_name(f"loops-{crc32(_read(_SOURCE)):08x}.so")


def build(target: Path) -> bool:
    """Compile the library. Return False where there is no working C compiler."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, "-o", str(target), str(_SOURCE)]
    try:
        subprocess.run(command, check=True)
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
