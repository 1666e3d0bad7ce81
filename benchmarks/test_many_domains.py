"""One gradient step on gamma and beta for each of 64 domains: tables against a stock loop."""

import torch
from common import affine_names, assert_same, images, listed, resnet
from floor import Convolutions
from meta_step import self_supervised

import mabn_fast

SUPPORT = 12


def test_adaptation(race, record, device, quick):
    domains, size = (4, 32) if quick else (64, 96)
    at_once = domains if device.type == "cuda" else 4  # on a CPU, larger passes only leave the cache
    support, targets = (
        images(domains * SUPPORT, size, device),
        torch.randn(domains * SUPPORT, 100, device=device),
    )
    stock, fused = resnet("resnet18", device), mabn_fast.convert(resnet("resnet18", device))
    affine = [stock.get_parameter(name).requires_grad_() for name in affine_names(stock)]
    domain = torch.arange(at_once, device=device).repeat_interleave(SUPPORT)

    def loop():
        pairs = zip(support.split(SUPPORT), targets.split(SUPPORT), strict=True)
        return torch.stack(
            [torch.cat(torch.autograd.grad(self_supervised(stock(x), t), affine)) for x, t in pairs]
        )

    def tabled():
        tables, gradients = mabn_fast.affine_table(fused).repeat(at_once, 1, 1).requires_grad_(), []
        for x, t in zip(support.split(len(domain)), targets.split(len(domain)), strict=True):
            loss = at_once * self_supervised(mabn_fast.affine_call(fused, tables, domain, x), t)
            gradients += torch.autograd.grad(loss, tables)
        return torch.cat(gradients).flatten(1)

    with Convolutions() as floor:
        gradients = tabled()
    assert_same(gradients, loop(), 0.03)
    seconds = race({"ours": tabled, "stock loop": loop, "convolutions": floor}, rounds=2)
    ours = seconds["ours"]
    ratios = f"{seconds['stock loop'] / ours:.2f}x stock; {ours / seconds['convolutions']:.2f} of its floor"
    record(f"Adapting ResNet-18 to {domains} domains", ratios, listed(seconds))
