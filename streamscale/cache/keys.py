"""Names for all that an answer depends on. Where two names are equal, so are the answers' bits."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from streamscale.core.budget import BUDGET
from streamscale.core.hashing import digest_of
from streamscale.core.sizes import even_size
from streamscale.fitting.strips import Strip
from streamscale.operations import Graph
from streamscale.reading import Reading
from streamscale.sources import Lake
from streamscale.sources.files import FilePiece, bundled
from streamscale.stats.base import Statistic


def portions(lake: Lake) -> Iterator[FilePiece]:
    """What has an entry of its own: a file, part of a long one, or a partition's small files.

    No portion depends on what the rest of the lake holds.
    """
    files = (file for file in lake.files if file.rows)
    for _, together in groupby(files, lambda file: file.keys or file.number):
        spans = (span for file in together for span in file.spans(BUDGET.bulk_rows))
        yield from (FilePiece(some, lake.unified) for some in bundled(spans, BUDGET.piece_rows))


def row_keys(reading: Reading, lake: Lake, cut: Sequence[FilePiece]) -> list[str | None]:
    """For the rows of each portion that count, or None if a change to them would not show."""
    left: Sequence[object] = [True] * len(cut)
    types = {} if reading.weight is None else {reading.weight: lake.schema[reading.weight]}
    columns: list[str] = []
    if (where := reading.where) is not None:
        left = where.remainders(lake.fixed_keys([part.spans[0].file for part in cut]))
        columns = [name for name in where.columns(lake.schema) if name not in lake.partition_keys]
    filtered = {name: lake.schema[name] for name in sorted(columns)}
    return [
        digest_of(
            ([(span.file.signature, span.start, span.rows) for span in part.spans], types)
            + (() if remainder is True else (remainder, filtered)),
            is_strict=True,
        )
        if all(span.file.identity.revision for span in part.spans)
        else None
        for part, remainder in zip(cut, left, strict=True)
    ]


def portion_key(rows: str, part: FilePiece, strip: Strip) -> str:
    """The last bit of a sum depends on how its rows were cut into batches."""
    cuts = [(p.rows, even_size(p.rows, strip.batch_rows)) for p in part.cut(strip.piece_rows)]
    is_pooled = strip.pooled > 1 and any(whole > batch for whole, batch in cuts)
    return digest_of((rows, cuts, strip.pooled) if is_pooled else (rows, cuts))


def statistic_keys(statistics: Sequence[Statistic], probe: Graph, lake: Lake) -> list[str]:
    """A later pass reads what earlier results make, so those results are part of its keys."""
    inputs = {}
    for reads in dict.fromkeys(statistic.reads for statistic in statistics):
        graph = probe.upstream(reads)
        names = [*(column.name for column in reads if column.is_raw), *graph.inputs]
        types = [lake.schema[name] for name in names]
        inputs[reads] = digest_of((graph.nodes, types), is_strict=True)
    return [digest_of((s.essence, inputs[s.reads]), is_strict=True) for s in statistics]
