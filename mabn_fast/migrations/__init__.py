"""From what any release stored to what this one reads. Files are migrated as they are read, and never
rewritten: a site is bound to its model file's SHA-256.
"""

from typing import Any

Stored = dict[str, Any]

SETTINGS_FORMAT = 2  # the first that holds only the chosen method's options

# A run from before one of these settings behaved as with this value, whatever its default becomes.
ADDED_SETTINGS: Stored = {
    **dict.fromkeys(["path_column", "label_column", "domain_column", "image_root", "select_by", "stack"]),
    **dict.fromkeys(["all_domains", "keep_shape", "balanced", "light_form", "reduced_jpeg"], False),
    **dict.fromkeys(["val_domains", "value_range", "mean", "std", "weights_classes"], ()),
    **dict.fromkeys(["streams", "corruptions", "seeds", "grid"], ()),
    **{"channels": 3, "severity": 5, "corrupted_images": 5000, "reframe": 0.0, "gradient_steps": 0},
    **{"preference": (1e-12, 1e-2, 0.99), "experts": 4, "whole_images": 0.9, "clusters": 3},
    **{"online_lr": None, "fisher_weight": 2000.0, "augment_below": None},
    **{"inner_limit": 0.0, "aggregator_share": 1 / 30, "node_dropout": 0.5},
    **{"predictor": True, "learned_head": False},
}


def settings(stored: Stored, format: int) -> Stored:
    values = ADDED_SETTINGS | {"legacy_decoding": bool(stored.get("data"))} | stored
    if format < 2:
        form = values.pop("adaptation", "light")
        values["light_form"] = values["method"] == "mabn-plus" and form == "light"
    return values


def grid_request(stored: Stored) -> Stored:
    """Flags as they were typed. Those of the light form stay, so that no other form takes its place."""
    return {name: value for name, value in stored.items() if (name, value) != ("adaptation", "learned")}


def preprocessing(stored: Stored) -> Stored:
    """A run that doesn't say how its images were decoded is from before there was a choice."""
    unscaled = not stored["photometric"] and set(stored["std"]) == {1}
    return {"legacy_decoding": True, "comes_normalised": unscaled} | stored


def site(stored: Stored) -> Stored:
    return {"advice": "use", "reason": "This site's file holds no advice.", "method": None} | stored


def fit(stored: Stored) -> Stored:
    return {"imitates": False, "kept": True, "referenced": False} | stored
