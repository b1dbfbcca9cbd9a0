"""Claims, which let one job at a time write a folder or a file: a local lock, or a remote lease."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from typing import Protocol
from uuid import uuid4

from streamscale.base.storage import UNFINISHED, Location, make_folder
from streamscale.errors import WriteError

LOCK = f".lock{UNFINISHED}"
RENEWAL_SECONDS = 2.0
LEASE_SECONDS = 15.0
_DYING_SECONDS = 0.5  # A killed process keeps its locks until the system has cleared it away.
_LONGEST_NAME = 200  # In bytes. With our additions, it must still be a legal name.


class Claim(Protocol):
    def confirm(self) -> None:
        """Raise if the claim has passed to another job. Call it before each lasting change."""


@contextmanager
def claiming(place: Location) -> Iterator[Claim]:
    """Hold the claim on a place, or refuse if a live job has it."""
    place = place.real
    with ExitStack() as stack:
        with place.reporting(WriteError, "write to"):
            if place.remote is None:
                make_folder(place.parent.path)
            lock = beside(place, LOCK) if has_siblings(place) else place / LOCK
            claim: _Lock | _Lease
            try:
                claim = _Lock(place, lock) if place.remote is None else _Lease(place, lock)
            except PermissionError:
                if not place.is_object_store:
                    raise
                claim = _Lease(place, place / LOCK)  # Our rights may end at the prefix.
            stack.callback(claim.release)
        yield claim


def has_siblings(place: Location) -> bool:
    """Return whether working files can go next to this place, where its readers do not look."""
    if place.remote is not None:
        return "/" in place.path.strip("/")
    is_cut_off = os.path.ismount(place.path) or not os.access(place.parent.path, os.W_OK)
    return not (is_cut_off and os.path.isdir(place.path))


def beside(place: Location, ending: str) -> Location:
    name = os.fsencode(place.name)
    short = place.name if len(name) <= _LONGEST_NAME else sha256(name).hexdigest()
    return place.parent / f".{short}{ending}"


def staging_for(place: Location) -> Location:
    """Return the staging folder. It is beside the output if it can be, and else inside it."""
    return beside(place, UNFINISHED) if has_siblings(place) else place / f".new{UNFINISHED}"


def set_aside_for(place: Location) -> Location:
    """Return where an old output waits while a new one takes its name."""
    return beside(place, f".old{UNFINISHED}")


def displaced(place: Location) -> WriteError:
    return WriteError(
        f"Another job has taken over {place}, or removed this one's working files, so this one "
        "has stopped. Run it again when the other has ended."
    )


def _busy(place: Location) -> WriteError:
    return WriteError(
        f"Another job is writing {place}. Nothing was changed. Run this one again when that has "
        "ended."
    )


class _Lock:
    """The system's lock on an empty file, which it frees when the process ends."""

    def __init__(self, place: Location, file: Location) -> None:
        from filelock import FileLock, Timeout

        self.place, self.path = place, file.path
        # It is open to all, so that one user can take over from another's killed job.
        self.lock = FileLock(self.path, _DYING_SECONDS, mode=0o666, thread_local=False)
        try:
            self.lock.acquire()
        except Timeout:
            raise _busy(place) from None
        self.identity = os.stat(self.path)

    def confirm(self) -> None:
        with suppress(FileNotFoundError):
            if os.path.samestat(os.stat(self.path), self.identity):
                return
        raise displaced(self.place)

    def release(self) -> None:
        # It is removed while held, since filelock starts again if its locked file has no name.
        with suppress(OSError, WriteError):
            self.confirm()
            os.unlink(self.path)
        self.lock.release()


class _Lease:
    """A small file that its holder keeps rewriting. One that stands still is a dead job's.

    No clocks are compared: the newcomer watches the file for as long as a lease lasts.
    """

    def __init__(self, place: Location, file: Location) -> None:
        self.place, self.file, self.holder = place, file, uuid4().hex.encode()
        self.is_conditional = hasattr(file.fs, "call_s3")
        self.renewing, self.ended = threading.Lock(), threading.Event()
        self._acquire()
        self.keeper = threading.Thread(target=self._keep, name="streamscale-lease", daemon=True)
        self.keeper.start()

    def confirm(self) -> None:
        with self.renewing, self.place.reporting(WriteError, "write to"):
            is_due = time.monotonic() - self.renewed >= RENEWAL_SECONDS
            if self.is_conditional and not is_due:  # Nobody can have watched it run out.
                return
            content, tag = self._read()
            if not content.startswith(self.holder) or (is_due and not self._put(tag)):
                raise displaced(self.place)

    def release(self) -> None:
        self.ended.set()
        self.keeper.join()
        with suppress(Exception):  # A lease that stays behind runs out.
            self.confirm()
            self.file.fs.rm_file(self.file.path)

    def _acquire(self) -> None:
        first, tag = self._read()
        content, deadline = first, time.monotonic() + LEASE_SECONDS
        while content and content == first and time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 4)
            content, tag = self._read()
        if content not in (b"", first) or not self._put(tag):
            raise _busy(self.place)

    def _keep(self) -> None:
        while not self.ended.wait(RENEWAL_SECONDS):
            with suppress(WriteError):  # The job's own check will meet any lasting fault.
                self.confirm()

    def _read(self) -> tuple[bytes, str | None]:
        """Return the content and, on S3, its ETag."""
        self.file.fs.invalidate_cache(self.file.path)
        try:
            # The ETag comes first, so that it is never newer than the content that is judged.
            tag = self.file.fs.info(self.file.path)["ETag"] if self.is_conditional else None
            return self.file.fs.cat_file(self.file.path), tag
        except FileNotFoundError:
            return b"", None

    def _put(self, tag: str | None) -> bool:
        """Replace the version `tag`, or create the file, and return whether we hold the lease."""
        content, started = self.holder + uuid4().hex.encode(), time.monotonic()
        try:
            if self.is_conditional:
                condition = {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}
                self.file.fs.pipe_file(self.file.path, content, **condition)
            else:
                with self.file.create() as file:
                    file.write(content)
        except OSError as error:
            code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
            if code == "NotImplemented" and self.is_conditional:  # Some stores that mimic S3.
                self.is_conditional = False
                return self._put(None)
            if code not in ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"):
                raise
        # A put that was sent twice fails its own condition, so the content has the last word.
        if is_ours := self._read()[0] == content:
            self.renewed = started
        return is_ours
