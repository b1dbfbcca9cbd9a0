"""The reading of numbers as people write them, such as `$1,200.50`, `(12.5%)` and `19M`.

One regular expression parts a cell into its digits and the text around them. Polars runs it on a
column and Python on a record. A column has few distinct pairs of such texts, and `_meaning` finds
the sign, the power of ten and the unit of each pair for both.
"""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

import polars as pl

_SPACE = "[ \u00a0\u202f'\u2019]"
_PLAIN = r"(?i)^[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity)$"
_PARTS = (
    r"^(?P<before>[^0-9]{0,8}[A-Za-z]\.|[^0-9]{0,9}[^0-9.,]|)"
    rf"(?P<digits>[0-9]+(?:(?:[.,]|{_SPACE})[0-9]+)*|[.,][0-9]+)"
    r"(?:[eE](?P<power>[+-]?[0-9]{1,3}))?"
    # The only digits in a unit are those of m2, L/100km and a rating's /5.
    r"(?P<after>[^0-9]{0,24}|[^0-9]{0,8}(?:[mst^][23]|/ ?(?:5|10|100)[^0-9]{0,4}))$"
)
_GROUPS = "[1-9][0-9]{{0,2}}(?:(?:{0}|{1})[0-9]{{3}})+"
_LAKHS = "[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"
_WITH_POINT = rf"^(?:[0-9]*|{_GROUPS.format(',', _SPACE)}|{_LAKHS})(?:\.[0-9]+)?$"
_WITH_COMMA = f"^(?:[0-9]*|{_GROUPS.format('[.]', _SPACE)})(?:,[0-9]+)?$"
_CODE = r"^(?:0[0-9]+|\+[0-9]{10,}|[0-9]{16,})$"  # A postcode, a telephone number or a long id.

_BEFORE = re.compile(
    r"(?:[<>≤≥~≈]=?)? *(?P<sign>[+-]?) *"
    r"(?:(?P<letters>[^\W\d_]{1,3})\.?(?![+-]) ?)?(?P<symbol>[^\w\s.+-]?) *(?P<late_sign>[+-]?) *"
)
_UNIT = re.compile(r"(?:[^\W\d]|[%‰°/'\"])[^\s,;:()+]*(?: [^\s,;:()+]+){0,2}")
_WORD = re.compile(r" *([^\W\d_]+)\.?\+?(?![\w/^])")
_POWERS = {"thousand": 3, "lakh": 5, "lac": 5, "million": 6, "mn": 6, "mio": 6, "crore": 7}
_POWERS |= {"billion": 9, "bn": 9, "trillion": 12}
# These letters are also units, such as kelvins and metres, unless the cell shows otherwise.
_ATTACHED_POWERS = {"k": 3, "K": 3, "M": 6, "B": 9}
_POWERS_OF_MONEY = {"k": 3, "m": 6, "mm": 6, "cr": 7, "b": 9, "t": 12}


class Amount(NamedTuple):
    """A number, and its currency or unit, which is "" if it has none."""

    value: float
    unit: str


def read_one(text: str, *, decimal_comma: bool) -> Amount | None:
    """Read a trimmed text. `decimal_comma` settles only such cells as `1,234` and `1.234`.

    >>> read_one("(US$1,566.50)", decimal_comma=False)
    Amount(value=-1566.5, unit='us$')
    """
    if not (parts := re.fullmatch(_PARTS, text)):
        return Amount(float(text), "") if re.fullmatch(_PLAIN, text, re.ASCII) else None
    digits, meaning = parts["digits"], _meaning(parts["before"], parts["after"])
    has_point, has_comma = (re.fullmatch(form, digits) for form in (_WITH_POINT, _WITH_COMMA))
    if meaning is None or not (has_point or has_comma):
        return None
    mark = "," if has_comma and (decimal_comma or not has_point) else "."
    plain = re.sub(f"[^0-9{mark}]", "", digits).replace(",", ".")
    sign, power, unit = meaning
    return Amount(float(f"{sign}{plain}e{power + int(parts['power'] or 0)}"), unit)


def read(texts: pl.Series, *, decimal_comma: bool) -> pl.DataFrame:
    """Do as `read_one` for each text. The `value` and the `unit` are null for what is no number.

    `mark` is the decimal mark that a cell shows: "point", "comma", "none" or, if it could as well
    part thousands, "point?" or "comma?". `is_code` is for digits that look like no quantity, and
    `is_plain` for a number that a program wrote.
    """
    text, digits, unit = pl.col("text"), pl.col("digits"), pl.col("unit")
    cells = texts.str.extract_groups(_PARTS).struct.unnest().with_columns(text=texts)
    pairs = cells.select("before", "after").drop_nulls().unique().rows()
    meanings = pl.DataFrame(
        [(*pair, *meaning) for pair in pairs if (meaning := _meaning(*pair))],
        {"before": str, "after": str, "sign": str, "scale": int, "unit": str},
        orient="row",
    )
    cells = cells.join(meanings, ["before", "after"], "left", maintain_order="left").with_columns(
        point=digits.str.contains(_WITH_POINT),
        comma=digits.str.contains(_WITH_COMMA),
        is_plain=text.str.contains(_PLAIN),
    )
    point, comma = pl.col("point"), pl.col("comma")
    plain = (
        pl.when(comma & (decimal_comma | ~point))
        .then(digits.str.replace_all("[^0-9,]", "").str.replace(",", ".", literal=True))
        .when(point)
        .then(digits.str.replace_all("[^0-9.]", ""))
    )
    power = pl.col("scale") + pl.col("power").cast(pl.Int64).fill_null(0)
    joined = pl.concat_str("sign", plain, pl.lit("e"), power)
    spelled = pl.when(digits.is_null() & pl.col("is_plain")).then(text).otherwise(joined)
    mark = pl.when(point & ~comma).then(pl.lit("point")).when(comma & ~point).then(pl.lit("comma"))
    for name, character in (("point?", "."), ("comma?", ",")):
        mark = mark.when(digits.str.contains(character, literal=True)).then(pl.lit(name))
    return cells.with_columns(value=spelled.cast(pl.Float64)).select(
        "value",
        "is_plain",
        unit=pl.when(pl.col("value").is_not_null()).then(unit.fill_null("")),
        mark=mark.otherwise(pl.lit("none")),
        is_code=text.str.contains(_CODE)
        | ((unit != "") & digits.str.contains(_CODE))
        # Letters and digits with nothing between them, as in A123, make a name. So does HB 606.
        | (pl.col("before").str.contains("[A-Za-z]$|^[A-Z]{1,2} $") & ~digits.str.contains("[.,]")),
    )


def unit_named(text: str) -> str:
    """Return a unit without what varies in its spelling: case, dots, spaces and a plural's s.

    >>> unit_named("Sq. Yards"), unit_named("MW"), unit_named("mW")
    ('sqyard', 'MW', 'mW')
    """
    unit = re.sub(r"[.\s]", "", text)
    if len(unit) == 2 and unit[0] in "mM" and unit[1].isupper():
        return unit
    unit = unit.lower()
    return unit.removesuffix("s") if len(unit) > 2 and unit.isalpha() else unit


def is_money(unit: str) -> bool:
    return any(unicodedata.category(character) == "Sc" for character in unit)


@lru_cache(maxsize=4_096)
def _meaning(before: str, after: str) -> tuple[str, int, str] | None:
    """Return the sign, the power of ten and the unit that surround some digits, or None."""
    before, after = (
        re.sub(r"\s", " ", re.sub("[\u2212\u2013]", "-", text)) for text in (before, after)
    )
    # These endings say nothing: 12,- and 500/- and 3rd.
    after, minuses = re.sub(r"^[.,/]-+|^\.$|^(?:st|nd|rd|th)\b", "", after), 0
    if "(" in before and ")" in after:
        before, after, minuses = before.replace("(", "", 1), after.replace(")", "", 1), 1
    if after.endswith("-"):
        after, minuses = after[:-1], minuses + 1
    if not (start := _BEFORE.fullmatch(before)):
        return None
    if (symbol := start["symbol"]) not in ("", "%") and not is_money(symbol):
        return None
    minuses += (start["sign"] + start["late_sign"]).count("-")
    currency, power = (start["letters"] or "") + symbol, 0
    if word := _WORD.match(after):
        name = word[1].lower()
        power = _POWERS.get(name.removesuffix("s"), 0)
        if currency or is_money(after):
            power = power or _POWERS_OF_MONEY.get(name, 0)
        elif not after.startswith(" "):
            power = power or _ATTACHED_POWERS.get(word[1], 0)
    unit = (after[word.end() :] if word and power else after).strip(" +")
    if minuses > 1 or not (not unit or is_money(unit) or _UNIT.fullmatch(unit)):
        return None
    return "-" * minuses, power, unit_named(currency + unit)
