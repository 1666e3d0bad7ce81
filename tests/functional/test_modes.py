"""The private queries of torch still tell its modes apart."""

import pytest
import torch
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from mabn_fast.functional import modes


def inside(context):
    def run(f, x):
        with context():
            f(x)

    return run


def batched_backward(f, x):
    y = x.requires_grad_() * 2
    y.register_hook(f)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)


# How to run f(x), and which of eager, transformed, plain ops and checkpoint that is.
CASES = {
    "plain": (lambda f, x: f(x), {"eager"}),
    "no_grad": (inside(torch.no_grad), {"eager"}),
    "inference": (inside(torch.inference_mode), {"eager"}),
    "fake": (inside(lambda: FakeTensorMode(allow_non_fake_inputs=True)), set()),
    "grad": (lambda f, x: func.grad(lambda x: f(x).sum())(x), {"transformed"}),
    "vmap": (lambda f, x: func.vmap(f)(x), {"transformed", "plain ops"}),
    "forward mode": (inside(forward_ad.dual_level), {"transformed", "plain ops"}),
    "is_grads_batched": (batched_backward, {"transformed", "plain ops"}),
    "checkpoint": (lambda f, x: checkpoint(f, x, use_reentrant=False), {"eager", "checkpoint"}),
    "reentrant": (
        lambda f, x: checkpoint(f, x.requires_grad_(), use_reentrant=True),
        {"eager", "checkpoint"},
    ),
    "other saved hooks": (inside(torch.autograd.graph.save_on_cpu), {"eager"}),
}
QUERIES = {
    "eager": modes.is_eager,
    "transformed": modes.is_transformed,
    "plain ops": modes.needs_plain_ops,
    "checkpoint": modes.current_checkpoint,
}


@pytest.mark.parametrize("name", CASES)
def test_mode(name):
    (run, expected), seen = CASES[name], []
    run(lambda x: seen.append({key for key, query in QUERIES.items() if query()}) or x * 2, torch.ones(2))
    assert seen == [expected]
