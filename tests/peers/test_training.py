import pytest

from tests.support import held_out_score


@pytest.mark.parametrize(
    ("example", "needs"),
    [("boosting", "xgboost"), ("boosting_lightgbm", "lightgbm"), ("embeddings", "torch")],
)
def test_a_model_learns_from_the_batches(example, needs, flights_lake):
    pytest.importorskip(needs)
    assert held_out_score(example, flights_lake) > 0.8
