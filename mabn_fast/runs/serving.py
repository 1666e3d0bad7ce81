"""Serving the model of one of our runs, which brings its own preprocessing and way of adapting."""

import hashlib
from functools import partial
from operator import methodcaller
from pathlib import Path

import torch
from torch import Tensor, nn

from mabn_fast import own_code
from mabn_fast.data import normalise
from mabn_fast.errors import UserError
from mabn_fast.models.network import Network, build_model
from mabn_fast.nn.conversion import revert
from mabn_fast.options import likely_cause
from mabn_fast.runs.folder import RunFolder
from mabn_fast.runs.model import Blueprint, load_model, reference_of
from mabn_fast.runs.seen_images import uses_of_images
from mabn_fast.serve.checking import made_up
from mabn_fast.serve.pictures import RunReader
from mabn_fast.serve.served import Found, Origin, Served


def open_run(run: Path, device: torch.device, keep_shape: bool) -> Served:
    file = _model_file(RunFolder(run))
    method, blueprint = load_model(file)
    if keep_shape and not blueprint.preprocessing.frame:
        raise UserError(
            f"{run} sees the whole frame, as the square that it was trained on. "
            "Leave --keep-shape out, or train with it."
        )
    with file.open("rb") as content:
        identity = hashlib.file_digest(content, "sha256").hexdigest()
    training, options, subject = blueprint.settings.training, method.options, method.subject()
    return Served(
        name=str(file),
        identity=identity,
        model=method.to(device),
        subject_of=methodcaller("subject"),
        reader=RunReader(blueprint.preprocessing),
        classes=blueprint.classes,
        normalise=partial(normalise, preprocessing=blueprint.preprocessing),
        to_stock=_stock,
        method=training.method,
        support=options.support if subject.default is subject.own else None,
        seed=training.seed,
        batch_size=options.batch_size,
        overflow=f"Train it again with a lower {likely_cause('overflow', options)}.",
        files=[file],
        reference=reference_of(file, device),
        uses=uses_of_images,
        origin=_origin(blueprint),
        found=Found(
            sees_neighbours=None if own_code.is_path(training.backbone) and not subject.predict else False
        ),
    )


def _stock(network: Network) -> nn.Module:
    return revert(network).joined()


def _origin(blueprint: Blueprint) -> Origin:
    backbone, how = blueprint.settings.training.backbone, blueprint.preprocessing
    record = {name: getattr(how, name) for name in ("channels", "mean", "std", "per_image_standardise")}
    record |= {
        name: value for name in ("value_range", "measured_range", "stack") if (value := getattr(how, name))
    }
    fresh = partial(build_model, backbone, len(blueprint.classes) or 1, how.channels, how.size)
    return Origin(backbone, {"size": how.frame or how.size} | record, fresh, partial(_example, how.channels))


def _example(channels: int, width: int, height: int, seed: int) -> Tensor:
    return made_up(channels, height, width, seed=seed)


def _model_file(folder: RunFolder) -> Path:
    if folder.model.is_file():
        return folder.model
    if folder.started:
        raise UserError(
            f"{folder.path} has not finished training. Carry on with train --out {folder.path} --resume."
        )
    if folder.holds_targets:
        raise UserError(f"{folder.path} holds a run for each target. Name one of the folders in it.")
    if folder.holds_grid:
        raise UserError(f"{folder.path} holds a run for each seed or setting. Name one of the folders in it.")
    hint = "" if folder.path.exists() else " A hub id has an owner, as in timm/resnet50.a1_in1k."
    raise UserError(f"{folder.path} is not a run folder: it has no {folder.model.name}.{hint}")
