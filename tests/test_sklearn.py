import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils import estimator_checks

import streamscale as ss
from streamscale.sklearn import Transformer
from tests.support import sample

X = sample(300).select("x", "heavy", "city").to_pandas().set_index(np.arange(300) * 2)
Y = X["x"] + 3 * (X["city"] == "Oslo")
STEPS = [ss.Standard(), ss.OneHot()]


@pytest.mark.filterwarnings(
    "ignore::streamscale.StreamscaleWarning", "ignore::sklearn.exceptions.SkipTestWarning"
)
@pytest.mark.parametrize(
    ("steps", "is_sparse"),
    [(None, False), (ss.Standard(), False), ([ss.Impute(), ss.Robust()], False), (ss.Log(), True)],
    ids=repr,
)
def test_check_estimator_passes_with_no_exceptions(steps, is_sparse):
    estimator_checks.check_estimator(Transformer(steps, sparse_output=is_sparse))


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "check",
    [
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_global_output_transform_pandas",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_dataframe_column_names_consistency",
    ],
)
def test_checks_on_names_and_outputs(check):
    getattr(estimator_checks, check)("Transformer", Transformer(ss.Standard()))


def test_a_pipeline_predicts_as_scikit_learns_own():
    theirs = ColumnTransformer(
        [("n", StandardScaler(), ["x", "heavy"]), ("c", OneHotEncoder(), ["city"])]
    )
    inside = ColumnTransformer(
        [
            ("n", Transformer(ss.Standard()), ["x", "heavy"]),
            ("c", Transformer(ss.OneHot()), ["city"]),
        ]
    )
    expected = make_pipeline(theirs, Ridge()).fit(X, Y).predict(X)
    for ours in (Transformer(STEPS), inside):
        model = pickle.loads(pickle.dumps(make_pipeline(ours, Ridge()).fit(X, Y)))
        np.testing.assert_allclose(model.predict(X), expected)
    assert list(inside.get_feature_names_out()) == list(theirs.get_feature_names_out())


def test_grid_search_over_steps():
    grid = {
        "transformer__steps": [
            [ss.Bins(n_bins=2), ss.OneHot()],
            [ss.Robust(pl.selectors.float()), ss.OneHot()],
        ]
    }
    search = GridSearchCV(
        make_pipeline(Transformer(), Ridge()), grid, cv=2, error_score="raise"
    ).fit(X, Y)
    assert search.best_index_ == 1


def test_outputs_and_inverse():
    transformer = Transformer(STEPS).fit(X)
    assert isinstance(array := transformer.transform(X), np.ndarray)
    assert transformer.inverse_transform(array)[:, 2].tolist() == X["city"].tolist()
    frame = transformer.set_output(transform="pandas").transform(X)
    assert frame.index.equals(X.index) and frame["city_Oslo"].dtype == np.uint8
    pd.testing.assert_frame_equal(transformer.inverse_transform(frame), X)


def test_partial_fit_agrees_with_fit():
    transformer = Transformer(ss.Standard())
    for batch in np.array_split(X[["x", "heavy"]].to_numpy(), 7):
        transformer.partial_fit(batch)
    np.testing.assert_allclose(transformer.scaler_.params["scale"], X[["x", "heavy"]].std(ddof=0))


def test_a_frozen_scaler_is_never_refitted():
    scaler = ss.fit(sample(5000, seed=9).drop("id", "n"), STEPS)
    expected = scaler.transform(X).to_numpy()
    frozen = Transformer.from_scaler(scaler)
    np.testing.assert_array_equal(frozen.transform(X), expected)
    reversed_table = pa.Table.from_pandas(X.iloc[:, ::-1], preserve_index=False)
    np.testing.assert_array_equal(frozen.transform(reversed_table), expected)
    assert list(frozen.get_feature_names_out()) == scaler.output_columns
    for data in (X, X.to_numpy()):
        np.testing.assert_array_equal(
            clone(make_pipeline(frozen, Ridge())).fit(data, Y)[0].transform(data), expected
        )


@pytest.mark.parametrize("data", [X, pl.from_pandas(X)], ids=type)
@pytest.mark.parametrize(
    "steps",
    [
        [ss.Standard("x"), ss.OneHot()],
        [ss.Bins("x"), ss.OneHot("x"), ss.Target("city", target="y")],
    ],
    ids=repr,
)
def test_sparse_output_holds_what_the_array_does(steps, data):
    dense, sparse = Transformer(steps), clone(Transformer(steps, sparse_output=True))
    for method, arguments in [("fit_transform", (data, Y)), ("transform", (data,))]:
        matrix = getattr(sparse, method)(*arguments)
        assert matrix.format == "csr"
        np.testing.assert_array_equal(matrix.toarray(), getattr(dense, method)(*arguments))


def test_sparse_output_can_be_undone_and_holds_only_numbers():
    transformer = Transformer(ss.OneHot(), sparse_output=True)
    assert transformer.inverse_transform(transformer.fit_transform(X)).tolist() == X.values.tolist()
    with pytest.raises(ss.UsageError, match="'city' comes out as String"):
        Transformer(ss.Standard(), sparse_output=True).fit_transform(X)
