"""MABN's Table 3 on real handwriting, where each site sees few classes, as a camera trap does.

    python benchmarks/adaptation/skewed_writers.py DATA --cache FOLDER --out benchmarks/adaptation/results

Each writer's 15 classes are dealt at random into five sites of three, so the mix of classes is simulated.
60 writers train, 10 validate and 30 test. A site adapts to 12 of its 30 images, and all are scored.
"""

import numpy as np
import pandas as pd
import torch
from real_sites import parser_of

import mabn_fast
from mabn_fast import train

SITES, SUPPORT = 5, 12
JOINT = (
    "--method mabn --backbone resnet18 --weights timm/resnet18.tv_in1k --image-size 32 --head-hidden 1024 "
    f"--joint-steps 300 --meta-steps 0 --support {SUPPORT} --validations 2 --splits val --workers 0"
)
LAST_NORM = "--scope last-norm --inner-lr 1000 --meta-lr 3e-4"
DEPARTURES = {
    "paper": "",
    "rate": "--inner-lr 0.3",
    "last-norm": LAST_NORM,
    "learned-head": f"{LAST_NORM} --learned-head",
    "no-predictor": f"{LAST_NORM} --learned-head --no-predictor",
}


def manifest(folder):
    rows, rng = pd.read_csv(folder / "manifest.csv"), np.random.default_rng(0)
    for split, count in ("test", 30), ("val", 10):
        rows.loc[rows.domain.isin(sorted(set(rows.domain[rows.split == split]))[:count]), "split"] = "train"

    def dealt(writer, own):
        parts = dict(zip(rng.permutation(sorted(set(own.label))), np.arange(15) % SITES, strict=True))
        return own.assign(writer=writer, domain=[f"{writer}-{parts[label]}" for label in own.label])

    rows["path"] = [str(folder.resolve() / path) for path in rows.path]
    return pd.concat([dealt(*each) for each in rows.groupby("domain")], ignore_index=True)


def trained(folder, flags, *words):
    assert train.main([*flags.split(), *map(str, words), "--out", str(folder), "--resume"]) == 0
    return folder


def class_mix(shares):
    """By EM (Saerens et al., 2002), with one image's worth of an even mix added."""
    mix = torch.ones(shares.shape[1])
    for _ in range(20):
        mix = torch.nn.functional.normalize(shares * mix, 1).sum(0) + 1 / len(mix)
    return mix


def accuracies(run, rows, seed):
    """By the images that the site came from."""
    adapter, rng = mabn_fast.load(run), np.random.default_rng(seed)
    images = torch.stack([*map(adapter.served.reader, rows.path)])
    labels, writers = torch.tensor([*map(adapter.classes.index, rows.label)]), sorted(set(rows.writer))
    members = [np.flatnonzero(rows.domain == name) for name in rng.permutation(sorted(set(rows.domain)))]
    supports = [images[rng.permutation(own)[:SUPPORT]] for own in members]
    sites, right = [adapter.adapt(each, method="mabn") for each in supports], []
    for number, own in enumerate(members):
        other = writers[writers.index(rows.writer.iloc[own[0]]) - 1]
        alike = np.flatnonzero((rows.writer == other) & rows.label.isin(rows.label.iloc[own]))
        ways = {"unadapted": None, "matched": sites[number], "mismatched": sites[number - 1]}
        ways["same classes"] = adapter.adapt(images[rng.permutation(alike)[:SUPPORT]], method="mabn")
        if run.name.startswith("paper"):  # the rivals' model
            ways["adabn"] = adapter.adapt(supports[number], method="adabn")
        shares = {name: adapter.probabilities(images[own], site) for name, site in ways.items()}
        shares["class mix"] = shares["unadapted"] * class_mix(adapter.probabilities(supports[number]))
        right.append(
            {name: (each.argmax(1) == labels[own]).float().mean().item() for name, each in shares.items()}
        )
    return (100 * pd.DataFrame(right).mean()).round(2)


def main():
    parser = parser_of(__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--departures", nargs="+", choices=list(DEPARTURES), default=list(DEPARTURES))
    options = parser.parse_args()
    (out := options.out / "writers").mkdir(parents=True, exist_ok=True)
    (runs := options.cache / "writers").mkdir(parents=True, exist_ok=True)
    (rows := manifest(options.data / "handwriting")).to_csv(runs / "manifest.csv", index=False)
    for seed in options.seeds:
        joint = trained(runs / f"joint {seed}", JOINT, "--seed", seed, "--data", runs / "manifest.csv")
        for name in options.departures:
            run = trained(
                runs / f"{name} {seed}", f"--meta-steps 100 {DEPARTURES[name]}", "--reuse-joint", joint
            )
            figures = accuracies(run, rows[rows.split == "test"], seed)
            figures.rename("accuracy").rename_axis("row").to_csv(out / f"{name} {seed}.csv")


if __name__ == "__main__":
    main()
