"""The CPU's convolution kernels against stock PyTorch in float64, on each instruction set."""

import pytest
import torch
from convolution_cases import call_of, exact_results, tensors, three_results
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from mabn_fast.kernels import native
from mabn_fast.kernels.activations import Activation, operands
from mabn_fast.kernels.convolution import (
    Depthwise,
    Direct,
    Finish,
    Grouped,
    Pointwise,
    Stem,
    Use,
    Winograd,
    fastest,
)
from mabn_fast.kernels.strips import Strips, strips_of

DTYPES = st.sampled_from([torch.float32, torch.float64])
every_variant = pytest.mark.parametrize("variant", native.instruction_sets())


@pytest.fixture(autouse=True, scope="module")
def _loaded():
    for variant in native.instruction_sets():
        native.load("cpu", variant)


def pairs(low, high):
    return st.tuples(*[st.integers(low, high)] * 2)


def assert_exact_to_rounding(kernels, stock, inputs):
    expected = exact_results(stock, inputs)
    for result, exact in zip(three_results(kernels, *inputs), expected, strict=True):
        assert result.shape == exact.shape
        assert (result - exact).abs().max() <= 100 * torch.finfo(result.dtype).eps * exact.abs().max()


@every_variant
@settings(max_examples=40)
@given(
    images=st.integers(1, 9),
    size=pairs(1, 19),
    channels=st.tuples(*[st.sampled_from([32, 64, 128])] * 2),
    tile=st.sampled_from([3, 4]),
    dtype=DTYPES,
    order=st.permutations(range(4)),
    channels_last=st.booleans(),
)
def test_winograd(variant, images, size, channels, tile, dtype, order, channels_last):
    stock = call_of((images, channels[1], *size), (*channels, 3, 3), (1, 1), (1, 1))
    inputs = tensors(stock, dtype, order, 0.0, channels_last)
    assert_exact_to_rounding(Winograd(stock, variant, channels_last, tile), stock, inputs)


@every_variant
@settings(max_examples=60)
@given(
    images=st.integers(1, 5),
    size=pairs(1, 14),
    channels=st.tuples(*[st.sampled_from([1, 7, 24, 48, 64, 100, 160, 192])] * 2),
    geometry=st.tuples(pairs(1, 4), pairs(1, 3), pairs(0, 3)),
    zeros=st.sampled_from([0.0, 0.3, 0.9]),
    dtype=DTYPES,
    order=st.permutations(range(4)),
    channels_last=st.booleans(),
)
@example(5, (31, 30), (96, 96), ((3, 3), (2, 2), (1, 1)), 0.3, torch.float32, (0, 2, 3, 1), True)
@example(5, (31, 30), (128, 64), ((1, 1), (2, 2), (0, 0)), 0.0, torch.float32, (0, 1, 2, 3), False)
def test_direct(variant, images, size, channels, geometry, zeros, dtype, order, channels_last):
    taps, stride, padding = geometry
    stock = call_of((images, channels[1], *size), (*channels, *taps), stride, padding)
    assume(min(stock.output_size()) > 0)
    inputs = tensors(stock, dtype, order, zeros, channels_last)
    kind = Stem if channels[1] < 16 else Direct
    assert_exact_to_rounding(kind(stock, variant, channels_last), stock, inputs)


@every_variant
@settings(max_examples=30)
@given(
    images=st.integers(1, 4),
    size=pairs(1, 22),
    channels=st.tuples(*[st.sampled_from([1, 7, 24, 48, 64, 100, 160, 192])] * 2),
    zeros=st.sampled_from([0.0, 0.9]),
    dtype=DTYPES,
    order=st.permutations(range(4)),
    layouts=st.tuples(st.booleans(), st.booleans()),
)
def test_pointwise(variant, images, size, channels, zeros, dtype, order, layouts):
    stock = call_of((images, channels[1], *size), (*channels, 1, 1), (1, 1), (0, 0))
    inputs = tensors(stock, dtype, order, zeros, layouts[0])
    assert_exact_to_rounding(Pointwise(stock, variant, layouts[1]), stock, inputs)


@every_variant
@settings(max_examples=60)
@given(
    images=st.integers(1, 3),
    size=pairs(1, 30),
    channels=st.sampled_from([2, 7, 16, 40, 100]),
    geometry=st.tuples(pairs(1, 7), pairs(1, 3), pairs(0, 4)),
    dtype=DTYPES,
    order=st.permutations(range(4)),
    layouts=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
@example(1, (61, 60), 40, ((3, 3), (2, 2), (1, 1)), torch.float32, (0, 1, 2, 3), (False, False, False))
@example(2, (30, 30), 40, ((5, 5), (1, 1), (2, 2)), torch.float32, (0, 2, 3, 1), (True, False, True))
def test_depthwise(variant, images, size, channels, geometry, dtype, order, layouts):
    taps, stride, padding = geometry
    stock = call_of((images, channels, *size), (channels, 1, *taps), stride, padding, channels)
    assume(min(stock.output_size()) > 0)
    x, weight, _ = tensors(stock, dtype, order, 0.0, layouts[0])
    inputs = x, weight, tensors(stock, dtype, order, 0.0, layouts[1])[2]
    assert_exact_to_rounding(Depthwise(stock, variant, layouts[2]), stock, inputs)


@every_variant
@pytest.mark.parametrize("width", [4, 8])
@settings(max_examples=40)
@given(
    images=st.integers(1, 3),
    size=pairs(1, 24),
    groups=st.sampled_from([2, 3, 5, 13, 32]),
    geometry=st.tuples(pairs(1, 5), pairs(1, 3), pairs(0, 3)),
    dtype=DTYPES,
    order=st.permutations(range(4)),
    layouts=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
@example(1, (61, 60), 13, ((3, 3), (2, 2), (1, 1)), torch.float32, (0, 1, 2, 3), (False, False, False))
@example(2, (30, 30), 13, ((3, 3), (1, 1), (1, 1)), torch.float32, (0, 2, 3, 1), (True, True, True))
def test_narrow_groups(variant, width, images, size, groups, geometry, dtype, order, layouts):
    (taps, stride, padding), channels = geometry, groups * width
    stock = call_of((images, channels, *size), (channels, width, *taps), stride, padding, groups)
    assume(min(stock.output_size()) > 0)
    x, weight, _ = tensors(stock, dtype, order, 0.0, layouts[0])
    inputs = x, weight, tensors(stock, dtype, order, 0.0, layouts[1])[2]
    assert_exact_to_rounding(Grouped(stock, variant, layouts[2]), stock, inputs)


@given(size=pairs(4, 9), geometry=st.tuples(pairs(1, 4), pairs(1, 3), pairs(0, 3)))
def test_the_stock_forms_that_transforms_get(size, geometry):
    stock = call_of((2, 3, *size), (4, 3, *geometry[0]), *geometry[1:])
    assert_exact_to_rounding(stock, stock, tensors(stock, torch.float64))


@every_variant
@pytest.mark.parametrize("outputs", [64, 96, 192])  # pairs of pixels; a ragged strip; two strips at once
def test_skipping_zeros_changes_no_bit(variant, outputs):
    """Among dense images every term is added. Alone, a sparse image has its zeros skipped."""
    kernels = Pointwise(
        stock := call_of((20, 160, 3, 5), (outputs, 160, 1, 1), (1, 1), (0, 0)), variant, True
    )
    x, weight, _ = tensors(stock)
    x[0] *= torch.rand_like(x[0]) > 0.8
    alone = Pointwise(stock._replace(x_shape=x[:1].shape), variant, True)
    assert torch.equal(kernels.convolve(x, weight)[:1], alone.convolve(x[:1], weight))


def of_kind(kind, variant, images, size, outputs, channels_last=True):
    """Kernels that keep the size, and their call."""
    inputs, taps = {Stem: (3, 3), Pointwise: (32, 1)}.get(kind, (outputs if kind in WIDTHS else 32, 3))
    groups = inputs // WIDTHS.get(kind, inputs)
    weight = outputs, inputs // groups, taps, taps
    stock = call_of((images, inputs, *size), weight, (1, 1), (taps // 2,) * 2, groups)
    return kind(stock, variant, channels_last, *[4] * (kind is Winograd)), stock


KINDS, WIDTHS = [Winograd, Direct, Pointwise, Stem, Depthwise, Grouped], {Depthwise: 1, Grouped: 4}


@every_variant
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=12)
@given(
    images=st.integers(1, 7),
    size=pairs(1, 25),
    outputs=st.sampled_from([2, 7, 40, 96, 128]),
    dtype=DTYPES,
    channels_last=st.booleans(),
)
@example(2, (61, 47), 40, torch.float32, True)  # each image lies in several threads' shares
@example(90, (3, 3), 40, torch.float32, False)  # and each share holds many
def test_each_images_moments(variant, kind, images, size, outputs, dtype, channels_last):
    """They are those of the result itself, though its mean is a thousand times its deviation."""
    outputs += -outputs % (WIDTHS | {Winograd: 32}).get(kind, 1)
    kernels, stock = of_kind(kind, variant, images, size, outputs, channels_last)
    x, weight, _ = tensors(stock, dtype, channels_last=channels_last)
    x += 1000 * (kind is Pointwise)  # the others' padding would vary as much
    bias, moments = (
        torch.randn(outputs, dtype=dtype),
        torch.full((2, images, outputs), torch.nan, dtype=dtype),
    )
    kernels.fill(kernels.new_result(x), x, weight, bias, None, moments)
    sums = kernels.convolve(x, weight).double()
    first = sums[:, :, 0, 0]  # about which the oracle keeps its own digits
    var, mean = torch.var_mean(sums - first[..., None, None], (2, 3), correction=0)
    rounding = 8 * torch.finfo(dtype).eps * (sums.abs().amax((2, 3)) + bias.abs())
    assert ((moments[0] - first - mean - bias).abs() <= rounding).all()
    assert ((moments[1].sqrt() - var.sqrt()).abs() <= rounding).all()


@pytest.mark.parametrize("kind", KINDS)
def test_moments_keep_a_nan_to_its_image_and_give_a_blank_one_no_variance(kind):
    kernels, stock = of_kind(kind, native.instruction_sets()[0], 3, (23, 23), 32)
    x, weight, _ = tensors(stock)
    x[1, :, 20, 20], x[2], moments = torch.nan, 0, torch.empty(2, 3, 32)
    kernels.fill(kernels.new_result(x), x, weight, bias := torch.randn(32), None, moments)
    assert moments[:, 0].isfinite().all() and moments[:, 1].isnan().all()
    assert moments[0, 2].equal(bias) and not moments[1, 2].any()


@every_variant
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("offset", [0, 1])
def test_a_result_too_large_for_the_cache(variant, kind, offset):
    """It streams past the cache, unless it starts off a cache line. One image alone is too small to."""
    (kernels, stock), (alone, _) = (of_kind(kind, variant, images, (64, 64), 96) for images in (6, 1))
    x, weight, residual = tensors(stock)
    y, sums = (
        torch.empty(residual.numel() + 1).as_strided(residual.shape, residual.stride(), offset) for _ in "ys"
    )
    assert y.nbytes > 8 << 20
    finish = Finish(*torch.rand(4, 96), None, 1, 0.1, residual, *operands(Activation("relu")))
    kernels.fill(y, x, weight, None, finish._replace(sums=sums))
    for n in range(6):
        own, expected = x[n : n + 1], finish._replace(residual=residual[n : n + 1])
        assert y[n].equal(alone.fill(alone.new_result(own), own, weight, None, expected)[0])
        assert sums[n].equal(alone.convolve(own, weight)[0])


@every_variant
@pytest.mark.parametrize("kind", [Direct, Pointwise, Stem])
@settings(max_examples=10)
@given(
    size=pairs(1, 8),
    outputs=st.sampled_from([2, 7, 64, 100, 192]),
    dtype=DTYPES,
    order=st.permutations(range(4)),
    channels_last=st.booleans(),
)
def test_packed_weights_change_no_bit(variant, kind, size, outputs, dtype, order, channels_last):
    kernels, stock = of_kind(kind, variant, 2, size, outputs, channels_last)
    x, weight, _ = tensors(stock, dtype, order, 0.0, channels_last)
    expected = kernels.convolve(x, weight)
    Strips().serve(weight)
    assert kernels.convolve(x, weight).equal(expected)
    strips_of(weight)[0, ..., -1, 0] += 1  # which shows that the kernel reads them
    assert not kernels.convolve(x, weight).equal(expected)


@every_variant
@pytest.mark.parametrize("zeros", [0.0, 0.9])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e-42])
def test_only_zeros_are_skipped(variant, zeros, value):
    kernels = Pointwise(stock := call_of((1, 96, 6, 6), (64, 96, 1, 1), (1, 1), (0, 0)), variant, True)
    x, weight, _ = tensors(stock, zeros=zeros)
    x[0, :, 1, 1] = 0
    x[0, 40, 1, 1] = value
    y = kernels.convolve(x, weight)
    assert_close(y[0, :, 1, 1], x[0, 40, 1, 1] * weight[:, 40, 0, 0], rtol=0, atol=0, equal_nan=True)
    assert y[0, :, 2:].isfinite().all()


@pytest.mark.parametrize("kind", [Winograd, Direct, Depthwise, Grouped])
def test_the_number_of_threads_changes_nothing(kind):
    weight, groups = (
        ((64, WIDTHS[kind], 3, 3), 64 // WIDTHS[kind]) if kind in WIDTHS else ((128, 64, 3, 3), 1)
    )
    stock = call_of((5, 64, 21, 22), weight, (1, 1), (1, 1), groups)
    kernels, last = (kind(stock, native.instruction_sets()[0], layout, 4) for layout in (False, True))
    inputs, before, results = tensors(stock, zeros=0.3, channels_last=False), torch.get_num_threads(), []
    relu = Finish(*torch.rand(4, weight[0]), None, 1, 0.1, None, *operands(Activation("relu")))
    try:
        for threads in 1, 5:
            torch.set_num_threads(threads)
            y, sums, mask = *map(last.new_result, inputs[:2]), torch.zeros(5 * 21 * 22, weight[0] // 8).byte()
            finish = relu._replace(sums=sums, mask=mask if last.writes_masks else None)
            last.fill(y, *inputs[:2], None, finish, moments := torch.empty(2, 5, weight[0]))
            results.append(
                [
                    y,
                    sums,
                    mask,
                    moments,
                    *three_results(kernels, *inputs)[: 2 if kind in (Direct, Grouped) else 3],
                ]
            )
    finally:
        torch.set_num_threads(before)
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "x", "weight", "message"),
    [
        (Winograd, (1, 48, 4, 4), (32, 48, 3, 3), "multiples of 32"),
        (Winograd, (1, 32, 4, 4), (32, 64, 3, 3), "expected a weight"),
        (Winograd, (1, 32, 4, 4), (32, 32, 1, 1), "expected 3 x 3"),
        (Direct, (1, 64, 4, 4), (64, 96, 3, 3), "expected a weight"),
        (Depthwise, (1, 64, 4, 4), (32, 1, 3, 3), "expected a weight"),
        (Grouped, (1, 64, 4, 4), (64, 16, 3, 3), "expected whole groups"),
        (Grouped, (1, 12, 4, 4), (12, 8, 3, 3), "expected whole groups"),
        (Pointwise, (1, 64, 4, 4), (64, 64, 3, 3), "expected channels last"),
    ],
)
def test_the_operators_refuse_other_shapes(kind, x, weight, message):
    kernels = kind(call_of(x, weight, (1, 1), (1, 1)), "baseline", True, 4)
    with pytest.raises(RuntimeError, match=message):
        kernels.convolve(torch.zeros(x), torch.zeros(weight))


@pytest.mark.parametrize(
    "y",
    [
        torch.empty(2, 8, 4, 4),
        torch.empty(1, 7, 4, 4),
        torch.empty(1, 8, 4, 5),
        torch.empty(1, 8, 4, 4).double(),
    ],
)
def test_the_operators_refuse_another_result(y):
    kernels = Pointwise(call_of((1, 3, 4, 4), (8, 3, 1, 1), (1, 1), (0, 0)), "baseline", False)
    with pytest.raises(RuntimeError, match="a result"):
        kernels.fill(y, torch.zeros(1, 3, 4, 4), torch.zeros(8, 3, 1, 1), None, None)


@pytest.mark.parametrize(
    ("variant", "channels", "side", "is_recorded", "expected"),
    [
        ("avx2", 256, 14, False, "direct"),
        ("avx2", 256, 14, True, "winograd"),
        ("avx2", 256, 28, False, "winograd"),
        ("avx2", 32, 14, False, "winograd"),  # too few channels to skip zeros
        ("baseline", 256, 14, False, "winograd"),
    ],
)
def test_few_pixels_go_to_the_kernel_that_skips_zeros(variant, channels, side, is_recorded, expected):
    if variant not in native.instruction_sets():
        pytest.skip(f"this CPU has no {variant}")
    stock = call_of((1, channels, side, side), (channels, channels, 3, 3), (1, 1), (1, 1))
    chosen = fastest(variant, stock, torch.float32, False, Use(True, True, is_recorded))
    assert chosen.algorithm == expected
