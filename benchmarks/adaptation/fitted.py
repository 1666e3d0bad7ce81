"""What `fit` adds to the default rule at real sites, for the fine-tuned ResNet with a reference.

    python benchmarks/adaptation/fitted.py DATA --cache FOLDER --out benchmarks/adaptation/results

Run real_sites.py first. Each fit has the defaults, and the model's own training images with their labels and
source sites. "unchecked" applies it even where it failed its check, and "mismatched" adapts to another site.
"""

from unittest import mock

import tasks
import zoo
from problems import classifiers
from real_sites import Case, keep, parser_of, scored, through


def items(data, task):
    site_of = tasks.site_by_path(data, task)
    images, side = tasks.source_images(data, task)[0], zoo.KINDS["resnet"][1]
    return [*zip(images.pixels(side), images.labels.tolist(), map(site_of.get, images.paths), strict=True)]


def ways(adapter, sites, seed):
    def unchecked(_, support):
        with mock.patch.object(adapter.learned, "is_kept", True):
            return through(adapter, support)

    def mismatched(_, support):
        place = next(
            n for n, site in enumerate(sites) if any(support is each for each in site.supports.values())
        )
        return through(
            adapter, sites[place % (len(sites) - 1) + 1].supports["natural"]
        )  # the first has no shift

    own = {
        "fit": lambda _, support: through(adapter, support),
        "unchecked": unchecked,
        "mismatched": mismatched,
    }
    return {f"{name} {seed}": way for name, way in own.items()}


def main():
    parser = parser_of(__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    for seed in options.seeds:
        rows = {}
        for task, problem in zip(
            tasks.TASKS, classifiers("resnet", options.data, options.cache), strict=True
        ):
            adapter, sites = Case(problem.model, problem.sources).referenced, [*problem.sites]
            adapter.fit(items(options.data, task), seed=seed, progress=False)
            for way, own in scored([problem._replace(sites=sites)], ways(adapter, sites, seed)).items():
                rows.setdefault(way, []).extend(own)
        keep(rows, options.out / "resnet")


if __name__ == "__main__":
    main()
