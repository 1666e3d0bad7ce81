"""ResNet-50's inference on a CPU against the fastest runtimes, each with static shapes."""

import copy
import time
from importlib.util import find_spec

import pytest
import torch
from common import assert_same, images, listed, model, ratio, replaying
from torch.fx.experimental.optimization import fuse

import mabn_fast


def onnx_runtime(path, x):
    import onnxruntime

    options = onnxruntime.SessionOptions()  # with every optimisation, by default
    options.intra_op_num_threads = torch.get_num_threads()
    session, pixels = (
        onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]),
        x.contiguous().numpy(),
    )
    return lambda: torch.from_numpy(session.run(None, {session.get_inputs()[0].name: pixels})[0])


def open_vino(path, x, in_8_bits=False):
    import openvino

    read = openvino.Core().read_model(path)
    if in_8_bits:
        import nncf

        batches = images(64, x.shape[-1], "cpu", "NCHW", seed=1).split(len(x))
        read = nncf.quantize(read, nncf.Dataset([each.numpy() for each in batches]))
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = openvino.Core().compile_model(read, "CPU", {"PERFORMANCE_HINT": "LATENCY"} | settings)
    request, pixels = compiled.create_infer_request(), x.contiguous().numpy()
    return lambda given=pixels: torch.from_numpy(request.infer([given], share_inputs=True)[0])


INT8, ADAPTER = "OpenVINO in int8", "our Adapter"
RUNTIMES = {"ONNX Runtime": ("onnxruntime", onnx_runtime), "OpenVINO": ("openvino", open_vino)}


@pytest.mark.parametrize("batch", [1, 8])
def test_inference(race, record, device, quick, full, tmp_path, batch):
    if device.type != "cpu":
        pytest.skip("not a CPU")
    stock, x = model("resnet50", device), images(batch, 64 if quick else 224, device)
    modules = {"ours": mabn_fast.convert(stock), "stock": stock, "stock with norms folded": fuse(stock)}
    if full:
        modules["torch.compile, frozen"] = torch.compile(
            copy.deepcopy(stock), dynamic=False, options={"freezing": True}
        )
    runs = {name: torch.no_grad()(lambda module=module: module(x)) for name, module in modules.items()}
    adapter = replaying(mabn_fast.Adapter(stock), x)  # like the runtimes, it owns its model and prepares it
    runs[ADAPTER] = lambda: adapter.outputs(x)
    found = {
        name: load for name, (package, load) in RUNTIMES.items() if find_spec(package) and find_spec("onnx")
    }
    if found:
        path = str(tmp_path / "model.onnx")
        torch.onnx.export(model("resnet50", device, "NCHW"), (x.contiguous(),), path, verbose=False)
        runs |= {name: load(path, x) for name, load in found.items()}
    with torch._inductor.config.patch(freezing=True):
        for run in runs.values():
            assert_same(run(), runs["stock"](), 1e-4)

    if full and "OpenVINO" in found and find_spec("nncf"):
        runs[INT8] = open_vino(path, x, in_8_bits=True)

    def settle(name):
        """Each runtime's threads spin for a while after its call, and it is fastest on its own warm cache."""
        time.sleep(0.2)
        runs[name]()

    seconds = race(runs, rounds=(15 if batch == 1 else 7) * (1 + full), before=settle)
    best = min(seconds.keys() - {"ours", ADAPTER, INT8}, key=seconds.get)
    absent = "".join(f"; {name} is not installed" for name in RUNTIMES if name not in found)
    record(
        f"ResNet-50 inference, batch {batch}",
        f"{ratio(seconds[best], seconds['ours'])} {best}; {ADAPTER} {ratio(seconds[best], seconds[ADAPTER])}",
        listed(seconds) + absent,
    )
    if INT8 in runs:
        others = images(8 if quick else 128, x.shape[-1], device, "NCHW", seed=2).split(batch)
        same = [runs[INT8](each.numpy()).argmax(1) == modules["ours"](each).argmax(1) for each in others]
        detail = f"it changes {1 - torch.cat(same).float().mean():.1%} of fp32's predictions"
        record(f"The same, against {INT8}, batch {batch}", ratio(seconds[INT8], seconds["ours"]), detail)
