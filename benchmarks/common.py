"""Models and checks that several benchmarks share."""

import torch
import torchvision

LAYOUTS = {"NCHW": torch.contiguous_format, "channels-last": torch.channels_last}


def resnet(name, device, layout="channels-last"):
    """The same weights at every call, with statistics and gains that keep activations in a trained range."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = torchvision.models.get_model(name, num_classes=100)
        for module_name, module in model.named_modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
                if module_name.endswith("bn3" if name == "resnet50" else "bn2"):
                    module.weight.data.fill_(0.2)
        with torch.no_grad():
            model(torch.randn(8, 3, 64, 64))
    return model.eval().requires_grad_(False).to(device, memory_format=LAYOUTS[layout])


def images(count, size, device, layout="channels-last", seed=0):
    pixels = torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(seed))
    return pixels.to(device).contiguous(memory_format=LAYOUTS[layout])


def affine_names(model):
    """The names of gamma and beta, in the order of the flattened affine table."""
    layers = [name for name, module in model.named_modules() if isinstance(module, torch.nn.BatchNorm2d)]
    return [f"{layer}.{kind}" for kind in ("weight", "bias") for layer in layers]


def assert_same(ours, theirs, tolerance):
    """By norm: among millions of ReLUs a few flip with rounding, so single entries may differ."""
    error = (ours.double() - theirs.double()).norm() / theirs.double().norm()
    assert error < tolerance, f"the two sides differ by {error:.2e}"


def listed(seconds):
    return ", ".join(
        f"{name} {value:.2f} s" if value >= 1 else f"{name} {value * 1e3:.3g} ms"
        for name, value in seconds.items()
    )
