"""The buffers of the task at hand: the usual ones, or lean ones under a tight memory budget."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from streamscale.core.budget import BUDGET, Budget

_ARE_LEAN = ContextVar("are_lean", default=False)


def buffers() -> Budget:
    """Lean ones stream row groups, and send wide ones by way of the disk. That takes longer."""
    if not _ARE_LEAN.get():
        return BUDGET
    return replace(
        BUDGET,
        whole_span_cells=BUDGET.whole_span_cells // 8,
        whole_group_cells=BUDGET.whole_group_cells // 8,
        whole_code_rows=BUDGET.whole_code_rows // 8,
        remote_buffer_bytes=BUDGET.remote_buffer_bytes // 8,
        open_columns=BUDGET.open_columns // 4,
    )


@contextmanager
def lean_buffers(are_lean: bool = True) -> Iterator[None]:
    token = _ARE_LEAN.set(are_lean)
    try:
        yield
    finally:
        _ARE_LEAN.reset(token)
