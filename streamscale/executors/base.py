"""The order of work, which is the same on every executor. That is what makes fits repeatable."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

from streamscale.core.budget import BUDGET
from streamscale.core.storage import Location
from streamscale.executors.rationing import Demand, check_growth

Result = TypeVar("Result")
Task: TypeAlias = tuple[Any, float]  # What a job is to run, and its share of the progress.


class Job(Protocol[Result]):
    """What all of its tasks share. A cluster sends it to each worker once."""

    @property
    def name(self) -> str: ...

    @property
    def fan_in(self) -> int: ...

    def run(self, task: Any) -> Result: ...

    def merge(self, results: Sequence[Result]) -> Result: ...


class Session(Protocol):
    """One job's futures. `run` may submit each task only when its future is asked for."""

    @property
    def window(self) -> int:
        """How many futures may be unfinished, or finished and waiting their turn."""

    def run(self, tasks: Iterable[Task]) -> Iterator[tuple[Any, float]]: ...

    def merge(self, futures: Sequence[Any]) -> Any: ...

    def wait(self, future: Any) -> None:
        """Raise the task's error, if any, without fetching its result."""


def merge_in_tree(
    items: Iterable[Result], merge: Callable[[Sequence[Result]], Result], fan_in: int
) -> Result | None:
    """Merge neighbours, `fan_in` at a time, holding only a few items of each level."""
    levels: list[list[Result]] = [[]]
    for item in items:
        levels[0].append(item)
        del item
        check_growth([held for level in levels for held in level])
        for height, level in enumerate(levels):
            if len(level) < fan_in:
                break
            if height + 1 == len(levels):
                levels.append([])
            levels[height + 1].append(merge(level[:]))
            level.clear()
    rest: list[Result] = []
    for level in levels:
        rest = level + rest
        level.clear()
        rest = [merge(rest)] if len(rest) > 1 else rest
    return rest[0] if rest else None


class Executor(ABC):
    shares_memory: bool
    memory: int | None  # The budget of each process that does the work, if one was given.

    @abstractmethod
    def _session(self, job: Job[Any], *, is_graph: bool) -> AbstractContextManager[Session]: ...

    @abstractmethod
    def check_visible(self, place: Location) -> None:
        """Refuse a place that exists here but not where the work is done."""

    @abstractmethod
    def check_room(self, demand: Demand) -> None:
        """Refuse a job that the budget is too small for."""

    @abstractmethod
    def rationed(self, job: Job[Result], demand: Demand) -> Job[Result]:
        """The same job, whose tasks wait until the budget has room for them."""

    def near(self, footers: int) -> "Executor":
        """Where so many Parquet footers are soonest read."""
        return self

    def fold(
        self,
        job: Job[Result],
        tasks: Iterable[Task],
        advance: Callable[[float], None] = lambda _: None,
        *,
        is_graph: bool = False,
    ) -> Result | None:
        """Run each task and merge the results."""
        with self._session(job, is_graph=is_graph) as session:
            merges: deque[Any] = deque()

            def finished() -> Iterator[Any]:
                running: deque[tuple[Any, float]] = deque()
                for submitted in chain(session.run(tasks), [None]):
                    if submitted is not None:
                        running.append(submitted)
                    while running and (submitted is None or len(running) >= session.window):
                        session.wait(running[0][0])
                        advance(running[0][1])
                        yield running.popleft()[0]

            def merge(futures: Sequence[Any]) -> Any:
                merges.append(merged := session.merge(futures))
                while merges and (merges[0].done() or len(merges) >= session.window):
                    session.wait(merges.popleft())
                return merged

            root = merge_in_tree(finished(), merge, job.fan_in)
            if root is None:
                return None
            session.wait(root)
            result: Result = root.result()
            return result

    def map(self, function: Callable[[list[Any]], list[Any]], items: list[Any]) -> list[Any]:
        """Apply a list-to-list function to stretches of the items, and join the results."""
        size = max(1, min(BUDGET.items_a_task, len(items) // 16))
        stretches = ((items[start : start + size], 0) for start in range(0, len(items), size))
        parsing = Demand(8 * BUDGET.csv_block_bytes)  # A survey of text takes more than a footer.
        return self.fold(self.rationed(_Mapping(function), parsing), stretches) or []


@dataclass(frozen=True)
class Branches(Generic[Result]):
    """A job whose every task is one lowest branch of another's tree, so it merges alike."""

    job: Job[Result]

    @property
    def name(self) -> str:
        return self.job.name

    @property
    def fan_in(self) -> int:
        return self.job.fan_in

    def bundle(self, tasks: Sequence[Task]) -> Iterator[Task]:
        for start in range(0, len(tasks), self.fan_in):
            leaves, shares = zip(*tasks[start : start + self.fan_in], strict=True)
            yield leaves, sum(shares)

    def run(self, task: Sequence[Any]) -> Result:
        results = [self.job.run(leaf) for leaf in task]
        return self.merge(results) if len(results) > 1 else results[0]

    def merge(self, results: Sequence[Result]) -> Result:
        return self.job.merge(results)


@dataclass(frozen=True)
class _Mapping:
    function: Callable[[list[Any]], list[Any]]
    name = "read-footers"
    fan_in = 64

    def run(self, task: list[Any]) -> list[Any]:
        return self.function(task)

    def merge(self, results: Sequence[list[Any]]) -> list[Any]:
        return list(chain.from_iterable(results))
