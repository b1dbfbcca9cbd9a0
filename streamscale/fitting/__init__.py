"""From steps and a source to a `Fit`.

`uses` decides which columns each step takes. `planner` builds each use as soon as its statistics
are known, `gather` answers all that are wanted in one pass, and `run` goes between the two.
"""
