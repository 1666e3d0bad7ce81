"""The floor of any batch norm kernel: a step's convolutions, alone."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Convolutions(TorchDispatchMode):
    """Records the convolutions that run under it. A call runs those again."""

    def __init__(self):
        super().__init__()
        self.calls, self.stand_ins = [], {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__.startswith(("convol", "correlate")):
            self.calls.append((op, [self._stand_in(value) for value in args]))
        return op(*args, **(kwargs or {}))

    def _stand_in(self, value):
        """Shared by tensors of one shape and about as many zeros, on which our kernels' speed depends."""
        if not isinstance(value, torch.Tensor):
            return value
        zeros = round(20 * float((value[:1] == 0).float().mean())) / 20
        key = value.shape, value.stride(), value.dtype, zeros
        if key not in self.stand_ins:
            uniform = torch.rand_like(value.detach())
            self.stand_ins[key] = uniform.sub_(zeros).relu_()
        return self.stand_ins[key]

    def __call__(self):
        assert self.calls
        for op, args in self.calls:
            op(*args)

    def on_stock_kernels(self):
        """The same, for a frozen model, with torch's convolutions in place of ours."""
        for op, args in self.calls:
            {"convolve": _for_winograd, "convolve_sparse": _for_sparse}.get(op.overloadpacket.__name__, op)(
                *args
            )


def _for_winograd(pixels, weight, transposed, _tile):
    _for_sparse(pixels, weight, transposed, pixels.shape[1:3], (1, 1), (1, 1))


def _for_sparse(pixels, weight, transposed, size, stride, padding):
    images = pixels.permute(0, 3, 1, 2)
    if transposed:
        unread = [
            (n + 2 * p - k) % s for n, p, k, s in zip(size, padding, weight.shape[2:], stride, strict=True)
        ]
        torch.conv_transpose2d(images, weight.transpose(0, 1), None, stride, padding, unread)
    else:
        torch.conv2d(images, weight, None, stride, padding)
