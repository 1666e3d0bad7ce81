"""Pictures of which classes are taken for which, from the content of scores.json."""

import io
import textwrap
from collections import Counter
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from mabn_fast.reports.lettering import Lettering
from mabn_fast.scoring.sites import ALL, ROWS

CLASSES = 20  # the commonest. More would leave no room for their counts
_LONGEST = 60  # characters of a name
_STYLE: dict[Any, Any] = {"font.size": 8, "pdf.fonttype": 42, "text.parse_math": False, "text.usetex": False}


class Pictures(NamedTuple):
    png: bytes  # of all sites together
    pdf: bytes  # a page for each site
    key: dict[str, str]  # the number that stands for each name that can't be drawn


def pictures(scores: dict[str, Any], adapted: bool) -> Pictures:
    rows = ROWS if adapted else {"no_adapt": "unadapted"}
    parts = [own for own in (scores, *scores["sites"].values()) if own["images"]]
    shown = [name for own in parts for name in _commonest(own, rows)]
    letter = Lettering([*scores["sites"], *shown], _LONGEST)
    png, pdf = io.BytesIO(), io.BytesIO()
    with matplotlib.rc_context(_STYLE | {"font.family": letter.fonts}):
        total = _figure(ALL, scores, rows, letter) if scores["images"] else _no_total()
        total.savefig(png, format="png", dpi=150)
        with PdfPages(pdf) as pages:
            for name, own in scores["sites"].items():
                if not own["images"]:
                    continue
                title = letter(name) + " (the run trained or validated on these)" * (not own["in_total"])
                pages.savefig(_figure(title, own, rows, letter))
    return Pictures(png.getvalue(), pdf.getvalue(), letter.key)


def counts(confusions: dict[str, dict[str, int]], labels: list[str], names: list[str]) -> np.ndarray:
    """[labels, names + 1]. The last column has the predictions of any other class."""
    named = [[confusions[label].get(name, 0) for name in names] for label in labels]
    totals = [sum(confusions[label].values()) for label in labels]
    return np.array([[*own, total - sum(own)] for own, total in zip(named, totals, strict=True)])


def _commonest(scores: dict[str, Any], rows: dict[str, str]) -> list[str]:
    """The labels and then, while there is room, the classes that are only predicted."""
    labels = Counter({label: sum(own.values()) for label, own in scores["no_adapt"]["confusions"].items()})
    predicted = Counter[str]()
    for row in rows:
        for own in scores[row]["confusions"].values():
            predicted.update(own)
    return list(dict.fromkeys(name for each in (labels, predicted) for name, _ in each.most_common()))[
        :CLASSES
    ]


def _no_total() -> Figure:
    figure = Figure((5, 1))
    figure.text(0.5, 0.5, "No total: the run trained or validated on every image.", ha="center", va="center")
    return figure


def _figure(title: str, scores: dict[str, Any], rows: dict[str, str], letter: Lettering) -> Figure:
    names, every_label = _commonest(scores, rows), scores["no_adapt"]["confusions"]
    labels = [name for name in names if name in every_label]
    tables = np.stack([counts(scores[row]["confusions"], labels, names) for row in rows])
    columns = [textwrap.fill(letter(name), 30) for name in names] + ["(others)"] * bool(tables[..., -1].any())
    size = 2 + len(rows) * max(0.4 * len(columns), 2.8), 2.5 + 0.3 * len(labels)
    figure = Figure(size, layout="constrained")
    figure.suptitle(title + f": the {CLASSES} commonest classes" * (len(every_label) > CLASSES))
    panels = figure.subplots(1, len(rows), sharey=True, squeeze=False)[0]
    for axes, table, (row, when) in zip(panels, tables[..., : len(columns)], rows.items(), strict=True):
        shares = table / table.sum(1, keepdims=True)  # so that a rare class shows as plainly as a common one
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
        for y, x in zip(*table.nonzero(), strict=True):
            colour = "white" if shares[y, x] > 0.6 else "black"
            axes.text(x, y, str(table[y, x]), ha="center", va="center", color=colour, size=7)
        axes.set_xticks(range(len(columns)), columns, rotation=45, ha="right", rotation_mode="anchor")
        own = scores[row]
        axes.set(title=f"{when}: accuracy {own['accuracy']:.3f}, macro F1 {own['macro_f1']:.3f}")
        axes.set(xlabel="prediction")
    panels[0].set_yticks(range(len(labels)), columns[: len(labels)])
    panels[0].set(ylabel="label")
    return figure
