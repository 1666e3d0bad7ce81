"""The table of real_sites.py's raw results.

Means are over the tasks' means, at new sites. Intervals are of 95%, from drawing each task's sites anew.
"""

import numpy as np
import pandas as pd
from tasks import NO_SHIFT

HARM = 3  # points of balanced accuracy
CASE = ["task", "site", "mix"]
COLUMNS = "Model", "Way", "Balanced", "Accuracy", "Change", "Natural", "Skewed", "No shift", "Harmed", "Worst"


def results(folder, kind, way):
    """With each case's change from the unadapted model. That of "augmented" is the plain ResNet."""
    rows = pd.read_csv(folder / kind / f"{way}.csv", index_col=CASE)
    plain = pd.read_csv(
        folder / ("resnet" if kind.endswith("augmented") else kind) / "none.csv", index_col=CASE
    )
    return rows.assign(change=rows.balanced - plain.balanced).reset_index()


def mean(rows, column="change"):
    return rows.groupby("task")[column].mean().mean()


def margin(rows):
    rng = np.random.default_rng(0)
    by_site = [each.groupby("site").change.mean().to_numpy() for _, each in rows.groupby("task")]
    return 1.96 * np.mean([rng.choice(each, (2000, len(each))).mean(1) for each in by_site], 0).std()


def cells(rows):
    new, same = rows[rows.site != NO_SHIFT], rows[rows.site == NO_SHIFT]
    figures = [f"{mean(new, column):.1f}" for column in ("balanced", "accuracy")]
    if not rows.change.any():
        return [*figures, "0", *[""] * 5]
    change = f"{mean(new):+.1f}" + (f" ± {margin(new):.1f}" if new.site.nunique() > 1 else "")
    parts = new[new.mix == "natural"], new[new.mix != "natural"], same
    figures += [change, *("" if part.empty else f"{mean(part):+.1f}" for part in parts)]
    return [*figures, f"{(rows.change < -HARM).mean():.0%}", f"{min(rows.change.min(), 0):.0f}"]


def table(folder, kinds, ways):
    found = [(kind, way) for kind in kinds for way in ways if (folder / kind / f"{way}.csv").exists()]
    return markdown([[kind, way, *cells(results(folder, kind, way))] for kind, way in found])


def markdown(rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [COLUMNS, ["---"] * 2 + ["--:"] * 8, *rows])
