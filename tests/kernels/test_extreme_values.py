"""Zeros, huge values and NaN reach only the results of a convolution that they are terms of."""

import itertools

import pytest
import torch
from convolution_cases import call_of, exact_results, tensors, three_results
from torch.testing import assert_close

from mabn_fast.kernels import native
from mabn_fast.kernels.convolution import Depthwise, Direct, Grouped, Pointwise, Stem, Winograd

pytestmark = pytest.mark.parametrize("variant", native.instruction_sets())

SAME = call_of((2, 32, 10, 11), (64, 32, 3, 3), (1, 1), (1, 1))
# The tile, the dtype, the order of the weight's axes, and whether the images are channels last.
FORMS = [
    (4, torch.float32, (0, 2, 3, 1), True),
    (4, torch.float64, (0, 1, 2, 3), False),
    (3, torch.float32, (3, 0, 2, 1), False),
    (3, torch.float64, (1, 2, 3, 0), True),
]


@pytest.fixture(autouse=True)
def _loaded(variant):
    native.load("cpu", variant)


def winograd_draws(variant, stock=SAME):
    for tile, dtype, order, channels_last in FORMS:
        yield Winograd(stock, variant, channels_last, tile), tensors(stock, dtype, order, 0.0, channels_last)


def assert_right_beside_its_own_terms(kernels, inputs, count=3):
    """So a sum of zeros is exactly zero. Infinities and NaN must be torch's."""
    exact, terms = (
        exact_results(kernels.stock, inputs),
        exact_results(kernels.stock, [t.abs() for t in inputs]),
    )
    for ours, theirs, size in list(zip(three_results(kernels, *inputs), exact, terms, strict=True))[:count]:
        finite = theirs.isfinite()
        assert_close(ours.double()[~finite], theirs[~finite], equal_nan=True)
        assert ((ours - theirs).abs() <= 800 * torch.finfo(ours.dtype).eps * size)[finite].all()


def test_winograd_takes_plain_sums_only_where_it_must(variant):
    """On small whole numbers a plain sum is exact, and Winograd's algorithm isn't."""
    for kernels, inputs in winograd_draws(variant):
        x, _, dy = (t.mul_(9).round_() for t in inputs)
        for ours, exact in zip(three_results(kernels, *inputs), exact_results(SAME, inputs), strict=True):
            assert (ours != exact).double().mean() > 0.3
        x[..., 2] = dy[..., 2] = 1e30
        for ours, exact in zip(
            three_results(kernels, *inputs)[:2], exact_results(SAME, inputs), strict=False
        ):
            assert torch.equal(ours[..., 0].double(), exact[..., 0])


def test_winograd_on_a_few_pixels_among_zeros(variant):
    for kernels, (x, weight, dy) in winograd_draws(variant):
        x, dy = (t.mul_(torch.rand_like(t[:, :1]) < 0.03) for t in (x, dy))
        assert_right_beside_its_own_terms(kernels, (x, weight, dy), count=2)


def test_winograd_gives_zeros_where_zero_weights_meet_all_that_is_not_zero(variant):
    """As in a layer that was pruned, or that starts as the identity."""
    for (kernels, inputs), share in itertools.product(winograd_draws(variant), [0.5, 0.03]):
        x, weight, dy = (t * (torch.rand_like(t) < share) for t in inputs)
        for pruned in torch.nn.init.dirac_(weight.clone()), weight * (torch.rand_like(weight) < 0.02):
            results = three_results(kernels, x, pruned, dy), exact_results(SAME, (x, pruned, dy))
            for place, (ours, exact) in enumerate(zip(*results, strict=True)):
                assert place == 2 or not ours[exact == 0].any()  # no activation reads a weight's gradient
                assert_close(ours, exact.to(ours.dtype), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("value", [30, 300, 1000, -9999, 1e6, -1e10, -1e30, torch.inf, torch.nan])
@pytest.mark.parametrize("channels", [slice(None), slice(7, 8)], ids=["every channel", "one channel"])
def test_winograd_beside_a_column_of_no_data(variant, value, channels):
    for column, (kernels, (x, weight, dy)) in enumerate(winograd_draws(variant), 3):
        x[0, channels, :, column] = dy[1, channels, column] = value
        assert_right_beside_its_own_terms(kernels, (x, weight, dy))


def test_winograd_beside_the_lowest_float_which_its_transforms_overflow(variant):
    for kernels, (x, weight, dy) in winograd_draws(variant):
        x[0, 7, 5, 5] = torch.finfo(x.dtype).min
        assert_right_beside_its_own_terms(kernels, (x, weight / 10, dy), count=1)


@pytest.mark.parametrize("value", [-9999, -1e10])
def test_winograds_weight_gradient_ignores_no_data_that_the_loss_leaves_out(variant, value):
    stock = call_of((9, 32, 14, 13), (32, 32, 3, 3), (1, 1), (1, 1))  # several blocks of tiles
    for (kernels, (x, weight, dy)), channels in zip(
        winograd_draws(variant, stock), [1, 32, 32, 1], strict=True
    ):
        x[:, :channels, :, 6], dy[..., 5:8] = value, 0
        assert_right_beside_its_own_terms(kernels, (x, weight, dy))


KERNELS = {
    "Winograd": (Winograd, (64, 64, 3, 3), 1, 1),
    "strided": (Direct, (64, 64, 3, 3), 2, 0),
    "pointwise": (Pointwise, (64, 128, 1, 1), 1, 0),
    "stem": (Stem, (64, 3, 3, 3), 2, 0),
    "depthwise": (Depthwise, (64, 1, 3, 3), 1, 0),
    "groups of 4": (Grouped, (64, 4, 3, 3), 1, 0),
    "groups of 8": (Grouped, (64, 8, 3, 3), 1, 0),
}


def every_form(variant, name):
    kind, weight, stride, padding = KERNELS[name]
    groups = weight[0] // weight[1] if issubclass(kind, Grouped) else 1
    stock = call_of((3, weight[1] * groups, 7, 9), weight, (stride,) * 2, (padding,) * 2, groups)
    for tile, dtype, order, channels_last in FORMS:
        kernels = kind(stock, variant, channels_last, *[tile] * (kind is Winograd))
        yield kernels, tensors(stock, dtype, order, 0.9, channels_last)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("name", KERNELS)
def test_a_weight_that_is_not_finite_meets_the_zeros_too(variant, name, value):
    for kernels, (x, weight, dy) in every_form(variant, name):
        x[:, -1] = dy[:, -1] = 0
        weight[-1, -1, weight.shape[2] // 2, weight.shape[3] // 2] = value
        y, exact = kernels.convolve(x, weight), exact_results(kernels.stock, (x, weight, dy))
        assert y[:, -1].isnan().all()
        assert_close(y, exact[0].to(y.dtype), rtol=1e-4, atol=1e-4, equal_nan=True)
        assert kernels.transpose(dy, weight)[exact[1].isnan()].isnan().all()


@pytest.mark.parametrize("name", KERNELS)
def test_no_image_changes_a_bit_of_anothers_result(variant, name):
    for kernels, (x, weight, dy) in every_form(variant, name):
        results = []
        for others in 0, 1, -1e10, torch.inf, torch.nan:
            x[::2] = dy[::2] = others
            results.append([kernels.convolve(x, weight)[1], kernels.transpose(dy, weight)[1]])
        assert_close(results[1:], results[:1] * 4, rtol=0, atol=0)
