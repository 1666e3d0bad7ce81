"""Ways of adapting at real sites, for each kind of model.

    python benchmarks/adaptation/real_sites.py DATA --cache FOLDER --out benchmarks/adaptation/results

DATA holds malaria, bloodcells, aerial, office31 and pacs as SITE/CLASS/FILE, handwriting with its manifest,
camvid as SEQUENCE/images and SEQUENCE/labels, and imagenet500 with labels.csv. Models are trained once, into
the cache. A way's results are kept, so delete its file to score it anew. To score your own, add it to WAYS.
"""

import argparse
import csv
import warnings
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path

import torch
from problems import PROBLEMS
from summary import table

import mabn_fast

WITHOUT_STATISTICS = "folded", "vit", "convnext", "imagenet-vit", "imagenet-convnext"


class Case:
    """One model. A way gives its model for a site, or None to leave it as it is."""

    def __init__(self, model, sources):
        self.model, self.sources, self.adapter = model, sources, mabn_fast.Adapter(model)

    @cached_property
    def referenced(self):
        return mabn_fast.Adapter(self.model, reference=self.sources)


def through(adapter, support, method=None, share=1):
    site = adapter.adapt(support, method=method)
    if share < 1:
        own = adapter.served.subject.norms.table()
        site = replace(site, change=replace(site.change, table=own.lerp(site.change.table, share)))
    return (lambda images: adapter.outputs(images, site)) if site.applies else None


def neo(case, support):
    """Murphy et al., 2026: the site's mean embedding is moved to zero, which for a linear head is a bias."""
    shift = case.adapter.outputs(support).mean(0) - case.model.get_classifier().bias
    return lambda images: case.adapter.outputs(images) - shift


WAYS = {
    "none": lambda case, support: None,
    "adabn": lambda case, support: through(case.adapter, support, "adabn"),
    "half-adabn": lambda case, support: through(case.adapter, support, "adabn", 0.5),
    "tent": lambda case, support: through(case.adapter, support, "tent"),
    "neo": neo,
    "default": lambda case, support: through(case.adapter, support),
    "reference": lambda case, support: through(case.referenced, support),
}


def suits(way, kind):
    if kind.endswith("augmented"):  # a rival in itself
        return way == "none" or (way, kind) == ("reference", "shift-augmented")
    if way in ("neo", "tent") and kind in ("segmenter", "detr"):  # they are for classifiers
        return False
    if way == "tent":
        return kind != "folded"
    return kind not in WITHOUT_STATISTICS or way in ("none", "neo", "reference")


@torch.no_grad()
def scored(problems, ways):
    """Rows, by the way's name."""
    rows = {way: [] for way in ways}
    for problem in problems:
        case = Case(problem.model, problem.sources)
        for site in problem.sites:
            unadapted = None
            for (mix, support), way in product(site.supports.items(), ways):
                if adapted := ways[way](case, support):
                    figures = site.score(adapted(site.scored))
                else:
                    figures = unadapted = unadapted or site.score(case.adapter.outputs(site.scored))
                rows[way].append(
                    [problem.task, site.name, mix, int(bool(adapted)), *(f"{x:.2f}" for x in figures)]
                )
    return rows


def keep(results, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for way, rows in results.items():
        with open(folder / f"{way}.csv", "w", newline="") as file:
            header = "task", "site", "mix", "applied", "balanced", "accuracy"
            csv.writer(file, lineterminator="\n").writerows([header, *rows])


def parser_of(description):
    warnings.filterwarnings("ignore", category=UserWarning)  # the guard's, for each site
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    return parser


def main():
    parser = parser_of(__doc__)
    parser.add_argument("--kinds", nargs="*", choices=list(PROBLEMS), default=list(PROBLEMS))
    parser.add_argument("--ways", nargs="+", choices=list(WAYS), default=list(WAYS))
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    for kind in options.kinds:
        folder = options.out / kind
        wanted = dict.fromkeys(["none", *options.ways])
        ways = {way: WAYS[way] for way in wanted if suits(way, kind) and not (folder / f"{way}.csv").exists()}
        if ways:
            keep(scored(PROBLEMS[kind](options.data, options.cache), ways), folder)
    print(table(options.out, PROBLEMS, WAYS))


if __name__ == "__main__":
    main()
