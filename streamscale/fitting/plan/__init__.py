"""Planning leads from steps to the statistics that they need, and from the results to a graph.

A computation that needs passes over the data is written as a generator. It yields the statistics
that it wants from the next pass, and is sent all that the pass found. Running many in step is what
lets one pass serve every column and step.
"""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from streamscale.stats.statistic import Statistic

Result = TypeVar("Result")
Answers: TypeAlias = Mapping[Statistic, Any]
Passes: TypeAlias = Generator[list[Statistic], Answers, Result]


def together(computations: Sequence[Passes[Result]]) -> Passes[list[Result]]:
    """Run computations in step and in order, in as many passes as the longest takes."""
    results: dict[int, Result] = {}
    answers: Any = None
    while True:
        wanted: list[Statistic] = []
        for number, computation in enumerate(computations):
            try:
                wanted += [] if number in results else computation.send(answers)
            except StopIteration as stop:
                results[number] = stop.value
        if len(results) == len(computations):
            return [results[number] for number in range(len(computations))]
        answers = yield wanted
