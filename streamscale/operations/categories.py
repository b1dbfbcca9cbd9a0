"""Operations that make a category out of others, by way of their text: see `core.spelling`."""

from dataclasses import dataclass

from streamscale.operations.rules import check


@dataclass(frozen=True)
class HashCode:
    """`abs(murmurhash3_32(text)) % count`. Bytes are hashed as they are. NaN becomes null."""

    count: int

    def __post_init__(self) -> None:
        check(0 < self.count < 2**31, "codes within 32 bits")


@dataclass(frozen=True)
class Join:
    """The inputs' texts with `BETWEEN` between them, after `ESCAPES`. A missing one is `NULL`."""

    BETWEEN, NULL = "|", r"\N"
    ESCAPES = (("\\", r"\\"), ("|", r"\|"))
