"""A run's network, with a site folded in, as a model that needs nothing of ours."""

import io
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from mabn_fast import revert
from mabn_fast.deploy.adapter import model_file
from mabn_fast.deploy.destination import check_destination
from mabn_fast.deploy.site import Site, model_hash
from mabn_fast.engine import write_atomically
from mabn_fast.errors import UserError
from mabn_fast.models.network import Network
from mabn_fast.nn.norms import Norms
from mabn_fast.runs.model import Blueprint, load_model

FORMAT = 1
SUFFIXES = (".onnx", ".pt", ".pth", ".safetensors")
_ONNX_BYTES = 2**31  # protobuf's limit on one file


def export(run: str, site_file: str | None, out: str) -> list[Path]:
    """Returns the files written."""
    source = model_file(run)
    path = check_destination(out, [source, site_file])
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UserError(f"--out must end in one of {', '.join(SUFFIXES)}, but is {path}.")
    method, blueprint = load_model(source)
    if not method.plain_network:
        raise UserError(
            f"{run} can't be exported: --method {blueprint.settings.training.method}, as trained there, "
            f"computes more than a stock {blueprint.settings.training.backbone} does."
        )
    if site_file is not None:
        _fold(Site.load(site_file, source, model_hash(source)), method.network)
    model, record = revert(method.network).joined(), _record(blueprint)
    if suffix == ".onnx":
        write_atomically(path, _onnx(model, record))
        return [path]
    # A state dict has no room for anything else, if it is to load strictly.
    beside = check_destination(path.with_name(f"{path.name}.json"), [site_file])
    write_atomically(path, _state_dict(model, suffix))
    write_atomically(beside, f"{json.dumps(record, indent=2)}\n".encode())
    return [path, beside]


@torch.no_grad()
def _fold(site: Site, network: Network) -> None:
    if "table" not in site.tensors:
        network.load_state_dict(network.state_dict() | site.tensors)
        return
    norms = Norms.fused(network)
    for norm, (gamma, beta) in zip(norms, norms.split(site.tensors["table"][None]), strict=True):
        norm.module.weight.copy_(gamma[0])
        norm.module.bias.copy_(beta[0])


def _record(blueprint: Blueprint) -> dict[str, Any]:
    names = "size", "channels", "mean", "std", "per_image_standardise"  # the others are for training
    return {
        "format": FORMAT,
        "backbone": blueprint.settings.training.backbone,
        "classes": blueprint.classes,
        "preprocessing": {name: getattr(blueprint.preprocessing, name) for name in names},
    }


def _state_dict(model: nn.Module, suffix: str) -> bytes:
    tensors = model.state_dict()  # kept, for the layers' version numbers that it carries
    tensors.update({name: tensor.contiguous() for name, tensor in tensors.items()})
    if suffix == ".safetensors":
        return safetensors.torch.save(tensors)
    torch.save(tensors, buffer := io.BytesIO())
    return buffer.getvalue()


def _onnx(model: nn.Module, record: dict[str, Any]) -> bytes:
    if not find_spec("onnxscript"):
        raise UserError("ONNX export needs two more packages: pip install onnx onnxscript")
    if sum(tensor.nbytes for tensor in model.state_dict().values()) >= _ONNX_BYTES:
        raise UserError("This model is past the 2 GB that one ONNX file holds. Export a state dict instead.")
    size, channels = record["preprocessing"]["size"], record["preprocessing"]["channels"]
    program = torch.onnx.export(
        model,
        (torch.zeros(2, channels, size, size),),  # a batch of 1 would be taken for a constant
        input_names=["images"],
        output_names=["outputs"],
        dynamic_shapes=({0: "batch"},),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    for key, value in record.items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    return bytes(proto.SerializeToString())
