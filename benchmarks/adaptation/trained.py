"""What `mabn-plus` adds to the default rule at real sites, on the model that `train` makes for each task.

    python benchmarks/adaptation/trained.py DATA --cache FOLDER --out benchmarks/adaptation/results

A run validates on its source sites' held-out images. "reference" is the default rule on the same run,
"unchecked" applies the fit even where it failed its check, and "mismatched" adapts to another site.
"""

from unittest import mock

import pandas as pd
import tasks
import torch
import zoo
from problems import accuracies
from real_sites import keep, parser_of
from skewed_writers import trained

import mabn_fast

FLAGS = (
    f"--backbone resnet18 --weights timm/{zoo.RESNET} --image-size 64 --all-domains --splits val --workers 0"
)


def manifest(data, task):
    site_of = tasks.site_by_path(data, task)
    rows = [
        (path.resolve(), f"{label:02}", site_of[path], split)
        for split, images in zip(("train", "val"), tasks.source_images(data, task), strict=True)
        for path, label in zip(*images, strict=True)
    ]
    rows = pd.DataFrame(rows, columns=["path", "label", "domain", "split"])
    content = rows.path.map(lambda path: path.read_bytes())  # Office-31 has copies, which `train` refuses
    return rows[(rows.split == "train") | ~content.isin(content[rows.split == "train"])]


def scored(adapter, data, task):
    """Each way's name and row."""
    sites, learned = [*tasks.sites(data, task)], adapter.served.subject.own

    def read(images):
        return torch.stack([adapter.served.reader(str(path)) for path in images.paths])

    def adapted(support, is_kept=learned.is_kept):
        # On the class, since an adapter works on copies of its model.
        with mock.patch.object(type(learned), "is_kept", mock.PropertyMock(return_value=is_kept)):
            return adapter.adapt(read(support), len(support.paths))

    for place, (name, supports, images) in enumerate(sites):
        other, pixels = adapted(sites[place % (len(sites) - 1) + 1][1]["natural"]), read(images)
        for mix, support in supports.items():
            ways = {"none": None, "reference": adapted(support, False), "unchecked": adapted(support, True)}
            ways |= {"mabn-plus": ways["unchecked" if learned.is_kept else "reference"], "mismatched": other}
            for way, site in ways.items():
                figures = accuracies(images.labels, adapter.outputs(pixels, site))
                yield way, [task, name, mix, int(bool(site and site.applies)), *(f"{x:.2f}" for x in figures)]


def main():
    parser = parser_of(__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    (runs := options.cache / "runs").mkdir(parents=True, exist_ok=True)
    for seed in options.seeds:
        rows = {}
        for task in tasks.TASKS:
            manifest(options.data, task).to_csv(listing := runs / f"{task}.csv", index=False)
            words = "--joint-steps", zoo.STEPS, "--seed", seed, "--data", listing
            adapter = mabn_fast.load(trained(runs / f"{task} {seed}", FLAGS, *words))
            for way, row in scored(adapter, options.data, task):
                rows.setdefault(f"{way} {seed}", []).append(row)
        keep(rows, options.out / "run")


if __name__ == "__main__":
    main()
