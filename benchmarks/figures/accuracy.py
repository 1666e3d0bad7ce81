"""The tables of accuracy. Each is a header and rows of text."""

from pathlib import Path

import left_out
import pandas as pd
import summary
import verdicts
from tasks import NO_SHIFT

RESULTS = Path(__file__).parents[1] / "adaptation" / "results"
SEEDS = 0, 1, 2
MODELS = {
    "resnet": "ResNet-18",
    "mobile": "MobileNetV3",
    "frozen": "ResNet-18, frozen",
    "frozen-mobile": "MobileNetV3, frozen",
    "frozen-efficient": "EfficientNet-B0, frozen",
    "folded": "ResNet-18, folded norms",
    "vit": "ViT-Tiny",
    "convnext": "ConvNeXt-Atto",
}
WAYS = {
    "none": "Unadapted",
    "adabn": "AdaBN",
    "half-adabn": "Half of AdaBN",
    "tent": "TENT",
    "neo": "NEO",
    "default": "Ours, no reference",
    "reference": "**Ours**",
}
SETS = {
    "malaria": "Malaria",
    "bloodcells": "Blood cells",
    "aerial": "Aerial",
    "office31": "Office-31",
    "pacs": "PACS",
    "handwriting": "Handwriting",
}


def rows_of(kind, way):
    return summary.results(RESULTS, kind, way) if (RESULTS / kind / f"{way}.csv").exists() else None


def at_new_sites(rows):
    return rows[rows.site != NO_SHIFT].assign(set=lambda own: own.task.str.split("-").str[0])


def _balanced(rows):
    return "" if rows is None else f"{summary.mean(at_new_sites(rows), 'balanced'):.1f}"


def _harmed(rows):
    return "" if rows is None else f"{(rows.change < -summary.HARM).mean():.0%}"


def _over_seeds(values):
    values = pd.Series([*values])
    return f"{values.mean():.1f}" + f" ± {values.std():.1f}" * (len(values) > 1)


def headline():
    yield "Model", "Unadapted", "AdaBN", "Best of TENT and NEO", "**Ours**", "Harmed: by AdaBN", "By ours"
    for kind in "resnet", "mobile", "frozen", "vit", "convnext":
        none, adabn, ours = (rows_of(kind, way) for way in ("none", "adabn", "reference"))
        other = max((_balanced(rows_of(kind, way)) for way in ("tent", "neo")), key=float)
        figures = _balanced(none), _balanced(adabn), other, f"**{_balanced(ours)}**"
        yield MODELS[kind], *figures, _harmed(adabn), _harmed(ours)


def real_sites():
    yield summary.COLUMNS
    for kind, model in MODELS.items():
        own = {name: rows_of(kind, way) for way, name in WAYS.items()}
        if kind == "resnet":
            own["Trained with colour jitter"] = rows_of("augmented", "none")
        for name, rows in own.items():
            if rows is not None:
                yield model * (name == WAYS["none"]), name, *summary.cells(rows)


def corruptions():
    def cell(rows):
        clean = summary.mean(rows[rows.site == NO_SHIFT])
        return f"{summary.mean(at_new_sites(rows), 'accuracy'):.1f}" + f" ({clean:+.1f})" * bool(clean)

    yield "Model", *WAYS.values()
    for kind, model in (MODELS | {"resnet18": "ResNet-18", "resnet50": "ResNet-50"}).items():
        own = [rows_of(f"imagenet-{kind}", way) for way in WAYS]
        if own[0] is not None:
            yield model, *("" if rows is None else cell(rows) for rows in own)


def drives():
    ways = "none", "adabn", "default", "reference"
    yield "Model", "Drive", *map(WAYS.get, ways)
    for kind, model, digits in ("segmenter", "U-Net: mIoU", 1), ("detr", "DETR: objects found", 0):
        for site, drive in ("dusk", "Dusk"), (NO_SHIFT, "Another by day"):
            own = (rows_of(kind, way).set_index("site").balanced[site] for way in ways)
            yield model, drive, *(f"{each:.{digits}f}" for each in own)


def sets_left_out():
    yield "Set left out", *SETS.values()
    own = at_new_sites(left_out.chosen(RESULTS).query("way == 'reference'"))
    yield "Change", *(f"{summary.mean(own[own.set == name]):+.1f}" for name in SETS)


def checked_sites():
    yield "Model", *verdicts.COLUMNS
    cases = {kind: pd.read_csv(RESULTS / kind / "outcomes.csv") for kind in verdicts.KINDS}
    for kind, own in cases.items():
        yield MODELS[kind], *verdicts.cells(own)
    yield "**All**", *verdicts.cells(pd.concat(cases.values()))
    yield "All, in up to three rounds", *verdicts.cells(pd.concat(cases.values()), 3)


def _writers(name):
    files = sorted(RESULTS.glob(f"writers/{name} *.csv"))
    return pd.DataFrame([pd.read_csv(file, index_col="row").accuracy for file in files])


def mabn_departures():
    columns = "unadapted", "matched", "mismatched", "same classes"
    yield "Settings", "Seeds", "Unadapted", "Matched", "Mismatched", "Same classes, another writer"
    for name, words in {
        "paper": "The paper's",
        "rate": "`--inner-lr 0.3`",
        "last-norm": "`--scope last-norm --inner-lr 1000 --meta-lr 3e-4`",
        "learned-head": "Those and `--learned-head`",
        "no-predictor": "Those and `--no-predictor`",
    }.items():
        own = _writers(name)
        yield words, str(len(own)), *(_over_seeds(own[column]) for column in columns)


def mabn_rivals():
    yield "AdaBN", "Estimating the class mix by EM"
    yield [_over_seeds(_writers("paper")[column]) for column in ("adabn", "class mix")]


def _against_default(pairs):
    """Of (kind, way) pairs: the change over the default rule, in all and by set, and the share harmed."""
    rows = pd.concat(
        rows_of(kind, way).assign(over=lambda own, k=kind: own.balanced - _default(k)) for kind, way in pairs
    )
    return _by_set(rows)


def _by_set(rows):
    new = at_new_sites(rows)
    parts = new, *(new[new.set == name] for name in SETS)
    return *(f"{summary.mean(part, 'over'):+.1f}" for part in parts), _harmed(rows)


def _default(kind):
    return rows_of("resnet" if kind.endswith("augmented") else kind, "reference").balanced


def fits():
    yield "Over the default rule", "All", *SETS.values(), "Harmed"
    for name, pairs in {
        "The default rule itself": [("resnet", "reference")],
        "**`fit`**": [("resnet", f"fit {seed}") for seed in SEEDS],
        "`fit`, without its check": [("resnet", f"unchecked {seed}") for seed in SEEDS],
        "`fit`, adapted to another site": [("resnet", f"mismatched {seed}") for seed in SEEDS],
        "Trained on the same shifts, unadapted": [("shift-augmented", "none")],
        "Trained on them, with the default rule": [("shift-augmented", "reference")],
    }.items():
        yield name, *_against_default(pairs)


def trained_runs():
    own = {
        way: pd.concat(map(pd.read_csv, sorted(RESULTS.glob(f"run/{way} *.csv"))), ignore_index=True)
        for way in ("none", "reference", "mabn-plus", "unchecked", "mismatched")
    }
    yield "Over the default rule", "All", *SETS.values(), "Harmed"
    for name, way in {
        "Unadapted": "none",
        "The default rule itself": "reference",
        "**`mabn-plus`**": "mabn-plus",
        "`mabn-plus`, without its check": "unchecked",
        "`mabn-plus`, adapted to another site": "mismatched",
    }.items():
        over, change = (own[way].balanced - own[other].balanced for other in ("reference", "none"))
        yield name, *_by_set(own[way].assign(over=over, change=change))


def shared_constants():
    kinds = "resnet", "mobile", "frozen", "folded", "convnext"
    yield "Over the default rule", "All", *SETS.values(), "Harmed"
    for name, way in {
        "The default rule itself": "reference",
        "Learned constants": "shared 0",
        "Those, adapting to smaller shifts too": "lenient 0",
    }.items():
        yield name, *_against_default((kind, way) for kind in kinds)


def methods():
    rows = pd.read_csv(RESULTS.parents[1] / "results" / "handwriting.csv").query("metric == 'accuracy'")
    own = rows.pivot_table("mean", "group", "row", sort=False) * 100
    yield "Method", "Accuracy", "Adapted to another writer"
    for name, each in own.iterrows():
        adapted = each.no_adapt if pd.isna(each.matched) else each.matched
        method, steps = name.split(", ")[:2]
        name = f"`{method}`" + f" with `--{steps.replace('=', ' ')}`" * (steps != "joint-steps=600")
        yield name, f"{adapted:.1f}", "" if pd.isna(each.mismatched) else f"{each.mismatched:.1f}"
