"""Fitting turns steps and a source into a `Fit`. To follow one fit, start at `run.fit`.

1. `plan.uses` decides which columns each step takes. A use is one step on its columns.
2. `plan.planner` asks each use for its statistics, and builds it once they are known.
3. `scan` gathers all the statistics that are wanted, in one pass over the source.
4. `plan.assembly` joins what was built into one graph.

`incremental` adds more data to a `Fit`, and `fitted` defines it.
"""
