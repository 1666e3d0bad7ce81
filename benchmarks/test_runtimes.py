"""ResNet-50's inference on a CPU against the fastest runtimes, each with static shapes and in fp32."""

import copy
import time
from importlib.util import find_spec

import pytest
import torch
from common import assert_same, images, listed, model, ratio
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


def open_vino(path, x):
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = openvino.Core().compile_model(path, "CPU", {"PERFORMANCE_HINT": "LATENCY"} | settings)
    request, pixels = compiled.create_infer_request(), x.contiguous().numpy()
    return lambda: torch.from_numpy(request.infer([pixels], share_inputs=True)[0])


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

    def settle(name):
        """Each runtime's threads spin for a while after its call, and it is fastest on its own warm cache."""
        time.sleep(0.2)
        runs[name]()

    seconds = race(runs, rounds=15 if batch == 1 else 7, before=settle)
    best = min(seconds.keys() - {"ours"}, key=seconds.get)
    absent = "".join(f"; {name} is not installed" for name in RUNTIMES if name not in found)
    record(
        f"ResNet-50 inference, batch {batch}",
        f"{ratio(seconds[best], seconds['ours'])} {best}",
        listed(seconds) + absent,
    )
