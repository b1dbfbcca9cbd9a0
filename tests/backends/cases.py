"""What every backend is tried on. A new step is a line in `CHAINS`."""

import struct
from datetime import date
from decimal import Decimal

import numpy as np
import polars as pl

import streamscale as ss
from streamscale.extend import AllColumns, Formula, Node, maximum, minimum, where
from tests.extend.steps import EveryOperator, Share

NAMES = [
    "*",
    "^a$",
    'say "hi"',
    "it's; DROP TABLE t --",
    "naïve 数",
    "select",
    "a.b",
    "_v1",
    "100%s\\",
    "_1",
    "t",
]
WORDS = ["O'Neil", 'q"', "a\\", "%s?", "null ", "é", "x,y\n", "--"]
CONTROLS = ["\x1b[31mred", '\x1b]0;it\'s "a" \\ `b`\x07', "\x9b2J", "a\rb\n", "\u202eé😀", "\x7f"]
CHAINS = [
    ("real", lambda c, _: [ss.Standard(c)]),
    ("whole", lambda c, _: [ss.Robust(c)]),
    ("single", lambda c, _: [ss.MaxAbs(c)]),
    ("real", lambda c, _: [ss.MinMax(c, feature_range=(-1, 0.3), clip=True)]),
    ("tiny", lambda c, _: [ss.Log(c), ss.Scale(c, center="median", scale="l1")]),
    ("whole", lambda c, _: [ss.Scale(c, scale="nonzero_median")]),
    ("real", lambda c, keys: [ss.Standard(c, by=keys[0])]),
    ("single", lambda c, keys: [ss.Robust(c, by=keys)]),
    ("real", lambda c, _: [ss.Impute(c, indicator=True), ss.Log(c)]),
    ("whole", lambda c, _: [ss.Impute(c, strategy="most_frequent")]),
    ("whole", lambda c, _: [ss.Impute(c, strategy="mean"), ss.Ordinal(c)]),
    ("single", lambda c, _: [ss.Clip(c), ss.Impute(c, strategy="constant", value=0.1)]),
    ("real", lambda c, _: [ss.Clip(c, lower=0), ss.Standard(c)]),
    ("whole", lambda c, _: [ss.Quantile(c, n_quantiles=30)]),
    ("real", lambda c, _: [ss.Quantile(c, output="normal", n_quantiles=40)]),
    ("real", lambda c, _: [ss.Bins(c)]),
    ("single", lambda c, keys: [ss.Impute(c, by=keys, indicator=True), ss.Clip(c, by=keys[0])]),
    ("text", lambda c, keys: [ss.Impute(c, strategy="most_frequent", by=keys[0])]),
    ("whole", lambda c, keys: [ss.Impute(c, strategy="most_frequent", by=keys)]),
    ("real", lambda c, _: [ss.Derive(**{f"{c}_square": '"{}" ^ 2'.format(c.replace('"', '""'))})]),
    ("real", lambda c, _: [ss.Power(c)]),
    ("whole", lambda c, _: [ss.Clip(c, lower=0.5), ss.Power(c, method="box-cox")]),
    ("single", lambda c, _: [ss.Piecewise(c, n_knots=4)]),
    ("whole", lambda c, _: [ss.Bins(c, strategy="uniform"), ss.OneHot(c)]),
    ("text", lambda c, _: [ss.OneHot(c, max_categories=4, drop="first")]),
    ("text", lambda c, _: [ss.OneHot(c, min_frequency=0.1, unknown="infrequent")]),
    ("text", lambda c, _: [ss.Ordinal(c, start=2, unknown_value=0, missing_value=1)]),
    ("text", lambda c, _: [ss.Ordinal(c), ss.MinMax(c)]),
    ("text", lambda c, _: [ss.OneHot(c, categories=[WORDS[7], None, WORDS[0]])]),
    ("whole", lambda c, _: [ss.Ordinal(c, order="frequency")]),
    ("text", lambda c, _: [ss.Frequency(c)]),
    ("text", lambda c, _: [ss.Missing(c, values=WORDS[:3]), ss.OneHot(c)]),
    ("whole", lambda c, _: [ss.Missing(c, values=[-1, 0.5]), ss.Impute(c), ss.Standard(c)]),
    ("single", lambda c, _: [ss.Missing(c, values=[0.1, -1]), ss.Robust(c)]),
    ("whole", lambda c, _: [ss.Number(c), ss.MaxAbs(c)]),
    ("single", lambda c, _: [ss.Frequency(c)]),
    ("text", lambda c, _: [ss.Impute(c, strategy="most_frequent", indicator=True)]),
    ("whole", lambda c, _: [ss.OneHot(c, max_categories=5)]),
    ("single", lambda c, _: [ss.Ordinal(c, unknown_value=None)]),
    ("real", lambda c, _: [ss.Auto(c)]),
    ("real", lambda c, _: [ss.Clip(c, lower=0), ss.MinMax(c, feature_range=(0, 2))]),
    ("real", lambda c, _: [ss.Impute(c, indicator=True), ss.Standard(f"{c}_missing")]),
    ("text", lambda c, _: [ss.OneHot(c), ss.Normalize(f"{c}_O'Neil", f'{c}_q"', f"{c}_null")]),
    ("real", lambda c, _: [ss.Impute(c, indicator=True), ss.PCA(c, f"{c}_missing", whiten=True)]),
    (
        "real",
        lambda c, _: [ss.Impute(c, indicator=True), ss.Normalize(c, f"{c}_missing", norm="l1")],
    ),
    ("single", lambda c, _: [ss.Normalize(c, norm="max")]),
    ("text", lambda c, _: [ss.Target(c, target="amount")]),
    ("whole", lambda c, _: [ss.Target(c, target="class", smooth=2)]),
    ("real", lambda c, _: [ss.Auto(c, model="linear")]),
    ("real", lambda c, _: [EveryOperator(c)]),
    ("single", lambda c, _: [Share(c)]),
    ("text", lambda c, _: [Share(c), ss.Standard(c)]),
]


FORMULAS = {
    "sin": (lambda a, b: a.sin() + b.cos(), lambda a, b: np.sin(a) + np.cos(b)),
    "floor": (lambda a, b: a.floor() - b.ceil(), lambda a, b: np.floor(a) - np.ceil(b)),
    "pow": (lambda a, b: a**b, lambda a, b: (a + 0.0) ** b),
    "powers": (lambda a, b: a**3 + 2**b, lambda a, b: a**3 + 2**b),
    "min": (minimum, np.minimum),
    "max": (lambda a, b: maximum(a, 0.5) * b, lambda a, b: np.maximum(a, 0.5) * b),
    "order": (
        lambda a, b: (a < b) + 2 * (a <= b) + 4 * (a > b) + 8 * (a >= b),
        lambda a, b: (a < b) + 2 * (a <= b) + 4 * (a > b) + 8 * (a >= b),
    ),
    "equal": (lambda a, b: (a == b) - (a != 1), lambda a, b: 1.0 * (a == b) - (a != 1)),
    "logic": (
        lambda a, b: ((a > 0) & (b > 0)) | ~(a < 2),
        lambda a, b: ((a > 0) & (b > 0)) | ~(a < 2),
    ),
    "where": (lambda a, b: where(a > 0, a.log(), b), lambda a, b: np.where(a > 0, np.log(a), b)),
    "unknown": (
        lambda a, b: where(a.sqrt() > 1, 5, b),
        lambda a, b: np.where(a < 0, np.nan, np.where(a > 1, 5, b)),
    ),
}


class Formulas(AllColumns):
    def outputs(self, xs):
        return [*xs, *FORMULAS]

    def build(self, xs, found):
        return [Node(Formula.of(ours), xs, name) for name, (ours, _) in FORMULAS.items()]


def column(kind, random, rows, is_new):
    if kind == "text":
        values = pl.Series(
            random.choice(
                WORDS[: 6 + 2 * is_new],
                rows,
                p=None if is_new else [0.3, 0.3, 0.15, 0.15, 0.05, 0.05],
            )
        )
    elif kind == "whole":
        values = pl.Series(random.poisson(3 + is_new, rows) - 2)
    else:
        numbers = random.standard_t(3, rows) * (1 + 2 * is_new)
        numbers = (
            numbers.round(1) if kind == "single" else numbers * (1e-13 if kind == "tiny" else 1)
        )
        numbers[random.integers(0, rows, 10)] = [np.nan, np.inf, -np.inf, 0.0, -0.0] * 2
        values = pl.Series(numbers, dtype=pl.Float32 if kind == "single" else pl.Float64)
    return values.scatter(np.unique(random.integers(0, rows, rows // 10)), None)


OTHER_TYPES = pl.DataFrame(
    {
        "row": [0, 1, 2],
        "d": [date(2024, 1, 2), date(1960, 1, 1), None],
        "b": [True, False, None],
        "m": [Decimal("1.10"), Decimal("2.25"), None],
        "id": [2**60 + 1, 2**60, 5],
    }
)


def narrow_logs(rows):
    """A scaler and its data, whose scaling magnifies the last bit of a logarithm to about 1e-6."""
    noise = np.random.default_rng(0).normal(size=rows)
    sizes = [1e9, -3e15, 1e300, 2e4]
    data = pl.DataFrame({f"x{n}": size * (1 + noise / 1e9) for n, size in enumerate(sizes)})
    steps = [ss.Log(*data.columns), ss.Robust(*data.columns)]
    return ss.fit(data := data.with_row_index("row"), steps), data


def assert_close(got, expected, *, nan_is_null):
    """Within the documented tolerance: 1e-9 for float64 and 1e-6 for float32, the rest exactly."""
    for values, wanted in zip(got, expected, strict=True):
        if wanted.dtype == pl.String:
            assert list(values) == wanted.to_list()
            continue
        nulls = [value is None for value in values]
        assert nan_is_null or nulls == [value is None for value in wanted], wanted.name
        tolerance = 1e-6 if wanted.dtype == pl.Float32 else 1e-9
        np.testing.assert_allclose(
            np.array(values, float),
            wanted.cast(pl.Float64).to_numpy(),
            tolerance,
            tolerance,
            err_msg=wanted.name,
        )


def bits(row):
    return [
        (
            name,
            ("nan" if value != value else struct.pack("d", value))
            if isinstance(value, float)
            else (type(value), value),
        )
        for name, value in row.items()
    ]


def run_onnx(scaler, data, *, matrix=False):
    import onnx
    import onnxruntime

    model = scaler.to_onnx(matrix=matrix)
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    assert [tensor.name for tensor in session.get_inputs()] == scaler.input_columns
    names = [tensor.name.removesuffix("_out") for tensor in session.get_outputs()]
    assert names == (["features"] if matrix else scaler.output_columns)
    kinds = {"tensor(double)": np.float64, "tensor(float)": np.float32, "tensor(int64)": np.int64}
    feed = {}
    for tensor in session.get_inputs():
        values = data[tensor.name].alias("v")
        values = values.to_physical() if values.dtype == pl.Date else values
        feed[tensor.name] = (
            np.array(values.to_list(), kinds[tensor.type])
            if tensor.type in kinds
            else values.fill_null("").to_numpy()
        )
    return session.run(None, feed)
