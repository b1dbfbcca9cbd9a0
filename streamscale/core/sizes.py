"""How long to make the parts of something long."""

from streamscale.core.budget import BUDGET


def streamed_rows(cells: int) -> int:
    """The length of a batch that is handed to the caller, given the cells in a row."""
    return max(BUDGET.streamed_cells // cells, BUDGET.fewest_rows)


def even_size(total: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    return max(-(-total // max(-(-total // most), 1)), 1)
