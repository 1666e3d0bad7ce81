"""A pretrained ResNet-18, fitted on 200 clean photos without labels, and scored on others under corruptions.

    python benchmarks/adaptation/fitted.py IMAGENET --out FOLDER

What is learned and each site's scores are saved in FOLDER as they come, and a second run goes on from there.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import photos
import torch
from tasks import SUPPORT
from torchvision.transforms import v2

import mabn_fast

MODEL, SOURCES = "resnet18.a1_in1k", 200


class Crops(torch.utils.data.Dataset):
    """A step's cost goes with the area, and the shifts that it learns from are local."""

    def __init__(self, images, size):
        self.images, self.crop = images, v2.Compose([v2.RandomCrop(size), v2.RandomHorizontalFlip()])

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.crop(self.images[index])


def site_of(name, number, pixels, labels, count):
    """Each starts further along the photos, so that together they cover them all."""
    chosen = (np.arange(SUPPORT + count) + number * count) % len(pixels)
    own = pixels[chosen] if name == "clean" else photos.corrupted(pixels[chosen], name, number)
    return photos.as_tensor(own), labels[chosen[SUPPORT:]]


def measure(name, previous, site, plain, fitted, options):
    """Whether each photo is right, by column. "mismatched" takes the previous corruption's site."""
    normalise = photos.pretrained(MODEL)[1]
    (support, scored), labels = normalise(site[0]).tensor_split([SUPPORT]), site[1]
    sites = {"none": None, "adabn": plain.adapt(support, method="adabn"), "blend": plain.adapt(support)}
    for seed, adapter in fitted.items():
        sites[f"fitted {seed}"] = own = adapter.adapt(support)
        own.save(options.out / f"{name} {seed}.site")
    if previous:
        seed = options.seeds[0]
        sites["mismatched"] = plain.load_site(options.out / f"{previous} {seed}.site")
    return {key: (plain.outputs(scored, own).argmax(1) == labels).tolist() for key, own in sites.items()}


def show(name, scores):
    seeds = [own for key, own in scores.items() if key.startswith("fitted")]
    scores = scores | {"fitted": torch.stack(seeds).float().mean(0)}
    cells = ", ".join(f"{key} {100 * own.float().mean():.1f}" for key, own in scores.items())
    gains = 100 * (scores["fitted"] - scores["blend"].float())
    print(
        f"{name}: {cells}; over the blend {gains.mean():+.1f} ± {gains.std() / len(gains) ** 0.5:.1f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("imagenet", type=Path, help="224 px photos, and labels.csv with path and label")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--support", type=int, default=24, help="photos an episode, to adapt to")
    parser.add_argument("--query", type=int, default=12, help="and to score")
    parser.add_argument("--crop", type=int, default=224, help="the side of the crops to fit on")
    parser.add_argument("--scored", type=int, default=64, help="photos a corruption")
    parser.add_argument("--bf16", action="store_true", help="fit, adapt and score under autocast")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    (model, normalise), (pixels, labels) = photos.pretrained(MODEL), photos.read(options.imagenet)
    sources, others = np.split(np.random.default_rng(0).permutation(len(pixels)), [SOURCES])
    plain, fitted = mabn_fast.Adapter(model), {}
    for seed in options.seeds:
        if not (path := options.out / f"seed {seed}.safetensors").exists():
            how = {name: getattr(options, name) for name in ("steps", "support", "query", "bf16")}
            crops = Crops(normalise(photos.as_tensor(pixels[sources])), options.crop)
            mabn_fast.Adapter(model).fit(crops, seed=seed, **how).save(path)
        fitted[seed] = mabn_fast.Adapter(model, learned=path)

    names, results = ["clean", *photos.CORRUPTIONS], []
    for number, (name, previous) in enumerate(zip(names, [None, *names], strict=False)):
        if not (path := options.out / f"{name}.json").exists():
            count = options.scored if previous else len(others) - SUPPORT
            site = site_of(name, number, pixels[others], labels[others], count)
            with torch.autocast("cpu", torch.bfloat16, options.bf16):
                path.write_text(json.dumps(measure(name, previous, site, plain, fitted, options)))
        results.append({key: torch.tensor(own) for key, own in json.loads(path.read_text()).items()})
        show(name, results[-1])
    show("all corruptions", {key: torch.cat([own[key] for own in results[1:]]) for key in results[1]})


if __name__ == "__main__":
    main()
