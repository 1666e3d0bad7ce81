"""Converted models against the stock ones: inference, and training with batch statistics."""

import itertools
from statistics import geometric_mean

import pytest
import torch
from common import LAYOUTS, affine_names, assert_same, images, listed, model, ratio

import mabn_fast

USUAL = ["resnet18", "mobilenet_v2", "mobilenet_v3_small", "efficientnet_b0"]
OTHERS = ["resnet50", "resnext50_32x4d", "densenet121", "googlenet"]
OTHERS += ["mobilenet_v3_large", "mnasnet1_0", "shufflenet_v2_x1_0", "regnet_y_400mf"]
GAINS = {}


def stepper(module, x):
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]

    def step():
        torch.manual_seed(0)  # for dropout
        with torch.inference_mode(not trained):
            outputs = module(x)
        if trained:
            torch.autograd.grad(outputs.square().mean(), trained)
        return outputs.detach()

    return step


def prepared(name, mode, device, layout):
    module = model(name, device, layout)
    for each in affine_names(module) if mode == "gamma and beta" else []:
        module.get_parameter(each).requires_grad_()
    return module.train().requires_grad_() if mode == "training" else module


@pytest.mark.parametrize("name", [*USUAL, *(pytest.param(name, marks=pytest.mark.full) for name in OTHERS)])
@pytest.mark.parametrize("batch", [1, pytest.param(32, marks=pytest.mark.full)])
def test_speed(race, record, device, quick, name, batch):
    for mode, layout in itertools.product(["inference", "training"], LAYOUTS):
        x = images(2, 64, device, layout) if quick else images(batch, 224, device, layout)
        module = prepared(name, mode, device, layout)
        steps = {"ours": stepper(mabn_fast.convert(module), x), "stock": stepper(module, x)}
        assert_same(steps["ours"](), steps["stock"](), 0.03)
        seconds = race(steps, rounds=9 if batch == 1 else 2, budget=1.5)
        case = f"{name}, {mode}, {layout}, batch {batch}"
        GAINS[case] = seconds["stock"] / seconds["ours"]
        record(case, f"{ratio(seconds['stock'], seconds['ours'])} stock", listed(seconds))


def test_summary(record):
    if not GAINS:
        pytest.skip("no model was timed")
    slowest = min(GAINS, key=GAINS.get)
    record(
        f"Converted models, geometric mean of {len(GAINS)} cases",
        f"{geometric_mean(GAINS.values()):.2f}x stock",
        "",
    )
    record("Converted models, the slowest case", f"{GAINS[slowest]:.2f}x stock", slowest)


def test_training_gamma_and_beta(race, record, device, quick):
    module, x = (
        prepared("resnet50", "gamma and beta", device, "channels-last"),
        images(8, 64 if quick else 224, device),
    )
    weights = {tensor.untyped_storage().data_ptr() for tensor in module.state_dict().values()}
    steps = {"ours": stepper(mabn_fast.convert(module), x), "stock": stepper(module, x)}

    def outputs_and_megabytes(step):
        sizes = {}

        def pack(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            outputs = step()
        return outputs, sum(size for at, size in sizes.items() if at not in weights) / len(x) / 1e6

    (outputs, ours), (expected, stock) = map(outputs_and_megabytes, steps.values())
    assert_same(outputs, expected, 1e-2)
    seconds = race(steps, rounds=3)
    detail = f"{listed(seconds)}; saves {ours:.1f} MB an image, and stock {stock:.1f}"
    record(
        "ResNet-50, training gamma and beta, batch 8",
        f"{ratio(seconds['stock'], seconds['ours'])} stock",
        detail,
    )
