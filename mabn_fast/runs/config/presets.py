"""Each benchmark's settings. docs/papers.md says which are the papers' and which are our choices."""

from typing import Any

from mabn_fast.errors import UserError
from mabn_fast.runs.config.groups import Training

DEMO: dict[str, Any] = {
    "backbone": "small",
    "image_size": 32,
    "joint_steps": 1500,
    "head_hidden": 512,
    "head_output": 64,
}

# The rates and epochs of the MABN paper are the settings' own defaults.
_MABN = {
    "method": "mabn",
    "weights": "IMAGENET1K_V1",
    "joint_lr": 1e-4,
    "schedule": "plateau",
    "refresh_batches": 0,
    "precision": "tf32",
}
_INVARNORM = {
    "method": "invarnorm",
    "backbone": "resnet18",
    "weights": "IMAGENET1K_V1",
    "image_size": 224,
    "optimizer": "sgd",
    "joint_lr": 0.005,
    "weight_decay": 1e-4,
    "schedule": "constant",
    "batch_size": 96,
    "batch_domains": 3,
    "joint_steps": 4000,
    "flip": True,
    "refresh_batches": 0,
    "precision": "tf32",
}

PRESETS: dict[str, dict[str, Any]] = {
    "iwildcam": _MABN
    | {"backbone": "resnet50", "image_size": 448, "batch_size": 16, "support": 12, "query": 16},
    "camelyon17": _MABN | {"backbone": "densenet121", "image_size": 96, "query": 32},
    "rxrx1": _MABN | {"backbone": "resnet50", "image_size": 256, "batch_size": 72, "query": 48},
    "fmow": _MABN | {"backbone": "densenet121", "image_size": 224, "batch_size": 64, "query": 48},
    "poverty": _MABN | {"backbone": "resnet18", "image_size": 224, "batch_size": 64, "query": 32},
    "domainnet": _MABN | {"backbone": "resnet50", "image_size": 224, "query": 32, "flip": True},
    "pacs": _INVARNORM,
    "office-home": _INVARNORM | {"joint_steps": 6000},
    "vlcs": _INVARNORM | {"val_fraction": 0.3},
}


def _meta_dmoe(experts: int, support: int, inner: float, student: float, aggregator: float) -> dict[str, Any]:
    rates = {"inner_lr": inner, "meta_lr": student, "aggregator_share": aggregator / student}
    return {"experts": experts, "support": support, "micro_batch": 1} | rates


_FOR_ONE_METHOD: dict[tuple[str | None, str | None], dict[str, Any]] = {
    # With no benchmark. The papers' values were tuned for pretrained ResNets, and can wreck another network.
    (None, "meta-dmoe"): {"inner_limit": 0.01, "meta_lr": 3e-6},
    (None, "mmld"): {"penalty": 0.1},
    (None, "irm"): {"penalty": 0.1},
    (None, "d-sam"): {"node_dropout": 0.0},
    ("iwildcam", "meta-dmoe"): _meta_dmoe(10, 24, 3e-4, 3e-5, 1e-6),
    ("camelyon17", "meta-dmoe"): _meta_dmoe(5, 64, 1e-3, 1e-4, 1e-6),
    ("rxrx1", "meta-dmoe"): _meta_dmoe(3, 75, 1e-4, 1e-6, 3e-6),
    ("fmow", "meta-dmoe"): _meta_dmoe(4, 64, 1e-4, 1e-5, 1e-6),
    ("iwildcam", "coral"): {"penalty": 10.0},
    ("domainnet", "coral"): {"penalty": 1.0},
    # Four domains in one pass would take over 60 GiB.
    ("iwildcam", "mabn"): {"micro_batch": 2},
    ("fmow", "mabn"): {"micro_batch": 2},
}


def preset(dataset: str | None, has_data: bool, method: str | None) -> dict[str, Any]:
    if dataset is not None and dataset not in PRESETS:
        raise UserError(f"Unknown dataset '{dataset}'. Choose from {', '.join(PRESETS)}.")
    values = PRESETS[dataset] if dataset else {} if has_data else DEMO
    method = method or values.get("method", Training.method)
    # On one's own data the model may be of any size, and its support pass is kept.
    if has_data and not dataset and method == "mabn-plus":
        values = values | {"micro_batch": 1}
    return values | _FOR_ONE_METHOD.get((dataset, method), {})
