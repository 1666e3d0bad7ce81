"""Constants for the default rule that all layers and models share, meta-learned with each real set left out.

    python benchmarks/adaptation/shared_constants.py DATA --cache FOLDER --out benchmarks/adaptation/results

Run real_sites.py first. The constants are the coefficients of a fit's correction, at three depths. Each is
scored on the set that it never saw, with a reference. A ViT has no layer that blends, so it takes no part.
"lenient" has the guard of a fit, which lets smaller shifts through.
"""

from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tasks
import torch
import torch.nn.functional as F
import zoo
from problems import classifiers
from real_sites import Case, keep, parser_of, scored, through

from mabn_fast import engine
from mabn_fast.adaptation.blend import Blend
from mabn_fast.adaptation.protocol import Support
from mabn_fast.kernels.blend import FINDINGS, Learned

KINDS = "resnet", "mobile", "frozen", "folded", "convnext"
DEPTHS, STEPS, RATE, QUERY = 3, 200, 0.02, 24
SKEWED, UNSHIFTED = 0.3, 0.1  # shares of the episodes


class Shared(torch.nn.Module, Blend):
    is_kept = True
    trained = False

    def __init__(self):
        super().__init__()
        self.coefficients = torch.nn.Parameter(torch.zeros(DEPTHS, FINDINGS, 2, 1))
        self.log_threshold = torch.nn.Parameter(torch.zeros(()))

    def correction(self, layers, name, depth):
        nearness = (1 - (torch.arange(DEPTHS) - depth * (DEPTHS - 1)).abs()).relu()
        width = layers.normed[name].width if name in layers.normed else layers.outputs[name].out_channels
        no_mixing = torch.zeros(2 * width, 1)
        own = torch.tensordot(nearness, self.coefficients, 1)
        return Learned(no_mixing, no_mixing.T, own, self.log_threshold, 0.0, 1.0)


def episode(data, task, rng):
    """A site's images to adapt to, and others with even classes."""
    others = [each for name, each in tasks.listed(data / task.dataset).items() if name not in task.sources]
    site = (
        tasks.source_images(data, task)[1] if rng.random() < UNSHIFTED else others[rng.integers(len(others))]
    )
    even = 1 / np.bincount(site.labels)[site.labels]
    query = rng.choice(len(even), QUERY, False, even / even.sum())
    weights = np.ones(len(even))
    if rng.random() < SKEWED:
        is_common = site.labels == rng.choice(site.labels)
        weights = np.where(
            is_common, tasks.SKEW / is_common.mean(), (1 - tasks.SKEW) / (1 - is_common.mean())
        )
    weights[query] = 0
    return site.at(rng.choice(len(even), tasks.SUPPORT, False, weights / weights.sum())), site.at(query)


def missed(scores, labels):
    """Bounded and blind to the scores' scale. A cross-entropy would mostly teach a shifted model doubt."""
    return 1 - F.cross_entropy(2 * scores / scores.std(1).mean(), labels, reduction="none").neg().exp().mean()


def learned(data, cases, seed):
    shared = Shared()

    def loss(batch):
        rng = np.random.default_rng([seed, int(batch["step"])])
        (kind, task), case = [*cases.items()][rng.integers(len(cases))]
        support, query = episode(data, task, rng)
        side, adapter = zoo.KINDS[kind][1], case.referenced
        images = Support([*support.pixels(side)], tasks.SUPPORT, reference=adapter.reference)
        with adapter.served.borrowed() as subject, torch.enable_grad():
            scores = subject(query.pixels(side), shared.adapt(subject.norms, images))
            return missed(scores, torch.from_numpy(query.labels))

    update = engine.Update(loss, [([*shared.parameters()], RATE)], clip=0.3, training=False)
    with engine.World.start(torch.device("cpu")) as world, TemporaryDirectory() as folder:
        engine.train(
            engine.Stage("shared", STEPS, shared, [update], "cosine"),
            lambda done: ([{"step": torch.tensor([[step]])}] for step in range(done, STEPS)),
            world=world,
            checkpoint=Path(folder, "checkpoint.safetensors"),
            seed=seed,
        )
    return shared.requires_grad_(False)


def main():
    parser = parser_of(__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    problems = {
        (kind, task): problem._replace(sites=[*problem.sites])
        for kind in KINDS
        for task, problem in zip(tasks.TASKS, classifiers(kind, options.data, options.cache), strict=True)
    }
    cases = {key: Case(problem.model, problem.sources) for key, problem in problems.items()}
    for seed in options.seeds:
        rules = {task.dataset: Shared().requires_grad_(False) for task in tasks.TASKS}
        for left_out, rule in rules.items():
            if not (path := options.cache / f"shared {left_out} {seed}.pt").exists():
                others = {key: case for key, case in cases.items() if key[1].dataset != left_out}
                torch.save(learned(options.data, others, seed).state_dict(), path)
            rule.load_state_dict(torch.load(path))
        for kind, name in product(KINDS, ("shared", "lenient")):
            if (options.out / kind / f"{name} {seed}.csv").exists():
                continue
            rows = []
            for task in tasks.TASKS:
                adapter = cases[kind, task].referenced
                adapter.learned, adapter.learned.trained = rules[task.dataset], name == "lenient"
                way = {name: lambda _, support, adapter=adapter: through(adapter, support)}
                rows += scored([problems[kind, task]], way)[name]
            keep({f"{name} {seed}": rows}, options.out / kind)


if __name__ == "__main__":
    main()
