"""A converted ResNet-50 against the stock one, in every mode that someone else's project would use."""

import pytest
import torch
from common import LAYOUTS, affine_names, assert_same, images, listed, resnet

import mabn_fast


def prepared(mode, device, layout):
    model = resnet("resnet50", device, layout)
    for name in affine_names(model) if mode == "frozen" else []:
        model.get_parameter(name).requires_grad_()
    return model.train().requires_grad_() if mode == "training" else model


def stepper(model, x):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def step():
        with torch.inference_mode(not trained):
            outputs = model(x)
        return torch.autograd.grad(outputs.square().mean(), trained)[0] if trained else outputs

    return step


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", ["inference", "frozen", "training"])
def test_speed(race, record, device, quick, mode, layout, batch):
    x = images(min(batch, 2), 64, device, layout) if quick else images(batch, 224, device, layout)
    model = prepared(mode, device, layout)
    steps = {"ours": stepper(mabn_fast.convert(model), x), "stock": stepper(model, x)}
    assert_same(steps["ours"](), steps["stock"](), 0.03)
    seconds = race(steps, rounds=9 if batch == 1 else 3)
    ratio = seconds["stock"] / seconds["ours"]
    record(f"Converted ResNet-50, {mode}, {layout}, batch {batch}", f"{ratio:.2f}x stock", listed(seconds))


def test_saved_activations(record, device, quick):
    model, x = prepared("frozen", device, "channels-last"), images(2, 64 if quick else 224, device)
    weights = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}

    def saved_bytes(model):
        storages = {}

        def pack(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            outputs = model(x)
        return outputs, sum(storage.nbytes() for at, storage in storages.items() if at not in weights)

    (outputs, ours), (expected, stock) = saved_bytes(mabn_fast.convert(model)), saved_bytes(model)
    assert_same(outputs, expected, 1e-2)
    detail = f"ours {ours / len(x) / 1e6:.1f} MB an image, stock {stock / len(x) / 1e6:.1f}"
    record("Converted ResNet-50, frozen, saved activations", f"{ours / stock:.1%} of stock", detail)
