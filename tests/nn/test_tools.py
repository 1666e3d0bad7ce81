"""Other libraries' tools give a converted model the answers that they give the stock one."""

import copy
import pickle

import pytest
import thop
import torch
import torchvision
from captum.attr import LRP, DeepLift
from opacus import GradSampleModule
from opacus.validators import ModuleValidator
from safetensors.torch import load_file, save_model
from side_by_side import Block, assert_same, images, kernels, network, pair, trained
from timm.layers import BatchNormAct2d
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint_sequential
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.ops import FrozenBatchNorm2d

from mabn_fast import convert, explain, revert
from mabn_fast.nn import FusedBatchNorm2d

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def test_thop():
    model, x = convert(torchvision.models.resnet18()), torch.zeros(1, 3, 224, 224)
    assert thop.profile(model, (x,), verbose=False) == (1_824_033_792, 11_689_512)


@pytest.mark.parametrize("frozen", [False, True])
def test_torchs_flop_counter(frozen):
    def count(model):
        with FlopCounterMode(display=False) as counter:
            model.requires_grad_(not frozen)(x.clone()).sum().backward()
        return counter.get_total_flops()

    x = images(2, 64, 16, 16).requires_grad_()
    expected, actual = map(count, pair(torchvision.models.resnet.BasicBlock(64, 64)))
    assert actual == expected >= 2 * 2 * 2 * x.numel() * 64 * 9


def test_deep_lift_through_a_pool():
    model = convert(nn.Sequential(nn.MaxPool2d(2), nn.Flatten()))
    x, baseline = torch.tensor([[3.0, 0, 0, 0], [0, 2, 0, 0]]).view(2, 1, 1, 2, 2)
    assert DeepLift(model).attribute(x, baseline, target=0).flatten().tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("method", [DeepLift, LRP])
def test_attribution(method):
    layers = nn.Conv2d(4, 4, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 2, 2)
    x = images()
    assert_close(*(method(m).attribute(x, target=(1, 0, 0)) for m in pair(nn.Sequential(*layers).eval())))


def test_a_model_with_nothing_to_fuse_keeps_its_containers_too():
    stock = nn.Sequential(torchvision.models.vision_transformer.EncoderBlock(1, 4, 4, 0, 0), nn.LayerNorm(4))
    assert [type(m) for m in convert(stock).modules()] == [type(m) for m in stock.modules()]


def test_every_layer_keeps_its_exact_class_and_every_module_its_name():
    stock = nn.Sequential(BatchNormAct2d(4), FrozenBatchNorm2d(4), network())
    for a, b in zip(stock.modules(), convert(stock).modules(), strict=True):
        assert type(a).__name__ == type(b).__name__
        assert type(a) is type(b) or type(a) in (nn.Sequential, Block)


@pytest.mark.parametrize(
    "chosen",
    [
        lambda m: type(m) in (nn.Conv2d, nn.BatchNorm2d),
        lambda m: type(m).__name__.startswith(("Conv", "Batch")),
    ],
)
def test_initialising_by_class(chosen):
    model = convert(Block()).apply(lambda m: nn.init.constant_(m.weight, 7) if chosen(m) else None)
    assert [(p == 7).all() for name, p in model.named_parameters() if "weight" in name] == [True] * 6


@pytest.mark.parametrize("clone", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_converted_norm_is_still_a_fused_one(clone):
    stock, fused = pair(nn.BatchNorm2d(4))
    fused, x, residual = clone(fused), images(), images()
    assert isinstance(fused, FusedBatchNorm2d) and type(fused) is nn.BatchNorm2d
    assert_close(fused(x, residual, activation="relu"), (stock(x) + residual).relu())
    assert_close(fused.state_dict(), stock.state_dict())
    assert vars(revert(fused)).keys() == vars(stock).keys()


def test_a_converted_norms_input_keeps_its_name():
    stock, fused = pair(nn.BatchNorm2d(4))
    program = torch.export.export(fused.eval(), (x := images(),), dynamic_shapes={"input": None})
    assert_close(program.module()(x), stock.eval()(x))


def test_a_norm_whose_class_is_swapped_runs_as_that_class():
    class Negated(nn.BatchNorm2d):
        def forward(self, x):
            return -super().forward(x)

    stock, fused = pair(Block())
    stock.bn1.__class__ = fused.bn1.__class__ = Negated
    assert_same(stock, fused)
    assert not isinstance(fused.bn1, FusedBatchNorm2d)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_norm_whose_forward_is_wrapped(when):
    def wrapped(model):
        inner = model.bn1.forward
        model.bn1.forward = lambda x: -inner(x)
        return model

    stock = trained(Block())
    fused = (
        wrapped(convert(copy.deepcopy(stock))) if when == "after" else convert(wrapped(copy.deepcopy(stock)))
    )
    assert "forward of its own" in explain(fused)[0].reason
    assert_same(wrapped(stock), fused)
    assert_same(stock, revert(fused))


def replica(module):
    """As `DataParallel` and MAML libraries clone a model: the same attributes, and tensors of its own."""
    clone = module._replicate_for_data_parallel()
    clone._modules = {name: replica(child) for name, child in module._modules.items()}
    clone._parameters = {name: nn.Parameter(2 * p) for name, p in module._parameters.items()}
    clone._buffers = {name: buffer.clone() for name, buffer in module._buffers.items()}
    return clone


class Listed(nn.ModuleList):
    def forward(self, x):
        return sum(layer(x) for layer in self)


class CallsForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(4)

    def forward(self, x):
        return self.norm.forward(x)


def test_a_shallow_copy_uses_its_own_tensors_and_mode():
    norms = Listed([nn.BatchNorm2d(4), BatchNormAct2d(4), FrozenBatchNorm2d(4), nn.BatchNorm2d(4)])
    norms[3].register_forward_hook(lambda _, __, y: -y)
    stock, fused = pair(nn.Sequential(Block(), norms, CallsForward()))
    assert_same(replica(stock), replica(fused))
    assert kernels(replica(fused)) == kernels(fused)
    x = images()
    assert_close(*(copy.copy(model[1][0]).eval()(x) for model in (fused, stock)))


REPARAMETRISATIONS = {
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "parametrised weight_norm": parametrizations.weight_norm,
    "parametrised spectral_norm": parametrizations.spectral_norm,
}


@pytest.mark.parametrize("changed", [0, 1], ids=["original", "converted"])
@pytest.mark.parametrize("name", REPARAMETRISATIONS)
def test_reparametrising_one_model_leaves_the_other_whole(name, changed):
    model = trained(Block())
    untouched, stock, models = copy.deepcopy(model), copy.deepcopy(model), (model, convert(model))
    for each in stock, models[changed]:
        torch.manual_seed(0)
        for layer in each.conv1, each.bn2:
            REPARAMETRISATIONS[name](layer)
    other = models[1 - changed]
    assert_close(other.state_dict(), untouched.state_dict())
    assert_same(untouched, other, modes=[False])
    assert_same(stock, models[changed])


@pytest.mark.parametrize("changed", [0, 1], ids=["original", "converted"])
def test_so_does_changing_a_parametrisation_from_before_the_conversion(changed):
    def parametrised():
        torch.manual_seed(0)
        model = trained(Block())
        parametrizations.weight_norm(model.conv1)
        return model

    stock, model = parametrised(), parametrised()
    models = model, convert(model)
    for each in stock, models[changed]:
        parametrize.register_parametrization(each.conv1, "bias", nn.Softplus())
        parametrize.remove_parametrizations(each.conv1, "weight")
    assert_same(parametrised(), models[1 - changed], modes=[False])
    assert_same(stock, models[changed])


def test_a_norm_parametrised_after_the_conversion():
    stock, fused = pair(Block())
    for model in stock, fused:
        parametrize.register_parametrization(model.bn1, "weight", nn.Softplus())
    assert_same(copy.deepcopy(stock), copy.deepcopy(fused))
    for model in stock, fused:
        parametrize.remove_parametrizations(model.bn1, "weight")
    assert_same(stock, fused)
    assert kernels(fused) == {"bn+relu": 1, "bn+add+relu": 1, "bn": 1}


def test_pruning_made_permanent_is_fused_again():
    fused = convert(trained(Block()))
    prune.remove(prune.l1_unstructured(fused.bn1, "weight", 0.5), "weight")
    assert kernels(fused) == {"bn+relu": 1, "bn+add+relu": 1, "bn": 1}


def test_the_original_still_pickles_and_compiles_as_a_stock_model():
    model, x = trained(Block(downsample=False)), images()
    stock, fused = copy.deepcopy(model), convert(model)
    assert b"mabn_fast" not in pickle.dumps(model)

    def run(model):
        return torch.func.functional_call(model, {"bn1.weight": x[0, :, 0, 0]}, x)

    assert_close(torch.compile(run, backend="eager", fullgraph=True)(model), run(stock))
    assert fused.bn1.weight is model.bn1.weight


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_sequential_in_training(reentrant, momentum):
    def layers():
        return nn.Conv2d(4, 4, 1), nn.ReLU(), nn.BatchNorm2d(4, momentum=momentum)

    stock, fused = pair(nn.Sequential(*layers(), nn.Sequential(*layers()), Block(), *layers(), *layers()[:1]))
    x = images().requires_grad_()
    for segments in 2, 3, 9:
        for model in stock, fused:
            checkpoint_sequential(model, segments, x, use_reentrant=reentrant).sin().sum().backward()
        assert_close(fused.state_dict(), stock.state_dict())
        assert_close(*([p.grad for p in model.parameters()] for model in (fused, stock)))


@pytest.mark.parametrize("wrap", [call_for_per_sample_grads, GradSampleModule])
def test_per_sample_gradients(wrap):
    def gradients(model):
        wrap(model)(x).sin().sum().backward()
        return [p.grad_sample for p in model.parameters() if p.requires_grad]

    frozen = nn.BatchNorm2d(32).requires_grad_(False)
    layers = nn.Conv2d(32, 32, 3, 1, 1), nn.GroupNorm(2, 32), nn.Conv2d(32, 32, 1), frozen, nn.ReLU()
    model, x = nn.Sequential(*layers, nn.MaxPool2d(2)), images(3, 32, 8, 8)
    frozen.eval()
    assert_close(*map(gradients, pair(model)))


def test_a_privacy_check_finds_and_replaces_the_batch_norms():
    fused = convert(Block())
    assert len(ModuleValidator.validate(fused)) == 3
    assert_same(ModuleValidator.fix(revert(fused)).double(), ModuleValidator.fix(fused).double())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_folding_norms_for_quantisation():
    groups = [["conv1", "bn1"], ["downsample.0", "downsample.1"]]
    assert_same(*(torch.ao.quantization.fuse_modules(m, groups) for m in pair(Block().eval())), modes=[False])


def test_a_traced_graph_gives_each_call_a_result_of_its_own():
    stock, fused = pair(nn.BatchNorm2d(4).eval().requires_grad_(False))
    first, second = images(2, 2, 4, 128, 128)  # 1 MB each
    graph = make_fx(fused)(first)
    assert_close([graph(first), graph(second)], [stock(first), stock(second)])


def test_feature_extraction_by_fx():
    x = images()
    assert_close(*(create_feature_extractor(m, ["1", "4.bn2", "4.relu_1"])(x) for m in pair(network())))


def test_safetensors_saves_a_large_result_kept_as_a_buffer(tmp_path):
    model = convert(nn.BatchNorm2d(4))
    model.register_buffer("kept", model(torch.randn(4, 4, 256, 128)).detach())
    save_model(model, tmp_path / "model.safetensors")
    assert_close(load_file(tmp_path / "model.safetensors"), model.state_dict())
