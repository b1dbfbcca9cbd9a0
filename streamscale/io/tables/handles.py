"""The handles that name a Delta or Iceberg table to read or write. Making one touches nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Any

from streamscale.base.s3.options import SCHEMES, for_deltalake
from streamscale.base.storage import Location, PathLike, StorageOptions, reporting
from streamscale.errors import SourceError, StreamscaleError, UsageError, needing_extra, shown

if TYPE_CHECKING:
    from deltalake import DeltaTable
    from pyiceberg.catalog import Catalog
    from pyiceberg.table import Table


@dataclass(frozen=True)
class DeltaHandle:
    """The result of `delta`."""

    path: PathLike
    version: int | None = None

    def location(self, options: StorageOptions) -> Location:
        return Location.of(self.path, options)

    def exists(self, options: StorageOptions) -> bool:
        root = self.location(options)
        with root.reporting(SourceError, "read"):
            return bool(root.fs.isdir((root / "_delta_log").path))

    def load(self, options: StorageOptions) -> "DeltaTable":
        root = self.location(options)
        with needing_extra("delta", f"{root} is a Delta table, and using one"):
            from deltalake import DeltaTable

        what = "read" if self.version is None else f"read version {self.version} of"
        with root.reporting(SourceError, what):
            return DeltaTable(root.url, self.version, deltalake_options(root, options))


@dataclass(frozen=True)
class IcebergHandle:
    """The result of `iceberg`."""

    name: str
    catalog: "Catalog | str | None" = field(default=None, repr=False)
    snapshot: int | None = None

    def load_catalog(self) -> "Catalog":
        with needing_extra("iceberg", f"Using the Iceberg table {self.name}"):
            from pyiceberg.catalog import Catalog, load_catalog

        if isinstance(self.catalog, Catalog):
            return self.catalog
        with self.reporting(SourceError, f"open the catalog {self.catalog or 'default'!r} of"):
            return load_catalog(self.catalog)

    def load(self) -> "Table":
        """Return the table as the catalog has it now, with all its snapshots."""
        catalog = self.load_catalog()
        with self.reporting(SourceError, "open"):
            return catalog.load_table(self.name)

    @contextmanager
    def reporting(self, kind: type[StreamscaleError], verb: str) -> Iterator[None]:
        """Turn whatever PyIceberg raises into one message, without the catalog's secrets."""
        properties = getattr(self.catalog, "properties", None)
        with reporting(f"the Iceberg table {self.name}", properties, kind, verb):
            yield


def delta(path: PathLike, version: int | None = None) -> DeltaHandle:
    """Name a Delta table, as a source or as the destination of `write`.

    This needs the extra `delta`. A plain path to a table also reads its newest version.

    Args:
        path: The table's folder, as a path or a URL.
        version: The version to read. The default is the newest.

    >>> import tempfile, polars as pl, streamscale as ss
    >>> frame = pl.DataFrame({"x": [10, 20, 30]})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = ss.fit(frame, ss.MinMax("x")).write(frame, ss.delta(folder))
    ...     ss.scan(ss.delta(folder, version=0)).collect()["x"].to_list()
    [0.0, 0.5, 1.0]
    """
    return DeltaHandle(path, _whole("version", version))


def iceberg(
    name: str | tuple[str, ...], catalog: Any = None, snapshot: int | None = None
) -> IcebergHandle:
    """Name an Iceberg table, as a source or as the destination of `write`.

    This needs the extra `iceberg`. The catalog is not reached until the table is used.

    Args:
        name: The table's name, such as `"sales.orders"` or `("sales", "orders")`.
        catalog: A PyIceberg catalog, or its name in PyIceberg's configuration. The default is
            PyIceberg's own default.
        snapshot: The id of the snapshot to read. The default is the current one.

    >>> import streamscale as ss
    >>> orders = ss.iceberg(("sales", "orders"), catalog="warehouse")  # Pass it to `fit`.
    >>> orders.name
    'sales.orders'
    """
    parts = name if isinstance(name, tuple) else (name,)
    if not (parts and all(isinstance(part, str) and part for part in parts)):
        raise UsageError(f"An Iceberg table has a name such as 'sales.orders', not {shown(name)}.")
    if not (isinstance(catalog, str | None) or hasattr(catalog, "load_table")):
        raise UsageError(f"catalog takes a PyIceberg catalog or its name, not {shown(catalog)}.")
    return IcebergHandle(".".join(parts), catalog, _whole("snapshot", snapshot))


def deltalake_options(root: Location, options: StorageOptions) -> dict[str, str] | None:
    """Translate fsspec's options for deltalake, which reads the log and has other names."""
    if root.remote is None:
        return None
    if root.url.startswith(SCHEMES):
        return for_deltalake(root.fs, options or {})
    return {
        name: str(value) for name, value in (options or {}).items() if isinstance(value, str | bool)
    }


def _whole(name: str, number: object) -> int | None:
    if number is None:
        return None
    if isinstance(number, bool) or not isinstance(number, Integral) or int(number) < 0:
        raise UsageError(f"{name} takes a whole number from 0 up, not {shown(number)}.")
    return int(number)
