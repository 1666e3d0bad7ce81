"""Features before and after adaptation, for the MABN paper's Figure 3."""

from pathlib import Path

import torch
from torch import Tensor

from mabn_fast.engine import save_tensors
from mabn_fast.experiment.evaluation import Evaluator

DOMAINS, IMAGES = 6, 200  # about as many as a scatter plot can show


@torch.no_grad()
def save_features(evaluator: Evaluator, split: str, path: Path) -> None:
    method, dataset, settings = evaluator.method, evaluator.dataset, evaluator.settings
    largest = sorted(dataset.by_domain(split).items(), key=lambda item: -len(item[1]))[:DOMAINS]
    count = DOMAINS * IMAGES // len(largest)
    chosen = [evaluator.shuffled(rows, domain)[:count] for domain, rows in largest]
    kept: dict[str, list[Tensor]] = {"before": [], "after": []}
    latest: list[Tensor] = []

    with method.network.classifier.register_forward_pre_hook(lambda _, inputs: latest.append(inputs[0])):
        for pixels in evaluator.images(chosen):
            support = pixels[None, : settings.support]
            site = evaluator.adapted(method.adapt, support)[0] if method.adapts_on else None
            for chunk in pixels.split(settings.batch_size):
                for name, own in ("before", None), ("after", site):
                    method.predict(evaluator.prepared(chunk), own)
                    kept[name].append(latest[-1].cpu())
                    latest.clear()

    rows = torch.cat(chosen)
    tensors = {name: torch.cat(parts) for name, parts in kept.items()}
    tensors |= {"labels": dataset.labels[rows], "domains": dataset.domain_of[rows]}
    save_tensors(path, tensors, "features", {"classes": dataset.classes, "domains": dataset.domains})
