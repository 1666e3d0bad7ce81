"""The primitives that every back end provides. None of them knows about autograd.

With s = 1 / sqrt(var + eps), h = (x - mean) * s, z = weight * h + bias + residual, f the activation,
m = f'(z) and g = m * dy. Sums run over each domain and channel. An input that is None counts as zero.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from mabn_fast.kernels.activations import Activation
from mabn_fast.kernels.convolution import Kernels, Stock, Use
from mabn_fast.kernels.pooling import MaxPool

MaybeTensor = Tensor | None


def table_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of tables, sums and arithmetic for activations of this dtype."""
    return torch.float64 if dtype == torch.float64 else torch.float32


@dataclass(slots=True)
class Problem:
    """What one layer's forward and backward calls have in common."""

    domain: MaybeTensor  # contiguous int64 [N]. Sums are [D, C] with it and [C] without
    num_domains: int
    channels_last: bool  # the layout to work in, and that of the results


@dataclass(slots=True)
class Normaliser:
    """Like every table, each of these is [C] or [D, C], in `table_dtype`."""

    mean: Tensor
    var: Tensor
    weight: Tensor
    eps: float


class Derivative(NamedTuple):
    """Where m comes from: the forward's mask or, for a gated activation, its x, bias and residual.

    With neither, m is 1.
    """

    activation: Activation | None = None
    mask: MaybeTensor = None
    bias: MaybeTensor = None
    residual: MaybeTensor = None


@dataclass(slots=True)
class Running:
    """A layer's running statistics: each a dense [C] in `table_dtype`, and their int64 count of batches."""

    mean: Tensor
    var: Tensor
    batches: Tensor
    momentum: float


class Backend(Protocol):
    name: str
    # Where it has them: a whole layer's two operators, and a max-pool.
    layer_operators: tuple[Callable[..., Any], ...]
    max_pool: MaxPool | None
    blend: Callable[..., None] | None  # the operator of blend.py

    def forward(
        self,
        problem: Problem,
        norm: Normaliser,
        x: Tensor,
        bias: Tensor,
        residual: MaybeTensor,
        activation: Activation | None,
        want_mask: bool,
    ) -> tuple[Tensor, MaybeTensor]:
        """y = f(z) and, for a piecewise-linear f, the mask of where m is 1, in the back end's own form."""

    def backward(
        self,
        problem: Problem,
        norm: Normaliser,
        dy: Tensor,
        x: MaybeTensor,
        derivative: Derivative,
        want: tuple[bool, bool, bool],
        p: MaybeTensor = None,
        q: MaybeTensor = None,
        share: MaybeTensor = None,
    ) -> tuple[MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor]:
        """dx = weight * s * g + p * h + q; dresidual = g; dweight = sum(g * h); dbias = sum(g).

        `want` selects dx, dresidual and the two sums. p and q carry what flows through batch statistics.
        With `share`, both are first multiplied by -weight * s * share: given an earlier call's dweight and
        dbias, that makes dx the whole gradient of a training batch norm.
        """

    def double_backward(
        self,
        problem: Problem,
        norm: Normaliser,
        dy: Tensor,
        x: MaybeTensor,
        derivative: Derivative,
        cotangents: tuple[MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor],
        want: tuple[bool, bool, bool, bool],
    ) -> tuple[MaybeTensor, ...]:
        """Given the cotangents u, v, p and q of `backward`'s results, the gradients of its inputs.

        With t = weight * s * u + v + p * h + q and c = f''(z) * dy * t, they are d_dy = m * t;
        d_x = p * s * g + weight * s * c; d_residual = c; d_weight = sum(s * g * u + c * h); d_bias = sum(c).
        `want` selects the first three and the two sums. Unless f is gated, d_residual and d_bias are None.
        """

    def statistics(
        self, problem: Problem, x: Tensor, running: Running | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each domain's mean, biased variance and share = 1 / count; 0, 0 and 1 for one with no image.

        `running` is updated as torch does it, versions untouched. That needs one domain and two values.
        """

    def unpack_mask(self, problem: Problem, mask: MaybeTensor, like: Tensor) -> MaybeTensor:
        """The mask as a boolean tensor, the form that the reference back end takes."""

    def convolution(self, stock: Stock, dtype: torch.dtype, channels_last: bool, use: Use) -> Kernels | Stock:
        """The kernels for one convolution and its two gradients: `stock`, unless it has faster ones."""
