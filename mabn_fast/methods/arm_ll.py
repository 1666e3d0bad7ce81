"""ARM-LL (Zhang et al., 2021): one SGD step on all weights, on a learned loss that needs no labels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from mabn_fast.functional import domain_batch_norm
from mabn_fast.methods.base import Method, Site, Task, Update, one_domain
from mabn_fast.methods.options import Options
from mabn_fast.methods.statistics import folded_affine
from mabn_fast.models.auxiliary import Batch
from mabn_fast.models.network import Network
from mabn_fast.nn.affine import overridden
from mabn_fast.nn.batch_norm import FusedBatchNorm

WIDTH, INNER_LR = 32, 0.1


class ArmLl(Method):
    adapts_on = "batch"

    def __init__(self, network: Network, task: Task, options: Options) -> None:
        super().__init__(network, task, options)
        self.serves_tables = False
        sizes = network.classifier.out_features, WIDTH, WIDTH
        hidden = [layer for size in sizes for layer in (nn.Linear(size, WIDTH), nn.ReLU())]
        self.critic = nn.Sequential(*hidden, nn.Linear(WIDTH, 1))

    def joint_updates(self) -> list[Update]:
        return [self.joint_update(self.joint_loss, domains=self.batch_domains)]

    def joint_loss(self, batch: Batch) -> Tensor:
        weights: Site = dict(self.network.named_parameters())
        chunks = batch.augmented().split(batch.size)
        outputs = [self.predict(images, self._step(weights, images, create_graph=True)) for images in chunks]
        return self.task.losses(torch.cat(outputs), batch.labels).mean()

    def adapt(self, support: Batch) -> Site:
        weights = {name: p.detach().requires_grad_() for name, p in self.network.named_parameters()}
        sites = [self._site(weights, images) for images in support.plain().split(support.size)]
        return {name: torch.stack([site[name].detach() for site in sites]) for name in weights}

    def _site(self, weights: Site, images: Tensor) -> Site:
        """Stored statistics don't fit stepped weights, so the chunk's are used and then folded in."""
        norms: list[Any] = [
            pair for pair in self.network.named_modules() if isinstance(pair[1], FusedBatchNorm)
        ]
        folded = {}

        def normalise(i: int, x: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
            name, norm = norms[i]
            y, mean, var = domain_batch_norm(
                x, norm.weight, norm.bias, one_domain(x), 1, residual, activation, norm.eps
            )
            folded[f"{name}.weight"], folded[f"{name}.bias"] = folded_affine(
                (norm.weight, norm.bias), (mean[0], var[0]), (norm.running_mean, norm.running_var), norm.eps
            )
            return y

        with overridden([norm for _, norm in norms], normalise):
            stepped = self._step(weights, images, create_graph=False)
            self.predict(images, stepped)
        return stepped | folded

    @torch.enable_grad()
    def _step(self, weights: Site, images: Tensor, create_graph: bool) -> Site:
        with sdpa_kernel(SDPBackend.MATH):  # the fused attention kernels have no second derivative
            loss = self.critic(self.predict(images, weights)).norm()
        gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=create_graph)
        return {name: w - INNER_LR * g for (name, w), g in zip(weights.items(), gradients, strict=True)}
