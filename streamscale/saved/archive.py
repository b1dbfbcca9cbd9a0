"""The zip that holds a manifest and its tables."""

import io
import zipfile
from collections.abc import Mapping

MANIFEST = "manifest.json"
LARGEST_MANIFEST = 128 * 2**20


def packed(manifest: bytes, members: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        # ZipInfo's fixed date makes equal contents equal files.
        archive.writestr(zipfile.ZipInfo(MANIFEST), manifest, zipfile.ZIP_DEFLATED)
        for name, table in members.items():
            archive.writestr(zipfile.ZipInfo(name), table)
    return buffer.getvalue()


def member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Only the manifest is compressed, and it is bounded, so no member can be a zip bomb."""
    info = archive.getinfo(name)
    allowed = zipfile.ZIP_DEFLATED if info.file_size <= LARGEST_MANIFEST else None
    if info.compress_type not in (zipfile.ZIP_STORED, allowed):
        raise ValueError(f"{name} is too large, or compressed in an unknown way")
    with archive.open(info) as opened:
        return opened.read(info.file_size)
