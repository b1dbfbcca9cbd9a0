"""How long to make the parts of something long."""

from streamscale.core.budget import BUDGET


def streamed_rows(cells: int) -> int:
    """The length of a batch that is handed to the caller, given the cells in a row."""
    return max(BUDGET.streamed_cells // cells, BUDGET.fewest_rows)


def even_size(total: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    return max(-(-total // max(-(-total // most), 1)), 1)


def dividing(rows: int, most: int) -> int | None:
    """A size of nearly `most` that cuts more rows than that into equal parts, if there is one."""
    fewest = -(-rows // most)
    parts = range(fewest, 2 * fewest) if rows > most else ()
    return next((rows // count for count in parts if rows % count == 0), None)
