"""The Arrow IPC format, in its file form and its stream form."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa

from streamscale.errors import SourceError
from streamscale.io.lake.files import Entry, Footer, fingerprint_of_ends

_MESSAGE_START = b"\xff\xff\xff\xff"


class Ipc:
    """The reader of Arrow files. Each batch of the file form is a row group; a stream has one."""

    def inspect(self, entry: Entry) -> Footer:
        with _opened(entry) as reader:
            schema = reader.schema.remove_metadata()
        with _opened(entry, fields=[0]) as reader:
            if isinstance(reader, pa.ipc.RecordBatchFileReader):
                batches = map(reader.get_batch, range(reader.num_record_batches))
                groups = tuple(batch.num_rows for batch in batches)
            else:
                groups = (sum(batch.num_rows for batch in reader),)
        row_bytes = entry.size // sum(groups) if any(groups) else 0
        return Footer(schema, groups, fingerprint_of_ends(entry), row_bytes=row_bytes)

    def read(
        self, entry: Entry, footer: Footer, groups: range, wanted: pa.Schema, rows: int
    ) -> Iterator[pa.Table]:
        fields = [footer.schema.get_field_index(name) for name in wanted.names]
        with _opened(entry, fields) as reader:
            is_file = isinstance(reader, pa.ipc.RecordBatchFileReader)
            for batch in map(reader.get_batch, groups) if is_file else reader:
                batch.validate(full=True)  # The buffers are used as they are, undecoded.
                yield pa.Table.from_batches([batch])


def open_whole_stream(
    file: IO[bytes], name: str, options: pa.ipc.IpcReadOptions | None = None
) -> pa.RecordBatchReader:
    """Open a stream whose reader fails rather than give only some of the rows.

    PyArrow's own reader takes the end of the bytes for the end of the stream, so it cannot tell
    that a writer died between two batches. It also ignores a second stream after the first.
    """
    watched = _Watched(file)
    reader = pa.ipc.open_stream(watched, options=options)

    def batches() -> Iterator[pa.RecordBatch]:
        try:
            yield from reader
        except (pa.ArrowException, OSError):
            if not watched.has_run_out:
                raise
        if watched.has_run_out:
            raise SourceError(
                f"The Arrow stream in {name} has no end marker, so rows may be missing. The "
                "program that wrote it failed, was killed, or did not close its writer."
            )
        if file.read(len(_MESSAGE_START)) == _MESSAGE_START:
            raise SourceError(
                f"There is more than one Arrow stream in {name}. Save each in a file of its own."
            )

    return pa.RecordBatchReader.from_batches(reader.schema, batches())


class _Watched:
    """A file that notes a read past its end. A whole stream causes none, as its marker ends it."""

    closed = has_run_out = False

    def __init__(self, file: IO[bytes]) -> None:
        # Arrow's own files can read into Arrow's memory, which is given back sooner.
        self._read = getattr(file, "read_buffer", file.read)

    def read(self, size: int) -> Any:
        data = self._read(size)
        self.has_run_out |= len(data) < size
        return data

    def close(self) -> None:
        """The file belongs to the caller, who closes it."""


@contextmanager
def _opened(entry: Entry, fields: list[int] | None = None) -> Iterator[Any]:
    location = entry.location
    with pa.OSFile(location.path) if location.remote is None else location.open() as file:
        is_file = file.read(6) == b"ARROW1"
        file.seek(0)
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        if is_file:
            yield pa.ipc.open_file(file, options=options)
        else:
            yield open_whole_stream(file, str(location), options)
