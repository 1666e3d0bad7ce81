"""How the CPU path scales from 1 to 16 threads, beside stock PyTorch. It ignores --device."""

import os
import timeit

import pytest
import torch
from common import assert_same, images, listed
from meta_step import FULL, QUICK, our_step
from test_models import prepared, stepper

import mabn_fast

pytestmark = pytest.mark.full
CPU = torch.device("cpu")


@pytest.fixture
def scaling(record, device, quick):
    """scaling(work, {"ours": f, ...}, repeats) records a row for each number of threads, up to the cores."""
    before, cores = torch.get_num_threads(), len(os.sched_getaffinity(0))

    def run(work, steps, repeats):
        for threads in (count for count in (1, 2, 4, 8, 16) if count <= cores):
            torch.set_num_threads(threads)
            seconds = {
                name: min(timeit.repeat(step, number=1, repeat=repeats)) for name, step in steps.items()
            }
            if threads == 1:
                alone = seconds["ours"]
            ratios = [f"{alone / seconds['ours']:.2f}x one thread"]
            ratios += [f"{seconds['stock'] / seconds['ours']:.2f}x stock"] if "stock" in steps else []
            record(f"CPU, {work}, {threads} of {cores} cores", ", ".join(ratios), listed(seconds))

    yield run
    torch.set_num_threads(before)


@pytest.mark.parametrize(("mode", "batch", "repeats"), [("inference", 1, 5), ("gamma and beta", 8, 2)])
def test_resnet(scaling, quick, mode, batch, repeats):
    model, x = prepared("resnet50", mode, CPU, "channels-last"), images(batch, 32 if quick else 224, CPU)
    steps = {"ours": stepper(mabn_fast.convert(model), x), "stock": stepper(model, x)}
    assert_same(steps["ours"](), steps["stock"](), 0.03)
    scaling(f"ResNet-50, {mode}, batch {batch}", steps, repeats)


def test_meta_step(scaling, quick):
    """Ours alone: on one thread, stock takes half a minute a step."""
    step = our_step(CPU, QUICK if quick else FULL)
    assert step().isfinite().all()
    scaling("ResNet-50 meta-step", {"ours": step}, repeats=1)
