"""Iceberg tables: PyIceberg lists a snapshot's files, and our own readers decode them.

Importing this package needs the extra `iceberg`. Workers never import it.
"""

from streamscale.sources.iceberg.snapshot import IcebergSnapshot

__all__ = ["IcebergSnapshot"]
