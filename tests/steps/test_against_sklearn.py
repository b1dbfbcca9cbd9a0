"""Each step beside its twin, fitted whole and over several files. A new step is a line here."""

import warnings

import numpy as np
import polars as pl
import pytest
from sklearn import preprocessing as sk
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

import streamscale as ss
from tests.support import fit, lake_of

LOG = sk.FunctionTransformer(lambda x: np.sign(x) * np.log1p(abs(x)))


class Formula:
    """A twin for steps that scikit-learn lacks: a function of the training and the new values."""

    def __init__(self, function):
        self.function = function

    def fit(self, train):
        self.train = train
        return self

    def transform(self, values):
        return self.function(self.train, values)


def median(x):
    return np.nanmedian(x, axis=0)


def winsorised(train, x):
    return np.clip(x, *np.nanpercentile(train, [5, 90], axis=0))


def clipped_then_standard(train, x):
    return sk.StandardScaler().fit(winsorised(train, train)).transform(winsorised(train, x))


def bins(**options):
    return sk.KBinsDiscretizer(
        encode="ordinal", subsample=None, quantile_method="linear", **options
    )


NUMERIC = [
    (ss.Standard(), sk.StandardScaler()),
    (ss.Standard(center=False), sk.StandardScaler(with_mean=False)),
    (ss.Standard(ddof=1), Formula(lambda t, x: (x - np.nanmean(t, 0)) / np.nanstd(t, 0, ddof=1))),
    (ss.Robust(), sk.RobustScaler()),
    (
        ss.Robust(center=False, quantile_range=(5, 90)),
        sk.RobustScaler(with_centering=False, quantile_range=(5, 90)),
    ),
    (ss.Robust(unit_variance=True), sk.RobustScaler(unit_variance=True)),
    (ss.MaxAbs(), sk.MaxAbsScaler()),
    (ss.MinMax(), sk.MinMaxScaler()),
    (ss.MinMax(feature_range=(-1, 3), clip=True), sk.MinMaxScaler((-1, 3), clip=True)),
    (ss.Scale(), Formula(lambda t, x: x)),
    (ss.Scale(center="mean"), sk.StandardScaler(with_std=False)),
    (
        ss.Scale(center="median", scale="l1"),
        Formula(lambda t, x: (x - median(t)) / np.nanmean(abs(t - median(t)), 0)),
    ),
    (
        ss.Scale(center="min", scale="std"),
        Formula(lambda t, x: (x - np.nanmin(t, 0)) / np.nanstd(t, 0)),
    ),
    (
        ss.Scale(center="median", scale="nonzero_median"),
        Formula(lambda t, x: (x - median(t)) / median(np.where(t == 0, np.nan, abs(t)))),
    ),
    (ss.Impute(), SimpleImputer(strategy="median")),
    (ss.Impute(strategy="mean"), SimpleImputer(strategy="mean")),
    (ss.Impute(strategy="most_frequent"), SimpleImputer(strategy="most_frequent")),
    (
        ss.Impute(strategy="constant", value=-2.5),
        SimpleImputer(strategy="constant", fill_value=-2.5),
    ),
    (ss.Clip(quantile_range=(5, 90)), Formula(winsorised)),
    (ss.Clip(upper=2), Formula(lambda t, x: np.minimum(x, 2))),
    (ss.Log(), LOG),
    (ss.Quantile(n_quantiles=100), sk.QuantileTransformer(n_quantiles=100, subsample=None)),
    (ss.Quantile(), sk.QuantileTransformer(subsample=None)),
    (
        ss.Quantile(output="normal", n_quantiles=50),
        sk.QuantileTransformer(n_quantiles=50, output_distribution="normal", subsample=None),
    ),
    (
        [ss.Impute(), ss.Bins(n_bins=7)],
        make_pipeline(SimpleImputer(strategy="median"), bins(n_bins=7)),
    ),
    (
        [ss.Impute(), ss.Bins(strategy="uniform")],
        make_pipeline(SimpleImputer(strategy="median"), bins(strategy="uniform")),
    ),
    ([ss.Impute(strategy="mean"), ss.Robust()], make_pipeline(SimpleImputer(), sk.RobustScaler())),
    (
        [ss.Impute(strategy="mean"), ss.Log(), ss.Standard()],
        make_pipeline(SimpleImputer(), LOG, sk.StandardScaler()),
    ),
    (
        [ss.Log(), ss.Impute(strategy="constant", value=9), ss.MinMax()],
        make_pipeline(LOG, SimpleImputer(strategy="constant", fill_value=9), sk.MinMaxScaler()),
    ),
    ([ss.Clip(quantile_range=(5, 90)), ss.Standard()], Formula(clipped_then_standard)),
    (
        [ss.Standard(), ss.Impute(), ss.MaxAbs()],
        make_pipeline(sk.StandardScaler(), SimpleImputer(strategy="median"), sk.MaxAbsScaler()),
    ),
]


def numbers(seed, rows):
    random = np.random.default_rng(seed)
    columns = [
        random.normal(5, 3, rows),
        random.lognormal(0, 1, rows),
        random.poisson(2, rows),
        -random.gamma(2, 2, rows).round(1),
    ]
    matrix = np.column_stack(columns) * (1 + seed / 2)
    matrix[random.random(matrix.shape) < 0.1] = np.nan
    return matrix


@pytest.fixture(params=["whole", "in files"])
def spread(request, tmp_path):
    return lambda frame: frame if request.param == "whole" else lake_of(tmp_path, frame, 5)


@pytest.mark.parametrize(("steps", "twin"), NUMERIC, ids=[repr(steps) for steps, _ in NUMERIC])
def test_numeric_steps(steps, twin, spread):
    train, names = numbers(0, 701), list("abcd")
    new = np.vstack([train, numbers(2, 200)])
    scaler = fit(
        spread(pl.DataFrame(train, names).with_columns(pl.col("a", "c").fill_nan(None))), steps
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        expected = twin.fit(train).transform(new)
    np.testing.assert_allclose(
        scaler.transform(pl.DataFrame(new, names)).to_numpy(), expected, rtol=1e-9, atol=1e-12
    )


def words(seed, rows):
    random = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "w": random.choice(list("zéBa9cQ"), rows, p=[0.4, 0.2, 0.15, 0.15, 0.06, 0.03, 0.01]),
            "k": random.integers(9, 11, rows),
            "tied": np.arange(rows) % 4,
        }
    )


LIMITS = [
    {},
    {"min_frequency": 30},
    {"min_frequency": 0.1},
    {"max_categories": 1},
    {"max_categories": 3},
    {"max_categories": 4},
    {"max_categories": 7},
    {"max_categories": 5, "min_frequency": 90},
]
NEW = pl.concat([words(1, 100), pl.DataFrame({"w": ["new"], "k": [77], "tied": [-1]})])


@pytest.mark.filterwarnings("ignore:Found unknown categories")
@pytest.mark.parametrize(
    "options",
    [*LIMITS, {"drop": "first"}, {"drop": "if_binary"}, {"drop": "first", "max_categories": 3}],
    ids=str,
)
@pytest.mark.parametrize(
    ("unknown", "theirs"), [("ignore", "ignore"), ("infrequent", "infrequent_if_exist")]
)
def test_one_hot(options, unknown, theirs, spread):
    train = words(0, 400)
    scaler = ss.fit(spread(train), ss.OneHot("w", "k", "tied", unknown=unknown, **options))
    twin = sk.OneHotEncoder(sparse_output=False, handle_unknown=theirs, **options).fit(
        train.to_pandas()
    )
    result = scaler.transform(NEW)
    assert result.columns == [
        name.removesuffix("_sklearn") for name in twin.get_feature_names_out()
    ]
    assert set(result.dtypes) == {pl.UInt8}
    np.testing.assert_array_equal(result.to_numpy(), twin.transform(NEW.to_pandas()))


@pytest.mark.parametrize("options", LIMITS, ids=str)
def test_ordinal(options, spread):
    train = words(0, 400)
    scaler = ss.fit(spread(train), ss.Ordinal("w", "k", "tied", **options))
    twin = sk.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1, **options)
    np.testing.assert_array_equal(
        scaler.transform(NEW).to_numpy(), twin.fit(train.to_pandas()).transform(NEW.to_pandas())
    )
