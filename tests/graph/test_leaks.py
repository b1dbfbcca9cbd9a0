"""No row's features tell its own target. The labels are random, so an honest AUC is 0.5."""

from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from polars.testing import assert_frame_equal
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import streamscale as ss
from streamscale.backends.eager.folds import fold_of, folds_of
from streamscale.sklearn import Transformer
from tests.support import fit, lake_of

ROWS = 8000
TREE = ss.Auto(model="tree", target="y")
STEPS = {"auto": [TREE], "target": [ss.Target("shop", target="y"), ss.Standard("x")]}


def sales(rows=ROWS, seed=0, shops=2000, signal=0.0):
    random = np.random.default_rng(seed)
    shop = random.integers(0, shops, rows)
    chance = 0.5 + signal * np.random.default_rng(9).uniform(-1, 1, shops)[shop]
    minutes = pl.Series(random.integers(0, 500_000, rows))
    return pl.DataFrame(
        {
            "row": np.arange(rows) + seed * rows,
            "shop": [f"s{n}" for n in shop],
            "x": random.normal(50, 10, rows),
            "sold": datetime(2024, 1, 1) + minutes * 60_000_000 * pl.Series([1]).cast(pl.Duration),
            "y": (random.random(rows) < chance).astype(int),
            "day": [date(2024, 1, 1 + n) for n in np.arange(rows) * 4 // rows],
        }
    ).with_columns(pl.col("sold").dt.strftime("%d/%m/%Y %H:%M"))


SALES = sales()


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    root = tmp_path_factory.mktemp("days")
    for (day,), rows in SALES.partition_by("day", as_dict=True, include_key=False).items():
        rows.write_parquet(root / f"day={day}" / "part.parquet", mkdir=True)
    return root


@pytest.fixture(scope="module", params=STEPS)
def scaler(request, days):
    return ss.fit(days, STEPS[request.param])


def auc(values, labels=SALES["y"]):
    return roc_auc_score(labels, values)


def test_every_route_gives_out_of_fold_values_unasked(scaler, days, tmp_path, cli):
    expected = scaler.transform(SALES, training=True)["shop"]
    assert abs(auc(expected) - 0.5) < 0.03
    assert auc(scaler.transform(SALES, training=False)["shop"]) > 0.75
    at = scaler.output_columns.index("shop")
    scaler.save("saved")
    scaler.write(days, "written")
    assert cli("transform", "saved", days, "-o", "typed")[0] == 0
    frozen = Transformer.from_scaler(scaler).fit(SALES).set_output(transform="polars")
    routes = {
        "frame": scaler.transform(SALES)["shop"],
        "loaded": ss.load("saved").transform(SALES)["shop"],
        "lazy": scaler.transform(SALES.lazy()).collect()["shop"],
        "path": scaler.transform(days).collect()["shop"],
        "arrow": scaler.transform(SALES.to_arrow())["shop"],
        "reader": scaler.transform(SALES.to_arrow().to_reader(999)).read_all()["shop"],
        "pandas": scaler.transform(SALES.to_pandas())["shop"],
        "dask": scaler.transform(dd.from_pandas(SALES.to_pandas(), 3))["shop"].compute(),
        "records": [scaler.transform_row(row)["shop"] for row in SALES[:200].to_dicts()],
        "matrix": scaler.to_matrix(SALES)[:, at],
        "matrix of records": scaler.to_matrix(SALES[:200].to_dicts())[:, at],
        "batches": next(scaler.batches(days, ROWS, format="numpy", label="y"))[0][:, at],
        "written": pl.read_parquet("written")["shop"],
        "typed": pl.read_parquet("typed")["shop"],
        "scikit-learn": frozen.transform(SALES)["shop"],
    }
    for route, found in routes.items():
        assert_array_equal(found, expected[: 200 if "records" in route else ROWS], route)


def test_a_shuffle_and_one_command_do_not_leak(days, cli):
    flags = ["--for", "tree", "--target", "y", "--save", "saved"]
    assert cli("scale", days, "-o", "out", *flags)[0] == 0
    assert cli("scale", days, "-o", "served", *flags, "--no-training")[0] == 0
    out, served = pl.read_parquet("out"), pl.read_parquet("served")
    features, labels = next(ss.load("saved").batches(days, ROWS, shuffle=True, label="y"))
    assert auc(out["shop"]) == pytest.approx(auc(features["shop"], labels))
    assert auc(out["shop"]) < 0.53 and auc(served["shop"]) > 0.75


@pytest.mark.parametrize("to", [str, ss.delta])
def test_a_resume_replaces_served_values(scaler, days, tmp_path, to):
    out = to(str(tmp_path / "out"))
    scaler.write(days, out, training=False)
    assert [scaler.write(days, out, mode="resume").files for _ in range(2)] == [4, 0]
    written = ss.scan(out).collect()
    assert len(written) == ROWS and auc(written["shop"], written["y"]) < 0.53


def test_data_without_the_target_gets_the_served_values(scaler):
    served = scaler.transform(SALES, training=False).drop("y")
    assert_frame_equal(scaler.transform(SALES.drop("y")), served)
    assert (
        scaler.transform_row(SALES.row(0, named=True), training=False)["shop"] == served[0, "shop"]
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame,
        lambda frame: frame.assign(day=pd.to_datetime(frame["day"].astype(str))),
        lambda frame: frame.assign(sold=pd.to_datetime(frame["sold"], dayfirst=True)),
        lambda frame: frame.astype({"x": "float32", "row": "float32", "shop": "category"}),
        lambda frame: frame.astype({"row": str}),
    ],
    ids=["as read", "key parsed", "dates parsed", "float32", "ids as text"],
)
@pytest.mark.parametrize("are_hashed", [False, True], ids=["blocks", "hashed"])
def test_folds_are_the_same_in_other_types(days, change, are_hashed, monkeypatch):
    if are_hashed:
        monkeypatch.setattr("streamscale.fitting.plan.folds.event_time", lambda *_: None)
    scaler = ss.fit(days, TREE)
    frame = change(pd.read_parquet(days))
    found = scaler.transform(frame, training=True)["shop"]
    assert_array_equal(found, scaler.transform(days).collect()["shop"])


ALIKE = [
    [1, 1.0, True, "1", "01", "+1.", "1e0", "TRUE", Decimal("1.00"), np.float32(1)],
    [0.1, "0.1", ".1", np.float32(0.1), Decimal("0.1")],
    [None, float("nan"), "", "NA", "nan"],
    [date(2024, 3, 2), datetime(2024, 3, 2), "2024-03-02", "2/3/2024", "03/02/24", "2 Mar 2024"],
    [
        datetime(2024, 3, 20, 23, 30, 5, tzinfo=UTC),
        datetime(2024, 3, 21, 9, 30, 5, tzinfo=timezone(timedelta(hours=10))),
        *("2024-03-21T09:30:05.25+10:00", "3/20/2024 11:30:05 PM"),
    ],
    [time(0, 1), timedelta(minutes=1)],
    ["31/02/2024"],
    ["1.2.3.4"],
    ["word", b"word"],
]


def test_a_fold_goes_by_meaning_in_a_frame_and_in_a_record():
    count, precisions, seen = 2**30, [pl.Float32()], set()
    for values in ALIKE:
        folds = {folds_of([pl.Series([x])], count, precisions)[0] for x in values}
        folds |= {fold_of([None if x != x else x], count, precisions) for x in values}
        assert len(folds) == 1 and folds.isdisjoint(seen), values
        seen |= folds
    texts = [x for values in ALIKE for x in values if isinstance(x, str)]
    for given in (precisions, ()):
        each = [fold_of([text], count, given) for text in texts]
        assert folds_of([pl.Series(texts)], count, given).tolist() == each


def test_long_ids_stay_apart():
    rows = SALES.sort("shop").select("shop", "y", user_id=pl.int_range(ROWS) + 10**12)
    found = ss.fit(rows, ss.Target("shop", target="y")).transform(rows)
    assert found.n_unique(["shop"]) > 50


@pytest.mark.parametrize("target", ["flag", "number", "word"])
@pytest.mark.parametrize("shops", [100, 3000])
@pytest.mark.parametrize("training", [None, True])
def test_fitted_rows_whose_folds_have_changed_are_refused(target, shops, training, tmp_path):
    noise = np.random.default_rng(1).lognormal(0, 2, ROWS)
    labels = {"flag": SALES["y"], "number": noise, "word": (noise * 99 % 7).astype(int).astype(str)}
    rows = sales(shops=shops).drop("day", "sold").with_columns(y=labels[target])
    scaler = ss.fit(rows, ss.Target("shop", target="y"))
    rescaled = rows.with_columns(pl.col("x") / 100).sample(fraction=1, shuffle=True, seed=0)
    with pytest.raises(ss.DataError, match=r"encoded by their own 'y'.*have changed"):
        scaler.transform(rescaled, training=training)
    with pytest.raises(ss.DataError, match="have changed"):
        scaler.write(rescaled, tmp_path / "out", training=training)
    assert not list(tmp_path.rglob("*.parquet"))
    assert len(scaler.transform(rescaled, training=False)) == ROWS


@pytest.mark.parametrize("signal", [0, 0.45])
@pytest.mark.parametrize("shops", [5, 100, 3000])
def test_honest_rows_are_never_refused(signal, shops):
    rows = sales(shops=shops, signal=signal)
    scaler = ss.fit(rows, ss.Target("shop", target="y"))
    new = [sales(size, seed, shops, signal) for seed, size in enumerate([200, ROWS, 5 * ROWS], 1)]
    for data in (*new, rows[::3], rows.filter(y=1), pl.concat([rows, rows, new[1]])):
        assert len(scaler.transform(data)) == len(data)
    for data in new:  # With no way to find their folds, new rows get the served values.
        few = data.select("shop", "y")
        assert_frame_equal(scaler.transform(few), scaler.transform(few, training=False))
    if shops > 5:
        with pytest.raises(ss.DataError, match="lacks some"):
            scaler.transform(rows.select("shop", "y"))


def test_changed_rows_in_many_small_files_are_refused(tmp_path):
    lake = lake_of(
        tmp_path / "lake", SALES.with_columns(pl.col("x") * 100).drop("day", "sold"), 100
    )
    scaler = ss.fit(SALES.drop("day", "sold"), TREE)
    with pytest.raises(ss.DataError, match="have changed"):
        scaler.write(lake, tmp_path / "out")
    with pytest.raises(ss.DataError, match="have changed"):
        scaler.transform(lake).collect()
    assert not (tmp_path / "out/_SUCCESS").exists()


@pytest.mark.parametrize("shops", [200, 2000])
def test_a_target_that_is_fixed_for_each_category_is_not_refused(shops):
    prices = np.random.default_rng(0).lognormal(size=shops).round(2)
    price = pl.lit(pl.Series(prices)).gather(pl.col("shop").str.slice(1).cast(int))
    old, new = (sales(seed=seed, shops=shops).with_columns(y=price) for seed in (0, 1))
    assert len(ss.fit(old, ss.Target("shop", target="y")).transform(new)) == ROWS


@pytest.mark.parametrize("changed", [0.03, 0.2])
def test_a_later_snapshot_of_the_same_customers_is_not_refused(changed):
    flips = pl.Series(np.random.default_rng(5).random(ROWS) < changed).cast(int)
    later = SALES.with_columns(x=sales(seed=1)["x"], y=pl.col("y") ^ flips)
    assert len(ss.fit(SALES, TREE).transform(later)) == ROWS


def test_a_label_under_another_name_gets_out_of_fold_values(scaler):
    features, labels = next(scaler.batches(SALES.rename({"y": "won"}), ROWS, label="won"))
    assert auc(features["shop"], labels) < 0.53


def test_folds_need_no_column_that_is_dropped_or_excluded():
    scaler = ss.fit(SALES, TREE, exclude="sold")
    found = scaler.transform(SALES.drop("row", "sold"))
    assert_frame_equal(found, scaler.transform(SALES, training=True).drop("sold"))


@pytest.mark.parametrize(
    ("steps", "options"), [(TREE, {}), (ss.Target("shop", target="y"), {"exclude": "row"})]
)
def test_an_id_splits_the_rows_if_the_features_cannot(steps, options, tmp_path):
    rows = sales(shops=200, signal=0.4).select("row", "shop", "y")
    ss.fit(rows[:6000], steps, **options).save(tmp_path / "saved")
    scaler = ss.load(tmp_path / "saved").update(rows[6000:])
    assert auc(scaler.transform(rows)["shop"], rows["y"]) > 0.7


def complaints(reason):
    """`reason` is set only where the label is 1."""
    random = np.random.default_rng(0)
    labels = pl.Series("y", random.integers(0, 2, ROWS))
    texts = {name: random.integers(0, 6, ROWS).astype(str) for name in "ab"}
    return pl.DataFrame(texts).with_columns(labels, reason=pl.when(labels == 1).then(reason))


def tree_score(features, labels):
    tree = DecisionTreeClassifier(min_samples_leaf=5, random_state=0)
    return cross_val_score(tree, features, labels, scoring="roc_auc").mean()


FREE_TEXT = pl.format("complaint {}", pl.int_range(ROWS))


@pytest.mark.parametrize(
    ("steps", "reason", "exclude"),
    [
        ([TREE], pl.lit("late"), "reason"),
        ([TREE], FREE_TEXT, "reason"),
        ([TREE], FREE_TEXT, None),
        ([ss.Target("a", "b", target="y")], pl.lit("late"), "reason"),
        ([ss.Target("a", "b", target="y")], pl.lit("late"), None),
        ([ss.Target("a", target="y"), ss.Target("b", target="reason")], pl.lit("late"), None),
    ],
)
def test_a_column_that_the_model_lacks_does_not_leak_through_the_folds(steps, reason, exclude):
    rows = complaints(reason)
    scaler = fit(rows, steps, exclude=exclude)
    assert tree_score(scaler.to_matrix(rows), rows["y"]) < 0.55


def test_folds_that_tell_the_target_are_refused_without_their_columns(tmp_path):
    rows = complaints(pl.lit("late")).drop("b")
    scaler = fit(rows, ss.Target("a", target="y"))
    with pytest.raises(ss.UsageError, match="folds come from 'reason' too"):
        scaler.write(rows, tmp_path / "out", columns=["a", "y"])
    with pytest.raises(ss.UsageError, match="folds come from 'reason' too"):
        scaler.to_matrix(rows)
    with pytest.raises(ss.UsageError, match="folds come from 'reason' too"):
        scaler.batches(rows, 100, format="numpy", label="y")
    assert "reason" in next(scaler.batches(rows, 100, label="y"))[0].columns


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("before", [[], [ss.Standard("y")]], ids=repr)
def test_scikit_learn_leaves_the_target_out(before, sparse):
    rows = SALES.select("y", "shop", "x").to_pandas()
    transformer = Transformer([*before, ss.Auto(model="linear", target="y")], sparse_output=sparse)
    pipeline = make_pipeline(transformer, LogisticRegression())
    assert cross_val_score(pipeline, rows, rows["y"], scoring="roc_auc").mean() < 0.53
    names = transformer.fit(rows).get_feature_names_out().tolist()
    assert names == transformer.scaler_.output_columns and "y" not in names
    assert transformer.transform(rows).shape[1] == len(names)


@pytest.mark.parametrize("on_target", [ss.Log("y"), ss.OneHot("y"), ss.Impute("y", indicator=True)])
@pytest.mark.parametrize("last", STEPS.values(), ids=STEPS)
def test_a_transformed_target_is_no_feature(on_target, last):
    rows = SALES.select("shop", "x", "y")
    scaler, plain = ss.fit(rows, [on_target, *last]), ss.fit(rows, last)
    assert scaler.output_columns == plain.output_columns
    matrix = plain.to_matrix(rows)
    assert_array_equal(scaler.to_matrix(rows), matrix)
    assert_array_equal(next(scaler.batches(rows, ROWS, format="numpy")), matrix)
    assert_array_equal(next(scaler.batches(rows, ROWS, format="numpy", label="y"))[0], matrix)
    assert [x.name for x in scaler.to_onnx(matrix=True).graph.input] == ["shop", "x"]
    assert_frame_equal(scaler.transform(rows.drop("y")), plain.transform(rows.drop("y")))
    alone = ss.fit(rows, on_target)
    assert scaler.select("y").output_columns == alone.output_columns
    assert_frame_equal(*(s.transform(rows)[alone.output_columns] for s in (scaler, alone)))


PRICES = SALES.select("x", size=pl.col("row") % 7 + 0.5, price=(pl.col("x") / 10).exp())


@pytest.mark.parametrize("form", ["numpy", "polars"])
def test_the_source_of_a_derived_label_is_no_feature(form):
    steps = [ss.Derive(log_price="ln(price)"), ss.Auto(model="tree")]
    for scaler in (ss.fit(PRICES, steps), ss.fit(PRICES, steps, exclude="price")):
        features, labels = next(scaler.batches(PRICES, ROWS, format=form, label="log_price"))
        assert_array_equal(features, PRICES.select("x", "size"))
        np.testing.assert_allclose(labels, PRICES["price"].log())


@pytest.mark.parametrize(
    ("steps", "label"),
    [
        ([ss.Derive(each="price / size"), ss.Standard("price", "x")], "each"),
        ([ss.Derive(log_price="ln(price)", both="price * x")], "log_price"),
        ([ss.Standard("x", by="size")], "size"),
    ],
)
def test_a_feature_that_shares_a_source_with_the_label_is_refused(steps, label):
    with pytest.raises(ss.UsageError, match="would leak into"):
        ss.fit(PRICES, steps).batches(PRICES, 10, label=label)


def test_a_label_may_be_scaled_by_a_feature():
    scaler = ss.fit(PRICES, [ss.Standard("price", by="size"), ss.Standard("size")])
    features, _ = next(scaler.batches(PRICES, 10, label="price"))
    assert features.columns == ["x", "size"]


@pytest.mark.parametrize(
    "step", [ss.Impute("x", by="y"), ss.Standard("x", by="y"), ss.PCA("x", "y")], ids=repr
)
@pytest.mark.parametrize("last", [TREE, ss.Target("shop", target="y")], ids=repr)
def test_a_feature_that_reads_the_target_is_refused(step, last):
    with pytest.raises(ss.UsageError, match="target 'y' would leak"):
        ss.fit(SALES.select("shop", "x", "y"), [step, last])


@pytest.mark.parametrize(
    "then", [ss.Target("shop", target="x"), ss.Ordinal("shop"), ss.Frequency("shop")], ids=repr
)
def test_a_targets_mean_is_not_encoded_again(then):
    with pytest.raises(ss.UsageError, match=r"Derive\(shop_2='shop'\)"):
        ss.fit(SALES, [ss.Target("shop", target="y"), then])


def test_a_copy_takes_a_second_target():
    steps = [ss.Derive(shop_2="shop"), ss.Target("shop", target="y")]
    both = ss.fit(SALES, [*steps, ss.Target("shop_2", target="x")]).transform(SALES[["shop"]])
    alone = ss.fit(SALES, ss.Target("shop", target="x")).transform(SALES[["shop"]])
    np.testing.assert_allclose(both["shop_2"], alone["shop"], 1e-14)


@pytest.mark.parametrize("unit", [1e160, 1e300, 1e-170])
@pytest.mark.parametrize("training", [False, True])
def test_the_unit_of_the_target_changes_nothing(unit, training):
    rows, step = sales(shops=50).drop("y"), ss.Target("shop", target="x")
    scaled = rows.with_columns(pl.col("x") * unit)
    expected = ss.fit(rows, step).transform(rows, training=training)["shop"]
    found = ss.fit(scaled, step).transform(scaled, training=training)["shop"]
    np.testing.assert_allclose(found / unit, expected, 1e-12)
