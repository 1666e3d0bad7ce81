"""Budgets for the number of kernels, as the simulated GPU counts them."""

import pytest
import torch

from mabn_fast import convert
from mabn_fast.functional import domain_batch_norm
from simulated_gpu import simulated_gpu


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
