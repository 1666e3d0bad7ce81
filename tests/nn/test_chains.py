"""Ways to write a forward method: those that must be fused, and those that fusing would break."""

import copy
import importlib.util
import random
import re
from collections import Counter

import pytest
import torch
from side_by_side import Block, assert_same, images, kernels, pair
from timm.layers import DropPath
from timm.layers import activations as timm
from torch import nn
from torch.nn import functional as F
from torchvision.ops import StochasticDepth
from transformers.activations import ACT2FN

import mabn_fast


class Unit(nn.Module):
    """As transformers writes a layer."""

    def __init__(self, activation=None):
        super().__init__()
        self.conv, self.bn, self.activation = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), activation

    def forward(self, x):
        x = self.conv(x)
        x = self.bn(x)
        if self.activation is not None:
            x = self.activation(x)
        return x


class Meddler(Unit):
    def forward(self, x):
        x.data.neg_()
        return self.bn(x.clone())


class Detached(Unit):
    def forward(self, x):
        with torch.no_grad():
            return self.bn(x)


EXTRAS = {
    "units": lambda: nn.Sequential(Unit(nn.SiLU()), Unit()),
    "shortcut": Unit,
    "meddler": Meddler,
    "detached": Detached,
    "depth": lambda: StochasticDepth(0.5, "row"),
    "path": lambda: DropPath(0.5),
}


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.bn2 = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.relu, self.relu_, self.mish = nn.ReLU(), nn.ReLU(inplace=True), nn.Mish()
        self.unit = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Sequential(nn.BatchNorm2d(4)))
        self.skip, self.drop, self.absent = nn.Identity(), nn.Dropout(), None
        self.function, self.slope = F.relu, 0.3
        self.yes, self.no = True, False
        for name in filter(EXTRAS.get, self.forward.__code__.co_names):
            self.add_module(name, EXTRAS[name]())
        self.register_buffer("seen", torch.zeros(()))


CASES = {}


def case(**expected):
    """Registers a forward method with the kernels that it should run, such as `bn_relu=1`."""

    def register(forward):
        counts = {re.sub("(?<=bn)_|(?<=add)_", "+", name): count for name, count in expected.items()}
        CASES[forward.__name__] = type(forward.__name__, (Parts,), {"forward": forward}), counts

    return register


@case(bn_relu=6)
def every_relu(self, x):
    x = F.relu(self.bn(x), inplace=True) - torch.relu(self.bn(x)) - self.bn(x).relu_()
    return self.function(self.bn(self.relu_(self.bn(nn.functional.relu(self.bn(x), True) - 1)) - 1))


@case(bn_relu6=1, bn_silu=1, bn_hardswish=1, bn_gelu=1, bn_add_gelu_tanh=1, bn_leaky_relu=3)
def other_functions(self, x):
    x = F.relu6(self.bn(x * 9)) + F.silu(self.bn(x), inplace=True) + F.hardswish(self.bn(x))
    x = F.gelu(self.bn(x)) - F.gelu(self.bn2(x) + x, approximate="tanh") - F.leaky_relu(self.bn(x))
    return F.leaky_relu_(self.bn(x), 0.2) - F.leaky_relu(self.bn2(x), negative_slope=self.slope)


@case(bn_add_relu=3)
def either_operand(self, x):
    y = self.bn(x)
    y = self.relu(x + y)
    return self.relu(self.bn(y) + x), (x.sin() + self.bn2(y)).relu()


@case(bn_add_relu=1, bn=1)
def two_norms_added(self, x):
    y = self.bn(x)
    y += self.bn2(x)
    return self.conv(F.relu(y)).mean(1)


@case(bn_add_relu=1)
def sequence_that_ends_in_a_norm(self, x):
    y = self.unit(x)
    y = self.skip(y)
    if self.absent is not None:
        y = self.absent(y)
    z = y + x
    return self.relu(z)


@case(bn_add=3)
def sums_with_no_activation(self, x):
    x = (x + self.unit(x)).sin()
    x = self.bn(x) + x + 1
    y = self.bn2(x)
    return x + y if self.yes else y


@case(bn_add=1)
def sum_on_a_branch_behind_stochastic_depth(self, x):
    y = self.unit(x)
    if self.yes:
        y = self.depth(y)
        y += x
    return y


@case(bn_add_relu=1, bn_relu=1)
def branches_that_meet_again(self, x):
    y = self.bn(x)
    if self.yes:
        y = self.path(y) + x
    y = self.relu(y)
    y = self.bn2(y)
    if self.no:
        y = y + x
    return self.relu(y)


@case(bn_silu=1, bn_add_relu=1, bn=1)
def sum_in_another_module_than_the_norm(self, x):
    y = self.units(x)
    x = self.shortcut(x)
    y += x
    return self.relu(y)


@case(bn_add_relu=1, bn=1)
def shortcut_first(self, x):
    identity = self.shortcut(x)
    y = self.bn(x)
    return self.relu(y + identity)


@case(bn=1, bn_add_relu=1)
def input_changed_by_another_module(self, x):
    with torch.no_grad():
        y = self.bn(x)
        y = self.relu(y + self.meddler(x))
    return y * self.bn.weight[0]


@case(bn=1)
def result_that_leaves_a_context(self, x):
    return self.relu(self.detached(x) + x)


@case(bn=2)
def result_unread_on_one_branch(self, x):
    y = self.bn(x)
    if self.no:
        x = self.relu(y)
    y = self.bn2(x)
    if self.yes:
        return x
    return self.relu(y)


@case(bn_relu=2)
def in_a_loop(self, x):
    for _ in range(2):
        x = self.bn(x)
        x = self.conv(self.relu(x))
    return x


@case(bn_relu=1)
def branch_on_data(self, x):
    if x.abs().sum() > 0:
        return self.relu(self.bn(x))
    return x


@case(bn_relu=2)
def side_effects_and_contexts(self, x):
    self.seen += 1
    with torch.no_grad():
        y = self.relu(self.bn(x))
    noise = torch.rand(()) if self.training else 0
    return self.drop(self.relu(self.bn2(x))) * y + noise


@case(bn=1)
def two_consumers(self, x):
    y = self.bn(x)
    z = self.relu(y)
    return y, z


@case(bn=1)
def two_consumers_in_one_statement(self, x):
    y = self.bn(x)
    y = self.relu(y) * y
    return y


@case(bn=1)
def alias(self, x):
    y = self.bn(x)
    z = y
    y += x
    y = self.relu(y)
    return y, z


@case(bn_add=1)
def sum_read_twice(self, x):
    y = self.bn(x)
    y += x
    z = self.relu(y)
    return z - y


@case(bn=1)
def added_to_itself(self, x):
    y = self.bn(x)
    y += y
    return self.relu(y)


@case(bn=1)
def added_into_the_input(self, x):
    x += self.bn(x.clone())
    return self.relu(x)


@case(bn=1)
def input_changed_by_the_shortcut(self, x):
    with torch.no_grad():
        y = self.bn(x)
        identity = self.relu_(x)
        y += identity
        y = self.relu(y)
    return y * self.bn.weight[0]


@case(bn_add=1)
def residual_changed_before_the_relu(self, x):
    z = x * 2
    y = self.bn(x) + z
    z.neg_()
    return self.relu(y)


@case(bn=2)
def same_norm_on_the_shortcut(self, x):
    z = x.sin()
    y = self.bn(x)
    identity = self.bn(z)
    y += identity
    return self.relu(y)


@case(bn=1)
def dropout_between(self, x):
    y = self.bn(x)
    y = self.drop(y)
    return self.relu(y)


@case(bn=1)
def captured_by_a_closure(self, x):
    def peek():
        return y

    y = self.bn(x)
    z = self.relu(y)
    return z, peek()


@case(bn=2)
def read_by_the_next_iteration(self, x):
    y, total = x, 0
    for _ in range(2):
        total = total + y
        y = self.bn(x)
        x = self.relu(y)
    return total + x


@case(bn=1)
def read_through_locals(self, x):
    y = self.bn(x)
    z = self.relu(y)
    return z, locals()["y"]


@case(bn=2)
def residual_that_broadcasts_or_is_a_number(self, x):
    z = x[:1]
    y = self.bn(x)
    y += z
    y = self.relu(y)
    return self.relu(self.bn2(y) + 1)


@case(bn=2)
def other_activations(self, x):
    relu = torch.tanh
    return self.mish(self.bn(x)), relu(self.bn2(x))


@pytest.mark.parametrize("name", CASES)
def test_forward(name):
    kind, expected = CASES[name]
    stock, fused = pair(kind())
    assert_same(stock, fused)
    assert kernels(fused) == expected
    if name not in ("residual_that_broadcasts_or_is_a_number", "other_functions", "other_activations"):
        # Those depend on the tensors and on a function's arguments, which `explain` doesn't see.
        explained = {finding.kernel for finding in mabn_fast.explain(fused.eval())}
        assert explained - {"bn"} == expected.keys() - {"bn"}


def activation_modules():
    """Each with the kernel that a norm before it runs."""
    yield from [(nn.ReLU6(), "relu6"), (nn.Hardtanh(0, 6), "relu6"), (nn.Hardtanh(), None)]
    yield from [(nn.LeakyReLU(0.2, True), "leaky_relu"), (nn.GELU("tanh"), "gelu_tanh"), (nn.GELU(), "gelu")]
    yield from [(timm.Swish(), "silu"), (timm.HardSwish(), "hardswish"), (timm.QuickGELU(), None)]
    yield from [(timm.GELU(), "gelu"), (timm.GELUTanh(), "gelu_tanh")]
    for names, kind in (
        ("silu swish", "silu"),
        ("hardswish", "hardswish"),
        ("gelu gelu_python", "gelu"),
        ("gelu_new gelu_fast gelu_accurate gelu_pytorch_tanh", "gelu_tanh"),
        ("gelu_10 quick_gelu", None),
    ):
        yield from [(ACT2FN[name], kind) for name in names.split()]


def test_activation_modules():
    for module, kind in activation_modules():
        stock, fused = pair(nn.Sequential(nn.BatchNorm2d(4), module))
        assert_same(stock, fused, images() * 4)
        assert kernels(fused) == {f"bn+{kind}" if kind else "bn": 1}, module
        assert list(kernels(fused)) == [finding.kernel for finding in mabn_fast.explain(fused)]


def test_a_patched_activation_runs_as_it_is(monkeypatch):
    for module, _ in activation_modules():
        stock, fused = pair(nn.Sequential(nn.BatchNorm2d(4), module))
        monkeypatch.setattr(type(module), "forward", lambda _, x: 2 * x)
        assert_same(stock, fused)


def test_an_in_place_sum_keeps_its_dtype():
    stock, fused = (model.float() for model in pair(Block(downsample=False)))
    with torch.autocast("cpu", torch.bfloat16):
        assert fused(images().float()).dtype == stock(images().float()).dtype == torch.bfloat16


def test_a_sum_keeps_its_layout():
    class Mixed(Parts):
        def forward(self, x):
            return self.relu(x + self.bn(x.contiguous()))

    stock, fused = pair(Mixed())
    x = images().contiguous(memory_format=torch.channels_last)
    assert fused(x).stride() == stock(x).stride()


def test_python_state_is_read_at_each_call():
    scale = 1.0

    class Child(Block):
        flag = False
        __offset = 0.25

        def forward(self, x, extra=False, *, shift=0.5):
            x = x[0] if isinstance(x, list) else x
            y = self.relu(self.bn1(x)) * scale + shift + self.__offset + random.random()
            return super().forward(y) if self.flag or extra else y

    def outputs(model):
        random.seed(0)
        return [model(x), model([x]), model(x, True, shift=2)]

    (stock, fused), x = pair(Child()), images()
    assert kernels(fused) == {"bn+relu": 1}
    torch.testing.assert_close(outputs(fused), outputs(stock))
    scale, stock.flag, fused.flag = 3.0, True, True
    torch.testing.assert_close(outputs(fused), outputs(stock))


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("relu", nn.GELU),
        ("relu", nn.Mish),
        ("bn2", lambda: nn.GroupNorm(2, 4)),
        ("bn1", nn.Identity),
        ("downsample", lambda: None),
        ("downsample", nn.Dropout),
    ],
)
def test_children_replaced_after_conversion(name, make):
    stock, fused = pair(Block())
    for model in stock, fused:
        setattr(model, name, make())
    assert_same(stock.double(), fused.double())


def test_a_class_patched_after_conversion(monkeypatch):
    stock, fused = pair(Block())
    monkeypatch.setattr(Block, "forward", lambda self, x: self.bn1(x))
    assert_same(stock, fused)


@pytest.mark.parametrize("change", ["hook", "class", "instance"])
def test_a_module_that_ends_in_a_norm_is_called_once_anyone_could_tell(change, monkeypatch):
    def forward(self, x):
        return self.bn(x).cos()

    stock, fused = pair(CASES["sum_in_another_module_than_the_norm"][0]())
    for unit in stock.units[1], fused.units[1]:
        if change == "hook":
            unit.register_forward_hook(lambda _, __, y: y.cos())
        elif change == "instance":
            unit.forward = unit.bn.forward
    if change == "class":
        monkeypatch.setattr(Unit, "forward", forward)
    assert_same(stock, fused)


def test_a_forward_patched_on_a_child():
    stock, fused = pair(Block())
    stock.relu.forward = fused.relu.forward = torch.tanh
    assert_same(stock, fused)


def test_a_subclass_of_a_fused_layer_is_called_as_written():
    class Doubled(mabn_fast.nn.FusedBatchNorm2d):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(Doubled(4), nn.ReLU())
    assert_same(*pair(model))
    with pytest.raises(ValueError, match="can't revert 0"):
        mabn_fast.revert(model)


SOURCE = """
from side_by_side import Block
class Net(Block):
    def forward(self, x):
        return self.relu(self.bn1(x)) + 1
"""


def test_a_class_without_source_still_gets_fused_layers():
    exec(SOURCE, namespace := {"__name__": "typed_in"})
    stock, fused = pair(namespace["Net"]())
    assert_same(stock, fused)
    assert kernels(fused) == {"bn": 1}
    assert "source of Net.forward is missing" in mabn_fast.explain(fused)[0].reason


@pytest.mark.parametrize("edit", ["+ 1", "- 1", "+ ("])
def test_source_edited_since_import_is_not_used(tmp_path, edit):
    path = tmp_path / "net.py"
    path.write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("net", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(SOURCE.replace("+ 1", edit))
    stock, fused = pair(module.Net())
    assert_same(stock, fused)
    assert kernels(fused) == {"bn+relu" if edit == "+ 1" else "bn": 1}


def test_a_graph_module_and_a_class_that_registers_its_subclasses():
    class Registered(Block):
        def __init_subclass__(cls):
            raise AssertionError("conversion must not be noticed")

    for model in torch.fx.symbolic_trace(Block()), Registered():
        stock, fused = pair(model)
        assert_same(stock, copy.deepcopy(fused))
        assert kernels(fused) == {"bn": 3}


def test_sequences_are_sliced_edited_and_called_piecemeal():
    stock, fused = pair(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4)))
    assert kernels(fused) == kernels(fused[1:]) == {"bn+relu": 1, "bn": 1}
    assert_same(stock[:2], fused[:2])
    assert_same(stock[1], fused[1])
    for model in stock, fused:
        model[2] = nn.Tanh()
        model.append(nn.ReLU())
    assert_same(stock, fused)
    assert kernels(fused) == Counter(finding.kernel for finding in mabn_fast.explain(fused))
