"""What a write met that the fit never saw."""

from dataclasses import dataclass, field
from typing import Self

from streamscale.backends.eager import UnknownLog
from streamscale.core.errors import counted, listing, warn

_NOTABLE_SHARE = 0.01


@dataclass(frozen=True)
class Unseen:
    """`strangers` gives, for some group keys, the first file in which most were new."""

    counts: UnknownLog = field(default_factory=UnknownLog)
    strangers: dict[tuple[str, ...], str] = field(default_factory=dict)

    @classmethod
    def of(cls, counts: UnknownLog, rows: int, file: str | None) -> Self:
        mostly = [keys for (_, keys), count in counts.items() if keys and count > rows / 2]
        return cls(counts, dict.fromkeys(mostly, file) if file else {})

    def __add__(self, later: Self) -> Self:
        return type(self)(self.counts + later.counts, later.strangers | self.strangers)

    def tell(self, rows: int) -> None:
        overall = self.of(self.counts, rows, "the data").strangers
        for keys, place in (overall | self.strangers).items():
            warn(
                f"Most rows of {place} have values of {listing(keys)} that the fit never saw, so "
                "they got the overall parameters. Check their spelling and type, or update the "
                "scaler."
            )
        for (column, keys), count in self.counts.items():
            if not keys and count >= _NOTABLE_SHARE * rows > 0:
                warn(
                    f"{count / rows:.1%} of the values in {column!r} ({counted(count, 'row')}) are "
                    "categories that the fit never saw. Check their spelling and type, or update "
                    "the scaler."
                )
