"""Names for Delta and Iceberg tables, to be read or written. Making one touches nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from streamscale.base.storage import Location, PathLike, StorageOptions, reporting
from streamscale.errors import SourceError, StreamscaleError, UsageError, needing_extra, shown

if TYPE_CHECKING:
    from deltalake import DeltaTable
    from pyiceberg.catalog import Catalog
    from pyiceberg.table import Table

_S3_OPTIONS = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "aws_endpoint_url",
    "region_name": "aws_region",
    "anon": "aws_skip_signature",
}


@dataclass(frozen=True)
class DeltaHandle:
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
        """As the catalog has it now, with all its snapshots."""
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
    """A Delta table, as a source or a destination. By default its newest version is read."""
    return DeltaHandle(path, _whole("version", version))


def iceberg(
    name: str | tuple[str, ...], catalog: Any = None, snapshot: int | None = None
) -> IcebergHandle:
    """An Iceberg table such as `"sales.orders"`, as a source or a destination.

    `catalog` is a PyIceberg catalog, or its name in PyIceberg's configuration; without one,
    PyIceberg's default is used. `snapshot` is an id, and by default the current one is read.
    """
    parts = name if isinstance(name, tuple) else (name,)
    if not (parts and all(isinstance(part, str) and part for part in parts)):
        raise UsageError(f"An Iceberg table has a name such as 'sales.orders', not {shown(name)}.")
    if not (isinstance(catalog, str | None) or hasattr(catalog, "load_table")):
        raise UsageError(f"catalog takes a PyIceberg catalog or its name, not {shown(catalog)}.")
    return IcebergHandle(".".join(parts), catalog, _whole("snapshot", snapshot))


def deltalake_options(root: Location, options: StorageOptions) -> dict[str, str] | None:
    """The log is reached by deltalake and the files by fsspec, which name their options apart."""
    if root.remote is None:
        return None
    given = {**(options or {}), **(options or {}).get("client_kwargs", {})}
    named = {
        _S3_OPTIONS.get(name, name): str(value)
        for name, value in given.items()
        if isinstance(value, str | bool)
    }
    if root.url.startswith(("s3://", "s3a://")):
        # s3fs also finds an endpoint in the environment and in configuration files.
        endpoint = root.fs.s3.meta.endpoint_url
        if not (urlsplit(endpoint).hostname or "").endswith(
            (".amazonaws.com", ".amazonaws.com.cn")
        ):
            named["aws_endpoint_url"] = endpoint
    if named.get("aws_endpoint_url", "").startswith("http://"):
        named["aws_allow_http"] = "true"
    return named


def _whole(name: str, number: object) -> int | None:
    if number is None:
        return None
    if isinstance(number, bool) or not isinstance(number, Integral) or int(number) < 0:
        raise UsageError(f"{name} takes a whole number from 0 up, not {shown(number)}.")
    return int(number)
