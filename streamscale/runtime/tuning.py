"""The sizes in which data is cut, held and handed out. A cell is 8 bytes."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Tuning:
    # CUTS. These decide the bits of a fit, the names and bytes of output files, and which files
    # are known again. They may never depend on the machine: any run must repeat or resume another.

    # Fitting.
    piece_cells: int = 5_300_000  # What one task of a fit holds.
    piece_rows: int = 1 << 20  # So that a narrow table still gives many tasks.
    small_file_rows: int = 1 << 12  # Below this, opening a file again costs more than reading it.
    bulk_rows: int = 1 << 22  # Keyed digests and large vocabularies only shrink once values repeat.
    batch_tokens: int = 1 << 20  # Made of text at once, in a fit or a write.
    # Reading.
    files_a_piece: int = 256  # So that a lake of tiny files still gives many tasks.
    measured_file_bytes: int = 1 << 20  # Above this, a footer is asked how wide its rows are.
    fingerprint_bytes: int = 1 << 14  # Of a file's end, which tell apart files with equal footers.
    longest_csv_line: int = 1 << 24  # The search for a header must not hold a file with no lines.
    csv_sample_bytes: int = 1 << 18  # The start of a source, which shows what a tidy row is.
    csv_block_bytes: int = 1 << 22  # Text that is parsed at once.
    csv_task_bytes: int = 1 << 24  # The text whose types one task infers.
    # Writing.
    batch_cells: int = 4_000_000  # What a thread transforms at once, and so a row group.
    batch_rows: int = 1 << 18  # The longest row group, however narrow the table.
    box_values: int = 1 << 21  # Of an array, scaled at once. It is a chunk, if the source has none.
    fewest_rows: int = 64  # Of a batch or a held part, however wide the table.
    held_cells: int = 8_000_000  # A part that waits in memory for a thread.
    many_columns: int = 1_000  # With more, a batch is as long as such a part: each column costs.
    file_cells: int = 80_000_000  # An input file up to this size stays one file.
    sampled_rows: int = 2048  # Encodings are chosen on these, since looking takes time too.
    dictionary_bytes: int = 1 << 17  # A column that outgrows this is written plain.
    page_rows: int = 1 << 17  # The longest page, which readers decode whole.
    encoded_rows: int = 1 << 13  # Encoded between two checks of a page's size.
    # Feeding. These decide the order of a shuffle, and which rows a shard has.
    shuffled_cells: int = 16_000_000  # The default buffer.
    dealt_cells: int = 2_000_000  # What a thread reads, or shuffles, at once.
    dealt_rows: int = 1 << 17  # The same in rows, since text may be far wider than it looks.
    narrow_cells: int = 32  # A row up to this width is counted whole, whichever columns are read.
    window_cells: int = 1 << 30  # A source up to this size is shuffled whole, by way of the disk.
    mixed_pieces: int = 256  # The fewest that a window, or a shard, takes its rows from.
    pieces_a_shard: int = 32  # Without a shuffle. The two at its ends are partly read in vain.
    shared_rows: int = 1 << 16  # Shards draw lots for so many rows of a piece at a time.
    piles: int = 128  # The most that rows are dealt onto. With more, each read would be tiny.

    # BUFFERS. These limit only memory and overhead. They change no value and no file name.

    # Reading.
    streamed_cells: int = 2_000_000  # A batch that is handed to the caller.
    whole_span_cells: int = 12_000_000  # Polars decodes a row group at once; PyArrow streams it.
    whole_group_cells: int = 8_000_000  # A row group up to this size is read whole.
    whole_code_rows: int = 1 << 21  # So are codes up to this length, if their dictionary is large.
    long_group_rows: int = 1 << 15  # From here on, a group repays the start of a Polars query.
    local_buffer_bytes: int = 1 << 18  # For each column of a row group that is streamed.
    remote_buffer_bytes: int = 1 << 23  # Larger, since each refill is a request.
    open_columns: int = 200  # Each holds a page and a dictionary: up to 2 MB.
    pandas_rows: int = 1 << 17  # Converted at once, so that a frame is never copied whole.
    # Windows and lags.
    swept_rows: int = 1 << 19  # Given their features at once.
    swept_cells: int = 8_000_000  # The same in cells, of inputs and features.
    sidecar_page_rows: int = 1 << 15  # The least that a piece reads of the features on disk.
    # Feeding.
    spread_cells: int = 1 << 19  # Made into a matrix at once, and then cut into batches.
    # Executors.
    feeding_threads: int = 4  # By default. More would only hold more rows ahead of one consumer.
    items_a_task: int = 64  # A footer is too little work for a task of its own.
    few_footers: int = 100  # These are read here sooner than the workers can be asked.
    submitted_together: int = 32  # Tasks that share one message to the scheduler.
    enough_tasks: int = 1_000  # To keep a cluster busy, even one that has yet to grow.


TUNING = Tuning()


_ARE_LEAN = ContextVar("are_lean", default=False)


def buffers() -> Tuning:
    """Lean ones stream row groups, and send wide ones by way of the disk. That takes longer."""
    if not _ARE_LEAN.get():
        return TUNING
    return replace(
        TUNING,
        whole_span_cells=TUNING.whole_span_cells // 8,
        whole_group_cells=TUNING.whole_group_cells // 8,
        whole_code_rows=TUNING.whole_code_rows // 8,
        remote_buffer_bytes=TUNING.remote_buffer_bytes // 8,
        open_columns=TUNING.open_columns // 4,
    )


@contextmanager
def lean_buffers(are_lean: bool = True) -> Iterator[None]:
    token = _ARE_LEAN.set(are_lean)
    try:
        yield
    finally:
        _ARE_LEAN.reset(token)


def streamed_rows(cells: int) -> int:
    """The length of a batch that is handed to the caller, given the cells in a row."""
    return max(TUNING.streamed_cells // cells, TUNING.fewest_rows)


def even_size(total: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    return max(-(-total // max(-(-total // most), 1)), 1)


def dividing(rows: int, most: int) -> int | None:
    """A size of nearly `most` that cuts more rows than that into equal parts, if there is one."""
    fewest = -(-rows // most)
    parts = range(fewest, 2 * fewest) if rows > most else ()
    return next((rows // count for count in parts if rows % count == 0), None)
