"""With a reference any model adapts, and its site folds, mixes and is stored like any other."""

from copy import deepcopy
from functools import cache

import numpy as np
import pytest
import scipy.linalg
import timm.layers
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval
from torch.testing import assert_close
from trained_models import accuracy, classifier, faded, frozen, labelled, stained, textures, trained

from mabn_fast import Adapter
from mabn_fast.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # of an unusable site


class Transformer(nn.Module):
    def __init__(self, side=4, bias=True, classes=4):
        super().__init__()
        self.embedding = nn.Conv2d(3, 24, side, side, bias=bias)
        self.mixing = nn.Sequential(nn.Linear(24, 48), nn.GELU(), nn.Linear(48, 24))
        self.norm, self.head = nn.LayerNorm(24), nn.Linear(24, classes)

    def forward(self, images):
        tokens = self.embedding(images).flatten(2).mT
        return self.head(self.norm(tokens + self.mixing(tokens)).mean(1))


def convolutional(norm):
    blocks = [(nn.Conv2d(c, 16, 3), norm(), nn.ReLU()) for c in (3, 16)]
    return nn.Sequential(*sum(blocks, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))


def without_norms():
    backbone = (model := classifier())[0]
    for place in (0, 3, 6):
        backbone[place], backbone[place + 1] = fuse_conv_bn_eval(*backbone[place : place + 2]), nn.Identity()
    return model


MODELS = {
    "batch": classifier,
    "folded": without_norms,
    "group": lambda: trained(convolutional(lambda: nn.GroupNorm(2, 16))),
    "none": lambda: trained(convolutional(nn.Identity)),
    "layer": lambda: trained(Transformer(), 150),
}
UNTRAINED = {
    "instance": lambda: convolutional(lambda: nn.InstanceNorm2d(16, affine=True)),
    "a group norm with its activation": lambda: convolutional(lambda: timm.layers.GroupNormAct(16, 2)),
    "a convolution for a head": lambda: nn.Sequential(
        *convolutional(nn.Identity)[:-2], nn.Conv2d(16, 4, 1), nn.Flatten()
    ),
    "no bias": lambda: Transformer(bias=False),
    "patches that leave a margin": lambda: Transformer(5),
}


@cache
@torch.random.fork_rng([])
def _model(kind):
    torch.manual_seed(0)
    return (MODELS | UNTRAINED)[kind]().eval()


def referenced(kind, dtype=torch.float32):
    model = deepcopy(_model(kind)).to(dtype)
    return model, Adapter(model, reference=labelled(128)[0].to(dtype))


def tinted(images):
    return images * torch.tensor([0.2, 0.1, 0.15]).view(3, 1, 1) + torch.tensor([3, -2, 1]).view(3, 1, 1)


@pytest.mark.parametrize("kind", MODELS)
def test_any_model_is_helped(kind):
    (model, adapter), (images, labels) = referenced(kind), labelled(200)
    site = adapter.adapt(tinted(labelled(32)[0]))
    assert site.advice == "use", site.reason
    assert accuracy(model, tinted(images), labels) < 0.7
    assert accuracy(adapter.folded(site), tinted(images), labels) > 0.9


@pytest.mark.parametrize("kind", MODELS)
def test_where_it_works_it_is_left_alone(kind):
    adapter = referenced(kind)[1]
    assert adapter.adapt(labelled(32)[0]).advice == "unneeded"
    for common in range(4):
        assert not adapter.adapt(textures((common + (torch.arange(32) < 4)) % 4)).applies


@pytest.mark.parametrize("kind", ["folded", "group", "layer"])
def test_without_one_the_advice_asks_for_it(kind):
    site = Adapter(_model(kind)).adapt(tinted(labelled(32)[0]))
    assert site.advice == "unusable" and "With a reference" in site.reason


def test_a_frozen_backbone_moves_toward_its_own_images():
    adapter, (images, labels) = Adapter(frozen(), reference=stained(128)[0]), stained(200)
    assert adapter.adapt(stained(32)[0]).advice == "unneeded"
    site = adapter.adapt(stained(32)[0] / 2 - 1)
    assert accuracy(frozen(), images / 2 - 1, labels) < 0.7
    assert accuracy(adapter.folded(site), images / 2 - 1, labels) > 0.9


def test_stored_statistics_stay_only_if_the_reference_bears_them_out():
    stored = torch.stack([classifier()[0][1].running_mean, classifier()[0][1].running_var])
    assert referenced("batch")[1].reference.layers["0.1"][:2].equal(stored)
    images = stained(64)[0]
    inputs = frozen()[0][0](images).double()
    measured = torch.stack([inputs.mean((0, 2, 3)), inputs.var((0, 2, 3), correction=0)])
    assert_close(Adapter(frozen(), reference=images).reference.layers["0.1"][:2], measured.float())


@pytest.mark.parametrize(("side", "mapped_side"), [(4, 4), (17, 1)])
def test_the_patch_map_follows_its_formula(side, mapped_side):
    """Patches of 17 x 17 are too large, so pixels are mapped."""
    sources, images = torch.randn(2, 32, 3, 20, 20).cumsum(3).double()
    adapter = Adapter(Transformer(side).double(), reference=sources)
    adapter.batch_size = 5
    site = adapter.adapt(images := tinted(images), method="blend")

    def covariance(batch):
        windows = np.lib.stride_tricks.sliding_window_view(batch.numpy(), (mapped_side,) * 2, (2, 3))
        return np.cov(windows.transpose(0, 2, 3, 1, 4, 5).reshape(-1, 3 * mapped_side**2).T, bias=True)

    softening = 0.1 * covariance(sources).diagonal().mean() * np.eye(3 * mapped_side**2)
    known, own = (scipy.linalg.sqrtm(covariance(each) + softening) for each in (sources, images))
    assert_close(site.change.inputs["embedding"], torch.from_numpy(known @ np.linalg.inv(own)))


@pytest.mark.parametrize("kind", MODELS | UNTRAINED)
def test_a_site_folds_into_the_stock_model_and_changes_no_weight_of_the_users(kind):
    model, adapter = referenced(kind, torch.float64)
    before, images = deepcopy(model.state_dict()), tinted(labelled(32)[0]).double()
    site = adapter.adapt(images, method="blend")
    fresh = deepcopy(model)
    fresh.load_state_dict(adapter.folded(site).state_dict())
    assert_close(fresh(images), adapter.outputs(images, site))
    assert not torch.allclose(fresh(images), model(images))
    assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", MODELS)
def test_many_sites_share_one_pass(kind):
    (model := deepcopy(_model(kind))).register_forward_pre_hook(lambda _, x: passes.append(len(x[0])))
    passes, images = [], labelled(12)[0]
    adapter = Adapter(model, reference=labelled(64)[0])
    sites = [None, *(adapter.adapt(shift(labelled(32)[0]), method="blend") for shift in (faded, tinted))] * 4
    apart = torch.cat([adapter.outputs(image[None], site) for image, site in zip(images, sites, strict=True)])
    adapter.outputs(images, sites)  # the first call also tries whether images affect each other
    passes.clear()
    assert_close(adapter.outputs(images, sites), apart, rtol=1e-4, atol=1e-4)
    assert passes == [12]


@pytest.mark.parametrize("kind", ["batch", "folded", "layer"])
def test_the_reference_and_its_sites_are_stored(kind, tmp_path):
    (model, adapter), images = referenced(kind), tinted(labelled(32)[0])
    adapter.save(file := tmp_path / "learned.safetensors")
    (site := adapter.adapt(images)).save(tmp_path / "site")
    for other in (Adapter(model, learned=file), Adapter(model, reference=file)):
        assert_close(other.adapt(images).change.tensors, site.change.tensors, rtol=0, atol=0)
    plain = Adapter(model)
    assert plain.outputs(images, plain.load_site(tmp_path / "site")).equal(adapter.outputs(images, site))
    with pytest.raises(UserError, match="other weights"):
        Adapter(_model("group"), reference=file)


def test_the_file_is_small_and_holds_no_image(tmp_path):
    model, shapes = Transformer(16, classes=1000), []
    for count in (32, 300):
        Adapter(model, reference=torch.randn(count, 3, 32, 32).cumsum(3)).save(file := tmp_path / str(count))
        shapes.append({key: each.shape[-1] for key, each in load_file(file).items()})
        assert file.stat().st_size < 4e6
    assert shapes[0] == shapes[1] and not {32, 300, 3 * 32 * 32} & {*shapes[0].values()}


def test_a_last_linear_layer_that_gives_no_answers_is_left_alone():
    (model := classifier()).append(nn.Linear(4, 4))
    model.register_forward_hook(lambda _, __, scores: -scores)
    adapter = Adapter(model, reference=labelled(64)[0])
    assert not adapter.adapt(tinted(labelled(32)[0]), method="blend").change.outputs


def test_too_few_images_are_refused():
    with pytest.raises(UserError, match="at least 16 different images, and got 15"):
        Adapter(classifier(), reference=labelled(15)[0].repeat(3, 1, 1, 1))


@pytest.mark.parametrize("kind", ["batch", "none", "layer"])
@pytest.mark.parametrize("rare", [1, 2, 3])
def test_a_class_that_is_rare_in_the_reference_is_no_shift(kind, rare):
    adapter = Adapter(_model(kind), reference=textures(torch.arange(128) % 4 * (torch.arange(128) < 20)))
    assert not adapter.adapt(textures(torch.full((32,), rare))).applies


def test_scores_alone_show_no_shift():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 12 * 12, 4))
    site = Adapter(model, reference=labelled(64)[0]).adapt(tinted(labelled(32)[0]))
    assert site.advice == "unusable" and "no layer" in site.reason


@pytest.mark.parametrize("kind", ["none", "layer"])
def test_half_precision_folds(kind):
    (_, adapter), (images, labels) = referenced(kind, torch.bfloat16), labelled(200)
    folded = adapter.folded(adapter.adapt(tinted(labelled(32)[0])))
    assert accuracy(folded, tinted(images).bfloat16(), labels) > 0.9


@pytest.mark.parametrize("kind", ["batch", "none"])
def test_a_model_that_adds_flipped_copies_takes_one_site_a_pass(kind):
    model, images = deepcopy(_model(kind)), labelled(3)[0]
    model.register_forward_pre_hook(lambda _, x: torch.cat([x[0], x[0].flip(-1)]))
    model.register_forward_hook(lambda _, __, y: sum(y.chunk(2)))
    adapter = Adapter(model, classes=list("abcd"), reference=labelled(64)[0])
    sites = [None, *(adapter.adapt(shift(labelled(32)[0]), method="blend") for shift in (faded, tinted))]
    apart = torch.cat([adapter.outputs(image[None], site) for image, site in zip(images, sites, strict=True)])
    assert_close(adapter.outputs(images, sites), apart)


def test_it_is_measured_at_the_batch_size():
    (model := classifier()).register_forward_pre_hook(lambda _, x: passes.append(len(x[0])))
    passes = []
    Adapter(model, reference=labelled(20)[0], batch_size=1)
    assert passes == [1] * 20


def test_values_get_no_offset_from_a_file_that_took_them_for_classes(tmp_path):
    model, adapter = referenced("batch")
    adapter.save(file := tmp_path / "reference.safetensors")
    images = tinted(labelled(32)[0])
    assert adapter.adapt(images, method="blend").change.outputs
    assert not Adapter(model, reference=file, task="regression").adapt(images, method="blend").change.outputs
