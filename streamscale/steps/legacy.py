"""The first protocol for steps, `needs` and `freeze`, which users' subclasses may still speak.

`FirstProtocol` gives those methods to steps that have `statistics` and `build`, for subclasses
that call `super()`. `Translated` goes the other way.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from streamscale import stats
from streamscale.accumulators import Extrema, Moments, TDigest, Vocabulary
from streamscale.accumulators.slots import PerSlot
from streamscale.accumulators.tally import Tally
from streamscale.core.columns import with_elements
from streamscale.operations import Column, Operation
from streamscale.stats.base import bare
from streamscale.stats.kinds import DigestOf, ExtremaOf, MomentsOf, TallyOf, VocabularyOf
from streamscale.stats.ranks import QuantilesOf, Ranked
from streamscale.steps.outcome import Block, Found, Outcome, Outputs, as_outcome

FIELDS: dict[type, str] = {
    TallyOf: "tally",
    MomentsOf: "moments",
    ExtremaOf: "extrema",
    DigestOf: "digest",
    VocabularyOf: "vocabulary",
}
_NOT_NEEDED = Ranked(np.empty(0), np.empty(0))


@dataclass(frozen=True)
class Counting:
    capacity: int
    refusal: str | None = None
    glance: bool = False


@dataclass(frozen=True)
class Needs:
    quantiles: tuple[float, ...] = ()
    magnitudes: tuple[float, ...] = ()
    moments: bool = False
    distance: bool = False
    counting: Counting | None = None
    by: tuple[str, ...] = ()
    per_element: bool = False


@dataclass(frozen=True, eq=False)
class Summary:
    tally: Tally
    moments: Moments | None = None
    extrema: Extrema | None = None
    digest: TDigest | None = None
    vocabulary: Vocabulary | None = None
    keys: pl.DataFrame | None = None


@dataclass(frozen=True, eq=False)
class Statistics:
    summary: Summary
    quantiles: Ranked = _NOT_NEEDED
    magnitudes: Ranked = _NOT_NEEDED

    count = property(lambda self: self.summary.tally.count)
    moments = property(lambda self: self.summary.moments)
    extrema = property(lambda self: self.summary.extrema)
    digest = property(lambda self: self.summary.digest)
    vocabulary = property(lambda self: self.summary.vocabulary)
    distance = property(lambda self: self.quantiles.distance)

    @property
    def rank_error(self) -> PerSlot:
        needed = [r.rank_error for r in (self.quantiles, self.magnitudes) if r is not _NOT_NEEDED]
        return np.max(needed, axis=0) if needed else None


@dataclass(frozen=True, eq=False)
class Evidence:
    column: str
    dtype: pl.DataType
    overall: Statistics
    keyed: Statistics | None = None
    previous: tuple[Operation, ...] = ()
    may_grow: bool = True


class FirstProtocol:
    def needs(self: Any, column: str, dtype: pl.DataType) -> Needs | None:
        questions, needs = self.statistics(Column(column, dtype)), Needs()
        for question in questions:
            match question:
                case QuantilesOf(of_magnitudes=True):
                    needs = replace(needs, magnitudes=question.levels)
                case QuantilesOf():
                    needs = replace(needs, quantiles=question.levels, distance=question.distance)
                case DigestOf():
                    needs = replace(needs, quantiles=needs.quantiles or (0.5,))
                case MomentsOf():
                    needs = replace(needs, moments=True)
                case VocabularyOf(capacity=capacity, refusal=refusal, glance=glance):
                    needs = replace(needs, counting=Counting(capacity, refusal, glance))
                case TallyOf(by=by, per_element=per_element):
                    needs = replace(
                        needs, by=tuple(key.name for key in by), per_element=per_element
                    )
        return needs if questions else None

    def freeze(self: Any, evidence: Evidence) -> Outcome:
        return as_outcome(self.build(*_from_evidence(self, evidence)))

    def choose(self: Any, evidence: Evidence) -> Any:
        return self.pick(*_from_evidence(self, evidence))


def _from_evidence(step: Any, evidence: Evidence) -> tuple[Column, Found]:
    x, answers = Column(evidence.column, evidence.dtype), []
    for question in step.statistics(x):
        is_keyed = getattr(question, "digest", question).is_keyed
        part: Any = evidence.keyed if is_keyed else evidence.overall
        if isinstance(question, QuantilesOf):
            answer = part.magnitudes if question.of_magnitudes else part.quantiles
        else:
            answer = getattr(part.summary, FIELDS[type(question)])
        answers.append(stats.ByKey(part.summary.keys, answer) if is_keyed else answer)
    return x, Found(answers, evidence.previous, evidence.may_grow)


def spoken(step: Any) -> Any:
    """The step, or a stand-in that has its `outputs`, `statistics`, `build` and `pick`."""
    methods = ("needs", "freeze", "choose")
    is_new = all(getattr(type(step), name) is getattr(FirstProtocol, name) for name in methods)
    return step if is_new else Translated(step)


@dataclass(frozen=True)
class Translated:
    step: Any

    def outputs(self, x: Column) -> Outputs:
        step = self.step
        if getattr(step, "splits", False):
            return [Block(f"{x.name}_", pl.UInt8(), "indicator"), Block("")]
        if getattr(step, "encodes", False):
            return [Column(x.name, pl.Int32(), "code"), Block("")]
        if hasattr(step, "result_type"):
            return [Column(x.name, with_elements(x.dtype, step.result_type(x.dtype))), Block("")]
        return [*step.outputs(x), Block("")]

    def statistics(self, x: Column) -> list[stats.Question]:
        return [question for part in self._parts(x) for question in part]

    def build(self, x: Column, found: Found) -> Outcome:
        return as_outcome(self.step.freeze(self._evidence(x, found)))

    def pick(self, x: Column, found: Found) -> Any:
        return self.step.choose(self._evidence(x, found))

    def _parts(self, x: Column) -> list[list[stats.Question]]:
        """The overall questions and, if there are keys, the same for each."""
        if (needs := self.step.needs(x.name, x.dtype)) is None:
            return []
        keyed = [(needs.by, needs.per_element)] if needs.by or needs.per_element else []
        return [_questions(needs, x, *keys) for keys in [((), False), *keyed]]

    def _evidence(self, x: Column, found: Found) -> Evidence:
        answers = iter(found)
        parts = [_statistics(part, [next(answers) for _ in part]) for part in self._parts(x)]
        unread = Statistics(Summary(Tally(np.int64(0), np.int64(0), np.int64(0))))
        overall, keyed = parts[0] if parts else unread, parts[1] if parts[1:] else None
        return Evidence(x.name, x.dtype, overall, keyed, found.previous, found.may_grow)


def _questions(
    needs: Needs, x: Column, by: Sequence[str], per_element: bool
) -> list[stats.Question]:
    if needs.counting is not None:
        return [TallyOf((x,)), VocabularyOf((x,), **vars(needs.counting))]
    keys: dict[str, Any] = {"by": by, "per_element": per_element}
    digest = stats.digest(x, **keys)
    questions: list[stats.Question] = [stats.counts(x, **keys), stats.extrema(x, **keys)]
    if needs.moments or not (needs.quantiles or needs.magnitudes):
        questions.append(stats.moments(x, **keys))
    if needs.quantiles:
        questions += [digest, QuantilesOf(digest, needs.quantiles, distance=needs.distance)]
    if needs.magnitudes:
        questions += [digest, QuantilesOf(digest, needs.magnitudes, of_magnitudes=True)]
    return questions


def _statistics(questions: list[stats.Question], answers: list[Any]) -> Statistics:
    held, ranks = {"keys": getattr(answers[0], "keys", None)}, {}
    for question, answer in zip(questions, map(bare, answers), strict=True):
        if isinstance(question, QuantilesOf):
            ranks["magnitudes" if question.of_magnitudes else "quantiles"] = answer
        else:
            held[FIELDS[type(question)]] = answer
    return Statistics(Summary(**held), **ranks)  # type: ignore[arg-type]
