"""From --seeds and --grid to the settings that set each run apart."""

import math
from itertools import product

from mabn_fast.config.file import read_text
from mabn_fast.config.settings import Values, affecting, check_ranges
from mabn_fast.errors import UserError
from mabn_fast.methods.options import flag

MAX_RUNS = 10_000


def grid_points(grid: tuple[str, ...], seeds: tuple[int, ...]) -> list[Values]:
    axes: dict[str, list[object]] = {}
    for axis in [*grid, *(["seed=" + ",".join(map(str, seeds))] if seeds else [])]:
        key, _, listed = axis.partition("=")
        texts = [text.strip() for text in listed.split(",", MAX_RUNS)]
        if not all(texts):
            raise UserError(f"--grid takes NAME=VALUE,VALUE, such as method=erm,tent, and not '{axis}'.")
        name, values = read_text(key.strip(), texts, "--grid")
        if name in axes:
            raise UserError(f"--grid and --seeds name {flag(name)} twice.")
        if name in affecting("process"):
            raise UserError(f"--grid: {flag(name)} changes no result.")
        for value in values:
            check_ranges({name: value})
        axes[name] = list(dict.fromkeys(values))
    if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise UserError(f"--grid and --seeds make {count:,} runs, and the limit is {MAX_RUNS:,}.")
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
