"""Scores runs of the demo on harder simulated cameras, whose classes are even or skewed.

    python benchmarks/adaptation/cameras.py RUN... [--split val]

At a skewed camera, class shares follow a Dirichlet of 0.2, both in the support set and in the score.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from mabn_fast.adaptation.blend import blended_table
from mabn_fast.data import Batch, unlabeled
from mabn_fast.data.demo import open_demo
from mabn_fast.methods.adabn import adabn
from mabn_fast.runs.model import load_model

HARSHNESS, SUPPORT, CONCENTRATION = 1.5, 32, 0.2


def cameras(dataset, split, skewed, rng):
    """Each one's support rows, and its other half's rows with their weights in the score."""
    for rows in dataset.by_domain(split).values():
        pool, scored = rows[rng.permutation(len(rows))].chunk(2)
        shares = rng.dirichlet(np.full(10, CONCENTRATION)) if skewed else np.ones(10)
        chances, weights = (
            shares[dataset.labels[own]] / shares[dataset.labels[own]].sum() for own in (pool, scored)
        )
        yield (
            pool[rng.choice(len(pool), SUPPORT, replace=skewed, p=chances)],
            scored,
            torch.from_numpy(weights),
        )


@torch.no_grad()
def accuracies(method, dataset, sites):
    def batch(rows):
        return Batch(unlabeled(dataset.read.take(rows)[None], 0), dataset.preprocessing)

    tables = [method.adapt(batch(support))["table"] for support, _, _ in sites]
    scores = defaultdict(float)
    for number, (support, scored, weights) in enumerate(sites):
        columns = {
            "unadapted": method.norms.table()[None],
            "AdaBN": adabn(method.network, batch(support))["table"],
            "blend": blended_table(method.norms, [batch(support).plain()])[None],
        }
        for name, table in (columns | {"matched": tables[number], "mismatched": tables[number - 1]}).items():
            right = (
                method.predict(batch(scored).plain(), {"table": table[0]}).argmax(1) == dataset.labels[scored]
            )
            scores[name] += 100 * weights[right].sum().item() / len(sites)
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    options = parser.parse_args()
    dataset = open_demo(32, harshness=HARSHNESS)
    for skewed in False, True:
        results = []
        for run in options.runs:
            method, blueprint = load_model(run / "model.safetensors")
            rng = np.random.default_rng(blueprint.settings.training.seed)
            results.append(accuracies(method, dataset, [*cameras(dataset, options.split, skewed, rng)]))
        columns = {name: torch.tensor([each[name] for each in results]) for name in results[0]}
        cells = [
            f"{name} {own.mean():.1f}" + (f" ± {own.std():.1f}" if len(own) > 1 else "")
            for name, own in columns.items()
        ]
        print("skewed:" if skewed else "even:", ", ".join(cells))


if __name__ == "__main__":
    main()
