"""Categories to how common they are."""

from collections.abc import Sequence

import numpy as np

from streamscale import stats
from streamscale.operations import Column, Map
from streamscale.stats.kinds import TallyOf
from streamscale.steps.base import EachColumn, OnCategories
from streamscale.steps.outcome import Found, Outcome, no_values


class Frequency(OnCategories, EachColumn):
    """The category's share of the training rows, or 0 if they lacked it. Missing is a category."""

    name = "frequency"

    def statistics(self, x: Column) -> Sequence[stats.Question]:
        return [TallyOf((x,)), stats.vocabulary(x)]

    def build(self, x: Column, found: Found) -> Outcome:
        tally, vocabulary = found[0], found[1].unrounded()
        values, counts = vocabulary.counts
        note = f"{len(values):,} categor{'y' if len(values) == 1 else 'ies'}"
        if vocabulary.error:
            note += f"; shares are low by at most {vocabulary.error / tally.total:.2g}"
        shares = np.append(counts, vocabulary.missing) / (tally.total or 1)
        table = Map(values.extend_constant(None, 1).to_frame(), shares, default=0)
        warnings = () if tally.count else (no_values(x.name, "every category has a share of 0"),)
        return Outcome([table], note=note, warnings=warnings)
