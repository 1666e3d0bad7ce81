"""Values, sizes and uses of autograd that have broken other fused batch norms."""

import itertools
import os

import pytest
import torch
from stock_norm import gradients, stock_batch, stock_frozen
from torch.testing import assert_close

from mabn_fast.functional import domain_batch_norm, frozen_batch_norm

both_statistics = pytest.mark.parametrize("statistics", ["frozen", "batch"])
both_layouts = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def pair(statistics, x, activation="relu"):
    """Ours and the stock form, as functions of (x, weight, bias, residual), over two domains."""
    domain = torch.arange(len(x), device=x.device) % 2
    mean, var = torch.rand(2, x.shape[1], device=x.device) + 0.5
    if statistics == "frozen":
        return [
            lambda x, w, b, r, f=f: f(x, mean, var, w, b, domain, r, activation)
            for f in (frozen_batch_norm, stock_frozen)
        ]
    return [
        lambda x, w, b, r, f=f: f(x, w, b, domain, 2, r, activation)[0]
        for f in (domain_batch_norm, stock_batch)
    ]


def leaves(device, shape=(4, 3, 2, 5), dtype=torch.float64):
    shapes = shape, (2, shape[1]), (2, shape[1]), shape
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def with_gradients(function, inputs, dy):
    y = function(*inputs)
    return y, *gradients([y], inputs, [dy.to(y.dtype)])


@both_statistics
@pytest.mark.parametrize("gamma", [-1.0, 0.0, 1e-8])
def test_extreme_gamma(device, statistics, gamma):
    inputs = leaves(device)
    inputs[1].data.fill_(gamma)
    dy = torch.randn_like(inputs[0])
    ours, stock = (with_gradients(f, inputs, dy) for f in pair(statistics, dy))
    assert_close(ours, stock, rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize(("var", "eps"), [(0.0, 1e-5), (0.0, 1e-3), (0.5, 0.0)])
def test_extreme_variance_and_eps(device, var, eps):
    x, weight, bias, _ = leaves(device)
    mean, dy = torch.randn_like(x[0, :, 0, 0]), torch.randn_like(x)

    def run(f):
        def function(x, weight, bias):
            if f is stock_frozen and eps == 0:  # some versions of torch refuse 0
                return f(x, mean, torch.full_like(mean, var / 2), weight[0], bias[0], eps=var / 2)
            return f(x, mean, torch.full_like(mean, var), weight[0], bias[0], eps=eps)

        return with_gradients(function, [x, weight, bias], dy)

    assert_close(run(frozen_batch_norm), run(stock_frozen))


@halves
def test_a_variance_too_small_for_half_precision(device, dtype):
    x = (torch.randn(4, 3, 5, device=device) * 1e-4).to(dtype)
    tables = [torch.full((3,), value, device=device) for value in (0.0, 1e-8, 1.0, 0.0)]
    assert_close(frozen_batch_norm(x, *tables, eps=1e-12), stock_frozen(x, *tables, eps=1e-12).to(dtype))


@both_layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_relu_treats_nan_infinity_and_zero_as_torch_does(device, layout, dtype):
    values = torch.tensor(
        [torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1.0, -1.0], device=device, dtype=dtype
    )
    x = values.repeat(2, 9, 3, 1).contiguous(memory_format=layout).requires_grad_()
    zero, one = torch.zeros(9, device=device), torch.ones(9, device=device)
    ours = with_gradients(
        lambda x: frozen_batch_norm(x, zero, one, one, zero, None, None, "relu", 0),
        [x],
        2 + zero[0].expand_as(x),
    )
    assert_close(ours, with_gradients(torch.relu, [x], torch.full_like(x, 2)), rtol=0, atol=0, equal_nan=True)


@both_statistics
@pytest.mark.parametrize("shape", [(4, 1, 7, 7), (4, 3, 1, 1), (65_536, 2), (65_536, 1, 2, 1)])
def test_awkward_shapes(device, statistics, shape):
    inputs = leaves(device, shape)
    dy = torch.randn_like(inputs[0])
    assert_close(*(with_gradients(f, inputs, dy) for f in pair(statistics, dy)))


@both_statistics
@pytest.mark.parametrize("shape", [(0, 3, 2, 2), (0, 3), (2, 3, 0)])
def test_empty_input(device, statistics, shape):
    inputs = leaves(device, shape)
    y, *grads = with_gradients(pair(statistics, inputs[0])[0], inputs, torch.empty_like(inputs[0]))
    assert y.shape == shape
    assert_close(grads, [torch.zeros_like(t) for t in inputs])


@pytest.mark.skipif(
    not os.environ.get("MABN_FAST_TEST_HUGE"), reason="needs 14 GB: set MABN_FAST_TEST_HUGE=1"
)
def test_more_than_two_billion_elements():
    x = torch.zeros(2**9 + 1, 4, 2**20, dtype=torch.bfloat16)
    x[-1] = 1
    zero, weight = torch.zeros(4), torch.full((4,), 3.0, requires_grad=True)
    y = frozen_batch_norm(x, zero, zero + 1, weight, zero, activation="relu", eps=0)
    assert y[-1].eq(3).all() and y[0].eq(0).all()
    y.backward(x)
    assert weight.grad.tolist() == [2**20] * 4


@halves
@both_layouts
def test_half_precision_sums_over_a_large_plane(device, dtype, layout):
    x = torch.ones(1, 2, 300, 300, dtype=dtype, device=device).contiguous(memory_format=layout)
    zero, one = torch.zeros(2, device=device), torch.ones(2, device=device)
    affine = one.clone().requires_grad_(), zero.clone().requires_grad_()
    y = frozen_batch_norm(x, zero, one, *affine, eps=0)
    assert_close(gradients([y], affine, [x]), [one * 90_000] * 2)


@both_layouts
def test_variance_of_bfloat16_data_far_from_zero(device, layout):
    x = (5 + 0.1 * torch.randn(8, 3, 32, 32, device=device)).bfloat16().contiguous(memory_format=layout)
    arguments = x, torch.ones(3, device=device), torch.zeros(3, device=device), None, 1
    ours, stock = domain_batch_norm(*arguments), stock_batch(*arguments)
    assert_close(ours[1:], stock[1:], rtol=1e-5, atol=0, check_dtype=False)
    assert_close(ours[0], stock[0].bfloat16())


@both_statistics
@pytest.mark.parametrize("activation", [None, "relu"])
def test_every_subset_of_inputs_at_both_orders(device, statistics, activation):
    inputs = leaves(device)
    functions = pair(statistics, inputs[0], activation)
    for flags in itertools.product([False, True], repeat=4):
        wanted = [t.requires_grad_(flag) for t, flag in zip(inputs, flags, strict=True)]
        if not (wanted := [t for t in wanted if t.requires_grad]):
            assert not functions[0](*inputs).requires_grad
            continue
        results = []
        for function in functions:
            loss = function(*inputs).pow(3).sum()
            plain = torch.autograd.grad(loss, wanted, retain_graph=True)
            first = torch.autograd.grad(loss, wanted, create_graph=True)
            results.append([plain, first, torch.autograd.grad(sum(g.sin().sum() for g in first), wanted)])
        assert_close(*results)


@both_statistics
def test_backward_twice_leaves_dy_alone(device, statistics):
    inputs = leaves(device)
    y = pair(statistics, inputs[0])[0](*inputs)
    dy = torch.randn_like(y)
    before = dy.clone()
    assert_close(*(torch.autograd.grad(y, inputs, dy, retain_graph=True) for _ in range(2)), rtol=0, atol=0)
    assert torch.equal(dy, before)


@both_statistics
def test_gradient_of_a_plain_sum(device, statistics):
    inputs = leaves(device)
    assert_close(*(torch.autograd.grad(f(*inputs).sum(), inputs) for f in pair(statistics, inputs[0])))


@both_statistics
def test_two_inner_steps(device, statistics):
    x, weight, bias, residual = leaves(device)

    def meta_gradient(function):
        affine = weight, bias
        for _ in range(2):
            steps = torch.autograd.grad(
                function(x, *affine, residual).sin().mean(), affine, create_graph=True
            )
            affine = [value - 0.5 * step for value, step in zip(affine, steps, strict=True)]
        return torch.autograd.grad(function(residual, *affine, x).square().mean(), (x, weight, bias))

    assert_close(*map(meta_gradient, pair(statistics, x)))


def test_third_order_through_batch_statistics(device):
    def first(*inputs):
        return torch.autograd.grad(function(*inputs).pow(3).sum(), inputs, create_graph=True)

    inputs = leaves(device)
    function = pair("batch", inputs[0])[0]
    assert torch.autograd.gradgradcheck(first, inputs, fast_mode=True)


@both_statistics
@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("spare_room_from", [0, 1 << 20])
def test_the_output_may_be_changed_in_place(device, statistics, activation, spare_room_from, monkeypatch):
    monkeypatch.setattr("mabn_fast.kernels.compiled._LARGE_BYTES", spare_room_from)
    inputs = leaves(device)

    def run(function):
        def block(x, weight, bias, identity):
            out = function(x, weight, bias, None)
            out = out.clone() if function is stock else out  # torch's ReLU saves its output
            out += identity
            return out.relu_()

        return with_gradients(block, inputs, inputs[0].detach())

    ours, stock = pair(statistics, inputs[0], activation)
    assert_close(run(ours), run(stock))


def test_the_storage_of_a_large_result_holds_nothing_else(monkeypatch):
    """`torch.save` writes all of it."""
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **kw: new_empty(*args, **kw).fill_(7))
    x, residual = (torch.ones(4, 4, 256, 128, requires_grad=True) for _ in range(2))
    zeros, ones = torch.zeros(4), torch.ones(4)
    y = frozen_batch_norm(x, zeros, ones, ones, zeros, residual=residual, activation="relu", eps=0)
    for result in y.detach(), *torch.autograd.grad(y.sum(), (x, residual)):
        stored = torch.empty(0).set_(result.untyped_storage())
        assert stored.numel() == stored.count_nonzero() == result.count_nonzero() == x.numel()


@both_statistics
def test_changing_a_saved_input_is_an_error(device, statistics):
    x, *rest = leaves(device)
    x = x.clone()
    y = pair(statistics, x)[0](x, *rest)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@both_statistics
def test_a_residual_that_broadcasts_or_promotes(device, statistics):
    x, weight, bias, residual = leaves(device, dtype=torch.float32)
    ours, stock = pair(statistics, x)
    assert_close(ours(x, weight, bias, residual[0]), stock(x, weight, bias, residual[0]).float())
    assert ours(x, weight, bias, residual.double()).dtype == torch.float64


def test_absent_domains_and_a_domain_of_one_value(device):
    x = torch.randn(4, 3, dtype=torch.float64, device=device)
    weight, bias = torch.randn(2, 5, 3, dtype=torch.float64, device=device)
    y, mean, var = domain_batch_norm(x, weight, bias, torch.tensor([3, 1, 3, 3], dtype=torch.int32), 5)
    assert_close((y[1], mean[1]), (bias[1], x[1]))
    assert not mean[[0, 2, 4]].any() and not var[[0, 1, 2, 4]].any()


@pytest.mark.parametrize("index", [-1, 2, 2**40])
def test_an_index_out_of_range(device, index):
    if device != "cpu":
        pytest.skip("a device-side assertion ends the process")
    x, table, domain = torch.randn(2, 3, 4), torch.ones(2, 3), torch.tensor([0, index])
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        frozen_batch_norm(x, table, table, table, table, domain)
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        domain_batch_norm(x, table[0], table[0], domain, 2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(3)}, ValueError, r"\[N, C, ...\]"),
        ({"x": torch.ones(2, 3, dtype=torch.int64)}, TypeError, "int64"),
        ({"weight": torch.ones(4)}, ValueError, r"weight must be \[3\]"),
        ({"weight": torch.ones(3, dtype=torch.complex64)}, TypeError, "weight must hold floating"),
        ({"bias": torch.ones(5, 3)}, ValueError, r"bias must be \[3\] or \[2, 3\]"),
        ({"bias": torch.ones(3, device="meta")}, ValueError, "bias is on meta"),
        ({"domain": None}, ValueError, "must give each image's"),
        ({"domain": torch.zeros(2)}, TypeError, "integers"),
        ({"domain": torch.tensor([0])}, ValueError, "one index an image"),
        ({"activation": "mish"}, ValueError, "mish"),
        ({"eps": -1.0}, ValueError, "eps"),
        ({"eps": torch.nan}, ValueError, "eps"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    given = {"x": torch.ones(2, 3), "weight": torch.ones(2, 3), "bias": torch.ones(3)}
    given |= {"domain": torch.tensor([0, 1])} | change
    with pytest.raises(error, match=message):
        frozen_batch_norm(mean=torch.zeros(2, 3), var=torch.ones(3), **given)
    with pytest.raises(error, match=message):
        domain_batch_norm(num_domains=2, **given)
