"""Budgets for launches and memory, as the simulated GPU counts them."""

import os
from functools import cache

import pytest
import torch
from torch.optim.swa_utils import update_bn
from torchvision import models

from mabn_fast import Adapter, convert
from mabn_fast.functional import domain_batch_norm
from simulated_gpu import full_size, simulated_gpu

GIB = 2**30
TWO_PASSES = "--micro-batch", "1", "--meta-batch", "2"  # further passes would reuse the same memory
# Each run takes 10 to 45 s, so by default only RxRx1's do. They have the most augmentation and memory.
_on_request = pytest.mark.skipif(
    not os.environ.get("MABN_FAST_TEST_HUGE"), reason="set MABN_FAST_TEST_HUGE=1"
)
_OTHERS = "iwildcam", "camelyon17", "fmow", "poverty", "domainnet"
each_preset = pytest.mark.parametrize(
    "preset", ["rxrx1", *(pytest.param(p, marks=_on_request) for p in _OTHERS)]
)
trained = cache(full_size.trained)


@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last"])
@pytest.mark.parametrize("domains", [None, 3])
def test_a_training_batch_norm_takes_six(layout, domains):
    with simulated_gpu() as gpu:
        layer = convert(torch.nn.BatchNorm2d(8)).cuda()
        x, residual, dy = (
            torch.randn(6, 8, 5, 5).to("cuda", memory_format=getattr(torch, layout)) for _ in "123"
        )
        tables = [torch.rand(3, 8, device="cuda") for _ in range(2)] if domains else layer.parameters()
        leaves = [t.requires_grad_() for t in (x, residual, *tables)]
        domain = torch.arange(6, device="cuda") % 3
        gpu.launches.clear()
        if domains:
            y = domain_batch_norm(x, *leaves[2:], domain, domains, residual, "relu")[0]
        else:
            y = layer(x, residual, "relu")
        torch.autograd.grad(y, leaves, dy)
        assert gpu.launches == {"statistics": 2, "forward": 1, "backward": 3}, gpu.launches
        assert layer.num_batches_tracked.item() == (0 if domains else 1)


def test_a_meta_step_of_resnet50():
    _joint, meta = trained("rxrx1").steps
    assert meta["convolution_backward"] >= 52 and meta.total() <= 1500, (meta.total(), meta)


def test_the_default_methods_meta_step_of_resnet50():
    _joint, meta = trained("rxrx1", "--method", "mabn-plus").steps
    assert meta["blend"] == 2 * 53 and meta.total() <= 2000, (meta.total(), meta)


def test_adapting_resnet50():
    """Two passes, each of which measures every norm. Only the second is adapted."""
    model, known = models.resnet50(num_classes=5), torch.randn(32, 3, 32, 32).cumsum(-1) / 4
    with torch.no_grad():
        update_bn([known], model)
    with simulated_gpu() as gpu:
        adapter = Adapter(model.cuda(), reference=known)
        gpu.launches.clear()
        assert adapter.adapt(known.flip(-1) / 4 + 2).advice != "unneeded"
        assert gpu.launches["convolution"] == 2 * 53 and gpu.launches.total() <= 900, (
            gpu.launches.total(),
            gpu.launches,
        )


def test_a_pass_over_one_domain_takes_no_more_than_one_over_four():
    assert trained("rxrx1", *TWO_PASSES).steps[1].total() <= 2 * trained("rxrx1").steps[1].total()


@each_preset
def test_a_preset_stays_under_60_gib(preset):
    usage = trained(preset)
    assert 2 * GIB < usage.live <= usage.reserved < 60 * GIB, usage.reserved / GIB


@each_preset
def test_a_preset_fits_24_gib_one_domain_at_a_time(preset):
    usage = trained(preset, *TWO_PASSES)
    assert usage.reserved < 22 * GIB, usage.reserved / GIB  # the rest is for CUDA's context and cuDNN
