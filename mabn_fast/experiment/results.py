"""Scoring a run's two stored models, for results.json and the files beside it."""

from functools import partial
from typing import Any

import torch

from mabn_fast.errors import UserError
from mabn_fast.experiment.display import Display
from mabn_fast.experiment.evaluation import Evaluator
from mabn_fast.experiment.features import save_features
from mabn_fast.experiment.model import load_into
from mabn_fast.experiment.run_folder import RunFolder
from mabn_fast.experiment.scoring import Scores
from mabn_fast.experiment.settings import Settings, flag
from mabn_fast.methods.base import Method


def check_comparisons(method: Method, settings: Settings) -> None:
    """Refuse, before training, the rows that this method could not be scored under."""
    unfit = {
        "tent": settings.tent != "off" and (not method.serves_tables or method.adapts_on == "batch"),
        "adabn": settings.adabn and not method.plain_network,
        "sensitivity_steps": settings.sensitivity_steps and not method.plain_network,
    }
    for name, refused in unfit.items():
        if refused:
            raise UserError(f"{flag(name)} can't follow --method {settings.method} with these settings.")


def score_run(evaluator: Evaluator, folder: RunFolder, display: Display, backend: str) -> dict[str, Any]:
    """The content of results.json. Also writes any leaderboard files and features."""
    method, dataset = evaluator.method, evaluator.dataset
    settings, world = evaluator.settings, evaluator.world
    scores = {split: Scores(evaluator, split, display) for split in settings.splits}

    load_into(method, folder.joint)
    joint = {name: tensor.clone() for name, tensor in method.network.state_dict().items()}
    for each in scores.values():
        each.score_joint_model(bool(method.meta_updates()))

    history, _ = load_into(method, folder.model)
    same = all(torch.equal(tensor, joint[name]) for name, tensor in method.network.state_dict().items())
    for split, each in scores.items():
        each.score_final_model(same)
        if settings.sensitivity_steps:
            each.score_sensitivity()
        if each.predictions is not None:
            for name, text in dataset.leaderboard_files(split, each.predictions, settings.seed).items():
                world.on_main(partial(folder.write_text, name, text))
    if settings.features:
        world.on_main(lambda: save_features(evaluator, settings.splits[-1], folder.features))

    return {
        "method": settings.method,
        "backend": backend,
        "dataset": dataset.name,
        "metric": dataset.metric,
        "train_images": len(dataset.splits["train"]),
        "sees_test_batch": method.adapts_on == "batch" or settings.tent != "off",
        **{split: each.main for split, each in scores.items()},
        "details": {split: each.details() for split, each in scores.items()},
        "history": history,
    }
