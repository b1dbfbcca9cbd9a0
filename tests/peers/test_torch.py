import copy
import doctest
import inspect
import json
import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import polars as pl
import pytest

import streamscale as ss

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader  # noqa: E402

from streamscale.torch import Dataset  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]
ROWS = pl.DataFrame({"id": range(6000)}).with_columns(
    x=pl.col("id") % 7 * 1.5, city=pl.format("c{}", pl.col("id") % 3), note=pl.lit("text")
)
SCALER = ss.fit(ROWS, [ss.Standard("x"), ss.Ordinal("city")], dtype="float32")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("lake")
    for number, part in enumerate(ROWS.iter_slices(500)):
        part.write_parquet(root / f"{number:02}.parquet")
    return str(root)


def ids(loader):
    return torch.cat([labels for _, labels in loader]).tolist()


@pytest.mark.parametrize("form", ["numpy", "dict", "sparse"])
def test_tensors_hold_the_transformed_rows(source, form):
    features, labels = next(iter(Dataset(SCALER, source, 100, format=form, label="id")))
    x = ROWS["x"].to_numpy()
    expected = np.column_stack([(x - x.mean()) / x.std(), np.arange(6000) % 3])[:100]
    if form == "dict":
        assert (features["x"].dtype, features["city"].is_floating_point()) == (torch.float32, False)
        features = torch.column_stack([features["x"], features["city"]])
    np.testing.assert_allclose(features.to_dense(), expected, atol=1e-6)
    assert (features.dtype, labels.tolist()) == (torch.float32, list(range(100)))


@pytest.mark.parametrize("start", [None, "spawn"])
def test_workers_share_the_rows_and_follow_the_epoch(source, start):
    data = Dataset(SCALER, source, 64, label="id", shuffle=True)
    options = {"multiprocessing_context": start, "persistent_workers": True, "timeout": 120}
    loader = DataLoader(data, batch_size=None, num_workers=2, **options)
    first = ids(loader)
    data.set_epoch(1)
    second = ids(loader)
    assert sorted(first) == sorted(second) == list(range(6000))
    assert first != second


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda data: pickle.loads(pickle.dumps(data))])
def test_the_persistent_workers_of_a_copy_follow_its_own_epoch(source, copied):
    original = Dataset(SCALER, source, 64, label="id", shuffle=True)
    data = copied(original)
    loader = DataLoader(data, batch_size=None, num_workers=1, persistent_workers=True, timeout=120)
    first = ids(loader)
    data.set_epoch(1)
    second = ids(loader)
    assert first == ids(original) != second
    original.set_epoch(1)
    assert second == ids(original)


SPAWNING = """
import json, sys, torch, streamscale as ss
from streamscale.torch import Dataset

def train(rank, data, folder):
    meeting = f"file://{folder}/meeting"
    torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
    options = {"multiprocessing_context": ["fork", "spawn"][rank], "persistent_workers": True}
    loader = torch.utils.data.DataLoader(data, None, num_workers=1, timeout=200, **options)
    epochs = []
    for epoch in range(2):
        if rank == 1:  # The other rank runs ahead, and sets its next epoch before this one begins.
            data.set_epoch(epoch)
            torch.distributed.barrier()
        epochs.append(torch.cat([labels for _, labels in loader]).tolist())
        if rank == 0:
            data.set_epoch(epoch + 1)
            torch.distributed.barrier()
    with open(f"{folder}/{rank}.json", "w") as file:
        json.dump(epochs, file)
    torch.distributed.destroy_process_group()

if __name__ == "__main__":
    source, folder = sys.argv[1:]
    data = Dataset(ss.fit(source, ss.Standard("x")), source, 50, label="id", shuffle=True)
    torch.multiprocessing.spawn(train, (data, folder), nprocs=2)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="The loopback interface has another name.")
def test_spawned_ranks_share_the_rows_and_keep_their_own_epochs(source, tmp_path):
    (script := tmp_path / "train.py").write_text(SPAWNING)
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(
        [sys.executable, script, source, tmp_path], env=loopback, check=True, timeout=300
    )
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for epoch in range(2):
        assert sorted(first[epoch] + second[epoch]) == list(range(6000))
    assert set(first[0]) != set(first[1])


RANK = """
import json, sys, torch, streamscale as ss
from streamscale.torch import Dataset

rank, source, folder = int(sys.argv[1]), *sys.argv[2:]
scaler = ss.fit(source, ss.Standard("x"))
data = Dataset(scaler, source, 50, label="id", shuffle=True, drop_last=True, where="id > 700")
torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
loader = torch.utils.data.DataLoader(data, batch_size=None, num_workers=2, timeout=120)
print(json.dumps([labels.tolist() for _, labels in loader]))
torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="The loopback interface has another name.")
def test_ranks_get_disjoint_rows_in_equal_numbers_of_batches(source, tmp_path):
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    commands = [[sys.executable, "-c", RANK, rank, source, tmp_path] for rank in "01"]
    ranks = [subprocess.Popen(c, stdout=subprocess.PIPE, env=loopback) for c in commands]
    first, second = (json.loads(rank.communicate(timeout=300)[0]) for rank in ranks)
    assert np.shape(first) == np.shape(second)
    seen = np.concatenate([first, second]).ravel()
    assert len(set(seen)) == len(seen) > 0.9 * 5299 - 4 * 50
    assert seen.min() > 700


def test_an_error_in_a_worker_reaches_the_loop(source):
    data = Dataset(SCALER, source, 64, label="absent")
    with pytest.raises(ss.StreamscaleError, match="absent"):
        ids(DataLoader(data, batch_size=None, num_workers=1, timeout=120))


def test_text_is_refused_by_name(source):
    with pytest.raises(ss.UsageError, match="The label does not hold numbers"):
        next(iter(Dataset(SCALER, source, 64, label="note")))


def test_a_source_that_cannot_be_sent_needs_no_workers():
    lock = threading.Lock()
    source = ROWS.lazy().map_batches(lambda frame: lock and frame)
    assert ids(Dataset(SCALER, source, 64, label="id")) == list(range(6000))


def test_a_stream_that_is_used_up_does_not_pass_for_an_epoch():
    data = Dataset(SCALER, ROWS.to_arrow().to_reader(1000), 64, label="id")
    assert ids(data) == list(range(6000))
    with pytest.raises(ss.SourceError, match="read only once"):
        list(data)


@pytest.mark.parametrize("shard", [3, (2, 2), (0, 1, 2)])
def test_a_wrong_shard_is_refused_at_once(source, shard):
    with pytest.raises(ss.UsageError, match="shard"):
        Dataset(SCALER, source, 64, shard=shard)


def test_the_arguments_are_the_listed_ones():
    """The rest of the public surface is listed in a test that needs no PyTorch."""
    names = "scaler source batch_size format seed shard arguments"
    assert list(inspect.signature(Dataset).parameters) == names.split()


def test_the_example_in_the_docstring_runs():
    results = doctest.testmod(inspect.getmodule(Dataset))
    assert results.attempted and not results.failed
