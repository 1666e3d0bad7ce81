"""torch.func, forward mode and the compiler: each gives the right derivative or raises."""

from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close

from mabn_fast.functional import Activation, domain_batch_norm, frozen_batch_norm

DOMAIN = torch.tensor([1, 0, 1, 0])


def frozen(x, table):
    weight, bias, mean, var = table
    return frozen_batch_norm(x, mean, var.exp(), weight, bias, DOMAIN, x.cos(), "relu")


def frozen_by_hand(x, table):
    weight, bias, mean, var = table[:, DOMAIN, :, None]
    return ((x - mean) / (var.exp() + 1e-5).sqrt() * weight + bias + x.cos()).relu()


def batch(x, table):
    return domain_batch_norm(x, table[0], table[1], DOMAIN, 2, x.cos(), "relu")[0]


def batch_by_hand(x, table):
    var, mean = torch.var_mean(x.unflatten(0, (2, 2)), dim=(0, 3), correction=0)
    return frozen_by_hand(x, torch.stack([table[0], table[1], mean.flip(0), var.flip(0).log()]))


def loss_of(f):
    return lambda *inputs: f(*inputs).sin().sum()


def forward_mode(f, x, table):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(*(forward_ad.make_dual(t, t.cos()) for t in (x, table)))).tangent


def dual_cotangent(f, x, table):
    y = f(x.requires_grad_(), table)
    with forward_ad.dual_level():
        (dx,) = torch.autograd.grad(y, x, forward_ad.make_dual(x.detach(), x.detach().cos()))
        return forward_ad.unpack_dual(dx).tangent


def nested_grad(f, x, table):
    """The inner level differentiates x alone, which hides from it that the outer one wants the tables."""
    return func.grad(lambda table: func.grad(loss_of(f))(x, table).square().sum())(table)


def autograd_over_grad(f, x, table):
    return torch.autograd.grad(func.grad(loss_of(f))(x, table.requires_grad_()).square().sum(), table)


def second_order(f, x, table):
    inputs = x.requires_grad_(), table.requires_grad_()
    first = torch.autograd.grad(loss_of(f)(*inputs), inputs, create_graph=True)
    return torch.autograd.grad(sum(g.square().sum() for g in first), inputs)


TRANSFORMS = {
    "grad": lambda f, *inputs: func.grad(loss_of(f), (0, 1))(*inputs),
    "nested_grad": nested_grad,
    "autograd_over_grad": autograd_over_grad,
    "vjp": lambda f, x, table: func.vjp(f, x, table)[1](x),
    "jvp": lambda f, *inputs: func.jvp(f, inputs, inputs),
    "vmap": lambda f, x, table: func.vmap(f, (None, 0))(x, torch.stack([table, table.cos()])),
    "vmap_of_grad": lambda f, x, table: func.vmap(func.grad(loss_of(f), 1), (0, None))(
        torch.stack([x, -x]), table
    ),
    "jacrev": lambda f, *inputs: func.jacrev(f, (0, 1))(*inputs),
    "hessian": lambda f, *inputs: func.hessian(loss_of(f), 1)(*inputs),
    "functionalize": lambda f, *inputs: func.functionalize(f)(*inputs),
    "forward_mode": forward_mode,
    "dual_cotangent": dual_cotangent,
}
both = pytest.mark.parametrize(("ours", "by_hand"), [(frozen, frozen_by_hand), (batch, batch_by_hand)])


def inputs():
    torch.manual_seed(1)
    return torch.randn(4, 3, 5, dtype=torch.float64), torch.randn(4, 2, 3, dtype=torch.float64)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


@both
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform(ours, by_hand, name):
    assert_close(TRANSFORMS[name](ours, *inputs()), TRANSFORMS[name](by_hand, *inputs()))


@both
def test_vectorised_backward_is_right_or_raises(ours, by_hand):
    expected = torch.autograd.functional.jacobian(by_hand, inputs())
    try:
        actual = torch.autograd.functional.jacobian(ours, inputs(), vectorize=True)
    except RuntimeError:
        return
    assert_close(actual, expected)


@both
def test_compiled_second_order(ours, by_hand):
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    assert_close(second_order(compiled, *inputs()), second_order(by_hand, *inputs()))


@pytest.mark.parametrize("name", ["nested_grad", "hessian", "compiled"])
def test_other_activations(name):
    def model(fuses, x, table):
        for activation in Activation("leaky_relu", 0.3), Activation("silu"):
            inputs = x, table[2], table[3].exp(), table[0], table[1], DOMAIN, x.cos()
            x = frozen_batch_norm(*inputs, activation) if fuses else activation(frozen_batch_norm(*inputs))
        return x

    ours, in_steps, run = partial(model, True), partial(model, False), TRANSFORMS.get(name, second_order)
    if name == "compiled":
        ours = torch.compile(ours, backend="eager", fullgraph=True)
    assert_close(run(ours, *inputs()), run(in_steps, *inputs()))


def test_ahead_of_time_autograd_refuses_a_second_order():
    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        second_order(torch.compile(frozen, backend="aot_eager", fullgraph=True), *inputs())


@both
@pytest.mark.parametrize("name", ["grad", "jvp"])
def test_compiled_transform_is_right_or_raises(ours, by_hand, name):
    try:
        actual = torch.compile(TRANSFORMS[name], backend="aot_eager", fullgraph=True)(ours, *inputs())
    except RuntimeError:
        return
    assert_close(actual, TRANSFORMS[name](by_hand, *inputs()))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_opcheck(layout):
    x, residual = (
        torch.randn(4, 3, 2, 5).contiguous(memory_format=layout).requires_grad_() for _ in range(2)
    )
    weight, bias = (torch.randn(2, 3, requires_grad=True) for _ in range(2))
    tail = residual, 1e-5, "relu", 0.0
    for operator, arguments in (
        (
            torch.ops.mabn_fast.frozen_batch_norm,
            ("any", x, torch.randn(3), torch.rand(3), weight, bias, DOMAIN, *tail),
        ),
        (torch.ops.mabn_fast.domain_batch_norm, ("any", x, weight, bias, DOMAIN, 2, *tail)),
    ):
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}
