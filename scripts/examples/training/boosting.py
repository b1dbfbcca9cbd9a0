"""Predict a flight's delay on arrival, as it leaves, with XGBoost fed through a `DataIter`.

python scripts/examples/training/boosting.py FLIGHTS
"""

import sys

import xgboost
from sklearn.metrics import r2_score

import streamscale as ss

lake, label = sys.argv[1], "arr_delay"
train, test = "arr_delay IS NOT NULL AND day <= 24", "arr_delay IS NOT NULL AND day > 24"
auto = ss.Auto(model="tree", target=label)
scaler = ss.fit(lake, auto, where=train, exclude=["dep_time", "arr_time", "air_time"])


class Batches(xgboost.DataIter):
    def reset(self):
        options = {"where": train, "format": "numpy", "label": label}
        self.batches = scaler.batches(lake, 65_536, **options)

    def next(self, input_data):
        for features, labels in self.batches:
            input_data(data=features, label=labels)
            return True
        return False


# This matrix holds a byte for each value. `ExtMemQuantileDMatrix` keeps even that on disk.
model = xgboost.train({"max_depth": 4}, xgboost.QuantileDMatrix(Batches()), num_boost_round=30)

held_out = ss.scan(lake).sql(f"SELECT * FROM self WHERE {test}").collect()
score = r2_score(held_out[label], model.inplace_predict(scaler.to_matrix(held_out)))
print(f"Held-out R²: {score:.3f}")
assert score > 0.8
