import numpy as np
import polars as pl
import pytest

import streamscale as ss
from tests.support import fit, lake_of

DEVICES = 2000
USUAL = np.random.default_rng(0).normal(20, 6, DEVICES)
MEAN = USUAL[5].item()
NOISES = {
    "v": lambda random, rows: random.normal(0, 1, rows),
    "heavy": lambda random, rows: random.lognormal(0, 2, rows),
    "wild": lambda random, rows: random.standard_cauchy(rows),
    "sparse": lambda random, rows: random.lognormal(0, 1, rows) * (random.random(rows) < 0.05),
    "gaps": lambda random, rows: np.where(random.random(rows) < 0.4, np.nan, random.random(rows)),
    "constant": lambda random, rows: np.full(rows, 3.3),
}
CHAINS = {
    "standard": lambda *names: [ss.Standard(*names, by="device")],
    "robust": lambda *names: [ss.Robust(*names, by="device")],
    "min_max": lambda *names: [ss.MinMax(*names, by="device")],
    "mean": lambda *names: [ss.Impute(*names, strategy="mean", by="device")],
    "median": lambda *names: [ss.Impute(*names, by="device")],
    "clip": lambda *names: [ss.Clip(*names, by="device")],
    "second pass": lambda *names: [ss.Clip(*names), ss.Standard(*names, by="device")],
    "logs": lambda *names: [ss.Impute(*names), ss.Log(*names), ss.Robust(*names, by="device")],
}
V, DEVICE = pl.col("v"), pl.col("device")


def readings(seed, each=30, devices=DEVICES):
    random, rows = np.random.default_rng(seed), int(each * devices)
    device = random.integers(0, devices, rows)
    columns = {name: USUAL[device] + noise(random, rows) for name, noise in NOISES.items()}
    return pl.DataFrame(columns).with_columns(device="d" + pl.Series(device).cast(pl.String))


def spoilt(data, value, *devices):
    return data.with_columns(v=pl.when(DEVICE.is_in(devices)).then(value).otherwise(V))


def verdict(scaler, data, **options):
    return scaler.drift(data, **options).row(0, named=True)


@pytest.mark.parametrize("chain", CHAINS)
def test_thousands_of_groups_are_quiet_and_one_bad_device_is_found(chain, tmp_path):
    old = readings(0)
    fit(old, CHAINS[chain](*NOISES)).save(tmp_path / "saved")
    scaler = ss.load(tmp_path / "saved")
    for data in (old, old.filter(DEVICE == "d3"), readings(1, 0.02), readings(2, 3), readings(3)):
        assert scaler.drift(data)["reason"].drop_nulls().to_list() == []
    found = scaler.drift(spoilt(readings(4), V * 1.8 + 32, "d17")).filter("drifted")
    assert found.select("column", "drifted_groups", "worst_groups").rows() == [
        ("v", 1, "device=d17")
    ]
    assert found["reason"][0].startswith("1 of 2,000 groups drifted: device=d17 (")


@pytest.mark.parametrize("chain", ["standard", "robust"])
@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (V + 1, "the mean moved"),
        ((V - MEAN) * 4 + MEAN, "outside the fitted range"),
        (MEAN, "the spread is"),
        (pl.when(V > MEAN).then(V), "missing or infinite went from 0.0% to"),
    ],
)
def test_each_kind_of_change_in_one_group(chain, value, reason):
    scaler = fit(readings(0, 600, 20), CHAINS[chain]("v"))
    found = verdict(scaler, spoilt(readings(1, 600, 20), value, "d5"))
    assert found["worst_groups"] == "device=d5"
    assert reason in found["reason"] or "apart" in found["reason"]


def test_the_worst_come_first_and_the_overall_measures_stay():
    old, new = readings(0), spoilt(readings(1), V + 20, *(f"d{n}" for n in range(15)))
    new = spoilt(new, V + 500, "d9")
    found = verdict(fit(old, ss.Standard("v", by="device")), new)
    before, now = (data.filter(DEVICE == "d9")["v"].to_numpy() for data in (old, new))
    shift = (now.mean() - before.mean()) / before.std()
    assert f"most of all device=d9 (the mean moved by {shift:+.2g} deviations)" in found["reason"]
    assert (found["drifted_groups"], len(found["worst_groups"].split("; "))) == (15, 10)
    overall = (new["v"].mean() - old["v"].mean()) / old["v"].std(ddof=0)
    assert found["mean_shift"] == pytest.approx(overall)


@pytest.mark.parametrize("value", [V + 1, pl.when(pl.int_range(pl.len()) % 3 > 0).then(V)])
def test_a_change_shared_by_groups_too_small_to_show_it(value):
    scaler = fit(readings(0, 5), ss.Standard("v", by="device"))
    found = verdict(scaler, readings(1, 2).with_columns(v=value))
    assert found["drifted_groups"] == 0
    assert found["reason"].startswith("within the groups of device")


def test_unseen_groups_count_beyond_what_the_fit_predicts():
    scaler, new = fit(readings(0, 200, 10), ss.Robust("v", by="device")), readings(1, 200, 14)
    found = verdict(scaler, new)
    assert found["unseen_group_share"] == pytest.approx((new["device"].str.len_chars() > 2).mean())
    assert "groups of device that the fit never saw" in found["reason"]

    visitors = fit(readings(0, 0.3), ss.Standard("v", by="device"))
    found = verdict(visitors, readings(1, 0.3))
    assert (found["drifted"], found["unseen_group_share"] > 0.6) == (False, True)
    assert verdict(visitors, readings(1, 0.3).with_columns(V * 3))["drifted"]


def test_a_later_overall_step_still_minds_the_mix():
    old = readings(0, 100, 10)
    scaler = fit(old, [ss.Impute("v", by="device"), ss.Standard("v")])
    found = verdict(scaler, old.filter(DEVICE == "d3"))
    assert (found["drifted"], found["drifted_groups"]) == (True, 0)


def test_categories_by_group():
    def sites(seed):
        data = readings(seed, 200, 40)
        return data.with_columns(v=pl.when(V > 12).then(pl.format("c{}", (V // 3).cast(int))))

    scaler = fit(sites(0), ss.Impute("v", strategy="most_frequent", by="device"))
    assert not verdict(scaler, sites(1))["drifted"]
    assert not verdict(scaler, sites(1).filter(DEVICE == "d3"))["drifted"]
    assert verdict(scaler, spoilt(sites(1), pl.lit("c9"), "d3"))["worst_groups"] == "device=d3"


def test_lists_and_weights_are_not_taken_for_more_rows():
    def lumpy(seed):
        weights = np.random.default_rng(seed).lognormal(0, 1, 200 * 300) * 1e200
        return readings(seed, 200, 300).with_columns(w=weights, same=pl.concat_list([V] * 20))

    lists = fit(lumpy(0), ss.Standard("same", by="device"))
    weighted = fit(lumpy(0), ss.Robust("v", by="device"), weight="w")
    assert not any(verdict(scaler, lumpy(1))["drifted"] for scaler in (lists, weighted))
    assert verdict(weighted, spoilt(lumpy(1), V + 50, "d7"))["worst_groups"] == "device=d7"


def test_several_keys_with_gaps_over_many_files(tmp_path):
    def keyed(data):
        return data.with_columns(floor=pl.when(pl.int_range(pl.len()) % 2 > 0).then(1))

    scaler = fit(keyed(readings(0, 400, 5)), ss.Standard("v", by=["device", "floor"]))
    new = keyed(spoilt(readings(1, 400, 5), V + 9, "d2")).cast({"device": pl.Categorical})
    found = verdict(scaler, lake_of(tmp_path / "lake", new, 4))
    assert set(found["worst_groups"].split("; ")) == {"device=d2 floor=1", "device=d2 floor=null"}


def test_a_key_that_is_absent_blank_or_of_another_type():
    scaler, new = fit(readings(0), ss.Standard("v", by="device")), readings(1)
    with pytest.warns(ss.StreamscaleWarning, match="no column 'device'"):
        assert verdict(scaler, new.select(V * 2))["drifted"]
    assert verdict(scaler, new.with_columns(device=np.nan))["unseen_group_share"] == 1
    with pytest.raises(ss.DataError, match="'device' has changed type"):
        scaler.drift(new.with_columns(device=1))


@pytest.mark.parametrize("nothing", [None, []])
def test_lists_that_lost_all_their_elements_have_drifted(nothing):
    rows = pl.DataFrame(
        {"device": [n % 3 for n in range(300)], "v": [[n / 2, 1.5] for n in range(300)]}
    )
    emptied = rows.with_columns(v=pl.Series([nothing] * 300, dtype=rows["v"].dtype))
    found = ss.fit(rows, ss.Standard("v", by="device")).drift(emptied)
    assert found.select("drifted", "missing_change").rows() == [(True, 1.0)]


def test_an_empty_comparison_names_what_left_the_rows_out():
    rows = pl.DataFrame({"v": [1.0, 2.0], "w": [1, 2]})
    scaler = ss.fit(rows, ss.Standard("v"), weight="w")
    with pytest.raises(
        ss.DataError, match="no rows that pass the filter v > 0 with any weight in 'w'"
    ):
        scaler.drift(rows.with_columns(w=0), where="v > 0")
