"""Finding out that adapting hurts a run on its validation sites."""

from mabn_fast.scoring.evaluator import Evaluator
from mabn_fast.scoring.rows import tally
from mabn_fast.scoring.sessions import Condition
from mabn_fast.scoring.verdict import chance
from mabn_fast.text import counted, some

_BEYOND_CHANCE = 0.05


def adapting_hurt(evaluator: Evaluator) -> str | None:
    """What to tell the user, if the final model does worse there as `predict --each-site` would adapt it."""
    dataset, rows = evaluator.dataset, evaluator.dataset.splits["val"]
    if not (len(rows) and evaluator.matched().observes) or evaluator.method.adapts_on == "batch":
        return None
    before, after = (
        tally(dataset, rows, evaluator.run("val", condition).outputs)
        for condition in (Condition(), evaluator.deployed())
    )
    sign, figure = (1, "accuracy") if dataset.classes else (-1, "squared error")
    if (gains := sign * (after.each - before.each)).sum() >= 0:
        return None
    old, new = (each.by_group(dataset.domain_of[rows]) for each in (before, after))
    worst = sorted((sign * (new[site] - old[site]), dataset.domains[site]) for site in old)
    names = [name for gain, name in worst if gain < 0]
    is_clear = chance(int((gains < 0).sum()), int(gains.count_nonzero())) <= _BEYOND_CHANCE
    return (
        f"Adapting hurt on the validation sites: {figure} went from {before.each.mean():.4f} to "
        f"{after.each.mean():.4f}{', which chance could explain' * (not is_clear)}. It was worse at "
        f"{len(names)} of {counted(len(old), 'site')}: {some(names)}. "
        "Before you adapt to a new site, see whether that helps, with mabn-fast check or score."
    )
