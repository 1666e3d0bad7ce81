"""The fused layers against torch's: results, running statistics, layouts and errors."""

import inspect
import itertools

import pytest
import torch
from side_by_side import assert_same, images, trained
from torch import nn
from torch.testing import assert_close

from mabn_fast.functional import plan
from mabn_fast.nn import FusedBatchNorm1d, FusedBatchNorm2d, FusedBatchNorm3d

FUSED = {nn.BatchNorm1d: FusedBatchNorm1d, nn.BatchNorm2d: FusedBatchNorm2d, nn.BatchNorm3d: FusedBatchNorm3d}
OPTIONS = [
    {},
    {"affine": False},
    {"track_running_stats": False},
    {"momentum": None},
    {"momentum": 1, "eps": 0.1},
]
if "bias" in inspect.signature(nn.BatchNorm2d).parameters:
    OPTIONS.append({"bias": False})
FLOATS = torch.float32, torch.float64, torch.bfloat16, torch.float16
both_modes = pytest.mark.parametrize("training", [False, True])


def layers(kind=nn.BatchNorm2d, **options):
    stock, fused = trained(kind(4, **options)), FUSED[kind](4, **options, dtype=torch.float64)
    fused.load_state_dict(stock.state_dict())
    return stock, fused


def outcome(layer, x):
    try:
        return layer(x)
    except Exception as error:
        return type(error), str(error)


def assert_same_outcome(stock, fused, x):
    expected, actual = outcome(stock, x), outcome(fused, x)
    # In half precision torch rounds the batch's statistics before it uses them.
    tolerance = {"rtol": 0.02, "atol": 0.02} if x.element_size() == 2 else {}
    if isinstance(expected, tuple):
        assert actual == expected
    else:
        assert_close(actual, expected, equal_nan=True, **tolerance)
    assert_close(fused.state_dict(), stock.state_dict(), **tolerance)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        (nn.BatchNorm1d, (5, 4)),
        (nn.BatchNorm1d, (2, 4, 3)),
        (nn.BatchNorm2d, (1, 4, 3, 2)),
        (nn.BatchNorm3d, (2, 4, 1, 3, 2)),
    ],
)
def test_every_option(device, kind, shape, options):
    stock, fused = (layer.to(device) for layer in layers(kind, **options))
    assert isinstance(fused, kind)
    for _ in range(2):
        assert_same(stock, fused, images(*shape).to(device), modes=(True, False))
    stock.load_state_dict(fused.state_dict())


@both_modes
def test_residual_and_relu(device, training):
    stock, fused = (layer.to(device).train(training) for layer in layers())
    x, residual = images().to(device), images().to(device)
    assert_close(fused(x, residual, "relu"), (stock(x) + residual).relu())
    assert_close(fused.state_dict(), stock.state_dict())


@both_modes
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_usual_call_is_one_operator(device, monkeypatch, training, dtype):
    """Half precision meets fp32 tables, as under autocast. The second order takes the general path."""
    backend = plan.backend_for(device)
    if not backend.layer_operators:
        pytest.skip("this back end has no such operator")
    monkeypatch.setattr(backend, "forward", None)

    def results(layer, run, inputs):
        x, residual, dy = (t.detach().requires_grad_() for t in inputs)
        y, leaves = run(layer, x, residual), (x, residual, layer.weight, layer.bias)
        first = torch.autograd.grad(y, leaves, dy, retain_graph=True)
        again = torch.autograd.grad(y, leaves, dy, create_graph=True)
        second = torch.autograd.grad(again[2].square().sum(), (x, dy))
        return y, *first, *again, *second, layer.running_mean, layer.running_var

    for order, kind in itertools.product([(0, 1, 2, 3), (0, 2, 3, 1)], ["relu", "silu"]):
        stock, fused = (layer.train(training) for layer in layers())
        fused.to(device, torch.promote_types(dtype, torch.float32))
        inputs = [torch.empty_permuted((3, 4, 5, 2), order).normal_().to(dtype) for _ in range(3)]
        activation = getattr(nn.functional, kind)
        expected = results(stock, lambda n, x, r, f=activation: f(n(x) + r), [t.double() for t in inputs])
        found = results(fused, lambda n, x, r, f=kind: n(x, r, f), [t.to(device) for t in inputs])
        assert found[0].dtype == dtype and found[0].stride() == inputs[0].stride()
        for ours, theirs in zip(found, expected, strict=True):
            assert (ours.cpu() - theirs).norm() <= max(4 * torch.finfo(dtype).eps, 1e-5) * theirs.norm()


@both_modes
@pytest.mark.parametrize(
    "options", [{}, {"affine": False, "track_running_stats": False}, {"eps": 0}, {"eps": -1}], ids=str
)
@pytest.mark.parametrize(
    "shape", [(2, 4, 2, 2), (2, 5, 2, 2), (2, 1, 2, 2), (2, 4), (1, 4, 1, 1), (0, 4, 2, 2), (2, 4, 0, 2)]
)
def test_odd_shapes_and_eps_behave_as_in_torch(training, options, shape):
    assert_same_outcome(*(layer.train(training) for layer in layers(**options)), images(*shape))


@both_modes
def test_mixed_dtypes_behave_as_in_torch(training):
    for layer_dtype, dtype in itertools.product(FLOATS, (*FLOATS, torch.int64)):
        stock, fused = (layer.train(training).to(layer_dtype) for layer in layers())
        assert_same_outcome(stock, fused, images().to(dtype))


@both_modes
@pytest.mark.parametrize(
    "changes",
    [
        {"running_mean": None, "running_var": None},
        {"running_mean": None, "running_var": None, "track_running_stats": False},
        {"running_var": None},
        {"track_running_stats": False},
        {"num_batches_tracked": None, "momentum": None},
        {"weight": None},
        {"running_var": torch.full((4,), torch.inf, dtype=torch.float64)},
    ],
    ids=lambda changes: "+".join(changes),
)
def test_attributes_changed_after_construction(training, changes):
    stock, fused = layers()
    for layer, (name, value) in itertools.product((stock, fused), changes.items()):
        setattr(layer.train(training), name, value.clone() if torch.is_tensor(value) else value)
    assert_same_outcome(stock, fused, images())


@both_modes
@pytest.mark.parametrize("kind", FUSED)
def test_output_strides_are_torchs(training, kind):
    stock, fused = (layer.train(training) for layer in layers(kind))
    shape = (2, 4, 3, 5, 2)[: list(FUSED).index(kind) + 3]
    for order in itertools.permutations(range(len(shape))):
        x = torch.empty_permuted(shape, order, dtype=torch.float64).normal_()
        for view in x, x[..., 1:], x[:1].expand_as(x):
            if 1 not in view.shape:
                assert fused(view).stride() == stock(view).stride(), view.stride()


def test_a_training_call_between_an_eval_call_and_its_backward():
    def gradient(layer):
        y = layer.eval()(x)
        return torch.autograd.grad((y + layer.train()(x)).square().sum(), (x, layer.weight))

    x = images().requires_grad_()
    assert_close(*map(gradient, layers()))


@both_modes
def test_saved_tensors_may_come_back_in_another_layout(training):
    stock, fused = (layer.train(training) for layer in layers())
    x, residual = (images().contiguous(memory_format=torch.channels_last).requires_grad_() for _ in range(2))
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda t: t):
        results = {fused: fused(x, residual, "silu"), stock: nn.functional.silu(stock(x) + residual)}
    assert_close(*(torch.autograd.grad(y.sin().sum(), (x, residual, n.weight)) for n, y in results.items()))


def test_running_statistics_stay_out_of_the_graph():
    _, fused = layers()
    fused(images().requires_grad_())
    assert not any(buffer.requires_grad for buffer in fused.buffers())


def test_an_unknown_activation_is_refused_on_every_path():
    for x in images(), images(0, 4, 1, 1):
        with pytest.raises(ValueError, match="mish"):
            layers()[1](x, None, "mish")
