"""Draws the README's chart from a table that `pytest benchmarks/ --ratios FILE` saved.

python benchmarks/chart.py FILE docs/speed-ups.svg
"""

import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

# The start of a row, and its label.
BARS = {
    "BN + add + ReLU": "BN + add + ReLU, forward and backward",
    "3x3 convolutions, forward and backward, trained": "3x3 convolutions, with both gradients",
    "1x1 and strided convolutions, forward and backward, frozen weights, 50%": (
        "1x1 and strided convolutions, on 50% zeros"
    ),
    "1x1 and strided convolutions, forward and backward, frozen weights, 75%": "The same, on 75% zeros",
    "InvarNorm step": "InvarNorm step, ResNet-18",
    "Adapting ResNet-18": "Adapting ResNet-18 to 64 domains",
    "ResNet-50 meta-step, freed": "Second-order meta-step, ResNet-50",
    "ResNet-50 meta-step, as our command": "The same, against a script with the default allocator",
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
        axes.bar_label(axes.barh(list(BARS.values()), gains, 0.65, color="#0072B2"), fmt="%.1fx", padding=3)
        axes.axvline(1, color="#D55E00", linewidth=1)
        axes.set_xticks([1], ["stock PyTorch"])
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.suptitle(f"Times as fast as stock, in fp32: {hardware.partition('+')[0]}", fontsize=9)
        figure.savefig(picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
