"""scikit-learn's searches and settings reach the steps."""

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import streamscale as ss
from streamscale.sklearn import Transformer
from tests.extend.test_every_step import STEPS

X = np.random.default_rng(0).random((300, 1))


@pytest.mark.parametrize(
    ("steps", "name"),
    [
        (ss.Bins("x0"), "transformer__steps__n_bins"),
        ([ss.Impute(), ss.Bins("x0")], "transformer__steps__1__n_bins"),
    ],
)
def test_a_search_over_an_option(steps, name):
    given = repr(steps)
    search = GridSearchCV(make_pipeline(Transformer(steps), Ridge()), {name: [2, 20, 3]}, cv=2)
    search.fit(X, X[:, 0])
    assert search.best_params_ == {name: 20} and search.best_estimator_.get_params()[name] == 20
    assert len(np.unique(search.best_estimator_[0].transform(X))) == 20
    assert repr(steps) == given


def test_every_step_takes_its_own_parameters_back():
    others = [
        ss.Window("x", by="k", over=["1d", "2d"]),
        ss.Lag("x", n=2),
        ss.Cross("a", "b", name="c"),
    ]
    for step in [*(step for steps, _ in STEPS for step in steps), *others]:
        assert clone(step).set_params(**step.get_params()) == step


def test_new_options_are_checked_and_spare_a_fitted_scaler():
    step, frame = ss.Auto(), pl.DataFrame({"x": [1.0, 2.0, 4.0]})
    scaler = ss.fit(frame, step)
    expected = ss.fit(frame, step).update(frame).transform(frame)
    step.set_params(model="tree")
    assert scaler.update(frame).transform(frame).equals(expected)
    assert ss.Derive(z="x + 1").set_params(z="y").columns == ("y",)
    with pytest.raises(ss.UsageError, match="n_bins"):
        ss.Bins().set_params(n_bins=0)
    with pytest.raises(ss.UsageError, match="Did you mean 'n_bins'"):
        ss.Bins().set_params(bins=3)
    with pytest.raises(ss.UsageError, match="names no step"):
        Transformer([ss.Bins()]).set_params(steps__1__n_bins=3)


@pytest.mark.parametrize(
    ("interface", "kind"), [("sparray", sparse.csr_array), ("spmatrix", sparse.csr_matrix)]
)
def test_sparse_interface(interface, kind):
    with config_context(sparse_interface=interface):
        assert type(Transformer(ss.MaxAbs(), sparse_output=True).fit_transform(X)) is kind
        for given in (sparse.csr_array(X), sparse.csr_matrix(X)):
            fitted = Transformer(ss.MaxAbs()).fit(given)
            assert type(fitted.transform(given)) is type(fitted.inverse_transform(given)) is kind
