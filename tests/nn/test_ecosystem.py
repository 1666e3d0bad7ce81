"""A converted model under the rest of PyTorch."""

import copy
from functools import partial

import pytest
import torch
from side_by_side import Block, assert_same, counting_kernels, flat, images, kernels, network, observe, pair
from timm.layers import BatchNormAct2d
from torch import func, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchvision.ops import FrozenBatchNorm2d

from mabn_fast import convert, revert

both_modes = pytest.mark.parametrize("training", [False, True])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


def freeze_weights(model):
    for module in model.modules():
        module.requires_grad_(isinstance(module, nn.BatchNorm2d))
    return model


@both_modes
@pytest.mark.parametrize("prepare", [freeze_weights, lambda model: model], ids=["affine", "all"])
def test_autocast_is_as_accurate_as_stock(training, prepare):
    stock, fused = pair(prepare(network()).train(training))
    x = images(16, 4, 8, 8)
    _, exact, _ = observe(copy.deepcopy(stock), x)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (observe(model.float(), x.float()) for model in (fused, stock))
    assert_close(ours[0], theirs[0], rtol=0.02, atol=0.02)
    assert (ours[1] - exact).norm() <= 2 * (theirs[1] - exact).norm()


@both_modes
def test_inference_mode(training):
    stock, fused = pair(network().train(training))
    with torch.inference_mode():
        x = images()
        assert_close(fused(x), stock(x))
    assert_same(stock, fused)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    stock, fused = pair(freeze_weights(network()))
    for model in stock, fused:
        model.forward = partial(checkpoint, model.forward, use_reentrant=reentrant)
    assert_same(stock, fused)


def test_distributed_data_parallel(one_process_group):
    assert_same(*map(nn.parallel.DistributedDataParallel, pair(network())), modes=(True, True, False))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compile(backend):
    front = BatchNormAct2d(4), FrozenBatchNorm2d(4), nn.BatchNorm2d(4, momentum=None, affine=False)
    stock, fused = pair(freeze_weights(nn.Sequential(*front, network())))
    compiled = torch.compile(fused, backend=backend, fullgraph=True)
    assert_same(stock, compiled)
    if backend == "eager":
        with counting_kernels() as counts:
            compiled(images().requires_grad_().clone())
        assert counts == kernels(fused)


def test_compile_with_dynamic_shapes():
    stock, fused = pair(Block(downsample=False))
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in (3, 4, 5, 6), (2, 4, 7, 3):
        assert_same(stock, compiled, images(*shape), modes=[True])


def test_compiled_autograd_at_two_batch_sizes():
    stock, fused = pair(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()).eval())
    with torch._dynamo.config.patch(compiled_autograd=True):
        backward = torch.compile(lambda loss: loss.backward(), backend="eager")
    for count in 2, 3:
        x = images(count, 4, 5, 5)
        ours, theirs = (x.clone().requires_grad_() for _ in range(2))
        stock(theirs).square().sum().backward()
        backward(fused(ours).square().sum())
        assert_close(ours.grad, theirs.grad)


@both_modes
def test_each_back_end_gives_the_compilers_cache_a_graph_of_its_own(training, monkeypatch):
    fused, graphs = convert(nn.BatchNorm2d(4).double().train(training)), []
    for name in "cpu", "cpu", "reference":
        monkeypatch.setenv("MABN_FAST_BACKEND", name)
        torch.compiler.reset()
        torch.compile(fused, backend=lambda graph, _: graphs.append(graph.code) or graph)(images())
    assert graphs[0] == graphs[1] != graphs[2]


def test_inductor():
    stock, fused = pair(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()))
    x = images().contiguous(memory_format=torch.channels_last)
    assert_same(stock, torch.compile(fused, fullgraph=True), x, modes=[False])


@pytest.mark.parametrize(("training", "strict"), [(False, False), (True, False), (False, True)])
def test_export(training, strict):
    stock, fused = pair(network().train(training))
    batch = {0: torch.export.Dim("batch", min=2)}
    program = torch.export.export(fused, (images(),), dynamic_shapes=[batch], strict=strict)
    assert sum("mabn_fast" in str(node.target) for node in program.graph.nodes) == 4
    assert not any("relu" in str(node.target) for node in program.graph.nodes)
    exported, x = program.module(), images(5, 4, 5, 5)
    assert_close(observe(exported, x)[0], observe(stock, x)[0])
    assert_close(*({name: p.grad for name, p in model.named_parameters()} for model in (exported, stock)))
    assert_close(exported.state_dict()["1.running_var"], stock[1].running_var)


@pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)
def test_jit_trace_and_a_reverted_model_under_script():
    stock, fused = pair(network().eval())
    x = images(5, 4, 6, 6)
    assert_close(torch.jit.trace(fused, images())(x), stock(x))
    assert_close(torch.jit.script(revert(fused))(x), stock(x))
    with pytest.raises(TypeError, match="revert"):
        torch.jit.script(fused)


@pytest.mark.parametrize(
    ("transform", "training"),
    [
        (func.grad, False),
        (func.grad, True),
        (
            lambda f: func.grad(
                lambda p, *rest: sum(g.square().sum() for g in func.grad(f)(p, *rest).values())
            ),
            False,
        ),
        (lambda f: lambda p, b, x: func.vmap(func.grad(f), (None, None, 0))(p, b, x[:, None]), False),
        (lambda f: lambda p, b, x: func.jvp(lambda p: f(p, b, x), (p,), (p,)), False),
    ],
    ids=["grad", "grad in training", "grad of grad", "per-sample grad", "jvp"],
)
def test_torch_func(transform, training):
    def run(model):
        def loss(parameters, buffers, x):
            return func.functional_call(model, (parameters, buffers), x).sin().sum()

        parameters = {name: parameter.detach() * 0.9 for name, parameter in model.named_parameters()}
        return transform(loss)(parameters, dict(model.named_buffers()), x), flat(model.buffers())

    x = images()
    assert_close(*map(run, pair(network().train(training))))


@both_modes
@pytest.mark.parametrize("batching", ["is_grads_batched", "vmap"])
def test_batched_gradients_can_be_differentiated(batching, training):
    model = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 4, 1), network())
    x = images(3, 32, 8, 7).requires_grad_()

    def rows(y):
        gradient = partial(torch.autograd.grad, y, x, create_graph=True)
        basis = torch.eye(len(y), dtype=y.dtype)
        return torch.vmap(gradient)(basis) if batching == "vmap" else gradient(basis, is_grads_batched=True)

    def results(model):
        y = model(x).sin().flatten(1).mean(1)
        (jacobian,), (slope,) = rows(y), torch.autograd.grad(y.sum(), x, create_graph=True)
        (curvature,) = rows(slope.square().sum((1, 2, 3)))
        return jacobian, curvature, torch.autograd.grad(jacobian.square().sum(), x)

    assert_close(*map(results, pair(freeze_weights(model).train(training))))


def test_a_module_compiled_in_place_converts_to_one_of_its_own():
    model = nn.Sequential(nn.Dropout(1.0))
    model.compile(backend="eager")
    assert convert(model).eval()(torch.ones(1)).item() == 1
