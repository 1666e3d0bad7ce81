"""ARM-LL (Zhang et al., 2021): one SGD step on all weights, on a learned loss that needs no labels.

A test chunk is normalised by its own statistics, as in training. With stored ones, the step brings accuracy
down to chance.
"""

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from mabn_fast.data import Batch
from mabn_fast.engine import Tensors, Update
from mabn_fast.methods.base import Method, Problem
from mabn_fast.methods.options import DomainOptions
from mabn_fast.models.network import Network
from mabn_fast.nn.inner_step import inner_gradients, refusing_checkpoints
from mabn_fast.nn.norms import Columns, folded_affine

WIDTH, INNER_LR = 32, 0.1


class ArmLl(Method):
    options: DomainOptions
    adapts_on = "batch"

    def __init__(self, network: Network, task: Problem, options: DomainOptions) -> None:
        super().__init__(network, task, options)
        sizes = network.classifier.out_features, WIDTH, WIDTH
        hidden = [layer for size in sizes for layer in (nn.Linear(size, WIDTH), nn.ReLU())]
        self.critic = nn.Sequential(*hidden, nn.Linear(WIDTH, 1))

    def joint_updates(self) -> list[Update]:
        return [self.joint_update(self.joint_loss, domains=self.batch_domains)]

    @refusing_checkpoints()
    def joint_loss(self, batch: Batch) -> Tensor:
        weights: Tensors = dict(self.network.named_parameters())
        chunks = batch.augmented().split(batch.size)
        outputs = [self.predict(images, self._step(weights, images, create_graph=True)) for images in chunks]
        return self.task.losses(torch.cat(outputs), batch.labels).mean()

    def adapt(self, support: Batch) -> Tensors:
        weights = {name: p.detach().requires_grad_() for name, p in self.network.named_parameters()}
        sites = [self._site(weights, images) for images in support.plain().split(support.size)]
        return {name: torch.stack([site[name].detach() for site in sites]) for name in weights}

    def _site(self, weights: Tensors, images: Tensor) -> Tensors:
        """Stored statistics don't fit stepped weights, so the chunk's are used and then folded in."""
        norms, names = self.norms, {module: name for name, module in self.network.named_modules()}
        with norms.lend(lambda i, _: Columns(*norms[i].affine, None, "batch")) as seen:
            site = self._step(weights, images, create_graph=False)
            self.predict(images, site)
        for i, norm in enumerate(norms):
            keys, batch = [f"{names[norm.module]}.{kind}" for kind in ("weight", "bias")], torch.cat(seen[i])
            stored = norm.module.running_mean, norm.module.running_var
            site |= zip(
                keys,
                folded_affine([site[key] for key in keys], batch.unbind(), stored, norm.eps),
                strict=True,
            )
        return site

    @torch.enable_grad()
    def _step(self, weights: Tensors, images: Tensor, create_graph: bool) -> Tensors:
        with sdpa_kernel(SDPBackend.MATH):  # the fused attention kernels have no second derivative
            loss = self.critic(self.predict(images, weights)).norm()
        gradients = inner_gradients(loss, list(weights.values()), create_graph)
        return {name: w - INNER_LR * g for (name, w), g in zip(weights.items(), gradients, strict=True)}
