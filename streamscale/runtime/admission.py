"""Keeps a process within a memory budget, by holding tasks back until there is room for them.

This decides only when a task runs. What it reads, and what it is merged with, never change.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from threading import Condition, Lock
from typing import Any, NamedTuple, Self

from streamscale.errors import UsageError
from streamscale.runtime import memory
from streamscale.runtime.memory import spelled
from streamscale.runtime.tuning import lean_buffers

_DEFAULT_SHARE = 0.75  # Of the memory that is allowed and not yet taken.
_LEAST_ROOM = 300_000_000  # A process that seems to have no room at all may have swap.
_SETTLING_SECONDS = 2.0  # For Polars' allocator to return what has been freed.
# Under a given budget the first task is watched alone, for up to so much of the processor's time.
_TRIAL_SECONDS = 2.0
_POLL_SECONDS = 0.01
_NEGLIGIBLE = 0.02  # Results under this share of the free memory never cause a refusal.


class ResultSize(NamedTuple):
    """The bytes that some results hold, and the further bytes needed to merge or finish them."""

    held: int = 0
    to_merge: int = 0
    to_finish: int = 0
    blame: Callable[[], str] = str  # Gives a sentence on what is large, and what shrinks it.


def _nothing(results: Sequence[Any]) -> ResultSize:
    return ResultSize()


class MemoryEstimate(NamedTuple):
    """The bytes that a job's largest task takes, and a function that measures its results.

    `foreseen` is the part of the final result whose size is certain before any data is read.
    """

    task: int = 0
    weigh: Callable[[Sequence[Any]], ResultSize] = _nothing
    foreseen: ResultSize = ResultSize()
    saving: int = 0  # The bytes that lean buffers would save a task.

    @classmethod
    def of(cls, task: Callable[[], int]) -> Self:
        usual = task()
        with lean_buffers():
            return cls(usual, saving=max(usual - task(), 0))

    def must_be_lean(self, room: int) -> bool:
        return self.saving > 0 and self.task > room


@dataclass(frozen=True)
class MemoryLimit:
    """The memory that a process may use. Tasks wait at `limit`, and a job fails past `ceiling`.

    The two are equal if the user gave a budget.
    """

    limit: int
    ceiling: int
    held: int  # The resident memory before the job.
    is_given: bool

    @classmethod
    def of(cls, given: int | None, allowed: Callable[[], int]) -> Self:
        held = memory.resident()
        if given is None:
            free = max(allowed() - (held - memory.mapped()), _LEAST_ROOM)
            return cls(held + int(_DEFAULT_SHARE * free), held + free, held, is_given=False)
        if held > given / 2:
            memory.give_back()
        return cls(given, given, memory.resident(), is_given=True)

    @property
    def room(self) -> int:
        return self.limit - self.held

    def check(self, estimate: MemoryEstimate) -> None:
        """Refuse a job that cannot fit, before it starts. With no budget, one task may try."""
        size = estimate.foreseen
        if self.is_large(size) and not self.can_have(need := size.held + size.to_finish):
            raise self.too_large(size, memory.resident() + need)
        if self.is_given and not self.can_have(task := estimate.task - estimate.saving):
            held = memory.resident()
            enough = 1.005 * (held + task)  # It must still suffice when rounded to three digits.
            raise UsageError(
                f"The memory budget of {spelled(self.limit)} is too small to start. It covers the "
                f"whole process, which already holds {spelled(held)}, and one task takes about "
                f"{spelled(task)} more. Give memory at least {spelled(enough)}."
            )

    def can_have(self, more: int) -> bool:
        """Return whether `more` bytes fit, after a moment for freed memory to be returned."""
        deadline = time.monotonic() + _SETTLING_SECONDS
        while memory.resident() + more > self.ceiling:
            if more > self.ceiling or time.monotonic() > deadline:
                return False
            memory.give_back()
            time.sleep(0.05)
        return True

    def is_large(self, size: ResultSize) -> bool:
        return size.held > _NEGLIGIBLE * max(self.room, _LEAST_ROOM)

    def too_large(self, size: ResultSize, need: int) -> UsageError:
        bound = f"the {spelled(self.ceiling)} that the machine, container or worker allows"
        bound = f"the memory budget of {spelled(self.limit)}" if self.is_given else bound
        return UsageError(
            f"The statistics do not fit in {bound}: the process would need {spelled(need)} or "
            f"more. {size.blame()} Otherwise, give the job more memory."
        )


class AdmissionControl:
    """Admits tasks while there is room for them, and one at a time when there is none."""

    def __init__(self, limits: MemoryLimit) -> None:
        self.limits = limits
        self._heaviest = ResultSize()
        self._refusal: str | None = None
        self._queue, self._turn, self._change = Lock(), Lock(), Condition()
        self._running = self._promised = self._seen = 0
        self._idle = limits.held  # What the process held when no task last ran.
        self._is_untried = limits.is_given

    @property
    def room(self) -> int:
        return self.limits.limit - self._idle

    def note(self, size: ResultSize) -> None:
        """Record a partial result, and refuse the job if the final one could not be finished."""
        if size.held > self._heaviest.held:
            self._heaviest = size
        need = self.limits.held + size.held + size.to_finish
        if self.limits.is_large(size) and need > self.limits.ceiling:
            raise self.limits.too_large(size, need)

    @contextmanager
    def admitting(self, expected: int, *, is_task: bool) -> Iterator[None]:
        """Wait until there is room for `expected` bytes, and hold that room during the block."""
        with self._queue, self._change:  # In turn, or small tasks could starve a large one.
            if self._is_untried and self._running:
                self._is_untried = False
                self._watch(_TRIAL_SECONDS)
            while not self._may_enter(need := max(expected, self._seen * is_task)):
                self._watch(float("inf"))
            self.note(self._heaviest)  # No task starts once another has found the job hopeless.
            self.require(ResultSize() if self._running else self._heaviest, expected)
            self._running, self._promised = self._running + 1, self._promised + need
        try:
            yield
        finally:
            with self._change:
                self._running, self._promised = self._running - 1, self._promised - need
                self._change.notify()

    @contextmanager
    def taking(self, size: ResultSize) -> Iterator[None]:
        """Make running tasks take turns at some large work, unless there is room for all."""
        limits, need = self.limits, size.held + size.to_finish
        if not limits.is_large(size):
            yield
            return
        is_tight = memory.resident() + need * self._running > limits.limit
        with self._turn if is_tight else nullcontext():
            self.require(size, need)
            yield

    def require(self, size: ResultSize, need: int) -> None:
        """Refuse the job unless there is room for `need` more bytes. No task starts after that."""
        limits = self.limits
        if self._refusal is None and limits.is_large(size) and not limits.can_have(need):
            self._refusal = str(limits.too_large(size, memory.resident() + need))
        if self._refusal is not None:
            raise UsageError(self._refusal)

    def _watch(self, seconds: float) -> None:
        """Wait for a task to end, and measure meanwhile how much memory each really takes."""
        running, deadline = self._running, time.process_time() + seconds
        self._seen = self._seen * 9 // 10  # The first task also pays for what they all share.
        while self._running == running and time.process_time() < deadline:
            self._seen = max(self._seen, (memory.resident() - self._idle) // running)
            self._change.wait(_POLL_SECONDS)

    def _may_enter(self, need: int) -> bool:
        if self._has_room(need):
            return True
        memory.give_back()
        return self._has_room(need) or not self._running

    def _has_room(self, need: int) -> bool:
        """Return whether `need` bytes fit beside the running tasks, which may still grow."""
        now = memory.resident()
        self._idle = self._idle if self._running else now
        peak = max(self._idle + self._promised, now + self._promised // 2)
        return peak + need <= self.limits.limit


_RUNNING: ContextVar["AdmittedJob | None"] = ContextVar("running", default=None)


def check_growth(results: Sequence[Any]) -> None:
    """Stop the task at hand if the budget has no room to merge the results that it has piled up.

    A task may have any number of batches, as when a file is one row group or is compressed.
    """
    if len(results) > 1 and (job := _RUNNING.get()):
        job.check_growth(results)


@contextmanager
def taking(foresee: Callable[[], ResultSize]) -> Iterator[None]:
    """Reserve room within a task for work whose size depends on its batch, if there is a budget."""
    job = _RUNNING.get()
    with job.control.taking(foresee()) if job and job.control.limits.is_given else nullcontext():
        yield


class AdmittedJob:
    """A job whose tasks pass an `AdmissionControl`. Each process that runs it has its own."""

    def __init__(
        self, job: Any, estimate: MemoryEstimate, given: int | None, allowed: Callable[[], int]
    ) -> None:
        self._job, self._estimate, self._given, self._allowed = job, estimate, given, allowed
        self.name: str = job.name
        self.fan_in: int = job.fan_in
        self._control: AdmissionControl | None = None
        self._making = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._job, self._estimate, self._given, self._allowed)

    @property
    def control(self) -> AdmissionControl:
        with self._making:
            self._control = self._control or AdmissionControl(
                MemoryLimit.of(self._given, self._allowed)
            )
            return self._control

    def threads(self, most: int) -> int:
        """Return how many threads fit. More would wait, while allocators kept memory for each."""
        return max(min(most, self.control.limits.room // max(self._estimate.task, 1)), 1)

    @property
    def must_be_lean(self) -> bool:
        return self._estimate.must_be_lean(self.control.room)

    def run(self, task: Any) -> Any:
        control, estimate, are_lean = self.control, self._estimate, self.must_be_lean
        need = estimate.task - estimate.saving * are_lean
        with control.admitting(need, is_task=True), lean_buffers(are_lean):
            token = _RUNNING.set(self)
            try:
                result = self._job.run(task)
            finally:
                _RUNNING.reset(token)
            control.note(self._weighed([result]))
        return result

    def check_growth(self, results: Sequence[Any]) -> None:
        """Refuse a task's results if they cannot be merged. The last one covers the most rows."""
        self.control.note(self._weighed(results[-1:]))
        size = self._weighed(results)
        self.control.require(size, size.to_merge)

    def merge(self, results: Sequence[Any]) -> Any:
        with self.control.admitting(self._weighed(results).to_merge, is_task=False):
            result = self._job.merge(results)
            self.control.note(self._weighed([result]))
        return result

    def _weighed(self, results: Sequence[Any]) -> ResultSize:
        """Measure some results, unless the job is so far from its limit that it need not."""
        limits = self.control.limits
        is_far = not limits.is_given and memory.resident() < limits.held + limits.room / 8
        return ResultSize() if is_far else self._estimate.weigh(results)
