"""Fine-tune only gamma and beta of a ResNet. `convert` is the one change. The data is simulated."""

import torch
import torchvision
from torch import nn

import mabn_fast

torch.manual_seed(0)
model = mabn_fast.convert(torchvision.models.resnet18(num_classes=4))
print(mabn_fast.explain(model))

model.eval()  # keeps the statistics frozen
for module in model.modules():
    module.requires_grad_(isinstance(module, nn.BatchNorm2d))
optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)

images, labels = torch.randn(4, 3, 32, 32), torch.arange(4)
losses = []
for step in range(5):
    loss = nn.functional.cross_entropy(model(images), labels)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    losses.append(loss.item())
    print(f"step {step}: loss {losses[-1]:.3f}")
