"""The default rule's constants, chosen without each real set in turn, and scored on that set.

    python benchmarks/adaptation/left_out.py DATA --cache FOLDER --out benchmarks/adaptation/results

Run real_sites.py first. A candidate moves one constant from its shipped value. The one with the best mean
change on the other sets is chosen, over all kinds of model, with the unshifted sites counted.
"""

from unittest import mock

import pandas as pd
import summary
import torch
from problems import PROBLEMS
from real_sites import keep, parser_of, scored

from mabn_fast.adaptation import guard, patches

JUDGED = {
    "reference": ("resnet", "mobile", "frozen", "folded", "vit", "convnext"),
    "default": ("resnet", "mobile", "frozen"),
}
CONSTANTS = {
    "GROSS": (guard, 0.5, 2),
    "NEGLIGIBLE": (guard, 0.125, 0.5),
    "LOPSIDED": (guard, 0.05, 0.2),
    "UNSEEN": (guard, 1, 4),
    "SOFTENING": (patches, 0.01, 1),
}
CANDIDATES = [(name, value) for name, (_, *values) in CONSTANTS.items() for value in values]


def bears_on(name, way, kind):
    return {"UNSEEN": way == "default", "SOFTENING": kind == "vit"}.get(name, True)


def with_constant(way, name, value, latest):
    """Most candidates give the same site as the one before, whose outputs are in `latest`."""

    def adapted(case, support):
        adapter = case.referenced if way == "reference" else case.adapter
        with mock.patch.object(CONSTANTS[name][0], name, value):
            site = adapter.adapt(support)
        values = torch.cat([torch.empty(0), *(each.flatten() for each in site.change.tensors.values())])

        def outputs(images):
            if not (latest and latest[0] is images and latest[1].equal(values)):
                latest[:] = images, values, adapter.outputs(images, site)
            return latest[2]

        return outputs if site.applies else None

    return adapted


def gathered(folder):
    """Every candidate's rows, for every way and kind."""

    def rows(way, kind, name, value):
        file = f"candidates/{way} {name}={value}" if name and bears_on(name, way, kind) else way
        candidate = f"{name} = {value}" if name else "as shipped"
        return summary.results(folder, kind, file).assign(way=way, kind=kind, candidate=candidate)

    pairs = [(way, kind) for way, kinds in JUDGED.items() for kind in kinds]
    found = pd.concat([rows(*pair, *each) for each in [(None, None), *CANDIDATES] for pair in pairs])
    return found.assign(set=found.task.str.split("-").str[0])


def chosen(folder):
    """Each set's rows, under the candidate that is best on the others."""
    rows, parts = gathered(folder), []
    for name, own in rows.groupby("set"):
        others = rows[rows.set != name].groupby("candidate", sort=False).apply(summary.mean)
        parts.append(own[own.candidate == others.idxmax()])
    return pd.concat(parts)


def main():
    options = parser_of(__doc__).parse_args()
    for way, kinds in JUDGED.items():
        for kind in kinds:
            folder, latest = options.out / kind / "candidates", []
            ways = {
                f"{way} {name}={value}": with_constant(way, name, value, latest)
                for name, value in CANDIDATES
                if bears_on(name, way, kind) and not (folder / f"{way} {name}={value}.csv").exists()
            }
            if ways:
                keep(scored(PROBLEMS[kind](options.data, options.cache), ways), folder)
    rows = chosen(options.out)
    print(rows.groupby("set").candidate.first().to_string())
    groups = rows.groupby(["kind", "way"], sort=False)
    print(summary.markdown([[*key, *summary.cells(own)] for key, own in groups]))


if __name__ == "__main__":
    main()
