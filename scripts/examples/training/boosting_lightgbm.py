"""Predict a flight's delay on arrival, as it leaves, with LightGBM fed through a `Sequence`.

python scripts/examples/training/boosting_lightgbm.py FLIGHTS
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import lightgbm
import numpy as np
from sklearn.metrics import r2_score

import streamscale as ss

lake, label = sys.argv[1], "arr_delay"
train, test = "arr_delay IS NOT NULL AND day <= 24", "arr_delay IS NOT NULL AND day > 24"
auto = ss.Auto(model="tree", target=label)
scaler = ss.fit(lake, auto, where=train, exclude=["dep_time", "arr_time", "air_time"])


class Batch(lightgbm.Sequence):
    """LightGBM samples rows for its bins before it reads them all, so each batch waits on disk."""

    def __init__(self, path, features):
        np.save(path, features)
        self.features = np.load(path, mmap_mode="r")

    def __len__(self):
        return len(self.features)

    def __getitem__(self, rows):
        return np.asarray(self.features[rows], np.float64)


with TemporaryDirectory() as folder:
    batches, labels = [], []
    for features, own in scaler.batches(lake, 65_536, where=train, format="numpy", label=label):
        batches.append(Batch(Path(folder, f"{len(batches)}.npy"), features))
        labels.append(own)
    # The data set holds a byte for each value.
    data = lightgbm.Dataset(batches, np.concatenate(labels))
    model = lightgbm.train({"learning_rate": 0.3, "verbosity": -1}, data, num_boost_round=30)

held_out = ss.scan(lake).sql(f"SELECT * FROM self WHERE {test}").collect()
score = r2_score(held_out[label], model.predict(scaler.to_matrix(held_out)))
print(f"Held-out R²: {score:.3f}")
assert score > 0.8
