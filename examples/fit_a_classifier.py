"""Meta-train how a classifier adapts, from its own training images. It is then used at a new, grainy site."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import mabn_fast

torch.manual_seed(0)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
images = pixels.float().view(-1, 1, 8, 8) / 16

first, second = ([nn.Conv2d(width, 16, 3), nn.BatchNorm2d(16), nn.ReLU()] for width in (1, 16))
model = nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(256, 10))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for rows in torch.randint(1000, (100, 32)):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
    optimizer.step()

blend = mabn_fast.Adapter(model)
fitted = mabn_fast.Adapter(model).fit(TensorDataset(images[:1000], labels[:1000]), steps=60, domains=4)

site = 0.5 + 0.2 * images[1000:] + 0.03 * torch.randn(797, 1, 8, 8)
accuracy = {}
for name, adapter, method in [("AdaBN", blend, "adabn"), ("blend", blend, None), ("fitted", fitted, None)]:
    predicted = adapter.outputs(site[32:], adapter.adapt(site[:32], method=method)).argmax(1)
    accuracy[name] = (predicted == labels[1032:]).float().mean().item()
print(accuracy)
