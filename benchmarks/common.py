"""Models, checks and floors that several benchmarks share."""

import torch
import torchvision
from torch.utils._python_dispatch import TorchDispatchMode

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


class Convolutions(TorchDispatchMode):
    """Records the convolutions that run under it. A call runs those alone: any BN kernel's floor."""

    def __init__(self):
        super().__init__()
        self.calls, self.stand_ins = [], {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("convolution", "convolution_backward", "convolve", "correlate"):
            self.calls.append((op, [self._stand_in(value) for value in args]))
        return op(*args, **(kwargs or {}))

    def _stand_in(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        key = value.shape, value.stride(), value.dtype
        if key not in self.stand_ins:
            self.stand_ins[key] = torch.randn_like(value.detach())
        return self.stand_ins[key]

    def __call__(self):
        assert self.calls
        for op, args in self.calls:
            op(*args)

    def on_stock_kernels(self):
        """The same, for a frozen model, with torch's convolution in place of Winograd's."""
        for op, args in self.calls:
            if op.overloadpacket.__name__ == "convolve":
                pixels, weight, transposed, _ = args
                run, weight = (
                    (torch.conv_transpose2d, weight.transpose(0, 1)) if transposed else (torch.conv2d, weight)
                )
                run(pixels.permute(0, 3, 1, 2), weight, padding=1)
            else:
                op(*args)


def listed(seconds):
    return ", ".join(
        f"{name} {value:.2f} s" if value >= 1 else f"{name} {value * 1e3:.3g} ms"
        for name, value in seconds.items()
    )
