"""Arrays of any shape as sources and destinations. A table's fit imports none of this."""

from typing import Any

from streamscale.base.storage import StorageOptions


def dataset_of(data: Any, storage_options: StorageOptions = None) -> Any:
    """Return any array source as a lazy, decoded `xarray.Dataset`."""
    from streamscale.io.arrays.dataset import dataset_of

    return dataset_of(data, storage_options)
