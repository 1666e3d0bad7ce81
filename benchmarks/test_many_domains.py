"""Many domains at once: adapting to them, and serving them in one batch."""

import pytest
import torch
import torch.nn.functional as F
from common import affine_names, assert_same, images, listed, model, ratio

import mabn_fast

SUPPORT = 12


def self_supervised(outputs, targets):
    return (2 - 2 * F.cosine_similarity(outputs, targets)).mean()


@pytest.mark.full
def test_adaptation(race, record, device, quick):
    """One gradient of gamma and beta for each domain: tables against a stock loop."""
    domains, size = (4, 32) if quick else (64, 96)
    at_once = domains if device.type == "cuda" else 4  # on a CPU, larger passes only leave the cache
    support, targets = (
        images(domains * SUPPORT, size, device),
        torch.randn(domains * SUPPORT, 1000, device=device),
    )
    stock, fused = model("resnet18", device), mabn_fast.convert(model("resnet18", device))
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

    assert_same(tabled(), loop(), 0.03)
    seconds = race({"ours": tabled, "stock loop": loop}, rounds=2)
    gain = ratio(seconds["stock loop"], seconds["ours"])
    record(f"Adapting ResNet-18 to {domains} domains", f"{gain} stock", listed(seconds))


def test_serving(race, record, device, quick):
    """A batch in which each image has a site of its own, against one in which all have the same."""
    count, size = (4, 64) if quick else (32, 224)
    stock, x = model("resnet50", device), images(count, size, device)
    fused, each = mabn_fast.convert(stock), torch.arange(count, device=device)
    tables = mabn_fast.affine_table(fused) * (1 + 0.02 * torch.randn(count, 1, 1, device=device))
    calls = {"many": (tables, each), "one": (tables[:1], each * 0)}
    runs = {name: lambda call=call: mabn_fast.affine_call(fused, *call, x) for name, call in calls.items()}
    widths = [stock.get_parameter(name).numel() for name in affine_names(stock)]
    last = dict(zip(affine_names(stock), tables[-1].flatten().split(widths), strict=True))
    assert_same(runs["many"]()[-1:], torch.func.functional_call(stock, last, x[-1:]), 1e-3)
    assert_same(runs["many"]()[0], runs["one"]()[0], 1e-3)
    seconds = race(runs, rounds=7)
    work = f"ResNet-50, a batch of {count} different sites"
    record(work, f"{ratio(seconds['many'], seconds['one'])} the time of one site", listed(seconds))
