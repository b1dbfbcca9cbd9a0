"""Optional dependencies, and the command that installs a missing one."""

from collections.abc import Iterator
from contextlib import contextmanager

from streamscale.core.errors import StreamscaleError


class MissingExtraError(StreamscaleError, ImportError):
    """A feature whose optional dependency is not installed."""


@contextmanager
def needing_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import into the command that mends it."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs the {extra!r} extra: pip install 'streamscale[{extra}]' "
            f"or, in a checkout, pip install '.[{extra}]'."
        ) from error
