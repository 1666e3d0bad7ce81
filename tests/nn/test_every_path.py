"""Seeded draws of geometry, batch and strides, to second order, against stock layers on dense float64.

Each test also proves that its draws ran every line of the dispatch, so a new fast path fails here until
some draw reaches it.
"""

import itertools
import random
import re
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from draws import Draw, reaching_every_line
from side_by_side import PassOn, our_convolutions_at_any_size, trained
from torch import nn
from torch.func import functional_call
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from mabn_fast import affine_call, affine_table, convert
from mabn_fast.engine import tapes
from mabn_fast.functional import (
    convolution,
    convolution_norm,
    domain,
    frozen,
    handover,
    packed,
    plan,
    pooling,
)
from mabn_fast.functional import layer as small_layer
from mabn_fast.functional.statistics import ImageMoments
from mabn_fast.kernels import convolution as kernels
from mabn_fast.kernels import native
from mabn_fast.kernels.activations import GATED, Activation
from mabn_fast.kernels.packed import Layer, Packing
from mabn_fast.kernels.pooling import MaxPool
from mabn_fast.nn import batch_norm
from mabn_fast.nn.norms import Columns, Measuring, Norms


@pytest.fixture(autouse=True)
def _on_our_kernels(monkeypatch):
    monkeypatch.setattr(plan, "backend_for", lambda _: native.cpu())
    with our_convolutions_at_any_size():
        yield


def test_a_line_that_no_draw_reaches_is_noticed():
    with pytest.raises(AssertionError, match="no draw reached"), reaching_every_line(pooling.max_pool2d):
        pooling.max_pool2d(torch.ones(1, 2, 2), 2, 2, 0, 1, False)


# Channels in and out, and sides of the input. The first is for any geometry, the rest fit our kernels.
SCALES = [((4, 6), (5, 6, 8)), ((32, 32), (11, 12)), ((64, 96), (9, 9, 10)), ((256, 256), (3, 4))]
# A fault may need one value of each of these at once, which chance alone would seldom bring together.
CELLS = list(itertools.product(SCALES, [torch.float32, torch.float64], [True, False], [True, True, False]))


def draw_convolution(draw, channels, sides, only_ours=False):
    """A layer, and the shape of one image."""
    if channels[0] < 32 and not only_ours:
        axes, groups = draw.one(1, 2, 2, 3), draw.one(1, 2)
        geometry = [draw.each(axes, *options) for options in ((1, 2, 3), (1, 2, 3), (0, 1, 2), (1, 2))]
    else:
        axes, groups = 2, 1
        anything = draw.each(2, 1, 2, 3), draw.each(2, 1, 2), draw.each(2, 0, 1)
        geometry = *draw.one(*[(3, 1, 1)] * 3, (3, 2, 1), (1, 1, 0), anything), 1
        if (chance := draw.random()) < 0.3:
            width = 1 if chance < 0.2 or channels[1] % 8 else 4 if chance < 0.25 else 8
            channels, groups = channels[1:] * 2, channels[1] // width
            geometry = *draw.one((3, 1, 1), (5, 2, 2), anything), 1
    layer = getattr(nn, f"Conv{axes}d")(*channels, *geometry, groups, bias=draw.one(False, True))
    return layer, (channels[0], *draw.each(axes, *sides))


class Subclass(torch.Tensor):
    pass


KINDS = kernels.Winograd, kernels.Depthwise, kernels.Grouped, kernels.Direct, kernels.Pointwise, kernels.Stem
LAYOUTS, BATCHES = ["NCHW", "channels last"], ["one image", "several"]
EXTRAS = "domain", "residual", "sums", "mask"


@contextmanager
def reaching_every_kernel(monkeypatch, *others):
    """Each kind of kernel must be chosen in each dtype, layout and batch."""

    def spy(backend, stock, dtype, channels_last, use):
        chosen = choose(backend, stock, dtype, channels_last, use)
        kind = type(chosen).__name__ + (str(chosen._geometry[-1]) if type(chosen) is kernels.Winograd else "")
        seen.update((kind, trait) for trait in (dtype, LAYOUTS[channels_last], BATCHES[stock.x_shape[0] > 1]))
        return chosen

    seen, choose = set(), native.Cpu.convolution
    monkeypatch.setattr(native.Cpu, "convolution", spy)
    yield
    kinds = "Depthwise", "Grouped", "Direct", "Pointwise", "Winograd3", "Winograd4", *others
    assert seen >= set(itertools.product(kinds, [torch.float32, torch.float64, *LAYOUTS, *BATCHES]))


def on_a_drawn_instruction_set(monkeypatch, seed):
    backend = native.load("cpu", random.Random(-seed).choice(native.instruction_sets()))
    monkeypatch.setattr(plan, "backend_for", lambda _: backend)


def test_convolutions(monkeypatch):
    shared = [each for name, each in vars(kernels.Kernels).items() if callable(each) and name != "finish"]
    owners = convolution, kernels.Stock, *shared, *KINDS[:-1], kernels.fastest
    with reaching_every_kernel(monkeypatch, "Stock"), reaching_every_line(*owners):
        for seed, (scale, dtype, is_one_image, is_trained) in enumerate(CELLS * 3):
            draw = Draw(seed)
            on_a_drawn_instruction_set(monkeypatch, seed)
            monkeypatch.setattr(
                kernels, "_TUNED_VARIANTS", () if seed % 29 == 0 else native.instruction_sets()
            )
            monkeypatch.setattr(kernels, "_MOST_TERMS", 0 if seed // len(CELLS) == 1 else 4096)
            layer, image = draw_convolution(draw, *scale)
            draw.fill(layer, dtype).weight.requires_grad_(is_trained)
            if seed % 13 == 0:
                layer.stride = list(layer.stride)
            model = nn.Sequential(layer, draw.one(PassOn(), PassOn(), nn.Identity()))
            batch = (1,) if is_one_image else draw.one((), (2,), (3,), (3,))
            is_cast = dtype == torch.float32 and layer.in_channels <= 32 and draw.random() < 0.25
            context = partial(torch.autocast, "cpu", enabled=is_cast)
            x = draw.tensor((*batch, *image), dtype).as_subclass(Subclass if seed % 31 == 0 else torch.Tensor)
            try:
                draw.compare(model, [x], torch.bfloat16 if is_cast else dtype, context=context)
            except RuntimeError as error:  # torch itself refuses a few permuted weights
                with pytest.raises(RuntimeError, match=re.escape(str(error))):
                    model(x).sum().backward()


class Finished(nn.Module):
    def __init__(self, conv, activation):
        super().__init__()
        self.conv, self.bn, self.act = conv, nn.BatchNorm2d(conv.out_channels, eps=0.1), activation

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))


class FinishedWithResidual(Finished):
    def forward(self, x, residual):
        return self.act(self.bn(self.conv(x)) + residual)


ACTIVATIONS = nn.Identity(), nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.2), nn.SiLU(), nn.Hardswish(), nn.GELU()
ACTIVATIONS += (nn.GELU("tanh"),)


def draw_finished(draw, scale, dtype, images):
    """A model, and its inputs."""
    layer, image = draw_convolution(draw, *scale, only_ours=True)
    layer.weight.data = torch.randn_like(layer.weight) / layer.weight[0].numel() ** 0.5
    model = draw.one(Finished, FinishedWithResidual)(layer, draw.one(*ACTIVATIONS)).to(dtype).eval()
    trained(model).to(dtype, memory_format=draw.one(torch.contiguous_format, torch.channels_last))
    inputs = [draw.tensor((images, *image), dtype)]
    if type(model) is FinishedWithResidual:
        inputs.append(draw.tensor(layer(inputs[0]).shape, dtype))
    return model, inputs


@contextmanager
def finishing_on_every_kernel(monkeypatch):
    """A kernel that refused its norm would give the right result too, through the norm's own call."""

    def spy(chosen, y, x, weight, bias, finish, *moments):
        fill(chosen, y, x, weight, bias, finish, *moments)
        if finish:
            traits = LAYOUTS[chosen.channels_last], *(n for n in EXTRAS if getattr(finish, n) is not None)
            seen.update((type(chosen), trait) for trait in traits)
        return y

    seen, fill = set(), kernels.Kernels.fill
    monkeypatch.setattr(kernels.Kernels, "fill", spy)
    yield
    assert not set(itertools.product(KINDS, [*LAYOUTS, *EXTRAS])) - seen


def test_convolutions_that_apply_their_norm(monkeypatch):
    def lent(domain, model, tables, *inputs):
        return affine_call(model, tables, domain, *inputs)

    def image_by_image(domain, model, tables, *inputs):
        rows = [{"bn.weight": tables[d, 0], "bn.bias": tables[d, 1]} for d in domain]
        parts = zip(rows, *(t.split(1) for t in inputs), strict=True)
        return torch.cat([functional_call(model, row, tuple(part)) for row, *part in parts])

    def indexing_one_row(model, x, *residual):
        with Norms.every(model).lend([Columns(model.bn.weight, model.bn.bias, torch.zeros(len(x)).long())]):
            return model(x, *residual)

    scales = [((3, 17), (5, 6, 9)), ((20, 1), (4, 7)), *SCALES[1:3], SCALES[-1]]
    cells = itertools.product(scales, [torch.float32, torch.float64], [1, 3], range(8))
    with (
        reaching_every_kernel(monkeypatch, "Stem"),
        finishing_on_every_kernel(monkeypatch),
        reaching_every_line(convolution_norm.convolution_norm, kernels.Stem),
    ):
        for seed, (scale, dtype, images, _) in enumerate(cells):
            draw = Draw(seed)
            on_a_drawn_instruction_set(monkeypatch, seed)
            model, inputs = draw_finished(draw, scale, dtype, images)
            layer = model.conv
            if seed % 23 == 0:
                model.bn.running_mean = torch.randn(layer.out_channels, 2, dtype=dtype)[:, 0]
            if seed % 37 == 0:
                model.bn.eps = 0.0
            calls = None, None
            if draw.random() < 0.4:
                domain = torch.tensor(draw.each(images, 0, 1))
                calls = partial(lent, domain), partial(image_by_image, domain)
                inputs.insert(0, torch.randn(2, 2, layer.out_channels, dtype=dtype))
                model.bn.requires_grad_(False)
            elif seed % 19 == 0:
                calls = indexing_one_row, None
            layer.weight.requires_grad_(draw.random() < 0.5)
            with torch.no_grad():
                draw.compare(model, inputs, dtype, *calls)
            draw.compare(model, inputs, dtype, *calls)


class Handing(nn.Module):
    """Two layers, of which the first one's result may have other readers."""

    def __init__(self, first, second, others):
        super().__init__()
        self.first, self.second, self.others = first, second, others

    def forward(self, x):
        y = self.first(x)
        out = self.second(y)
        if "convolution" in self.others:
            out = out + self.second.conv(y).sin()
        return out + y.sum(1).mean((1, 2))[:, None, None, None] if "sum" in self.others else out


def draw_handing(draw, channels, sides, dtype):
    """A model, and the shape of one image."""
    reader, image = draw_convolution(draw, channels, sides, only_ours=True)
    width = reader.in_channels
    first = nn.Conv2d(draw.one(3, 32), width, *draw.one((1,), (3, 1, 1)))
    layers = [Finished(conv, draw.one(nn.ReLU(), nn.ReLU6())) for conv in (first, reader)]
    model = Handing(*layers, draw.one((), (), ("sum",), ("convolution",), ("sum", "convolution")))
    trained(model).to(dtype, memory_format=torch.channels_last).eval()
    for conv in first, reader:
        conv.requires_grad_(False).bias = draw.one(
            None, nn.Parameter(torch.randn(conv.out_channels, dtype=dtype))
        )
    if draw.random() < 0.3:
        reader.weight.data = draw.tensor(reader.weight.shape, dtype).mul(0.1).contiguous()
    return model, (first.in_channels, *image[1:])


@pytest.mark.skipif(len(native.instruction_sets()) < 2, reason="the baseline writes no masks")
def test_norms_that_run_a_convolutions_backward_pass(monkeypatch):
    def ours(domain, model, tables, x):
        with packed.private_graph():
            return affine_call(model, tables, domain, x)

    def image_by_image(domain, model, tables, x):
        widths = [model.first.bn.num_features, model.second.bn.num_features]
        names = [f"{layer}.bn.{name}" for name in ("weight", "bias") for layer in ("first", "second")]
        rows = [dict(zip(names, tables[d].flatten().split(2 * widths), strict=True)) for d in domain]
        return torch.cat(
            [functional_call(model, row, (image[None],)) for row, image in zip(rows, x, strict=True)]
        )

    def watched(which, run):
        def spy(packing, layer, kept, incoming, pending, *rest):
            if pending:
                name = which or ("only" if kept.g is None else "second" if rest[1] is None else "first")
                has_more = (incoming[0] if which else incoming) is not None
                seen.update((name, each) for each in (type(pending.kernels), layer.like.dtype, has_more))
            return run(packing, layer, kept, incoming, pending, *rest)

        return spy

    seen = set()
    monkeypatch.setattr(Packing, "backward", watched(None, Packing.backward))
    monkeypatch.setattr(Packing, "double_backward", watched("double", Packing.double_backward))
    scales = [((48, 80), (4, 8)), ((32, 32), (12, 22)), ((64, 96), (8, 10)), ((256, 256), (4,))]
    cells = itertools.product(scales, [torch.float32, torch.float64], [1, 5], range(8))
    owners = handover, packed._Norm, packed._NormGrad, kernels.Pending, Layer
    guards = "raise NotImplementedError(_TOO_HIGH)", "return False"  # which have tests of their own
    with reaching_every_line(*owners, but=guards):
        for seed, (scale, dtype, images, _) in enumerate(cells):
            draw = Draw(seed)
            backend = native.load("cpu", draw.choice(native.instruction_sets()[:-1]))
            monkeypatch.setattr(plan, "backend_for", lambda _, backend=backend: backend)
            model, image = draw_handing(draw, *scale, dtype)
            tables = affine_table(convert(model)).detach()
            tables = tables + 0.2 * torch.randn(3, *tables.shape, dtype=dtype)
            model.first.bn.requires_grad_(False), model.second.bn.requires_grad_(False)
            domain = torch.tensor(draw.each(images, 0, 1, 2))
            calls = partial(ours, domain), partial(image_by_image, domain)
            draw.compare(
                model, [tables, draw.tensor((images, *image), dtype)], dtype, *calls, is_private=True
            )
    traits = *KINDS[:-1], torch.float32, torch.float64, False
    assert not {*itertools.product(["only", "first", "second", "double"], traits), ("first", True)} - seen


@torch.no_grad()
def test_convolutions_that_measure_for_their_norm(monkeypatch):
    """The rule gives each image a gamma and beta that are made of its own moments."""

    def rule(mean, var):
        return (var + 1).rsqrt(), -mean

    def ours(only_watches, model, *inputs):
        def columns(_, x):
            is_gathered = isinstance(x, ImageMoments)
            var, mean = (x.var, x.mean) if is_gathered else torch.var_mean(x, (2, 3), correction=0)
            given.append(torch.stack([mean, var]))
            gathered.add((is_gathered, only_watches))
            if only_watches:
                return Columns(model.bn.weight, model.bn.bias)
            return Columns(*rule(mean, var), torch.arange(len(x)))

        given = []
        with Norms.every(model).lend(Measuring(columns, only_watches)):
            y = model(*inputs)
        (moments,) = given
        return torch.cat([y.flatten(), moments.flatten()])

    def theirs(only_watches, model, x, residual=0):
        var, mean = torch.var_mean(sums := model.conv(x), (2, 3), correction=0)
        if only_watches:
            z = model.bn(sums)
        else:
            gamma, beta = (each[..., None, None] for each in rule(mean, var))
            z = gamma * F.batch_norm(sums, model.bn.running_mean, model.bn.running_var, eps=0.1) + beta
        return torch.cat([model.act(z + residual).flatten(), mean.flatten(), var.flatten()])

    scales = [((3, 17), (5, 6, 23)), ((20, 1), (4, 7)), *SCALES[1:3], SCALES[-1]]
    cells, gathered = itertools.product(scales, [torch.float32, torch.float64], [1, 5], range(8)), set()
    owners = convolution_norm.convolution_measuring_norm, kernels.Kernels.finish
    with reaching_every_kernel(monkeypatch, "Stem"), reaching_every_line(*owners):
        for seed, (scale, dtype, images, _) in enumerate(cells):
            draw = Draw(seed)
            on_a_drawn_instruction_set(monkeypatch, seed)
            model, inputs = draw_finished(draw, scale, dtype, images)
            if seed % 11 == 0:
                model.bn.running_mean = torch.randn(model.bn.num_features, 2, dtype=dtype)[:, 0]
            only_watches = draw.one(False, True)
            draw.compare(model, inputs, dtype, partial(ours, only_watches), partial(theirs, only_watches))
    assert gathered == {(True, True), (True, False), (False, True)}  # the last for a norm that is declined


@torch.no_grad()
def test_replayed_passes(monkeypatch):
    """The tape is made on other values in the same strides."""

    def replayed(model, *inputs):
        shared, others = tapes.Tapes(), [x.new_empty_strided(x.shape, x.stride()) for x in inputs]
        shared.run(None, model, *(x.normal_() for x in others))
        return shared.run(None, None, *inputs)

    monkeypatch.setattr(tapes, "_FEWEST_CALLS", 1)
    scales = [((3, 17), (5, 6, 9)), ((20, 1), (4, 7)), *SCALES[1:3], SCALES[-1]]
    cells = itertools.product(scales, [torch.float32, torch.float64], [1, 3], range(8))
    with reaching_every_kernel(monkeypatch, "Stem"), reaching_every_line(tapes._Tape.__call__):
        for seed, (scale, dtype, images, _) in enumerate(cells):
            draw = Draw(seed)
            on_a_drawn_instruction_set(monkeypatch, seed)
            model, inputs = draw_finished(draw, scale, dtype, images)
            draw.compare(model, [x.clone() if 0 in x.stride() else x for x in inputs], dtype, replayed)


def test_pooling(monkeypatch):
    monkeypatch.setattr(pooling, "_FEWEST_VALUES", 0)
    with reaching_every_line(pooling, MaxPool.__call__):
        for seed in range(300):
            draw = Draw(seed)
            on_a_drawn_instruction_set(monkeypatch, seed)
            taps = draw.one(2, 3, draw.each(2, 2, 3))
            options = draw.one(None, 1, draw.each(2, 1, 2, 3)), draw.each(2, 0, 1), draw.one(1, 1, 2)
            layer = nn.MaxPool2d(
                np.int64(2) if seed % 41 == 0 else taps, *options, ceil_mode=draw.one(False, True)
            )
            size = (182, 183) if seed % 50 == 0 else draw.each(2, 5, 6, 9)  # indices of over 16 bits
            shape = *draw.one((), (1,), (3,)), draw.one(1, 3, 8, 19, 32), *size
            dtype = draw.one(torch.float32, torch.float64)
            draw.compare(nn.Sequential(layer), [draw.tensor(shape, dtype)], dtype)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("shape", [(2, 9, 31, 33), (1, 4100, 2, 2), (3, 16, 2, 200)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pooling_keeps_torchs_ties_nan_and_layout(shape, trains, layout):
    stock, x = nn.Sequential(nn.MaxPool2d(3, 2, 1)), torch.randn(shape).round()
    x = x.where(x < 2, torch.nan).where(x != 0, -torch.inf)
    x = x.contiguous(memory_format=layout).requires_grad_(trains)
    assert pooling._suits_our_kernel(x)
    ours, theirs = convert(stock)(x), stock(x)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True, check_stride=True)
    if trains:
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (ours, theirs)))


@pytest.mark.parametrize(
    "options", [(3, 2, 2), (40,), (2, -1), (2, 0), ((2, 2, 2),), (2.0,), (2, 2, 0, True)]
)
def test_pooling_refuses_what_torch_does(options):
    stock, x = nn.Sequential(nn.MaxPool2d(*options)), torch.randn(2, 16, 32, 32)
    convert(nn.Sequential(nn.MaxPool2d(2)))(x)  # whose options are equal to some of those
    with pytest.raises((RuntimeError, TypeError)) as refusal:
        stock(x)
    with pytest.raises(refusal.type):
        convert(stock)(x)


@pytest.mark.parametrize("taps", [2, np.int64(2)])
def test_pooling_one_image_that_came_with_its_channels_last(taps):
    stock, x = nn.Sequential(nn.MaxPool2d(taps)), torch.randn(32, 32, 16, requires_grad=True)
    ours, theirs = (model(x.permute(2, 0, 1)[None]) for model in (convert(stock), stock))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (ours, theirs)))


def draw_batch_norm(draw, dtype):
    space = draw.each(draw.one(0, 1, 2, 2, 3), 1, 2, 7)
    images, channels = draw.one(1, 2, 5) if max(space, default=1) > 1 else 3, draw.one(1, 3, 8, 17)
    options = draw.one({}, {}, {}, {"affine": False}, {"track_running_stats": False}, {"momentum": None})
    layer = getattr(nn, f"BatchNorm{max(len(space), 1)}d")(channels, eps=0.1, **options)
    draw.fill(layer, dtype).train(draw.one(False, True))
    if layer.track_running_stats:
        layer.running_mean = torch.randn(channels, draw.one(1, 1, 1, 2), dtype=dtype)[:, 0]
        layer.running_var.uniform_(0.5, 2)
        if not layer.training and draw.random() < 0.1:
            layer.eps, layer.running_mean = 0.0, layer.running_mean.contiguous()  # left to torch
    return layer, (images, channels, *space)


@pytest.mark.parametrize("variant", native.instruction_sets())
@pytest.mark.parametrize("kind", sorted(GATED))
def test_a_training_layer_works_out_its_gate_once(monkeypatch, variant, kind):
    """The first sweep leaves g in the residual's gradient, or else in x's."""
    backend = native.load("cpu", variant)
    monkeypatch.setattr(plan, "backend_for", lambda _: backend)
    shapes = [(3, 45, 7, 7), *[(2, 64, 128, 128)] * (kind == "silu")]  # the second streams past the cache
    layouts = torch.contiguous_format, torch.channels_last
    for shape, layout, needs in itertools.product(shapes, layouts, [(1,), (1, 1), (1, 0), (0, 1)]):
        layer, stock = batch_norm.FusedBatchNorm2d(shape[1]), nn.BatchNorm2d(shape[1]).double()
        stock.load_state_dict(trained(layer).float().state_dict())
        dy, *inputs = (torch.randn(shape).contiguous(memory_format=layout) for _ in (0, *needs))
        wide = [x.double().requires_grad_(bool(need)) for x, need in zip(inputs, needs, strict=True)]
        x, *residual = [x.requires_grad_(bool(need)) for x, need in zip(inputs, needs, strict=True)]
        y = layer.train()(x, *residual, activation=kind)
        assert y.grad_fn.name() == "_LayerBackward"
        y.backward(dy), Activation(kind)(stock(wide[0]) + sum(wide[1:])).backward(dy.double())
        for ours, exact in zip([*inputs, *layer.parameters()], [*wide, *stock.parameters()], strict=True):
            if exact.requires_grad:
                assert (ours.grad - exact.grad).norm() < 1e-5 * exact.grad.norm()


def test_batch_norm():
    def fused(activation, way, layer, x, residual=None):
        if way == "lent" and layer.affine and not layer.training:
            return affine_call(
                layer, affine_table(layer)[None], torch.zeros(len(x)).long(), x, residual, activation
            )
        run = partial(checkpoint, layer, use_reentrant=False) if way == "checkpoint" else layer
        return run(x, residual, activation)

    def in_steps(activation, layer, x, residual=0):
        return getattr(F, activation)(layer(x) + residual) if activation else layer(x) + residual

    dispatch = (
        batch_norm.FusedBatchNorm.forward,
        batch_norm._running_for_kernel,
        frozen.run_checked,
        domain.run_checked,
    )
    autograd = (
        small_layer,
        frozen.FrozenBatchNorm,
        frozen.FrozenBatchNormGrad,
        domain.DomainBatchNorm,
        frozen.gradients,
        domain.gradients,
    )
    # One is for no cotangent at all, and the other for a convolution that has applied the norm.
    with reaching_every_line(*dispatch, *autograd, but=["return (None,) * 10", "return known"]):
        for seed in range(250):
            draw = Draw(seed)
            dtype = draw.one(torch.float32, torch.float64)
            layer, shape = draw_batch_norm(draw, dtype)
            shapes = shape, *draw.one((), (shape,), (shape,), (shape[1:],))  # the last broadcasts
            activation, way = (
                draw.one(None, "relu", "relu", "silu"),
                draw.one("plain", "plain", "lent", "checkpoint"),
            )
            calls = partial(fused, activation, way), partial(in_steps, activation)
            inputs = [draw.tensor(each, dtype) for each in shapes]
            with torch.set_grad_enabled(seed % 10 > 0):
                draw.compare(layer, inputs, dtype, *calls, may_batch=way != "checkpoint")
