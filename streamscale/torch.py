"""A PyTorch data set that reads a lake through a scaler."""

import os
from collections.abc import Iterator
from functools import partial
from inspect import signature
from typing import Any, Literal
from weakref import WeakValueDictionary

import numpy as np

from streamscale.base import options
from streamscale.errors import SourceError, UsageError, needing_extra
from streamscale.feed import index_and_count
from streamscale.feed.workers import Relay
from streamscale.scaler import Scaler

with needing_extra("torch", "streamscale.torch"):
    import torch
    from torch import distributed
    from torch.utils.data import IterableDataset, get_worker_info

__all__ = ["Dataset"]

_IMPORTING_PROCESS = os.getpid()
_DATASETS: WeakValueDictionary[int, "Dataset"] = WeakValueDictionary()


class Dataset(IterableDataset):  # type: ignore[misc]
    """A PyTorch data set that yields the items of `scaler.batches` as tensors.

    Give it to a `DataLoader` with `batch_size=None`, since its items are batches already. Each of
    the loader's workers, on each distributed rank, takes its own share of the rows.

    Args:
        scaler: A fitted scaler.
        source: Any source that `batches` takes. With workers, a path is best.
        batch_size: The number of rows in a batch. The last may have fewer.
        format: "numpy" gives a matrix, "dict" a tensor for each column, and "sparse" a COO matrix.
        seed: The seed of the shuffle. It must be the same on every rank.
        shard: `(index, count)`, to use in place of the rank and the number of ranks.
        **arguments: Other arguments of `batches`, such as `shuffle`, `label` and `drop_last`. The
            epoch comes from `set_epoch`.

    >>> import polars as pl, streamscale as ss
    >>> from torch.utils.data import DataLoader
    >>> rows = pl.DataFrame({"x": [10, 15, 30], "y": [0, 1, 1]})
    >>> dataset = Dataset(ss.fit(rows, ss.MinMax("x")), rows, 2, label="y")
    >>> for features, labels in DataLoader(dataset, batch_size=None):
    ...     print(features.tolist(), labels.tolist())
    [[0.0], [0.25]] [0, 1]
    [[1.0]] [1]
    """

    _epoch_owner: int | None = None  # The process that may write to `_epoch`.
    _sender_rank: tuple[int, int] | None = None  # The rank of the process that pickled it.
    _receiver: int | None = None  # The process that unpickled it.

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
        signature(scaler.batches).bind_partial(**arguments)  # Or a typo would show in a worker.
        self._batches = partial(
            scaler.batches, source, batch_size, format=format, seed=seed, **arguments
        )
        self._shard = None if shard is None else index_and_count(shard)
        self._relay = Relay(self._batches)
        self._had_rows: set[tuple[int, int]] = set()  # By share, since a worker's may be empty.
        self._epoch = torch.zeros((), dtype=torch.int64)
        _DATASETS[id(self)] = self

    def set_epoch(self, epoch: int) -> None:
        """Set the number of the next epoch. Call it on every rank, for another order of the rows.

        Args:
            epoch: A whole number, from 0.
        """
        self._own_epoch()
        self._epoch.fill_(options.whole("epoch", epoch, 0))

    def __iter__(self) -> Iterator[Any]:
        self._own_epoch()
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
        """Add the rank to the state, since a spawned worker belongs to no process group."""
        self._own_epoch()
        return vars(self) | {"_sender_rank": _rank(), "_epoch_owner": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _receiver=os.getpid())
        _DATASETS[id(self)] = self

    def _share(self) -> tuple[int, int]:
        is_spawned_worker = get_worker_info() is not None and self._receiver == os.getpid()
        return self._shard or _rank() or (is_spawned_worker and self._sender_rank) or (0, 1)

    def _own_epoch(self) -> None:
        """Put the epoch in memory that is shared with this copy's workers, and no other copy.

        Persistent workers keep their first copy of the data set, so they must share it. Ranks must
        not, or one that ran ahead would change another's epoch.
        """
        if self._epoch_owner != os.getpid() and get_worker_info() is None:
            self._epoch, self._epoch_owner = self._epoch.clone().share_memory_(), os.getpid()


def _rank() -> tuple[int, int] | None:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _before_fork() -> None:
    for dataset in list(_DATASETS.values()):
        dataset._own_epoch()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)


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
