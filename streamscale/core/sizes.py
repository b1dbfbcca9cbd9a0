"""How long to make the parts of something long."""

from streamscale.core.budget import BUDGET


def streamed_rows(cells: int) -> int:
    """The length of a batch that is handed to the caller, given the cells in a row."""
    return max(BUDGET.streamed_cells // cells, BUDGET.fewest_rows)


def even_size(total: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    return max(-(-total // max(-(-total // most), 1)), 1)


def decoding_bytes(cells: int, rows: int, stored_rows: int) -> int:
    """The memory that it takes to read batches of `rows`, where `stored_rows` lie together."""
    is_whole = stored_rows * cells <= BUDGET.whole_span_cells
    decoded = cells * (max(rows, stored_rows) if is_whole else rows)
    return 12 * decoded  # Half as much again, for the pages that the cells come from.
