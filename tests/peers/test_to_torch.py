"""`to_torch`, against NumPy and the eager kernels."""

import io
import warnings

import numpy as np
import polars as pl
import pytest

import streamscale as ss
from tests.backends.cases import CHAINS, FORMULAS, Formulas, column

torch = pytest.importorskip("torch")

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(0, [[[50]], [[120]], [[255]]], (30, 3, 4, 5), dtype=np.uint8)
MATRIX = RANDOM.lognormal(size=(60, 3)) - 1
NUMERIC = [(kind, chain) for kind, chain in CHAINS if kind != "text"]
REFUSED = ("by=", "Ordinal", "OneHot", "Frequency", "Target", "Share")


def tensors(frame):
    return {x.name: torch.tensor(x.to_numpy()) for x in frame}


def check(found, expected, tolerance=1e-9):
    if isinstance(expected, pl.DataFrame):
        assert list(found) == expected.columns
        for x in expected:
            rounding = 1e-6 if x.dtype == pl.Float32 else tolerance
            check(found[x.name], np.array(x.to_list(), float), rounding)
    else:
        assert found.shape == expected.shape
        np.testing.assert_allclose(found.numpy(), expected, tolerance, tolerance)


def check_both_ways(scaler, data):
    module, made = scaler.to_torch(), scaler.transform(data)
    torch.save(module, file := io.BytesIO())
    module = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    check(module(tensors(data)), made)
    try:
        restored = scaler.inverse_transform(made)
    except ss.UsageError:
        with pytest.raises(ss.UsageError, match="has no inverse"):
            module.inverse(tensors(made))
    else:
        check(module.inverse(tensors(made)), restored, 1e-6)


@pytest.mark.parametrize(("kind", "chain"), NUMERIC)
def test_a_step_gives_the_frames_numbers_or_is_refused_by_name(kind, chain):
    random, steps = np.random.default_rng(1), chain("x", ["key", "class"])
    others = {"key": np.arange(300) % 3, "class": np.arange(300) % 2, "amount": random.random(300)}
    old, new = (pl.DataFrame({"x": column(kind, random, 300, x), **others}) for x in (0, 1))
    with warnings.catch_warnings(action="ignore"):
        scaler = ss.fit(old, steps)
    if any(word in repr(steps) for word in REFUSED):
        with pytest.raises(ss.UsageError, match=r"The \w+ step on 'x' cannot be exported to PyTo"):
            scaler.to_torch()
    else:
        check_both_ways(scaler, new.select(scaler.input_columns))


def test_formulas():
    data = pl.DataFrame({"a": MATRIX[:, 0].round(), "b": MATRIX[:, 1].round()})
    made = ss.fit(data, Formulas()).to_torch()(tensors(data))
    with np.errstate(all="ignore"):
        for name, (_, oracle) in FORMULAS.items():
            check(made[name], 1.0 * oracle(*data.to_numpy().T))


@pytest.mark.parametrize("dtype", [pl.Array(pl.Float64, (2, 3)), pl.List(pl.Float64)], ids=str)
@pytest.mark.parametrize(
    "steps",
    [
        [ss.Standard("v", per_element=True)],
        [ss.MinMax("v", axis=-1, feature_range=(-1, 1), quantile_range=(5, 95))],
        [ss.Clip("v", axis=1), ss.Log("v")],
        [ss.Impute("v", axis=1, indicator=True), ss.Robust("v")],
        [ss.Normalize("v")],
        [ss.Impute("v"), ss.PCA("v", n_components=2)],
        [ss.PCA("v", whiten=True)],
        [ss.Auto(model="linear")],
    ],
    ids=repr,
)
def test_steps_on_cells(steps, dtype):
    cells = np.random.default_rng(2).normal(3, 2, (50, 6))
    cells[3, 1] = 0 if isinstance(steps[0], ss.PCA) else np.nan
    is_list = isinstance(dtype, pl.List)
    data = pl.DataFrame({"v": cells if is_list else cells.reshape(50, 2, 3)})
    check_both_ways(ss.fit(data.cast({"v": dtype}), steps), data)


def test_images_by_channel():
    module = ss.fit(IMAGES, ss.Standard(axis=1)).to_torch()
    mean, deviation = (f(IMAGES, (0, 2, 3), keepdims=True) for f in (np.mean, np.std))
    made = module(images := torch.tensor(IMAGES))
    assert made.dtype == torch.float32
    check(made, (IMAGES - mean) / deviation, 1e-6)
    check(module.inverse(made), IMAGES, 1e-4)
    check(module(images[0]), made[0].numpy())
    check(module(images[None, ..., :2]), made[None, ..., :2].numpy())
    assert module({"x": images, "note": "kept"})["note"] == "kept"
    for wrong in (images.permute(0, 2, 3, 1), images[:, :1], images[0, 0]):
        with pytest.raises(ss.DataError, match=r"fitted for \(3, any, any\)"):
            module(wrong)


def test_a_matrix_keeps_the_columns_that_no_step_takes():
    module, expected = ss.fit(MATRIX, ss.MaxAbs("x1")).to_torch(), MATRIX.copy()
    expected[:, 1] /= abs(MATRIX[:, 1]).max()
    check(module(torch.tensor(MATRIX)), expected)
    check(module.inverse(torch.tensor(expected)), MATRIX)
    check(module(torch.tensor(MATRIX[:, 1])), expected[:, 1])
    with pytest.raises(ss.DataError, match=r"shape \(60, 2\), but its last axis"):
        module(torch.tensor(MATRIX[:, :2]))
    with pytest.raises(ss.DataError, match="x1"):
        module({"x0": torch.zeros(2)})
    with pytest.raises(ss.UsageError, match="takes a tensor"):
        module(MATRIX)


@pytest.mark.parametrize("step", [ss.Standard, ss.MinMax, ss.Power, ss.Quantile, ss.PCA])
def test_a_state_dict_holds_all_that_was_learnt(step):
    scaler, blank = (ss.fit(x, step()) for x in (MATRIX, RANDOM.lognormal(size=(60, 3)) - 3))
    torch.save(scaler.to_torch().state_dict(), file := io.BytesIO())
    module = blank.to_torch()
    module.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    check(made := module(torch.tensor(MATRIX)), scaler.transform(MATRIX))
    check(module.inverse(made), MATRIX, 1e-6)
    assert not list(module.parameters())
    assert module.to("meta")(torch.tensor(MATRIX, device="meta")).shape == MATRIX.shape


def test_in_a_model():
    pressure = 101_325 + MATRIX
    module, x = ss.fit(pressure, ss.Standard()).to_torch(), torch.tensor(pressure).float()
    model = torch.nn.Sequential(module, torch.nn.Linear(3, 1))
    check(torch.export.export(model, (x,)).module()(x).detach(), model(x).detach().numpy())
    model.half()
    check(module(torch.tensor(pressure)), (MATRIX - MATRIX.mean(0)) / MATRIX.std(0))
    module(x.requires_grad_()).sum().backward()
    check(x.grad[0], 1 / MATRIX.std(0), 1e-6)
    narrow = ss.fit(MATRIX, ss.Standard(), dtype="float32").to_torch()
    assert narrow(torch.tensor(MATRIX)).dtype == torch.float32
