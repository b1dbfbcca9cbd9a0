"""Numbers and names as people read them."""

import polars as pl

from streamscale.core.columns import label


def number(value: float | None) -> str:
    if value is None:
        return ""
    if isinstance(value, int) or 1e4 <= abs(value) < 1e10:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def key_in(keys: pl.DataFrame, row: int) -> str:
    """Such as `city=Oslo floor=2`."""
    cells = ((key.name, key[row], key.dtype) for key in keys)
    return " ".join(f"{name}={'null' if v is None else label(v, kind)}" for name, v, kind in cells)


def printable(text: str) -> str:
    """Spell out control characters, so that data cannot steer a terminal or reorder a page."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )
