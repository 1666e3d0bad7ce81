"""The tables of speed, from the ratios that one run of `pytest benchmarks/ --full` saved."""

from pathlib import Path

HARDWARE, *_LINES = (Path(__file__).parents[1] / "results" / "cpu.md").read_text("utf-8").splitlines()
ROWS = [line[2:-2].split(" | ") for line in _LINES if line.startswith("| ")][1:]


def starting(*starts):
    return [row for row in ROWS if row[0].startswith(starts)]


def _table(*starts):
    return [("Work", "Ratio", "Measured"), *starting(*starts)]


def whole_jobs():
    return _table("`predict", "`--help")


def adapting_time():
    found = [row for row in starting("Adapting") if row[0].endswith("forward passes")]
    yield "Model", "No shift", "Shifted", "Stock AdaBN, with no guard", "A replayed pass"
    for work, ratios, _ in found:
        yield (
            work.removeprefix("Adapting ").partition(",")[0],
            *(r.partition("x")[0] for r in ratios.split(", ")),
        )


def converted_models():
    cases = [
        (mode, layout, batch)
        for mode in ("inference", "training")
        for layout in ("NCHW", "channels-last")
        for batch in (1, 32)
    ]
    gains = {row[0]: row[1].partition("x")[0] for row in ROWS}
    yield (
        "Model",
        "Inference: NCHW, batch 1",
        "32",
        "Channels-last, 1",
        "32",
        "Training: NCHW, 1",
        "32",
        "Channels-last, 1",
        "32",
    )
    for name in sorted(work.partition(",")[0] for work in gains if work.endswith("inference, NCHW, batch 1")):
        yield name, *(gains[f"{name}, {mode}, {layout}, batch {batch}"] for mode, layout, batch in cases)


def converted_summary():
    return _table("Converted models", "ResNet-50, training gamma")


def runtimes():
    return _table("ResNet-50 inference", "The same, against")


def meta_step():
    return _table("ResNet-50 meta-step", "Adapting ResNet-18 to", "InvarNorm step")


def layers():
    return [
        ("Work", "Ratio"),
        *(row[:2] for row in ROWS if "kernels, " in row[0] or "forward and backward" in row[0]),
    ]
