"""Every method, and an adapter of one's own model, on a real GPU against the CPU."""

from copy import deepcopy
from unittest import mock

import pytest
import torch
from tiny_runs import train_tiny, weights_of

from mabn_fast import Adapter
from mabn_fast.engine import loop
from mabn_fast.engine.graphs import Graphed
from mabn_fast.methods import METHODS
from mabn_fast.models.network import build_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def assert_near(found, expected, start):
    """Within a tenth of the way from `start`. By norm: Adam's first steps are signs, which can flip."""
    assert (found - expected).norm() < 0.1 * (expected - start).norm()


@pytest.mark.parametrize("flags", [*METHODS, "mabn-plus --adaptation light", "mabn-plus --gradient-steps 1"])
def test_a_graphed_run_agrees_with_the_cpu(images, tmp_path, flags):
    steps = []

    def graphed_step(*args, **options):
        steps.append(Graphed(*args, **options))
        return steps[-1]

    def outcome(name, more):
        results = train_tiny(images, tmp_path / name, f"--optimizer sgd --method {flags} {more}")
        records = [record for stage in results["history"].values() for record in stage]
        losses = [record[key] for record in records for key in ("loss", "val_loss") if key in record]
        weights = [t.flatten() for t in weights_of(tmp_path / name).values() if t.is_floating_point()]
        return results["backend"], losses, torch.cat(weights)

    _, expected_losses, expected = outcome("cpu", "")
    with mock.patch.object(loop, "Graphed", graphed_step):
        backend, losses, weights = outcome("gpu", "--device cuda")
    assert backend in ("cuda", "triton")
    assert steps and all(step._recorder for step in steps)
    assert losses == pytest.approx(expected_losses, rel=0.01, abs=1e-4)
    assert_near(weights, expected, start=outcome("a step earlier", "--joint-steps 2")[2])


@pytest.mark.parametrize("method", [None, "adabn", "tent", "eata", "sar", "cotta", "fitted"])
def test_an_adapter_agrees_with_the_cpu(method):
    model, (sources, images) = build_model("small", 3, 3, 16), torch.randn(2, 16, 3, 16, 16).cumsum(-1)

    def outputs(device):
        adapter = Adapter(deepcopy(model).to(device))
        if method == "fitted":
            adapter.fit(sources, 3, support=4, query=3, progress=False)
        site = adapter.adapt(images + 2, method=None if method == "fitted" else method)
        (folded := deepcopy(model)).load_state_dict(adapter.folded(site).state_dict())
        return torch.stack([adapter.outputs(images + 2, site).cpu(), folded(images + 2).detach()])

    start = model.eval()(images + 2).detach()
    assert_near(outputs("cuda"), outputs("cpu"), start)
