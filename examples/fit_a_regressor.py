"""Meta-train with your own loss and domains. The model reads a frequency from a sensor's trace."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import mabn_fast


def traces(sensors):
    """Simulated. The higher a sensor's number, the fainter its signal, and the more a hum disturbs it."""
    (frequency, phase, hum), age = torch.rand(3, len(sensors), 1, 1), sensors[:, None, None]
    wave = torch.sin((0.3 + 0.6 * frequency) * torch.arange(32) + 7 * phase)
    return 0.9**age * wave + 0.1 * age * torch.sin(2 * torch.arange(32) + 7 * hum), frequency[:, 0]


torch.manual_seed(0)
layers = nn.Conv1d(1, 8, 5), nn.BatchNorm1d(8), nn.ReLU(), nn.Conv1d(8, 8, 5), nn.BatchNorm1d(8), nn.ReLU()
model = nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(150):
    signals, frequencies = traces(torch.zeros(64))
    optimizer.zero_grad()
    nn.functional.l1_loss(model(signals), frequencies).backward()
    optimizer.step()

sensors = torch.arange(400) % 4 * 2
blend, fitted = mabn_fast.Adapter(model), mabn_fast.Adapter(model)
fitted.fit(TensorDataset(*traces(sensors), sensors), steps=60, loss=nn.functional.l1_loss, domains=4, shift=0)

signals, frequencies = traces(torch.full((500,), 5))
error = {}
for name, adapter, method in [("AdaBN", blend, "adabn"), ("blend", blend, None), ("fitted", fitted, None)]:
    outputs = adapter.outputs(signals[32:], adapter.adapt(signals[:32], method=method))
    error[name] = nn.functional.l1_loss(outputs, frequencies[32:]).item()
print(error)
