"""Knowing a small Parquet file's footer by its likeness to one that PyArrow has parsed.

Parsing takes as long as decoding a tiny file. A footer holds, in Thrift's compact form, the schema,
the count of rows, the row groups, and the writer's notes. Where the first and the last are the same
bytes as before, and there is one row group, only two numbers are left to read.
"""

import re
from typing import NamedTuple, Self

from streamscale.sources.footer import Footer

_NUMBER = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
# The file's rows; a list of one group; its columns; its bytes; the same rows; its place.
_ONE_GROUP = re.compile(
    rb"\x00\x16(?P<rows>%b)\x19\x1c.*\x00\x16(?P<stored>%b)\x16(?P=rows)(?:[\x14\x16\x26]%b){0,3}\x00"
    % (_NUMBER, _NUMBER, _NUMBER),
    re.DOTALL,
)


class Mould(NamedTuple):
    """The bytes before and after the rows and groups of the file that `footer` describes."""

    footer: Footer
    before: bytes
    after: bytes

    @classmethod
    def of(cls, footer: Footer, tail: bytes, stored: int) -> Self | None:
        """None unless PyArrow's own two numbers show beyond doubt where the groups lie."""
        thrift, rows = _thrift(tail), _encoded(footer.groups[0])
        marks = b"\x00\x16%b\x19\x1c" % rows, b"\x00\x16%b\x16%b" % (_encoded(stored), rows)
        if any(thrift.count(mark) != 1 for mark in marks):
            return None
        found = _ONE_GROUP.match(thrift, thrift.index(marks[0]))
        if found is None or found.start("stored") != thrift.index(marks[1]) + 2:
            return None
        return cls(footer, thrift[: found.start()], thrift[found.end() :])

    def measure(self, tail: bytes) -> tuple[int, int] | None:
        """The rows and the uncompressed bytes of a file that fits."""
        thrift = _thrift(tail)
        if not (thrift.startswith(self.before) and thrift.endswith(self.after)):
            return None
        found = _ONE_GROUP.fullmatch(thrift, len(self.before), len(thrift) - len(self.after))
        return found and (_decoded(found["rows"]), _decoded(found["stored"]))


def _thrift(tail: bytes) -> bytes:
    size = int.from_bytes(tail[-8:-4], "little")
    return tail[-8 - size : -8] if size + 8 <= len(tail) else b""


def _encoded(number: int) -> bytes:
    """Thrift keeps the sign in the lowest bit, and seven bits in a byte."""
    *more, last = (2 * number >> shift & 127 for shift in range(0, number.bit_length() + 1, 7))
    return bytes([*(digit | 128 for digit in more), last])


def _decoded(digits: bytes) -> int:
    number = sum((digit & 127) << 7 * place for place, digit in enumerate(digits))
    return (number >> 1) ^ -(number & 1)
