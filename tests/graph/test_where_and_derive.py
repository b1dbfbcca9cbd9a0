"""The same SQL in `where` and in `Derive`. docs/derived-columns.md lists where they differ."""

import math
from datetime import datetime

import polars as pl
import pytest

import streamscale as ss
from streamscale.io.filter import Where

DATA = pl.DataFrame(
    {
        "x": [2.5, -0.5, 100.0, 0.0, None, -7.0, 3.5],
        "nan": [math.nan, 2.0, 0.0, 1.0, None, 3.0, 4.0],
        "n": [7, -7, 0, 2, None, 3, 4],
        "narrow": pl.Series([0.1] * 7, dtype=pl.Float32),
        "s": ["Ab c", " é ", "", None, "12", "x_y", "a-b"],
        "t": [datetime(2024, 1, day, 3, 4, 5, 600_000) for day in range(1, 8)],
    }
).with_columns(d=pl.col("t").dt.date())

# Expressions are separated by semicolons.
ALIKE = """
    x > 1; x <> 0; x IS NULL; n IN (7, 2); n NOT IN (7, NULL); n BETWEEN 1 AND 3;
    n IS DISTINCT FROM 2; x > 0 AND n > 2 OR NOT n < 0; CASE WHEN n > 2 THEN 1 END; if(n > 2, 1, 0);
    coalesce(x, 9); nullif(n, 2); greatest(x, 1); least(x, n);
    n / 2; n / 0; x / 0; n % 3; x % 2; n % 0; x * pi() - n; pow(x, 2); abs(x); sign(x); sqrt(x);
    cbrt(x); exp(x); ln(x); log2(x); log10(x); log1p(x); floor(x); ceil(x); trunc(x);
    sin(x); cos(x); tan(x); asin(x); acos(x); atan(x); atan2(x, n); radians(x); degrees(x);
    s || n; concat(s, n); lower(s); upper(s); length(s); trim(s); left(s, 2); left(s, -1);
    right(s, 2); substring(s, 2, 2); split_part(s, ' ', 2); replace(s, 'b', 'x'); s < 'b';
    starts_with(s, 'A'); ends_with(s, 'c'); s LIKE '_b%'; s ILIKE 'a%'; regexp_matches(s, 'b');
    regexp_extract(s, 'b');
    year(t); quarter(t); month(t); week(t); day(t); hour(t); minute(t); second(t); dayofweek(t);
    dayofyear(t); EXTRACT(isodow FROM t); EXTRACT(epoch FROM t); t >= '2024-01-03';
    d = '2024-01-03'; datediff('day', CAST('2024-01-01' AS DATE), d);
    CAST(n AS TEXT); CAST(n AS BOOLEAN); CAST(t AS DATE); TRY_CAST(s AS DOUBLE); TRY_CAST(s AS INT);
    sign(x) * floor(abs(x) + 0.5); ln(x) / ln(2); CAST(narrow AS DOUBLE) = 0.1;
    CAST(n AS DOUBLE) * 4000000000000000000
"""
DIFFERENT = """
    nan > 1; nan IS NULL; coalesce(nan, 9); round(x); round(x / 10, 1); log(2, x); CAST(x AS INT);
    n * 4000000000000000000; narrow = 0.1; d - CAST('2024-01-01' AS DATE); CAST(x AS TEXT);
    CAST(t AS TEXT)
"""
REFUSED_BY_WHERE = """
    n ^ 2; log(x); tanh(x); contains(s, 'b'); isodow(t); epoch(t); round(n, -1); pow(n, -1)
"""
CASES = [
    (text.strip(), verdict)
    for verdict, texts in {
        "alike": ALIKE,
        "different": DIFFERENT,
        "refused": REFUSED_BY_WHERE,
    }.items()
    for text in texts.split(";")
]


def verdict_on(text):
    derived = ss.fit(DATA, ss.Derive(new=text)).transform(DATA)["new"]
    try:
        Where(f"({text}) IS NULL").mask(DATA)
    except ss.UsageError:
        return "refused"
    # A filter gives only true or false, so this asks for the values by the query that it runs.
    filtered = pl.SQLContext(data=DATA).execute(f"SELECT {text} FROM data", eager=True).to_series()
    if derived.dtype != pl.Float64:
        return "alike" if derived.to_list() == filtered.to_list() else "different"
    if not filtered.dtype.is_numeric():
        return "different"
    # What counts as NaN is a case of its own, so a NaN result matches a missing one here.
    ours, theirs = (x.cast(pl.Float64).to_numpy() for x in (derived, filtered))
    return "alike" if ours == pytest.approx(theirs, 1e-12, nan_ok=True) else "different"


@pytest.mark.parametrize(("text", "verdict"), CASES)
def test_the_differences_are_the_documented_ones(text, verdict):
    assert verdict_on(text) == verdict


@pytest.mark.parametrize(
    ("text", "in_derive", "in_where"),
    [
        ("nan > 2", [5, 6], [0, 5, 6]),
        ("round(x) = 3", [0], []),
        ("log(x, 10) = 2", [], [2]),
        ("CAST(x AS INT) = 3", [], [6]),
    ],
)
def test_each_keeps_its_meaning(text, in_derive, in_where):
    derived = ss.fit(DATA, ss.Derive(new=text)).transform(DATA)["new"]
    assert derived.arg_true().to_list() == in_derive
    assert Where(text).mask(DATA).arg_true().to_list() == in_where
