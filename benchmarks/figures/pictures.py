"""The README's two pictures."""

import accuracy
import matplotlib
import numpy as np
import speed
from matplotlib.figure import Figure

OURS, RIVAL = "#0072B2", "#D55E00"
# The start of a row, and its label.
BARS = {
    "Converted models, geometric mean": "12 models, inference and training, against stock PyTorch",
    "`predict` on": "predict on 8-megapixel JPEGs, against the fastest script",
    "ResNet-50 inference, batch 1": "ResNet-50 inference at batch 1, against the fastest runtime",
    "ResNet-50 inference, batch 8": "The same at batch 8",
    "InvarNorm step": "InvarNorm's step, against stock",
    "Adapting ResNet-18 to": "A gradient for each of 64 domains, against stock",
    "ResNet-50 meta-step, against stock": "Second-order meta-step, against stock",
    "ResNet-50 meta-step, against stock with": "The same, against stock with hand-written autograd",
}


def draw(folder):
    with matplotlib.rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": ""}):
        for name, plot in {"real-sites": real_sites, "speed-ups": speed_ups}.items():
            figure = Figure(figsize=(7.5, 3), layout="constrained")
            figure.suptitle(plot(figure.subplots()), fontsize=9)
            figure.savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})


def real_sites(axes):
    ways = {"AdaBN": ("adabn", RIVAL, -0.17), "Ours": ("reference", OURS, 0.17)}
    for label, (way, colour, side) in ways.items():
        rows = accuracy.rows_of("resnet", way)
        groups = rows.task.str.split("-").str[0].where(rows.site != accuracy.NO_SHIFT, "none")
        places = groups.map([*accuracy.SETS, "none"].index) + side
        places += np.random.default_rng(0).uniform(-0.08, 0.08, len(rows))
        axes.scatter(places, rows.change, 16, colour, label=label, alpha=0.7, linewidths=0)
    axes.set_xticks(range(len(accuracy.SETS) + 1), [*accuracy.SETS.values(), "Sites with no shift"])
    axes.set_ylabel("Balanced accuracy gained (points)")
    axes.axhline(0, color="grey", linewidth=0.8, zorder=0)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    return "A fine-tuned ResNet-18, adapted from 32 unlabeled images, at each real site"


def speed_ups(axes):
    """Against the strongest of a row's rivals."""
    ratios = (speed.starting(start)[0][1].split(", ") for start in BARS)
    gains = [min(float(each.partition("x")[0]) for each in own) for own in ratios]
    bars = axes.barh(list(BARS.values()), gains, 0.65, color=OURS)
    axes.bar_label(bars, fmt="%.2fx", padding=-30, color="white")
    axes.axvline(1, color=RIVAL, linewidth=1, zorder=0)
    axes.set_xticks([1], ["the rival"])
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    return f"Times as fast, in fp32: {speed.HARDWARE.partition('+')[0]}"
