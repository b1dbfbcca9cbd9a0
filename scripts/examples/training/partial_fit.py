"""Predict a flight's delay on arrival, as it leaves, with scikit-learn's `partial_fit`.

python scripts/examples/training/partial_fit.py FLIGHTS
"""

import sys

from sklearn.linear_model import SGDRegressor

import streamscale as ss

lake, label = sys.argv[1], "arr_delay"
train, test = "arr_delay IS NOT NULL AND day <= 24", "arr_delay IS NOT NULL AND day > 24"
auto = ss.Auto(model="linear", target=label)
scaler = ss.fit(lake, auto, where=train, exclude=["dep_time", "arr_time", "air_time"])

model = SGDRegressor(learning_rate="constant", eta0=0.003, average=True, random_state=0)
for epoch in range(2):
    for features, labels in scaler.batches(
        lake,
        4096,
        where=train,
        shuffle=True,
        seed=0,
        epoch=epoch,
        format="numpy",
        label=label,
    ):
        model.partial_fit(features, labels)

held_out = ss.scan(lake).sql(f"SELECT * FROM self WHERE {test}").collect()
score = model.score(scaler.to_matrix(held_out), held_out[label])
print(f"Held-out R²: {score:.3f}")
assert score > 0.8
