"""Files on a disk or in a remote store, named by `Location`, whose messages hold no secrets."""

import ctypes
import errno
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any, Self, TypeAlias
from uuid import uuid4

from streamscale.base.s3 import options as s3_options
from streamscale.errors import StreamscaleError, UsageError, first_line, needing_extra, shown

# Syncing fails so on Windows, on some network filesystems, and in folders that we may not read.
_CANNOT_SYNC = {errno.EINVAL, errno.ENOTSUP, errno.EBADF, errno.EACCES, errno.EPERM, errno.EROFS}
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2

PathLike: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, Any] | None

UNFINISHED = ".streamscale-tmp"
_SECRET_NAME = re.compile("(?i)key|secret|token|pass|cred|auth|connection")
_URL_SECRETS = re.compile(
    r"(?<=://)[^/\s]*:[^/\s]*@|(?<=:///)[^/\s]*:[^/\s]*@|(?<=https://)[^/\s]*@|\?[^\s/=]*=\S*"
)
_NEXT_CAUSE = re.compile(r"\s*\n\s*(?:\x1b\[\d+m)?↳(?:\x1b\[\d+m)?\s*")


def sync(paths: Iterable[str | Path]) -> None:
    """Wait until these files, or the names in these folders, would survive a power cut."""
    for path in paths:
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno not in _CANNOT_SYNC:
                raise


def make_folder(path: str | Path) -> None:
    """Make a folder and its parents, and sync them all."""
    absent = [folder for folder in (Path(path), *Path(path).parents) if not folder.exists()]
    os.makedirs(path, exist_ok=True)
    sync(folder.parent for folder in absent)


def exchange(one: str, other: str) -> bool:
    """Swap two folders atomically. Return False, with nothing changed, where the system cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    names = _AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other)
    return rename is not None and rename(*names, _RENAME_EXCHANGE) == 0


@dataclass(frozen=True)
class Location:
    """A path on this machine, or on the fsspec filesystem `remote`."""

    path: str
    remote: Any = field(default=None, repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def of(cls, where: PathLike, options: StorageOptions = None) -> Self:
        text = os.fspath(where) if isinstance(where, str | os.PathLike) else ""
        if not text or "\0" in text:
            raise UsageError(f"Expected a path or a URL, not {shown(where)}.")
        if "://" not in text or text.startswith("file://"):
            path = os.path.expanduser(text.removeprefix("file://"))
            return cls(Path(os.path.abspath(path)).as_posix())
        import fsspec

        secrets = tuple(secrets_in(options))
        with cls(text, secrets=secrets).reporting(UsageError, "open"):
            is_s3 = text.startswith(s3_options.SCHEMES)
            remote, path = (_open_s3 if is_s3 else fsspec.core.url_to_fs)(text, **(options or {}))
            # Another process may have written since any listing that fsspec remembers.
            remote.invalidate_cache()
        return cls(path.rstrip("/"), remote, secrets)

    @property
    def fs(self) -> Any:
        if self.remote is not None:
            return self.remote
        from fsspec.implementations.local import LocalFileSystem

        return LocalFileSystem()

    @property
    def is_object_store(self) -> bool:
        """Whether it lies in a store that has no folders and no rename, as S3 has none."""
        return hasattr(self.remote, "split_path")

    @property
    def publishes_by_renaming(self) -> bool:
        """Whether it has a rename but no transactions, as local disks and Arrow's HDFS have."""
        if self.remote is None:
            return True
        from pyarrow.fs import FileSystem

        inner = self.remote
        while hasattr(inner, "fs"):  # fsspec wraps Arrow's filesystems, and its own.
            inner = inner.fs
        return isinstance(inner, FileSystem)

    @property
    def real(self) -> Self:
        """The same location with every link followed."""
        return (
            self.at(os.path.realpath(self.path).replace(os.sep, "/"))
            if self.remote is None
            else self
        )

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return self.at(self.path.rpartition("/")[0] or "/")

    @property
    def url(self) -> str:
        return self.path if self.remote is None else str(self.remote.unstrip_protocol(self.path))

    def at(self, path: str) -> Self:
        return type(self)(path, self.remote, self.secrets)

    def __truediv__(self, relative: str) -> Self:
        return self.at(f"{self.path.rstrip('/')}/{relative}")

    def __str__(self) -> str:
        return self.path if self.remote is None else _URL_SECRETS.sub("", self.url)

    def holds(self, other: "Location") -> bool:
        """Return whether `other` is this place or lies below it, by any route of links."""
        return other._resolved().startswith(self._resolved())

    def _resolved(self) -> str:
        return f"{self.real.url.rstrip('/')}/"

    def matches_below(self, folder: "Location") -> bool:
        """Return whether this path, read as a glob, could take in files below `folder`."""
        patterns, names = self.url.split("/"), folder.url.split("/")
        for pattern, name in zip(patterns, names, strict=False):
            if pattern == "**":
                return True
            if pattern != name and not fnmatchcase(name, pattern):
                return False
        return True

    def head(self, size: int) -> bytes:
        if self.publishes_by_renaming:  # Arrow's `cat_file` fails on a range that starts at 0.
            with self.open() as file:
                return file.read(size)
        # An object store refuses any range of an empty file.
        return self.fs.cat_file(self.path, start=0, end=size) if self.fs.size(self.path) else b""

    def open(self, **remote_options: Any) -> IO[bytes]:
        if self.remote is None:
            return open(self.path, "rb")
        opened: IO[bytes] = self.remote.open(self.path, "rb", **remote_options)
        return opened

    def make_parent(self) -> None:
        if self.remote is None:
            os.makedirs(self.parent.path, exist_ok=True)
        elif "/" in self.parent.path and not self.is_object_store:
            with suppress(OSError, NotImplementedError):
                self.remote.makedirs(self.parent.path, exist_ok=True)

    @contextmanager
    def create(
        self,
        open_local: Callable[[str], IO[bytes]] = lambda path: open(path, "wb"),  # noqa: SIM115
        *,
        last_check: Callable[[], None] = lambda: None,
        syncs: bool = True,
    ) -> Iterator[IO[bytes]]:
        """Open a file that appears only once it is whole and synced, and `last_check` passes."""
        final = self.real
        final.make_parent()
        if not self.publishes_by_renaming:
            with self._uploading(last_check) as upload:
                yield upload
            return
        hidden, is_local = (final.parent / f".{uuid4().hex}{UNFINISHED}").path, self.remote is None
        try:
            with open_local(hidden) if is_local else self.remote.open(hidden, "wb") as file:
                yield file
                if is_local and syncs:
                    file.flush()
                    os.fsync(file.fileno())
            last_check()
            (os.replace if is_local else self.remote.mv)(hidden, final.path)
        except BaseException:
            with suppress(Exception):
                self.fs.rm_file(hidden)
            raise

    @contextmanager
    def _uploading(self, last_check: Callable[[], None]) -> Iterator[IO[bytes]]:
        upload = self.remote.open(self.path, "wb", autocommit=False)
        try:
            yield upload
            if not hasattr(upload, "commit"):  # With no transactions, closing is all there is.
                last_check()
                upload.close()
                return
            if hasattr(upload, "blocksize"):  # In-memory files are emptied by closing.
                upload.close()
            last_check()
            upload.commit()
        except BaseException:
            with suppress(Exception):
                upload.discard()
            raise

    @contextmanager
    def reporting(
        self, kind: type[StreamscaleError], verb: str, remedy: str = ""
    ) -> Iterator[None]:
        """Turn whatever a filesystem or a decoder raises into one message about this place."""
        try:
            yield
        except (StreamscaleError, MemoryError):
            raise
        except Exception as error:
            is_system = isinstance(error, OSError) and error.errno and self.remote is None
            reason = os.strerror(error.errno) if is_system else str(error)  # type: ignore[attr-defined]
            message = _without_secrets(f"Cannot {verb} {self}: {reason}", self.secrets)
            # A remote error's own text and traceback may hold credentials.
            cause = error if self.remote is None and not self.secrets else None
            raise kind(f"{message.rstrip('.')}. {'' if is_system else remedy}".rstrip()) from cause


@contextmanager
def reporting(
    subject: str, options: StorageOptions, kind: type[StreamscaleError], verb: str
) -> Iterator[None]:
    """Do as `Location.reporting`, for something that has a name in place of a path."""
    try:
        yield
    except (StreamscaleError, MemoryError):
        raise
    except Exception as error:
        message = _without_secrets(f"Cannot {verb} {subject}: {error}", secrets_in(options))
        raise kind(f"{message.rstrip('.')}.") from None


def _open_s3(url: str, /, **options: Any) -> tuple[Any, str]:
    import fsspec

    with needing_extra("s3", "Reaching S3"):
        from streamscale.base.s3.roles import with_role

    named = s3_options.for_s3fs(options)
    role, session = named.pop("role_arn", None), named.pop("role_session_name", None)
    remote, path = fsspec.core.url_to_fs(url, **named)
    return with_role(remote, role, session) if role else remote, path


def secrets_in(options: StorageOptions) -> Iterator[str]:
    for name, value in (options or {}).items():
        if isinstance(value, Mapping):
            yield from secrets_in(value)
        elif value and isinstance(value, str) and _SECRET_NAME.search(name):
            yield value


def files_in(folder: Location) -> dict[str, int]:
    folder.fs.invalidate_cache()
    found = folder.fs.find(folder.path, detail=True)
    start = len(folder.path.rstrip("/")) + 1
    return {
        path[start:]: info["size"]
        for path, info in found.items()
        if path[start:] and not path.endswith("/")
    }


def remove(folder: Location, names: Sequence[str]) -> None:
    for name in names:  # fsspec's bulk `rm` would read brackets in names as patterns.
        with suppress(FileNotFoundError):
            folder.fs.rm_file((folder / name).path)


def remove_tree(folder: Location) -> None:
    remove(folder, list(files_in(folder)))
    prune(folder, keep_top=False)


def prune(folder: Location, *, keep_top: bool) -> None:
    """Remove empty folders."""
    for path, _, _ in () if folder.is_object_store else folder.fs.walk(folder.path, topdown=False):
        with suppress(OSError):
            # Arrow's `rmdir` would take the contents too.
            if (path != folder.path or not keep_top) and not folder.fs.ls(path):
                folder.fs.rmdir(path)


def sync_folder(folder: Location, files: Sequence[str] = ()) -> None:
    """Sync the names at every depth, and the content of `files`. Remote stores need no sync."""
    if folder.remote is None:
        sync((folder / name).path for name in files)
        sync(path for path, _, _ in os.walk(folder.path))


def swap_in(new: Location, place: Location, aside: Location) -> None:
    """Put one local folder in the place of another, which ends up at `new` or at `aside`."""
    shutil.copymode(place.path, new.path)
    if not exchange(new.path, place.path):
        remove_tree(aside)
        os.rename(place.path, aside.path)
        os.rename(new.path, place.path)
    sync([place.parent.path])


def bring(file: Location, place: Location) -> None:
    """Move a file or, on a filesystem that cannot, copy it."""
    place.make_parent()
    if place.remote is None:
        os.replace(file.path, place.path)
    elif place.publishes_by_renaming:
        place.fs.mv(file.path, place.path)
    else:
        place.fs.cp_file(file.path, place.path)


def holds_files(folder: Location) -> bool:
    return any(UNFINISHED not in name for name in files_in(folder))


def _without_secrets(message: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        message = message.replace(secret, "***")
    message = _URL_SECRETS.sub("", message) if "://" in message else message
    # deltalake gives each cause a line. The server's own XML is left out, as it may quote a token.
    message = _NEXT_CAUSE.sub(": ", message).partition("<?xml")[0].rstrip(": \n")
    return first_line(Exception(message), 1000)
