"""Work that only waits for a disk, which a task can leave behind so that its core goes on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

Errand: TypeAlias = Callable[[], None]

_TAKER: ContextVar[Callable[[Errand], object] | None] = ContextVar("taker", default=None)


def hand_over(errand: Errand) -> None:
    """The task counts as finished only once the errand is. With no taker, it is run here."""
    if (taker := _TAKER.get()) is None:
        errand()
    else:
        taker(errand)


@contextmanager
def errands_taken_by(taker: Callable[[Errand], object]) -> Iterator[None]:
    token = _TAKER.set(taker)
    try:
        yield
    finally:
        _TAKER.reset(token)
