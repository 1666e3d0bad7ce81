"""Draws the README's chart from a table that `pytest benchmarks/ --full --ratios FILE` saved.

python benchmarks/chart.py FILE docs/speed-ups.svg
"""

import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

# The start of a row, and its label.
BARS = {
    "Converted models, geometric mean": "12 models, inference and training, against stock PyTorch",
    "ResNet-50 inference, batch 1": "ResNet-50 inference at batch 1, against the fastest runtime",
    "ResNet-50 inference, batch 8": "The same at batch 8",
    "InvarNorm step": "InvarNorm's step, against stock",
    "Adapting ResNet-18": "A gradient for each of 64 domains, against stock",
    "ResNet-50 meta-step, against stock": "Second-order meta-step, against stock",
    "ResNet-50 meta-step, against stock with": "The same, against stock with hand-written autograd",
}


def main(table, picture):
    hardware, *lines = Path(table).read_text().splitlines()
    rows = [line.removeprefix("| ").split(" | ") for line in lines]
    gains = [
        next(float(row[1].partition("x")[0]) for row in rows if row[0].startswith(start)) for start in BARS
    ]

    with matplotlib.rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": ""}):
        figure = Figure(figsize=(7.5, 3), layout="constrained")
        axes = figure.subplots()
        axes.bar_label(axes.barh(list(BARS.values()), gains, 0.65, color="#0072B2"), fmt="%.2fx", padding=3)
        axes.axvline(1, color="#D55E00", linewidth=1)
        axes.set_xticks([1], ["the rival"])
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.suptitle(f"Times as fast, in fp32: {hardware.partition('+')[0]}", fontsize=9)
        figure.savefig(picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
