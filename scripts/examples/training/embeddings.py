"""Predict a flight's delay on arrival, as it leaves, with a PyTorch model that has embeddings.

python scripts/examples/training/embeddings.py FLIGHTS
"""

import sys

import torch
from sklearn.metrics import r2_score
from torch import nn
from torch.utils.data import DataLoader

import streamscale as ss
from streamscale.torch import Dataset

lake, label = sys.argv[1], "arr_delay"
train, test = "arr_delay IS NOT NULL AND day <= 24", "arr_delay IS NOT NULL AND day > 24"
auto = ss.Auto(model="embedding", target=label)
scaler = ss.fit(
    lake, auto, where=train, exclude=["dep_time", "arr_time", "air_time"], dtype="float32"
)
sizes = scaler.cardinalities
numbers = [name for name in scaler.output_columns if name not in sizes]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(size, 2) for size in sizes.values())
        width = len(numbers) + 2 * len(sizes)
        self.layers = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, batch):
        embedded = [table(batch[name]) for name, table in zip(sizes, self.tables, strict=True)]
        inputs = torch.column_stack([*embedded, *(batch[name] for name in numbers)])
        return 60 * self.layers(inputs).squeeze(1)  # The layers work in hours.


torch.manual_seed(0)
model = Model()
optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
data = Dataset(scaler, lake, 1024, where=train, shuffle=True, format="dict", label=label)
for epoch in range(3):
    data.set_epoch(epoch)
    for batch, labels in DataLoader(data, batch_size=None):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch), labels.float()).backward()
        optimizer.step()

with torch.no_grad():
    held_out = Dataset(scaler, lake, 8192, where=test, format="dict", label=label)
    pairs = [(labels, model(batch)) for batch, labels in held_out]
score = r2_score(*map(torch.cat, zip(*pairs, strict=True)))
print(f"Held-out R²: {score:.3f}")
assert score > 0.8
