"""`Tokens` takes text apart, so that the steps on lists can make features of it."""

from collections.abc import Sequence
from typing import Literal

import polars as pl

from streamscale.base import options
from streamscale.base.columns import is_text
from streamscale.base.options import Columns
from streamscale.errors import UsageError
from streamscale.graph import Column, Tokenize
from streamscale.graph.text import LONGEST_NGRAM
from streamscale.steps.protocol import EachColumn, Found, Outcome, Outputs


class Tokens(EachColumn):
    """Replace a text with the list of its words, or of its character n-grams. It learns nothing.

    A word is a run of letters and digits. An emoji is a word, and so is each character of a script
    that is written without spaces, such as Chinese or Thai.

    Args:
        columns: Names or selectors. The default is every column of text.
        analyzer: "word" or "char".
        ngram_range: The fewest and the most words, or characters, in a token.
        lowercase: Whether to put the text in lower case first.

    >>> import polars as pl, streamscale as ss
    >>> data = pl.DataFrame({"note": ["Not good!"]})
    >>> ss.fit(data, ss.Tokens("note", ngram_range=(1, 2))).transform_row({"note": "Not bad!"})
    {'note': ['not', 'bad', 'not bad']}
    """

    name = "tokens"
    wants = "text"
    leaves_unscaled = True

    def __init__(
        self,
        *columns: Columns,
        analyzer: Literal["word", "char"] = "word",
        ngram_range: Sequence[int] = (1, 1),
        lowercase: bool = True,
    ) -> None:
        super().__init__(*columns)
        self.analyzer = options.one_of("analyzer", analyzer, "word", "char")
        if not (isinstance(ngram_range, list | tuple) and len(ngram_range) == 2):
            raise UsageError(f"ngram_range takes two numbers, as in (1, 2), not {ngram_range!r}.")
        shortest = options.whole("ngram_range[0]", ngram_range[0], 1, LONGEST_NGRAM)
        longest = options.whole("ngram_range[1]", ngram_range[1], shortest, LONGEST_NGRAM)
        self.ngram_range = shortest, longest
        self.lowercase = options.flag("lowercase", lowercase)

    def accepts(self, dtype: pl.DataType) -> bool:
        return is_text(dtype) or dtype == pl.Null

    def suits(self, dtype: pl.DataType) -> bool:
        return is_text(dtype)

    def outputs(self, x: Column) -> Outputs:
        return [Column(x.name, pl.List(pl.String))]

    def build(self, x: Column, found: Found) -> Outcome:
        by_word = self.analyzer == "word"
        sizes = " to ".join(map(str, dict.fromkeys(self.ngram_range)))
        note = f"runs of {sizes} {'words' if by_word else 'characters'}"
        operation = Tokenize(by_word, *self.ngram_range, self.lowercase)
        return Outcome([operation], note="words" if note == "runs of 1 words" else note)
