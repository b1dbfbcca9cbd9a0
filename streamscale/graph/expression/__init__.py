"""Row-wise SQL expressions. The text is only ever parsed: what runs is a closed table of functions.

Polars' own SQL would cut `7 / 2` to 3, could read files, and rounds a row alone otherwise than in
a batch.
"""
