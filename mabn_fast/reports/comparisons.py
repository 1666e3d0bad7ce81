"""Plots across a study's methods: their scores, their scores against time, and their streams."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from mabn_fast.reports.groups import Comparison
from mabn_fast.reports.lettering import Lettering
from mabn_fast.reports.plots import BLUE, GREY, ORANGE, PAGE, Plot, means_and_errors, render
from mabn_fast.reports.summary import Line, briefly_labelled, by_split, unless_stated

_LONGEST = 60  # characters of a method's label
_NAMED_DOMAINS = 20
_POINTS = 30  # along a stream


def comparisons(study: Comparison, lines: list[Line]) -> Iterator[Plot]:
    metric, scale = (f"{study.metric} (%)", 100) if study.classifies else (study.metric, 1)
    key = study.overall
    for split, own in by_split([line for line in lines if line.is_headline and key in line.cells]):
        if len(own) > 1:
            own, usual = briefly_labelled(own)
            own.sort(key=lambda line: line.cells[key].mean)
            names, how = [line.label for line in own], (own, key, metric, scale)
            caption = f"Each method's {split} score."
            if any(line.sees_test_batch for line in own):
                caption += " Orange ones adapt on the very images that they predict."
            caption += unless_stated(usual)
            yield render(f"{split}-methods", caption, names, partial(_scores, *how), _LONGEST)
            if any(line.seconds_per_image for line in own):
                caption = f"The {split} score against the time to train, and to adapt and predict."
                caption += unless_stated(usual)
                yield render(f"{split}-time", caption, names, partial(_against_time, *how), _LONGEST)

    streams = sorted((line for line in lines if line.is_stream), key=lambda line: (line.split, line.row))
    for (split, row), alike in groupby(streams, lambda line: (line.split, line.row)):
        own, usual = briefly_labelled(list(alike))
        for number, target in enumerate(study.targets, start=1):
            curves = {line.group.label: found for line in own if (found := _curves(line, target))}
            if curves:
                domains = next(iter(curves.values()))[0]["domains"]
                names = [*curves, *(domains if len(domains) <= _NAMED_DOMAINS else ())]
                kind = f"{split}-{row}" + f"-{number}" * (len(study.targets) > 1)
                caption = f"Along the {split} split{f' of {target}' if target else ''}, with no reset."
                caption += unless_stated(usual)
                yield render(kind, caption, names, partial(_stream, curves, study.classifies), _LONGEST)


def _scores(lines: list[Line], key: tuple[str, str], metric: str, scale: int, lettering: Lettering) -> Figure:
    figure = Figure((PAGE, 0.8 + 0.17 * len(lines)))
    axes = figure.subplots()
    for place, line in enumerate(lines):
        mean, error = means_and_errors([line.cells[key]], scale)
        axes.errorbar(mean, [place], xerr=error, fmt="o", color=_colour(line))
    axes.set_yticks(range(len(lines)), [lettering(line.label) for line in lines])
    axes.set(xlabel=metric, ylim=(-0.7, len(lines) - 0.3))
    axes.grid(color="#E5E5E5", lw=0.6)
    return figure


def _against_time(
    lines: list[Line], key: tuple[str, str], metric: str, scale: int, lettering: Lettering
) -> Figure:
    """Points are numbered by rank, as names would overlap."""
    figure, ranked = Figure((PAGE, 3 + 0.15 * len(lines) / 2)), lines[::-1]
    times = {
        "Training (s)": [line.training_seconds or 0 for line in ranked],
        "Adapting and predicting (ms an image)": [1e3 * (line.seconds_per_image or 0) for line in ranked],
    }
    handles: list[Any] = []
    for axes, (label, spent) in zip(figure.subplots(1, 2, sharey=True), times.items(), strict=True):
        handles.clear()
        for rank, (line, seconds) in enumerate(zip(ranked, spent, strict=True), start=1):
            mean, error = means_and_errors([line.cells[key]], scale)
            handles.append(
                axes.errorbar([seconds or np.nan], mean, error, fmt="o", lw=0.6, color=_colour(line))[0]
            )
            if seconds:
                axes.annotate(str(rank), (seconds, mean[0]), (3, 2), textcoords="offset points", fontsize=6)
        axes.set(xlabel=label, xscale="log", xlim=None if any(spent) else (1, 10))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.minorticks_off()
    figure.axes[0].set_ylabel(metric)
    names = [f"{rank}  {lettering(line.label)}" for rank, line in enumerate(ranked, start=1)]
    figure.legend(handles, names, loc="outside lower center", ncols=2, fontsize=7)
    return figure


def _curves(line: Line, target: str) -> list[dict[str, Any]]:
    """One for each seed or fold that met the same stream as the first."""
    runs = (
        run for run in line.group.runs if run.target == target and line.row in run.streams.get(line.split, {})
    )
    curves = list({run.repeat: run.streams[line.split][line.row] for run in runs}.values())
    return [curve for curve in curves if curve["domains"] == curves[0]["domains"]]


def _stream(curves: dict[str, list[dict[str, Any]]], classifies: bool, lettering: Lettering) -> Figure:
    figure = Figure((PAGE, 3.2 + 0.15 * len(curves) / 3))
    axes, handles = figure.subplots(), []
    for number, own in enumerate(curves.values()):
        ends, values = np.array(own[0]["images"]), np.array([curve["values"] for curve in own])
        sizes = np.diff(ends, prepend=0)
        starts = np.arange(0, len(ends), max(len(ends) // _POINTS, 1))  # single windows are too noisy to read
        counts = np.add.reduceat(sizes, starts)
        values = np.add.reduceat(values * sizes, starts, axis=1) / counts * (100 if classifies else 1)
        middles, mean = counts.cumsum() - counts / 2, values.mean(0)
        handles += axes.plot(middles, mean, color=f"C{number % 10}", ls=["-", "--", ":"][number // 10 % 3])
        if len(own) > 1:
            spread = values.std(0, ddof=1)
            axes.fill_between(
                middles, mean - spread, mean + spread, color=f"C{number % 10}", alpha=0.15, lw=0
            )
    domains = next(iter(curves.values()))[0]["domains"]
    if 1 < len(domains) <= _NAMED_DOMAINS:
        borders = np.array([0, *accumulate(domains.values())])
        for border in borders[1:-1]:
            axes.axvline(border, color=GREY, lw=0.4)
        slant: Any = {"rotation": 35, "ha": "left", "rotation_mode": "anchor", "fontsize": 7}
        top = axes.secondary_xaxis("top")
        top.set_xticks((borders[:-1] + borders[1:]) / 2, [lettering(name) for name in domains], **slant)
    axes.set(xlabel="Images seen", ylabel="Accuracy (%)" if classifies else "Squared error", xlim=(0, None))
    figure.legend(handles, map(lettering, curves), loc="outside lower center", ncols=3)
    return figure


def _colour(line: Line) -> str:
    return ORANGE if line.sees_test_batch else BLUE
