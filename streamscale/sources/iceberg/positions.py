"""Iceberg's deletes by position: Parquet files of them, and deletion vectors in Puffin files."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pyiceberg.io import FileIO
from pyiceberg.manifest import DataFile, FileFormat
from pyiceberg.table import FileScanTask
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.puffin import PuffinFile

from streamscale.core.budget import BUDGET
from streamscale.sources.chunks import readable_as_codes
from streamscale.sources.deletes import Deletes


def deletes_of(tasks: Sequence[FileScanTask], io: FileIO) -> list[Deletes | None]:
    """For each task. A file of deletes is read once, however many data files it bears on."""
    by_path = {task.file.file_path: task for task in tasks}
    found: dict[str, Deletes] = {}
    for file in {file for task in tasks for file in task.delete_files}:
        for path, positions in _positions(file, io):
            if path not in by_path or file not in by_path[path].delete_files:
                continue
            rows = by_path[path].file.record_count
            marks = found[path].marks(0, rows) if path in found else np.zeros(rows, np.bool_)
            marks[positions[(positions >= 0) & (positions < rows)]] = True
            found[path] = Deletes.of(marks)
    return [found.get(task.file.file_path) for task in tasks]


def _positions(file: DataFile, io: FileIO) -> Iterator[tuple[str, NDArray[np.int64]]]:
    """Paths of data files, each with some of its deleted rows."""
    with io.new_input(file.file_path).open() as opened:
        if file.file_format == FileFormat.PUFFIN:
            for vector in deletion_vectors_from_puffin_file(PuffinFile(opened.read())):
                yield vector.referenced_data_file, vector.to_vector().to_numpy().astype(np.int64)
            return
        metadata = pq.ParquetFile(opened).metadata
        coded = readable_as_codes(["file_path"], metadata, range(metadata.num_row_groups))
        stored = pq.ParquetFile(opened, metadata=metadata, read_dictionary=coded, pre_buffer=False)
        for batch in stored.iter_batches(BUDGET.batch_rows, columns=["file_path", "pos"]):
            for (path,), rows in pl.DataFrame(batch).group_by("file_path"):
                yield path, rows["pos"].to_numpy()
