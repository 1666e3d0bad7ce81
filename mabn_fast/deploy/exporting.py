"""A model with a site folded in, in a form that needs nothing of ours."""

import io
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn

from mabn_fast.adaptation.logits import logits_of
from mabn_fast.deploy.destination import check_destination
from mabn_fast.deploy.loading import load
from mabn_fast.deploy.outputs import tensors_in
from mabn_fast.deploy.pretrained import Pretrained, plain_state
from mabn_fast.deploy.served import Served
from mabn_fast.deploy.trained import TrainedRun
from mabn_fast.engine import write_atomically
from mabn_fast.errors import UserError, imported

FORMAT = 1
SUFFIXES = (".onnx", ".pt", ".pth", ".safetensors")
_ONNX_BYTES = 2**31  # protobuf's limit on one file


def export(name: str, site_file: str | None, out: str) -> list[Path]:
    """Returns what was written."""
    adapter, path = load(name, "cpu"), Path(out).expanduser()
    served, suffix = adapter.served, "" if out.endswith("/") else path.suffix.lower()
    if isinstance(served, TrainedRun):
        served.require_plain("can't be exported")
    model = adapter.folded(None if site_file is None else adapter.load_site(site_file))
    if isinstance(served, Pretrained) and not suffix:
        _write_folder(served, model, path)
        return [path]
    check_destination(path, [*served.files, site_file])
    if suffix not in SUFFIXES:
        folder = ", or name a folder" if isinstance(served, Pretrained) else ""
        raise UserError(f"--out must end in one of {', '.join(SUFFIXES)}{folder}, but is {out}.")
    record = _record(served)
    if suffix == ".onnx":
        write_atomically(path, _onnx(model, _example(served), record))
        return [path]
    # A state dict has no room for anything else, if it is to load strictly.
    beside = check_destination(path.with_name(f"{path.name}.json"), [site_file])
    write_atomically(path, _state_dict(model, suffix))
    write_atomically(beside, f"{json.dumps(record, indent=2)}\n".encode())
    return [path, beside]


def _write_folder(served: Pretrained, model: nn.Module, path: Path) -> None:
    real = Path(os.path.realpath(path))
    if real.exists() and (not real.is_dir() or any(real.iterdir())):
        raise UserError(f"{path} is already in use. Name a new or an empty folder.")
    real.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", real) as scratch:
        served.save(model, Path(scratch))
        for file in list(Path(scratch).iterdir()):
            file.rename(real / file.name)


def _record(served: Served) -> dict[str, Any]:
    if isinstance(served, Pretrained):
        backbone, preprocessing = (
            Path(served.name).name if served.files else served.name,
            served.preprocessing,
        )
    else:
        assert isinstance(served, TrainedRun)
        backbone, how = served.training.backbone, served.preprocessing
        names = "channels", "mean", "std", "per_image_standardise", *["value_range"] * bool(how.value_range)
        preprocessing = {"size": how.frame or how.size} | {name: getattr(how, name) for name in names}
    return {"format": FORMAT, "backbone": backbone, "classes": served.classes, "preprocessing": preprocessing}


def _example(served: Served) -> Tensor:
    """Two images, as a batch of 1 would be taken for a constant."""
    if isinstance(served, TrainedRun):
        return torch.zeros(2, served.preprocessing.channels, *served.preprocessing.shape)
    return next(served.batches([served.reader(Image.new("RGB", (256, 256)))] * 2, 2))


def _state_dict(model: nn.Module, suffix: str) -> bytes:
    if suffix == ".safetensors":
        return safetensors.torch.save(plain_state(model))
    torch.save(plain_state(model), buffer := io.BytesIO())
    return buffer.getvalue()


class _Tensors(nn.Module):
    """ONNX has no dicts: a classifier gives its logits, and any other model all of its tensors."""

    def __init__(self, model: nn.Module, classifies: bool) -> None:
        super().__init__()
        self.model, self.classifies = model, classifies

    def forward(self, images: Tensor) -> Any:
        outputs = self.model(images)
        return logits_of(outputs) if self.classifies else tuple(tensors_in(outputs))


def _onnx(model: nn.Module, example: Tensor, record: dict[str, Any]) -> bytes:
    imported("onnxscript", "ONNX export", "onnx onnxscript")
    if sum(tensor.nbytes for tensor in model.state_dict().values()) >= _ONNX_BYTES:
        raise UserError("This model is past the 2 GB that one ONNX file holds. Export a state dict instead.")
    try:
        program = torch.onnx.export(
            _Tensors(model, bool(record["classes"])).eval(),
            (example,),
            input_names=["images"],
            output_names=["outputs"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise UserError("torch can't turn this model into ONNX. Export a state dict instead.") from error
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    for key, value in record.items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    return bytes(proto.SerializeToString())
