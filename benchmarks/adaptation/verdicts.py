"""What `check` would say at the real sites, with the true labels standing in for its user.

    python benchmarks/adaptation/verdicts.py DATA --cache FOLDER --out benchmarks/adaptation/results

Each case's outcomes are kept in KIND/outcomes.csv, so delete that to score it anew.
"""

import numpy as np
import pandas as pd
import torch
from problems import PROBLEMS
from real_sites import Case, parser_of

from mabn_fast.scoring.verdict import FEWEST, ROUND, change_of, verdict_of

KINDS = "resnet", "mobile", "frozen", "folded", "vit", "convnext"
DRAWS, LARGE, LOSS = 100, 10, 5  # of the images to label; points of accuracy
COLUMNS = (
    *("Labels a site", "Wrong verdicts", "Large changes found", "Interval holds"),
    *("Gain: by advice", "By verdicts", "Large losses: by advice", "By verdicts"),
)


@torch.no_grad()
def outcomes(problems):
    for problem in problems:
        adapter = Case(problem.model, problem.sources).referenced
        for site in problem.sites:
            labels, before = site.score.args[0], adapter.outputs(site.scored).argmax(1).numpy()
            for mix, support in site.supports.items():
                adapted = adapter.adapt_to([*support], None, None, print, on_trial=True)
                after = adapter.outputs(site.scored, adapted.tried()).argmax(1).numpy()
                changed = before != after
                counts = {"gains": after == labels, "losses": before == labels, "changed": True}
                yield {"task": problem.task, "site": site.name, "mix": mix, "advice": adapted.advice} | {
                    "images": len(labels),
                    **{name: (changed & which).sum() for name, which in counts.items()},
                }


def draws(cases, rounds):
    """A row for each draw. A round follows only where there is no verdict yet."""
    rng = np.random.default_rng(0)
    for case in cases.itertuples():
        whole = [1] * case.gains + [-1] * case.losses + [0] * (case.changed - case.gains - case.losses)
        truth = 100 * (case.gains - case.losses) / case.images
        for _ in range(DRAWS):
            queue = rng.permutation(whole).tolist() * (case.changed >= FEWEST)
            for number in range(1, rounds + 1):
                asked = queue[: number * ROUND]
                if (verdict := verdict_of(asked, min(len(queue), ROUND))) != "undecided":
                    break
            sign, (low, high) = (
                {"helps": 1, "harms": -1}.get(verdict, 0),
                change_of(asked, case.changed, case.images)[1],
            )
            by_advice = truth * (case.advice == "use")
            yield {
                "task": case.task,
                "labels": len(asked),
                "wrong": sign != 0 and sign * truth <= 0,
                "found": sign * truth > 0 if abs(truth) > LARGE else np.nan,
                "held": 100 * low <= truth <= 100 * high,
                "guard": by_advice,
                "checked": truth * (sign > 0) if sign else by_advice,
                "is_new": case.site != "no shift",
            }


def cells(cases, rounds=1):
    own, ways = pd.DataFrame(draws(cases, rounds)), ("guard", "checked")
    return [
        f"{own.labels.mean():.0f}",
        *(f"{own[each].astype(float).mean():.1%}" for each in ("wrong", "found", "held")),
        *(f"{own[own.is_new].groupby('task')[way].mean().mean():+.1f}" for way in ways),
        *(f"{(own[way] < -LOSS).mean():.1%}" for way in ways),
    ]


def main():
    options = parser_of(__doc__).parse_args()
    for kind in KINDS:
        if not (path := options.out / kind / "outcomes.csv").exists():
            pd.DataFrame(outcomes(PROBLEMS[kind](options.data, options.cache))).to_csv(path, index=False)
        print(kind, dict(zip(COLUMNS, cells(pd.read_csv(path)), strict=True)))


if __name__ == "__main__":
    main()
