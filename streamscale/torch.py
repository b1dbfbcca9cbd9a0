"""A PyTorch data set that reads a lake through a scaler."""

import os
from collections.abc import Iterator
from functools import partial
from inspect import signature
from typing import Any, Literal

import numpy as np

from streamscale.core.errors import SourceError, UsageError
from streamscale.core.extras import needing_extra
from streamscale.feeding.feed import index_and_count
from streamscale.feeding.relay import Relay
from streamscale.scaler import Scaler
from streamscale.steps import options

with needing_extra("torch", "streamscale.torch"):
    import torch
    from torch import distributed
    from torch.utils.data import IterableDataset, get_worker_info

__all__ = ["Dataset"]

_IMPORTING_PROCESS = os.getpid()


class Dataset(IterableDataset):  # type: ignore[misc]
    """The items of `scaler.batches`, as tensors. Give it to a `DataLoader` with `batch_size=None`.

    Each of the loader's workers, on each distributed rank, takes a share of the rows. `shard`
    stands in for the rank and the number of ranks. Other arguments go to `batches`.
    """

    def __init__(
        self,
        scaler: Scaler,
        source: Any,
        batch_size: int,
        *,
        format: Literal["numpy", "dict", "sparse"] = "numpy",
        seed: int = 0,
        shard: tuple[int, int] | None = None,
        **arguments: Any,
    ) -> None:
        options.one_of("format", format, "numpy", "dict", "sparse")
        if "epoch" in arguments:
            raise UsageError("A Dataset takes its epoch from set_epoch.")
        signature(scaler.batches).bind_partial(**arguments)  # A slip would else show in a worker.
        self._batches = partial(
            scaler.batches, source, batch_size, format=format, seed=seed, **arguments
        )
        self._shard = None if shard is None else index_and_count(shard)
        self._relay = Relay(self._batches)
        self._had_rows: set[tuple[int, int]] = set()  # By share, since a worker's may be empty.
        # Shared, since persistent workers keep their first copy of the data set.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Call it before each epoch, on every rank, for another order of the rows."""
        self._epoch.fill_(options.whole("epoch", epoch, 0))

    def __iter__(self) -> Iterator[Any]:
        index, count = self._share()
        if worker := get_worker_info():
            index, count = index * worker.num_workers + worker.id, count * worker.num_workers
        batches = self._batches if os.getpid() == _IMPORTING_PROCESS else self._relay
        shard = None if (index, count) == (0, 1) else (index, count)
        has_rows = False
        for item in batches(epoch=int(self._epoch), shard=shard):
            has_rows = True
            self._had_rows.add((index, count))
            yield _tensors(item, "A column")
        if not has_rows and (index, count) in self._had_rows:
            raise SourceError(
                "The source gave rows in an earlier epoch, but none in this one. A stream can be "
                "read only once, so write it to a file first."
            )

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is spawned belongs to no process group, so it is told its rank."""
        return vars(self) | {"_shard": self._share()}

    def _share(self) -> tuple[int, int]:
        if self._shard is None and distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        return self._shard or (0, 1)


def _tensors(item: Any, name: str) -> Any:
    if isinstance(item, tuple):
        return _tensors(item[0], name), _tensors(item[1], "The label")
    if isinstance(item, dict):
        return {key: _tensors(values, f"Column {key!r}") for key, values in item.items()}
    if not isinstance(item, np.ndarray):
        entries = item.tocoo()
        places = np.stack([entries.row, entries.col])
        return torch.sparse_coo_tensor(places, entries.data, item.shape, check_invariants=False)
    if item.dtype.kind not in "biuf":
        raise UsageError(f"{name} does not hold numbers, so it cannot be a tensor. Encode it.")
    return torch.from_numpy(np.require(item, requirements="W"))
