"""The rows that a table has deleted from a file."""

import zlib
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Deletes:
    """A bit for each row, compressed, since those of a whole table are held at once."""

    packed: bytes

    @classmethod
    def of(cls, is_deleted: NDArray[np.bool_]) -> Self:
        """The marks may stop after the last deleted row."""
        return cls(zlib.compress(np.packbits(is_deleted).tobytes().rstrip(b"\0"), level=1))

    def marks(self, start: int, rows: int) -> NDArray[np.bool_]:
        """Whether each of a stretch of rows is deleted."""
        first, skipped = divmod(start, 8)
        bits = np.frombuffer(zlib.decompress(self.packed), np.uint8)[first:]
        if not len(bits):  # NumPy would pad these with whatever lies in memory.
            return np.zeros(rows, np.bool_)
        return np.unpackbits(bits, count=skipped + rows)[skipped:].view(np.bool_)
