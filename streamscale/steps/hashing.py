"""Categories to buckets, with no vocabulary."""

import polars as pl

from streamscale.core.errors import counted
from streamscale.operations import Column, HashCode
from streamscale.steps import options
from streamscale.steps.base import EachColumn, OnCategories
from streamscale.steps.outcome import Found, Outcome, Outputs
from streamscale.steps.selection import Columns


class Hash(OnCategories, EachColumn):
    """An `Int32` bucket: the column that scikit-learn's `FeatureHasher` gives the value's text.

    Missing stays missing, and 1 and 1.0 share a bucket.
    """

    name = "hash"
    regroups = True

    def __init__(self, *columns: Columns, n_buckets: int) -> None:
        super().__init__(*columns)
        self.n_buckets = options.whole("n_buckets", n_buckets, 1, 2**31 - 1)

    def outputs(self, x: Column) -> Outputs:
        return [Column(x.name, pl.Int32(), "code", codes=self.n_buckets)]

    def build(self, x: Column, found: Found) -> Outcome:
        return Outcome([HashCode(self.n_buckets)], note=counted(self.n_buckets, "bucket"))
