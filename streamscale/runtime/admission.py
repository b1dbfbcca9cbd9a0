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
_GLANCE_SECONDS = 0.01
_TRIFLE = 0.02  # Results under this share of the room are not to blame for a lack of it.


class ResultSize(NamedTuple):
    """The bytes of some results, and the further bytes that it takes to work on them."""

    size: int = 0
    to_merge: int = 0
    to_finish: int = 0
    blame: Callable[[], str] = str  # What is large, and what shrinks it.


def _nothing(results: Sequence[Any]) -> ResultSize:
    return ResultSize()


class MemoryEstimate(NamedTuple):
    """The bytes that a job's largest task takes, and how to weigh its results.

    `foreseen` is as much of the last result as is certain before any data is read.
    """

    task: int = 0
    weigh: Callable[[Sequence[Any]], ResultSize] = _nothing
    foreseen: ResultSize = ResultSize()
    saving: int = 0  # What a task can do without, with lean buffers.

    @classmethod
    def of(cls, task: Callable[[], int]) -> Self:
        usual = task()
        with lean_buffers():
            return cls(usual, saving=max(usual - task(), 0))

    def must_be_lean(self, room: int) -> bool:
        return self.saving > 0 and self.task > room


@dataclass(frozen=True)
class MemoryLimit:
    """Tasks wait rather than take this process past `limit`, and a job fails past `ceiling`."""

    limit: int
    ceiling: int
    held: int  # Before the job.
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

    def check(self, demand: MemoryEstimate) -> None:
        """Refuse a job before it starts. The default budget lets any task try, if alone."""
        bulk = demand.foreseen
        if self.is_to_blame(bulk) and not self.can_have(need := bulk.size + bulk.to_finish):
            raise self.too_large(bulk, memory.resident() + need)
        if self.is_given and not self.can_have(task := demand.task - demand.saving):
            held = memory.resident()
            raise UsageError(
                f"The memory budget of {spelled(self.limit)} is too small to start. It covers the "
                f"whole process, which already holds {spelled(held)}, and one task takes about "
                f"{spelled(task)} more. Give memory at least {spelled(held + task)}."
            )

    def can_have(self, more: int) -> bool:
        """For an idle process, in which only freed memory can still make room."""
        deadline = time.monotonic() + _SETTLING_SECONDS
        while memory.resident() + more > self.ceiling:
            if more > self.ceiling or time.monotonic() > deadline:
                return False
            memory.give_back()
            time.sleep(0.05)
        return True

    def is_to_blame(self, bulk: ResultSize) -> bool:
        return bulk.size > _TRIFLE * max(self.room, _LEAST_ROOM)

    def too_large(self, bulk: ResultSize, need: int) -> UsageError:
        bound = f"the {spelled(self.ceiling)} that the machine, container or worker allows"
        bound = f"the memory budget of {spelled(self.limit)}" if self.is_given else bound
        return UsageError(
            f"The statistics do not fit in {bound}: the process would need {spelled(need)} or "
            f"more. {bulk.blame()} Otherwise, give the job more memory."
        )


class AdmissionControl:
    """Lets tasks in while there is room for them, and one at a time when there is none."""

    def __init__(self, allowance: MemoryLimit) -> None:
        self.allowance = allowance
        self._heaviest = ResultSize()
        self._refusal: str | None = None
        self._queue, self._turn, self._change = Lock(), Lock(), Condition()
        self._running = self._promised = self._seen = 0
        self._idle = allowance.held  # What the process held when no task last ran.
        self._is_untried = allowance.is_given

    @property
    def room(self) -> int:
        return self.allowance.limit - self._idle

    def note(self, bulk: ResultSize) -> None:
        """The last result is no smaller than this one, so a hopeless job need not go on."""
        if bulk.size > self._heaviest.size:
            self._heaviest = bulk
        need = self.allowance.held + bulk.size + bulk.to_finish
        if self.allowance.is_to_blame(bulk) and need > self.allowance.ceiling:
            raise self.allowance.too_large(bulk, need)

    @contextmanager
    def admitting(self, foretold: int, *, is_task: bool) -> Iterator[None]:
        with self._queue, self._change:  # In turn, or small tasks could starve a large one.
            if self._is_untried and self._running:
                self._is_untried = False
                self._watch(_TRIAL_SECONDS)
            while not self._may_enter(need := max(foretold, self._seen * is_task)):
                self._watch(float("inf"))
            self.note(self._heaviest)  # No task starts once another has found the job hopeless.
            self.require(ResultSize() if self._running else self._heaviest, foretold)
            self._running, self._promised = self._running + 1, self._promised + need
        try:
            yield
        finally:
            with self._change:
                self._running, self._promised = self._running - 1, self._promised - need
                self._change.notify()

    @contextmanager
    def taking(self, bulk: ResultSize) -> Iterator[None]:
        """Running tasks take turns at such work, unless there is room for them all at once."""
        allowance, need = self.allowance, bulk.size + bulk.to_finish
        if not allowance.is_to_blame(bulk):
            yield
            return
        is_tight = memory.resident() + need * self._running > allowance.limit
        with self._turn if is_tight else nullcontext():
            self.require(bulk, need)
            yield

    def require(self, bulk: ResultSize, need: int) -> None:
        """Refuse the job unless there is room for `need` more bytes. No task starts after that."""
        allowance = self.allowance
        if self._refusal is None and allowance.is_to_blame(bulk) and not allowance.can_have(need):
            self._refusal = str(allowance.too_large(bulk, memory.resident() + need))
        if self._refusal is not None:
            raise UsageError(self._refusal)

    def _watch(self, seconds: float) -> None:
        """Wait for a task to end, and see meanwhile how much each really takes."""
        running, deadline = self._running, time.process_time() + seconds
        self._seen = self._seen * 9 // 10  # The first task also pays for what they all share.
        while self._running == running and time.process_time() < deadline:
            self._seen = max(self._seen, (memory.resident() - self._idle) // running)
            self._change.wait(_GLANCE_SECONDS)

    def _may_enter(self, need: int) -> bool:
        if self._has_room(need):
            return True
        memory.give_back()
        return self._has_room(need) or not self._running

    def _has_room(self, need: int) -> bool:
        """Running tasks may be at their start, or larger than foretold and only half way."""
        now = memory.resident()
        self._idle = self._idle if self._running else now
        peak = max(self._idle + self._promised, now + self._promised // 2)
        return peak + need <= self.allowance.limit


_RUNNING: ContextVar["AdmittedJob | None"] = ContextVar("running", default=None)


def check_growth(results: Sequence[Any]) -> None:
    """Stop the task at hand if the budget has no room to merge the results that it has piled up.

    A task may have any number of batches, as when a file is one row group or is compressed.
    """
    if len(results) > 1 and (job := _RUNNING.get()):
        job.check_growth(results)


@contextmanager
def taking(foresee: Callable[[], ResultSize]) -> Iterator[None]:
    """Around work whose size only its batch can tell. A given budget must have room for it."""
    job = _RUNNING.get()
    with job.gate.taking(foresee()) if job and job.gate.allowance.is_given else nullcontext():
        yield


class AdmittedJob:
    """A job that passes a gate. Each process that it is sent to makes its own."""

    def __init__(
        self, job: Any, demand: MemoryEstimate, given: int | None, allowed: Callable[[], int]
    ) -> None:
        self._job, self._demand, self._given, self._allowed = job, demand, given, allowed
        self.name: str = job.name
        self.fan_in: int = job.fan_in
        self._gate: AdmissionControl | None = None
        self._making = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._job, self._demand, self._given, self._allowed)

    @property
    def gate(self) -> AdmissionControl:
        with self._making:
            self._gate = self._gate or AdmissionControl(MemoryLimit.of(self._given, self._allowed))
            return self._gate

    def threads(self, most: int) -> int:
        """More would only take turns, while allocators kept freed memory for each of them."""
        return max(min(most, self.gate.allowance.room // max(self._demand.task, 1)), 1)

    @property
    def must_be_lean(self) -> bool:
        return self._demand.must_be_lean(self.gate.room)

    def run(self, task: Any) -> Any:
        gate, demand, are_lean = self.gate, self._demand, self.must_be_lean
        need = demand.task - demand.saving * are_lean
        with gate.admitting(need, is_task=True), lean_buffers(are_lean):
            token = _RUNNING.set(self)
            try:
                result = self._job.run(task)
            finally:
                _RUNNING.reset(token)
            gate.note(self._weighed([result]))
        return result

    def check_growth(self, results: Sequence[Any]) -> None:
        """The last of the results stands for the most rows."""
        self.gate.note(self._weighed(results[-1:]))
        bulk = self._weighed(results)
        self.gate.require(bulk, bulk.to_merge)

    def merge(self, results: Sequence[Any]) -> Any:
        with self.gate.admitting(self._weighed(results).to_merge, is_task=False):
            result = self._job.merge(results)
            self.gate.note(self._weighed([result]))
        return result

    def _weighed(self, results: Sequence[Any]) -> ResultSize:
        """Weighing takes time, which a job that is far from its limit can save."""
        allowance = self.gate.allowance
        is_far = not allowance.is_given and memory.resident() < allowance.held + allowance.room / 8
        return ResultSize() if is_far else self._demand.weigh(results)
