"""Arrow IPC, in its file and its stream form."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from streamscale.sources.footer import Footer, fingerprint_of_ends
from streamscale.sources.listing import Entry


class Ipc:
    """A file's batches can be read apart; a stream is one stretch."""

    def inspect(self, entry: Entry) -> Footer:
        with _opened(entry) as reader:
            schema = reader.schema.remove_metadata()
        with _opened(entry, fields=[0]) as reader:
            if isinstance(reader, pa.ipc.RecordBatchFileReader):
                batches = map(reader.get_batch, range(reader.num_record_batches))
                groups = tuple(batch.num_rows for batch in batches)
            else:
                groups = (sum(batch.num_rows for batch in reader),)
        return Footer(schema, groups, fingerprint_of_ends(entry))

    def read(
        self, entry: Entry, footer: Footer, groups: range, wanted: pa.Schema, rows: int
    ) -> Iterator[pa.Table]:
        fields = [footer.schema.get_field_index(name) for name in wanted.names]
        with _opened(entry, fields) as reader:
            is_file = isinstance(reader, pa.ipc.RecordBatchFileReader)
            for batch in map(reader.get_batch, groups) if is_file else reader:
                batch.validate(full=True)  # The buffers are used as they are, undecoded.
                yield pa.Table.from_batches([batch])


@contextmanager
def _opened(entry: Entry, fields: list[int] | None = None) -> Iterator[Any]:
    location = entry.location
    with pa.OSFile(location.path) if location.remote is None else location.open() as file:
        is_file = file.read(6) == b"ARROW1"
        file.seek(0)
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        yield (pa.ipc.open_file if is_file else pa.ipc.open_stream)(file, options=options)
