"""Computations that need passes over the data, written as generators.

One yields the requests for its next pass and is sent their summaries. Running many in step is
what lets a single scan serve every column and step.
"""

from collections.abc import Generator, Sequence
from typing import Any, TypeAlias, TypeVar

from streamscale.accumulators.summary import Summary
from streamscale.fitting.request import Request

Result = TypeVar("Result")
Passes: TypeAlias = Generator[list[Request], list[Summary], Result]


def together(computations: Sequence[Passes[Result]]) -> Passes[list[Result]]:
    """Run computations in step, in as many passes as the longest takes."""
    results: dict[int, Result] = {}
    answers: dict[int, Any] = dict.fromkeys(range(len(computations)))
    while True:
        asked: dict[int, list[Request]] = {}
        for number, answer in answers.items():
            try:
                asked[number] = computations[number].send(answer)
            except StopIteration as stop:
                results[number] = stop.value
        if not asked:
            return [results[number] for number in range(len(computations))]
        summaries = iter((yield [request for requests in asked.values() for request in requests]))
        answers = {
            number: [next(summaries) for _ in requests] for number, requests in asked.items()
        }
