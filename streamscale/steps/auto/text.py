"""The rules by which `Auto` tells text from ids, and makes features of it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from streamscale.base import words
from streamscale.graph import Column, Fill, HashCode, MeasureText, Node, Tokenize
from streamscale.steps.auto.facts import Facts
from streamscale.steps.auto.variants import Variant
from streamscale.steps.categories import Hash
from streamscale.steps.encode import OneHot
from streamscale.steps.protocol import AllColumns, Found, OnCategories, Outcome, Outputs, Step
from streamscale.steps.target import Target
from streamscale.steps.tokens import Tokens

_WORDS = {"words": ("word", (1, 2))}
_SPELLINGS = {"letters": ("char", (1, 2)), "spelling": ("char", (3, 5))}
_SUMS, _FEWEST_BUCKETS = 1 << 18, 1 << 10  # The classes share the sums that a fold may have.
_SMOOTH = 20
_MOST_SPELT_BYTES = 20_000_000  # In more text than this, whole words repeat enough to learn from.
_COMMON_WORDS, _COMMON = 300, 5
_SHARED, _TELLING_SHARE = 3, 0.05
_GLANCED = 2_000  # Characters of each sampled text.


def is_wordy(texts: pl.Series) -> bool:
    """Return whether the texts are made of words or names, as ids and their links are not."""
    texts = texts.drop_nulls().str.head(_GLANCED).unique(maintain_order=True)
    if texts.is_empty():
        return False
    each = words.tokens(texts, True, range(1, 2), True).list.unique()
    rows = each.alias("word").to_frame().with_row_index().explode("word")
    rows = rows.filter(pl.col("word").str.contains(r"^[^0-9]{3,}$|^[^\x00-\x7f]+$"))
    shared = rows.filter(pl.len().over("word").is_between(_SHARED, 0.8 * len(texts)))
    if shared["index"].n_unique() >= _TELLING_SHARE * len(texts):
        return True
    are_names = texts.str.contains(r"^\D*(\p{Ll}{2}|\p{Lo}|\p{L}\s\p{L})\D*$")
    return bool(are_names.sum() >= 0.8 * len(texts))


def common_words(name: str) -> list[Step]:
    """Return steps that add a column for each common word. Hashes cannot clash as names."""
    made = f"{name}_word"
    flags = OneHot(made, min_frequency=_COMMON, max_categories=_COMMON_WORDS + 1)
    return [TokensBeside(name, ending="word"), Hash(made, n_buckets=2**31 - 1), flags]


def by_target(name: str, facts: Facts, options: dict[str, Any]) -> Iterator[Step]:
    """Yield steps that add the means of a text's tokens. `options` are those of a `Target`."""
    size: Any = facts.sample.rows["value"].str.len_bytes().mean()
    kinds = _WORDS | _SPELLINGS if size * facts.tally.count <= _MOST_SPELT_BYTES else _WORDS
    options = options | {"smooth": _SMOOTH}
    for ending, (analyzer, sizes) in kinds.items():
        yield TokensBeside(name, ending=ending, analyzer=analyzer, ngram_range=sizes)
        made = f"{name}_{ending}"
        yield Hash(made, n_buckets=max(_SUMS // facts.classes, _FEWEST_BUCKETS))
        if facts.is_mostly_distinct or options["fold_by"]:
            yield Target(made, **options)
        else:
            yield OwnFold(name, output=f"{made}_fold", folds=options["folds"])
            yield TargetOfOthers(made, f"{made}_fold", **options)


class TokensBeside(Variant, Tokens):
    """Add `<column>_<ending>`, and keep the column."""

    name = "tokens_beside"
    of = Tokens
    keeps_inputs = True

    def __init__(
        self, *columns: str, ending: str, analyzer: Any = "word", ngram_range: Any = (1, 1)
    ) -> None:
        super().__init__(*columns, analyzer=analyzer, ngram_range=ngram_range)
        self.ending = ending

    def outputs(self, x: Column) -> Outputs:
        return [x, Column(f"{x.name}_{self.ending}", pl.List(pl.String))]

    def build(self, x: Column, found: Found) -> Outcome:
        [operation], name = (own := super().build(x, found)).operations, f"{x.name}_{self.ending}"
        assert isinstance(operation, Tokenize)
        return Outcome([Node(operation, x, name)], note=f"adds {name}, from its {own.note}")


class OwnFold(Variant, OnCategories):
    """Add a fold that goes by a category alone."""

    name = "own_fold"
    of = Hash
    keeps_inputs = True

    def __init__(self, *columns: str, output: str, folds: int) -> None:
        super().__init__(*columns)
        self.output, self.folds = output, folds

    def outputs(self, x: Column) -> Outputs:
        return [x, Column(self.output, pl.Int32(), "code")]

    def build(self, x: Column, found: Found) -> Outcome:
        first = Fill(pl.Series([0], dtype=pl.Int32))
        nodes = [Node(HashCode(self.folds), x, self.output), Node(first, self.output)]
        return Outcome(nodes, note=f"adds {self.output}")


class TargetOfOthers(Variant, Target, AllColumns):
    """Give a category what its words say in other categories. The second column is its fold.

    With folds of rows, the values would vary within a category, and beside the category's own mean
    that gives away the fold's targets. Here they are the same for all its rows, even when served.
    """

    name = "target_of_others"
    of = Target

    @property
    def fold(self) -> None:
        return None

    def outputs(self, xs: Any) -> Outputs:
        return super().outputs(xs[0])

    def statistics(self, xs: Any) -> Sequence[Any]:
        return self._statistics(*xs)

    def build(self, xs: Any, found: Found) -> Outcome:
        outcome = super().build(xs[0], found)
        nodes: list[Any] = list(outcome.operations)
        for number, table in enumerate(outcome.held_out):
            nodes[number] = replace(nodes[number], operation=table, inputs=xs)
        return replace(outcome, operations=nodes, held_out=())


class TextMeasures(Variant, OnCategories):
    """Add a text's length, and its shares of spaces, capitals, digits and punctuation."""

    name = "measures"
    of = Tokens
    keeps_inputs = True

    def outputs(self, x: Column) -> Outputs:
        return [x, *(f"{x.name}_{measure}" for measure in words.MEASURES)]

    def build(self, x: Column, found: Found) -> Outcome:
        names = [f"{x.name}_{measure}" for measure in words.MEASURES]
        return Outcome(
            [Node(MeasureText(), x, names)], note="adds its length, and its kinds of characters"
        )
