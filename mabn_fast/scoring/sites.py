"""An adapter's answers before and after adapting, summed up site by site: the content of scores.json."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from mabn_fast.engine.storage import strict_json
from mabn_fast.errors import UserError
from mabn_fast.text import legible

if TYPE_CHECKING:  # scikit-learn is slow to import
    from mabn_fast.scoring.measures import Measure

FORMAT = 1
ROWS = {"no_adapt": "before", "matched": "after"}
USES = {"train": "trained_on", "val": "validated_on"}  # validation images chose the checkpoint
ALL = "all sites"


class Scored(NamedTuple):
    """One image."""

    changed: bool
    use: str | None = None  # one of USES, if the model has seen it
    pairs: tuple[Any, Any] | None = None  # the measure's, before and after. None without a target


def summary(
    sites: Mapping[str, tuple[dict[str, Any], list[Scored]]], measure: "Measure | None", knows_uses: bool
) -> dict[str, Any]:
    """Each site comes with its advice. No figure mixes new images with seen ones."""
    whole = [each for _, images in sites.values() for each in images]
    if measure is None or not _labelled(whole):
        raise UserError(f"No {'labelled ' * bool(whole)}image could be read, so there is nothing to score.")

    def figures(images: list[Scored], counted: list[Scored]) -> dict[str, Any]:
        labelled = _labelled(images)
        uses = {
            use: sum(each.use == use for each in labelled) if knows_uses else None for use in USES.values()
        }
        counts = {"unlabeled": len(images) - len(labelled), "changed": sum(each.changed for each in images)}
        pairs = zip(*(each.pairs for each in counted), strict=True)
        rows = measure.compared(*pairs) if counted else dict.fromkeys([*ROWS, "change"])
        return {"images": len(counted), **uses, **counts, **rows}

    by_site = {
        legible(name): advice
        | {"in_total": bool(_new(images)) or not _labelled(images)}
        | figures(images, _new(images) or _labelled(images))
        for name, (advice, images) in sites.items()
        if images
    }
    scores = {"format": FORMAT, "task": measure.task, **figures(whole, _new(whole)), "sites": by_site}
    return json.loads(strict_json(scores))


def seen_count(scores: dict[str, Any]) -> int:
    return sum(scores[use] or 0 for use in USES.values())


def _labelled(images: list[Scored]) -> list[Scored]:
    return [each for each in images if each.pairs]


def _new(images: list[Scored]) -> list[Scored]:
    return [each for each in _labelled(images) if each.use is None]
