"""Every method, and an adapter of one's own model, on a real GPU against the CPU.

benchmarks/gpu.sh runs these on machines without tyro, so they go round the command line.
"""

import json
import os
from copy import deepcopy
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from replay import cpu_graphs
from safetensors.torch import load_file

from mabn_fast import Adapter
from mabn_fast.engine import loop
from mabn_fast.engine.graphs import Graphed
from mabn_fast.methods import METHODS
from mabn_fast.models.network import build_model
from mabn_fast.runs import config, studies

TINY = {"backbone": "small", "image_size": 16, "batch_size": 12, "support": 4, "query": 4, "meta_batch": 2}
TINY |= {"head_hidden": 8, "head_output": 4, "joint_steps": 3, "meta_steps": 3, "head_steps": 2}
TINY |= {"validations": 1, "refresh_batches": 1, "workers": 0, "optimizer": "sgd", "target": "d"}
RUNS = {method: {"method": method} for method in METHODS} | {
    "mabn with a learned head": {
        "method": "mabn",
        "scope": "last-norm",
        "learned_head": True,
        "predictor": False,
    },
}


@pytest.fixture(params=["cpu", "cuda"], ids="on_{}".format)
def card(request):
    """On the CPU, with its stand-in for graphs, this only rehearses the tests."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if request.param == "cpu" and not os.environ.get("MABN_FAST_TEST_HUGE"):
        pytest.skip("a rehearsal; set MABN_FAST_TEST_HUGE=1")
    return request.param


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Simulated: stripes give the class, and a tint the domain."""
    root, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    tints, stripes = rng.uniform(0, 60, (4, 3)), 120 * (np.indices((16, 16, 3)) % 2)
    for domain, label, shot in np.ndindex(4, 3, 4):
        path = root / "abcd"[domain] / str(label) / f"{shot}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(stripes[label] + tints[domain] + rng.uniform(0, 60, (16, 16, 3)))).save(path)
    return root


def assert_near(found, expected, start):
    """Within a tenth of the way from `start`. By norm: Adam's first steps are signs, which can flip."""
    assert (found - expected).norm() < 0.1 * (expected - start).norm()


@pytest.mark.parametrize("run", RUNS)
def test_a_graphed_run_agrees_with_the_cpu(images, tmp_path, card, run):
    steps = []

    def graphed_step(*args, **options):
        steps.append(Graphed(*args, **options))
        return steps[-1]

    def outcome(name, **more):
        out = tmp_path / name
        studies.run(config.resolve(TINY, RUNS[run], {"data": str(images), "out": str(out)}, more))
        results = json.loads((out / "results.json").read_text())
        records = [record for stage in results["history"].values() for record in stage]
        losses = [record[key] for record in records for key in ("loss", "val_loss") if key in record]
        weights = [
            t.flatten() for t in load_file(out / "model.safetensors").values() if t.is_floating_point()
        ]
        return results["backend"], losses, torch.cat(weights)

    _, expected_losses, expected = outcome("eager", device="cpu")
    with mock.patch.object(loop, "Graphed", graphed_step), cpu_graphs():
        backend, losses, weights = outcome("graphed", device=card)
    assert backend in (card, "triton")
    assert steps and all(step._recorder for step in steps)
    assert losses == pytest.approx(expected_losses, rel=0.01, abs=1e-4)
    assert_near(weights, expected, start=outcome("a step earlier", device="cpu", joint_steps=2)[2])


@pytest.mark.parametrize("method", [None, "adabn", "tent", "eata", "sar", "cotta", "fitted"])
def test_an_adapter_agrees_with_the_cpu(card, method):
    model, (sources, images) = build_model("small", 3, 3, 16), torch.randn(2, 16, 3, 16, 16).cumsum(-1)

    def outputs(device):
        adapter = Adapter(deepcopy(model).to(device))
        if method == "fitted":
            adapter.fit(sources, 3, support=4, query=3, progress=False)
        site = adapter.adapt(images + 2, method=None if method == "fitted" else method)
        (folded := deepcopy(model)).load_state_dict(adapter.folded(site).state_dict())
        return torch.stack([adapter.outputs(images + 2, site).cpu(), folded(images + 2).detach()])

    start = model.eval()(images + 2).detach()
    assert_near(outputs(card), outputs("cpu"), start)
