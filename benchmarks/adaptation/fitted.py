"""A pretrained ResNet-18, fitted on 200 clean photos without labels, and scored on others under corruptions.

    python benchmarks/adaptation/fitted.py IMAGENET --out FOLDER

What is learned and each site's scores are saved in FOLDER as they come, and a second run goes on from there.
"""

import argparse
import json
from pathlib import Path

import imagecorruptions
import numpy as np
import photos
import torch
from table import RESNETS, figure, gain, predictions, pretrained

import mabn_fast

SOURCES = 200
COLUMNS = "none", "adabn", "blend", "fitted", "mismatched"


def sites(pixels, labels, count):
    """Each starts further along the photos, so that together they cover them all."""
    for number, name in enumerate(["clean", *photos.CORRUPTIONS]):
        size = len(pixels) if name == "clean" else photos.SUPPORT + count
        chosen = (np.arange(size) + number * count) % len(pixels)

        def make(name=name, chosen=chosen, number=number):
            np.random.seed(number)
            own = pixels[chosen]
            images = photos.as_tensor(
                own if name == "clean" else [imagecorruptions.corrupt(p, 5, name) for p in own]
            )
            return photos.Site(*images.tensor_split([photos.SUPPORT]), labels[chosen[photos.SUPPORT :]])

        yield name, make


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("imagenet", type=Path, help="224 px photos, and labels.csv with path and label")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--scored", type=int, default=64, help="photos a corruption")
    options = parser.parse_args()

    (model, normalise), (pixels, labels) = pretrained(RESNETS[0]), photos.read(options.imagenet)
    sources, others = np.split(np.random.default_rng(0).permutation(len(pixels)), [SOURCES])
    learned = options.out / f"seed {options.seed}.safetensors"
    if not learned.exists():
        images = normalise(photos.as_tensor(pixels[sources]))
        mabn_fast.Adapter(model).fit(images, options.steps, seed=options.seed).save(learned)
    plain, fitted = mabn_fast.Adapter(model), mabn_fast.Adapter(model, learned=learned)

    results, previous = {}, None
    for name, make in sites(pixels[others], labels[others], options.scored):
        path, stored = (options.out / f"seed {options.seed} {name}.{kind}" for kind in ("json", "site"))
        if not path.exists():
            site = make()
            support, scored = normalise(site.support), normalise(site.scored)
            adapted = {
                "none": None,
                "adabn": plain.adapt(support, method="adabn"),
                "blend": plain.adapt(support),
            }
            adapted |= {"fitted": fitted.adapt(support)} | ({"mismatched": previous} if previous else {})
            adapted["fitted"].save(stored)
            right = {
                key: predictions(plain.folded(each), scored) == site.labels for key, each in adapted.items()
            }
            path.write_text(json.dumps({key: each.int().tolist() for key, each in right.items()}))
        previous = fitted.load_site(stored)
        results[name] = {key: torch.tensor(each) for key, each in json.loads(path.read_text()).items()}
        show(name, results[name])
    del results["clean"]
    show("all corruptions", {key: torch.cat([each[key] for each in results.values()]) for key in COLUMNS})


def show(name, scores):
    cells = [f"{key} {figure(each):.1f}" for key, each in scores.items()]
    print(f"{name}: {', '.join(cells)}; over the blend {gain(scores, 'fitted', 'blend')}", flush=True)


if __name__ == "__main__":
    main()
