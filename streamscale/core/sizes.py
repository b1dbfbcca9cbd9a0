"""How long to make the parts of something long."""

_STREAMED_CELLS = 2_000_000


def streamed_rows(cells: int) -> int:
    """The length of a batch that is handed to the caller, given the cells in a row."""
    return max(_STREAMED_CELLS // cells, 64)


def even_size(total: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    return max(-(-total // max(-(-total // most), 1)), 1)
