"""The operation that extracts the parts of dates, times and durations."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import polars as pl

from streamscale.base.dates import ISO_DATE, LAST_YEAR, format_named, offset_of
from streamscale.base.written_dates import DURATION, DateReader, reader_of
from streamscale.errors import DataError, UsageError
from streamscale.graph.rules import INVALID, BrokenRuleError, Invalid, check, reject

Kind: TypeAlias = Literal["date", "time", "duration"]

PARTS: dict[Kind, tuple[str, ...]] = {
    "date": ("year", "month", "day", "weekday", "hour", "minute", "dayofyear", "epoch"),
    "time": ("hour", "minute", "epoch"),
    "duration": ("epoch",),
}
ANY_ZONE, LOCAL_ZONES = "any", "local"


def kind_of(dtype: pl.DataType) -> Kind | None:
    if isinstance(dtype, pl.Date | pl.Datetime):
        return "date"
    return "time" if dtype == pl.Time else "duration" if dtype == pl.Duration else None


@dataclass(frozen=True)
class DateParts:
    """An output for each of `parts`. Text is read by `format`, and time is cut to microseconds.

    `zone` is a zone's name or a fixed offset such as `+05:30`. Values are converted to it, so they
    need a zone of their own. If it is None, they must have none. With `ANY_ZONE`, each value stays
    in its local time. The same holds for `LOCAL_ZONES`, which marks a fit on text with offsets, but
    a timestamp in UTC is then refused, since its reader has dropped the offset.

    Text that `format` does not read is tried with `other_formats`, and is else `invalid`. A year of
    two digits is at most `last_year`.
    """

    parts: tuple[str, ...]
    kind: Kind = "date"
    format: str = ISO_DATE
    zone: str | None = None
    other_formats: tuple[str, ...] = ()
    last_year: int = LAST_YEAR
    invalid: Invalid = "error"

    def __post_init__(self) -> None:
        check(self.parts and set(self.parts) <= set(PARTS[self.kind]), f"parts of a {self.kind}")
        check(self.invalid in INVALID and 100 <= self.last_year <= 9999, "known rules for text")
        try:
            for layout in map(format_named, (self.format, *self.other_formats)):
                check(layout.has_date == (self.kind != "time"), f"a format for a {self.kind}")
            if self.target_zone is not None and offset_of(self.zone) is None:
                pl.Series(dtype=pl.Datetime).dt.convert_time_zone(self.target_zone)
        except (UsageError, pl.exceptions.PolarsError) as error:
            raise BrokenRuleError("an operation needs a known format and zone") from error

    @property
    def reader(self) -> DateReader:
        formats = (DURATION,) if self.kind == "duration" else (self.format, *self.other_formats)
        return reader_of(formats, self.last_year)

    @property
    def target_zone(self) -> str | None:
        return None if self.zone in (ANY_ZONE, LOCAL_ZONES) else self.zone

    def check_zone(self, column: str, *, has_zone: bool, is_in_utc: bool = False) -> None:
        if self.zone is None and has_zone:
            raise DataError(
                f"Column {column!r} has a time zone or an offset, but had none in the fit. Convert "
                "it to the clock of the fitted data, and remove the zone."
            )
        if self.target_zone is not None and not has_zone:
            raise DataError(
                f"Column {column!r} has no time zone, but was in {self.zone} in the fit. Give it "
                "its zone or, as text, an offset such as Z or +01:00."
            )
        if self.zone == LOCAL_ZONES and is_in_utc and self.parts != ("epoch",):
            raise DataError(
                f"Column {column!r} is in UTC, but held local times with offsets in the fit. Pass "
                "it as text, or convert it to the local zone."
            )

    def reject(self, column: str, text: str) -> None:
        form = "" if self.kind == "duration" else f" in the format {self.format!r}"
        fault = DataError(
            f"Column {column!r} holds {text[:60]!r}, which is not a {self.kind}{form}. Correct the "
            "value, turn it into null with Missing, or fit Dates with another format."
        )
        reject(self.invalid, fault, column, f"{self.kind}s")

    def unsuited(self, column: str, found: object) -> DataError:
        return DataError(f"Column {column!r} needs a {self.kind}, not {found}. Convert it first.")
