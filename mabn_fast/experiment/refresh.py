"""Measures batch norm's statistics afresh, for the weights as they are now.

Running averages lag behind weights that are still moving. Where images are mostly background, that alone
can bring accuracy down to chance, and any adaptation would then be credited with repairing it.
"""

import torch
from torch import Tensor

from mabn_fast.data import Batch, Draw, training_batches
from mabn_fast.experiment.evaluation import Evaluator
from mabn_fast.nn.batch_norm import FusedBatchNorm


class _Unaugmented(Batch):
    """The statistics are for prediction, which sees plain images."""

    def augmented(self) -> Tensor:
        return self.plain()


@torch.no_grad()
def refresh_statistics(evaluator: Evaluator, draw: Draw) -> None:
    """Every process sees the same source batches, so all end with the same statistics."""
    method, dataset, settings = evaluator.method, evaluator.dataset, evaluator.settings
    momenta = {layer: layer.momentum for layer in method.modules() if isinstance(layer, FusedBatchNorm)}
    if not momenta or not settings.refresh_batches:
        return
    method.eval()  # no dropout
    batches = training_batches(
        dataset,
        [draw],
        seed=settings.seed,
        stage="refresh",
        start=0,
        stop=settings.refresh_batches,
        workers=evaluator.workers,
        pin=False,
    )
    method.training = True
    for seen, (tensors,) in enumerate(batches):
        for layer in momenta:
            layer.train().momentum = 1 / (seen + 1)  # a plain average
        on_device = {name: tensor.to(evaluator.world.device) for name, tensor in tensors.items()}
        batch: Batch = _Unaugmented(on_device, dataset.preprocessing)
        method.observe(batch)
    for layer, momentum in momenta.items():
        layer.momentum = momentum
