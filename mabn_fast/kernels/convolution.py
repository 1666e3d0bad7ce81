"""A convolution and its two gradients: torch's, and on a CPU those of csrc/cpu/convolution.h.

Ours multiply less, and can apply a norm, a residual and an activation as they write.
"""

import math
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from mabn_fast.kernels.strips import strips_of

_CONVOLVE = (
    "(Tensor x, Tensor weight, Tensor(a!) y, int[] geometry, bool transposed, "
    "Tensor? offset=None, Tensor? strips=None, Tensor(d!)? moments=None, "
    "Tensor? mean=None, Tensor? var=None, Tensor? gamma=None, Tensor? beta=None, "
    "Tensor? domain=None, int num_domains=1, float eps=0, Tensor? residual=None, "
    "int activation=0, float slope=0, Tensor(b!)? sums=None, Tensor(c!)? mask=None) -> ()"
)
_CORRELATE = "(Tensor x, Tensor dy, int[] geometry) -> Tensor"
_SCHEMAS = {
    "convolve_direct": _CONVOLVE,
    "convolve_grouped": _CONVOLVE,
    "convolve_winograd": _CONVOLVE,
    "correlate_depthwise": _CORRELATE,
    "correlate_winograd": _CORRELATE,
    "move_channels": "(Tensor x) -> Tensor",
}
_ALGORITHMS = "direct", "grouped", "winograd"  # as in convolution_binding.cpp
_CHANNEL_STEP, _STEM_CHANNELS, SINK_CHANNELS = 32, 16, 16  # as in convolution.h
# Measured on an AVX2 EPYC. The costs are in multiplications for each pair of channels.
_FILTER_COST, _TRANSFORM_COST = 300, 16
_NONZERO = 0.5  # what skipping leaves of the direct kernel's cost, after a trained ReLU
_FEWEST_PIXELS, _FEWEST_CHANNELS, _FEWEST_PRODUCTS = 4, 64, 1 << 23
_CHEAP_IN_TORCH = 20480  # values of one image, up to which torch itself uses a plain matrix product
_MOST_TERMS, _TERMS_A_CHANNEL = 4096, 64  # in a weight's gradient of ours. With more pixels, torch wins
_NARROW_GROUPS = 4, 8  # their channels, as in grouped.cpp. On wider ones, torch is as fast
_PACKED_PIXELS = 800  # with more, rearranging the weight costs too little to be worth a second copy of it
_TUNED_VARIANTS = ("avx2", "avx512")  # on the baseline, only Winograd's algorithm is sure to beat torch
_LAYOUTS = torch.contiguous_format, torch.channels_last


class Use(NamedTuple):
    """What becomes of a convolution's result."""

    meets_norm: bool = False  # so nothing behind relies on a whole number being exact
    is_finished: bool = False  # by a frozen norm, which our kernels can apply
    is_recorded: bool = True  # by autograd, which costs more in Python than in torch's C++


class Finish(NamedTuple):
    """What our kernels do to their sums as they write them: the operators' last arguments."""

    mean: Tensor
    var: Tensor
    gamma: Tensor
    beta: Tensor
    domain: Tensor | None
    num_domains: int
    eps: float
    residual: Tensor | None
    activation: int
    slope: float
    sums: Tensor | None = None  # filled for a backward pass, as is the mask
    mask: Tensor | None = None


class Stock(NamedTuple):
    """One call's geometry, with torch's kernels for it. Each option has a number for each axis."""

    x_shape: tuple[int, ...]
    x_strides: tuple[int, ...]
    weight_shape: tuple[int, ...]
    weight_strides: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @property
    def stock(self) -> "Stock":
        return self

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        run = getattr(torch, f"conv{len(self.weight_shape) - 2}d")
        return run(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def transpose(self, dy: Tensor, weight: Tensor) -> Tensor:
        """The input's gradient."""
        return self._backward(dy, dy.new_empty_strided(self.x_shape, self.x_strides), weight, 0)

    def correlate(self, x: Tensor, dy: Tensor) -> Tensor:
        """The weight's gradient."""
        return self._backward(dy, x, dy.new_empty_strided(self.weight_shape, self.weight_strides), 1)

    def _backward(self, dy: Tensor, x: Tensor, weight: Tensor, wanted: int) -> Tensor:
        """Of the tensor whose gradient is wanted, torch reads only the shape and the layout."""
        options = self.stride, self.padding, self.dilation, False, [0] * len(self.stride), self.groups
        mask = [i == wanted for i in range(3)]
        return torch.ops.aten.convolution_backward.default(dy, x, weight, None, *options, mask)[wanted]

    def output_size(self) -> list[int]:
        """Without dilation."""
        axes = zip(self.x_shape[2:], self.weight_shape[2:], self.stride, self.padding, strict=True)
        return [(size + 2 * padding - taps) // stride + 1 for size, taps, stride, padding in axes]


class Kernels:
    """The same, on the library for one instruction set. Results are in the layout asked for."""

    algorithm: ClassVar[str]
    reads_planes = False  # it takes NCHW as it is

    def __init__(self, stock: Stock, variant: str, channels_last: bool, tile: int = 0) -> None:
        self.stock, self.channels_last, self.layout = stock, channels_last, _LAYOUTS[channels_last]
        # A mask's lines run along the channels. The baseline's threads would share its bytes.
        self.writes_masks = channels_last and stock.weight_shape[0] > 1 and variant != "baseline"
        # To a norm's backward kernel. A strided transpose's scattered pieces would make that slower.
        self.hands_over = self.algorithm != "direct" or stock.stride == (1, 1)
        y_shape = stock.x_shape[0], stock.weight_shape[0], *stock.output_size()
        y = torch.empty(y_shape, device="meta", memory_format=self.layout)
        self.y_shape, self.y_strides = y.shape, y.stride()
        self._reads_strips = self.algorithm == "direct" and y.numel() <= _PACKED_PIXELS * y.shape[1]
        self._geometry = *stock.weight_shape[2:], *stock.stride, *stock.padding, tile
        self._operators: Any = getattr(torch.ops, f"mabn_fast_{variant}")
        self._convolve = getattr(self._operators, f"convolve_{self.algorithm}").default

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.fill(self.new_result(x), x, weight, bias, None)

    def new_result(self, x: Tensor) -> Tensor:
        return x.new_empty_strided(self.y_shape, self.y_strides)

    def fill(
        self,
        y: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        finish: Finish | None,
        moments: Tensor | None = None,
    ) -> Tensor:
        """`moments` are [2, images, outputs], for the mean and the variance of what the norm is given."""
        bias = bias if bias is None else bias.contiguous()
        strips = strips_of(weight) if self._reads_strips else None
        self._convolve(
            self._readable(x), weight, y, self._geometry, False, bias, strips, moments, *(finish or ())
        )
        return y

    def finish(self, y: Tensor, finish: Finish) -> Tensor:
        """What `fill` left undone, in place."""
        *tables, domain, rows, eps, residual, activation, slope, _, _ = finish
        options = domain, rows, self.channels_last, eps, activation, slope
        self._operators.forward.default(y, residual, *tables, *options, y, None)
        return y

    def transpose(self, dy: Tensor, weight: Tensor) -> Tensor:
        return self._transposed(dy, weight, self.layout)

    def _transposed(self, dy: Tensor, weight: Tensor, layout: torch.memory_format) -> Tensor:
        dx = torch.empty(self.stock.x_shape, dtype=dy.dtype, device=dy.device, memory_format=layout)
        self._convolve(self._readable(dy), weight, dx, self._geometry, True)
        return dx

    def correlate(self, x: Tensor, dy: Tensor) -> Tensor:
        return self.stock.correlate(x, dy).contiguous(memory_format=self.layout)

    def _shares(self, correlate: Any, x: Tensor, dy: Tensor) -> Tensor:
        """The weight's gradient in the kernel's own order of axes."""
        shares = correlate.default(self._readable(x), self._readable(dy), self._geometry)
        return shares[0] if len(shares) == 1 else shares.sum(0)

    def _readable(self, images: Tensor) -> Tensor:
        if images.is_contiguous(memory_format=torch.channels_last):
            return images
        if not images.is_contiguous():
            return images.contiguous(memory_format=torch.channels_last)
        return images if self.reads_planes else self._operators.move_channels.default(images)

    def _laid_out(self, last: Tensor) -> Tensor:
        """Of a dense tensor with channels last."""
        return last if self.channels_last else self._operators.move_channels.default(last)


class Pending(NamedTuple):
    """A call that is left to a norm's backward kernel: `transpose` or, in a double backward, `convolve`."""

    kernels: Kernels
    images: Tensor
    weight: Tensor

    def operands(self) -> tuple[Any, ...]:
        kernels, images, weight = self
        return kernels._readable(images), weight, _ALGORITHMS.index(kernels.algorithm), kernels._geometry


class Winograd(Kernels):
    """For 3x3 taps, stride 1 and padding 1: as little as a quarter of the multiplications.

    Rounding errors spread over a tile, so the kernel takes plain sums for the results that they would spoil.
    """

    algorithm = "winograd"

    def correlate(self, x: Tensor, dy: Tensor) -> Tensor:
        return self._laid_out(self._shares(self._operators.correlate_winograd, x, dy).permute(0, 3, 1, 2))


class Grouped(Kernels):
    """For narrow groups, each with as many outputs as inputs. The weight's gradient is torch's."""

    algorithm, reads_planes = "grouped", True


class Depthwise(Grouped):
    """The same for a filter on each channel."""

    def correlate(self, x: Tensor, dy: Tensor) -> Tensor:
        shares = self._shares(self._operators.correlate_depthwise, x, dy)
        return shares.permute(2, 0, 1)[:, None].clone(memory_format=self.layout)


class Direct(Kernels):
    """Plain sums, which skip the zeros that a ReLU leaves in activations and their gradients."""

    algorithm = "direct"

    def transpose(self, dy: Tensor, weight: Tensor) -> Tensor:
        """With a stride, neighbouring results come from different passes, which only channels last suits."""
        return self._laid_out(self._transposed(dy, weight, torch.channels_last))


class Pointwise(Kernels):
    """The same for one tap, with no stride or padding."""

    algorithm, reads_planes = "direct", True

    def correlate(self, x: Tensor, dy: Tensor) -> Tensor:
        """Over few pixels, this is the same kernel with the axes swapped: each input channel is a pixel, each
        pixel a term, and dy the weight."""
        outputs, inputs = self.stock.weight_shape[:2]
        if x.numel() // inputs > min(_MOST_TERMS, _TERMS_A_CHANNEL * min(inputs, outputs)):
            return super().correlate(x, dy)
        shape = self.stock.weight_shape
        dweight = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=self.layout)
        terms, weight = (
            x.transpose(0, 1).reshape(1, inputs, -1, 1),
            dy.transpose(0, 1).reshape(outputs, -1, 1, 1),
        )
        y = dweight.view(1, outputs, inputs, 1)
        self._convolve(self._readable(terms.transpose(1, 2)), weight, y, self._geometry, False)
        return dweight


class Stem(Kernels):
    """The same for a few input channels. It pads them first, so that the kernel meets no edge."""

    algorithm = "direct"

    def __init__(self, stock: Stock, variant: str, channels_last: bool) -> None:
        super().__init__(stock, variant, channels_last)
        self._geometry = *self._geometry[:4], 0, 0, 0

    def transpose(self, dy: Tensor, weight: Tensor) -> Tensor:
        return self.stock.transpose(dy, weight)

    def _readable(self, images: Tensor) -> Tensor:
        down, across = self.stock.padding
        padded = torch.constant_pad_nd(images, (across, across, down, down))
        return padded if padded.is_contiguous() else padded.contiguous(memory_format=torch.channels_last)


def fastest(variant: str, stock: Stock, dtype: torch.dtype, channels_last: bool, use: Use) -> Kernels | Stock:
    """torch gets whatever our kernels don't cover, and so also refuses whatever is wrong."""
    if not (
        dtype in (torch.float32, torch.float64)
        and (stock.dilation, stock.x_shape[1]) == ((1, 1), stock.weight_shape[1] * stock.groups)
        and len(stock.weight_shape) - 2 == len(stock.stride) == len(stock.padding) == 2
        and min(*stock.x_shape, *stock.weight_shape, *stock.stride) > 0
        and min(stock.padding) >= 0
        and min(stock.output_size()) > 0
    ):
        return stock
    outputs, inputs, *taps = stock.weight_shape
    images, (height, width) = stock.x_shape[0], stock.output_size()
    pixels, options = images * height * width, (stock, variant, channels_last)
    shape = (taps, stock.stride, stock.padding, stock.groups)
    is_whole = inputs % _CHANNEL_STEP == outputs % _CHANNEL_STEP == 0
    if use.meets_norm and is_whole and shape == ([3, 3], (1, 1), (1, 1), 1):
        products, tile = min((images * -(-height // m) * -(-width // m) * (m + 2) ** 2, m) for m in (3, 4))
        # A recorded call counts them all, as the direct kernel has no gradient for such a weight.
        may_skip = variant in _TUNED_VARIANTS and min(inputs, outputs) >= _FEWEST_CHANNELS
        plain = 9 * pixels * (_NONZERO if may_skip and not use.is_recorded else 1)
        if products * (1 + _TRANSFORM_COST / inputs + _TRANSFORM_COST / outputs) + _FILTER_COST < plain:
            return Winograd(*options, tile)
    if variant not in _TUNED_VARIANTS:
        return stock
    if stock.groups > 1 and inputs in _NARROW_GROUPS and outputs == inputs * stock.groups:
        return Grouped(*options)
    if stock.groups > 1:
        is_trained = use.is_recorded and not use.is_finished
        is_torchs_best = is_trained and channels_last and images > 1 and max(taps) <= 3
        return Depthwise(*options) if (inputs, outputs) == (1, stock.groups) and not is_torchs_best else stock
    # Our plain sums are no faster than torch's. They win by sparing the norm its pass, by skipping zeros,
    # or, where the call itself is most of the cost, by a cheaper one.
    products = pixels * math.prod(stock.weight_shape)
    is_large = pixels >= _FEWEST_PIXELS and products >= _FEWEST_PRODUCTS * (4 if use.is_recorded else 1)
    skips = is_large and min(inputs, outputs) >= _FEWEST_CHANNELS
    is_pointwise = shape == ([1, 1], (1, 1), (0, 0), 1)
    is_cheaper = not use.is_recorded or (is_pointwise and images == 1 and inputs * pixels > _CHEAP_IN_TORCH)
    is_read_at_once = use.meets_norm and not use.is_recorded  # while it is still in the cache
    if not (use.is_finished or is_read_at_once or skips or (is_cheaper and not is_large)):
        return stock
    if is_pointwise:
        return Pointwise(*options)
    return (Stem if inputs < _STEM_CHANNELS else Direct)(*options)


def declare(variant: str) -> None:
    for name, schema in _SCHEMAS.items():
        torch.library.define(f"mabn_fast_{variant}::{name}", schema)
