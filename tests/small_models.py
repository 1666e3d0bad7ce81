"""Stock models for float64 oracles."""

from torch import nn


def two_norms(last_activation):
    """A classifier of three classes. Layers 1 and 4 are batch norms, whose tensors are all random."""
    first = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()
    second = nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6), last_activation
    model = nn.Sequential(*first, *second, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3))
    for norm in model.double()[1], model[4]:
        for tensor in norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var:
            tensor.uniform_(0.2, 0.8)
    return model.eval()
