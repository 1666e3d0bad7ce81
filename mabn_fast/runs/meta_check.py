"""Whether what mabn-plus has learned beats the default rule, on images that it didn't learn from."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mabn_fast.adaptation.learned import LearnedAdaptation
from mabn_fast.adaptation.meta import TRIALS, Trial, beats_default
from mabn_fast.adaptation.site import Change
from mabn_fast.data import normalise
from mabn_fast.data.episodes import EPISODE_NOISE, episodes
from mabn_fast.scoring.evaluator import Evaluator

_QUERY = 64


def is_worth_keeping(learned: LearnedAdaptation, evaluator: Evaluator, steps: int, shift: float) -> bool:
    trials = _trials(evaluator, min(steps, TRIALS), shift)
    return beats_default(learned, evaluator.subject, evaluator.method.reference, trials)


def _trials(evaluator: Evaluator, count: int, shift: float) -> Iterator[Trial]:
    """A validation domain that training never saw is met as it is. One that it saw shows no shift, so
    every other episode there gets a simulated one."""
    dataset, rng = evaluator.dataset, np.random.default_rng(evaluator.seed)
    trained, held = dataset.by_domain("train"), dataset.by_domain("val")
    domains = held.keys() - trained.keys() or held.keys()
    for number, domain in enumerate(np.resize(rng.permutation(sorted(domains)), count).tolist()):
        rows = held[domain][rng.permutation(len(held[domain]))]
        if domain in trained:
            support = trained[domain][rng.permutation(len(trained[domain]))[: evaluator.support]]
        else:
            support, rows = rows.tensor_split([min(evaluator.support, len(rows) // 2)])
        if not len(support):
            continue
        (pixels,) = evaluator.pixels([torch.cat([support, rows[:_QUERY]])])
        noise = torch.from_numpy(rng.random((1, EPISODE_NOISE), dtype=np.float32)).to(pixels.device)
        noise[:, 0] = 1  # never an episode of few images
        strength = shift * (domain in trained) * (1 - number % 2)
        first, _, query = episodes(pixels[None], noise, len(support), strength)
        first, query = (normalise(each, dataset.preprocessing) for each in (first, query))
        yield first, partial(_scored, evaluator, query, dataset.labels[rows[:_QUERY]].to(query.device))


@torch.no_grad()
def _scored(evaluator: Evaluator, images: Tensor, labels: Tensor, change: Change) -> tuple[float, int]:
    task = evaluator.method.task
    outputs = torch.cat([evaluator.subject(each, change) for each in images.split(evaluator.batch_size)])
    errors = int((outputs.argmax(1) != labels).sum()) if task.classes else 0
    return float(task.losses(outputs, labels).mean()), errors
