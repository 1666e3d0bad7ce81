"""Our method, not the paper's. It keeps MABN's contract, but adapts by a meta-learned blend of statistics.

Layer by layer, each channel's mean and variance move toward those of n support images by a weight

    w = sigmoid(strength) * e^2 / (e^2 + exp(2 * threshold)),    e = n * distance

where `distance` is how far the layer's support statistics are from its stored ones. Sampling noise alone
gives a distance of about 1 / n times a constant, so the evidence e grows only with a real shift.
`strength` and `threshold` are meta-learned, on episodes of every size, restyled so that they hold shifts
which the backbone has not memorised. The result is folded into gamma and beta.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mabn_fast.functional import frozen_batch_norm
from mabn_fast.functional.statistics import domain_statistics
from mabn_fast.methods.base import Method, Site, Task, Update, group_means
from mabn_fast.methods.options import Options
from mabn_fast.methods.statistics import fold, stacked
from mabn_fast.models.auxiliary import Batch
from mabn_fast.models.network import Network
from mabn_fast.nn.affine import affine_call, affine_layers, affine_table, overridden

INITIAL_THRESHOLD = 0.1  # about the distance of one image from its own domain
FEW_IMAGES = 8
SKEW_LIMIT = 0.5  # between predictions that are evenly spread (0) and unanimous (1)


class MabnPlus(Method):
    adapts_on = "support"
    needs_batch_norm = True
    selects_meta_step = False  # validation images from source domains would reward not adapting
    meta_schedule = "cosine"

    def __init__(self, network: Network, task: Task, options: Options) -> None:
        super().__init__(network, task, options)
        layers = affine_layers(network)
        # Mean and variance each have their own. One channel's gradient is mostly noise, so the terms
        # of whole layers do the fast learning.
        self.threshold, self.strength = (nn.Parameter(torch.empty(len(layers), 2, 1)) for _ in range(2))
        self.channel_strength = nn.ParameterList(torch.empty(2, layer.num_features) for layer in layers)
        self.start_meta_stage()

    @torch.no_grad()
    def start_meta_stage(self) -> None:
        self.threshold.fill_(math.log(INITIAL_THRESHOLD))
        self.strength.fill_(self.options.blend).logit_(eps=1e-6)
        for strength in self.channel_strength:
            strength.zero_()

    def meta_loss(self, episodes: Batch) -> Tensor:
        support, query = episodes.restyled(self.options.restyle).split(self.options.support)
        # Each episode uses a log-uniform number of its support images; a spare domain takes the others.
        counts = ((support.size + 1) ** support.uniform(1)[:: support.size, 0]).floor()
        position = torch.arange(support.size, device=counts.device)
        domain = torch.where((position < counts[:, None]).flatten(), support.group, support.groups)
        _, tables = self._blend(support.plain(), domain, nn.functional.pad(counts, (0, 1), value=1))
        outputs = affine_call(self.network, tables, query.group, query.plain())
        return group_means(self.task.losses(outputs, query.labels), query).sum()

    def adapt(self, support: Batch) -> Site:
        images = support.plain()
        counts = images.new_full((support.groups,), support.size)
        if self.options.back_off:  # images of one class say little more about a domain than one of them
            counts = torch.where(self._looks_like_one_class(support), 1, counts)
        return {"table": self._blend(images, support.group, counts)[1]}

    def caution(self, support: Batch) -> str | None:
        if support.size < FEW_IMAGES:
            return f"Adapting from under {FEW_IMAGES} images can do harm where the shift is mild."
        if not self._looks_like_one_class(support).item():
            return None
        effect = "The adaptation is held back." if self.options.back_off else "Adapting to them may do harm."
        return f"These images seem to show mostly one class. {effect} A varied set of images works better."

    def _blend(self, images: Tensor, domain: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and each domain's table. A layer sees images that those before it have corrected."""
        layers: list[Any] = affine_layers(self.network)
        blended, learning = {}, torch.is_grad_enabled()

        def normalise(i: int, x: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
            layer = layers[i]
            stored = torch.stack([layer.running_mean, layer.running_var])
            seen = torch.stack(domain_statistics(x, domain, len(counts)), dim=1)
            evidence = (counts * _distance(seen, stored, layer.eps)).log()[:, None, None]
            # Only this blend is differentiated, so the support pass keeps no activations.
            with torch.set_grad_enabled(learning):
                trust = (2 * (evidence - self.threshold[i])).sigmoid()
                weights = (self.strength[i] + self.channel_strength[i]).sigmoid() * trust
                blended[i] = stored.lerp(seen, weights).unbind(1)
            mean, var = (values.detach() for values in blended[i])
            return frozen_batch_norm(
                x, mean, var, layer.weight, layer.bias, domain, residual, activation, layer.eps
            )

        with torch.no_grad(), overridden(layers, [partial(normalise, i) for i in range(len(layers))]):
            outputs = self.network(images)
        statistics = stacked([blended[i] for i in range(len(layers))])
        return outputs, fold(self.network, affine_table(self.network), statistics)

    def _looks_like_one_class(self, support: Batch) -> Tensor:
        """For each group. Trusting it as one image undoes a gross shift, yet leaves the classes apart."""
        images, classes, n = support.plain(), self.task.classes, support.size
        if classes < 2 or n < 2:
            return images.new_zeros(support.groups, dtype=torch.bool)
        outputs, _ = self._blend(images, support.group, images.new_ones(support.groups))
        votes = outputs.argmax(1).view(support.groups, n)
        agreement = ((votes[:, :, None] == votes[:, None, :]).sum((1, 2)) - n) / (n * (n - 1))  # of pairs
        return (agreement - 1 / classes) / (1 - 1 / classes) > SKEW_LIMIT

    def joint_updates(self) -> list[Update]:
        return [self.joint_update(self.joint_loss, self.network.parameters())]

    def meta_updates(self) -> list[Update]:
        learned = self.threshold, self.strength, *self.channel_strength
        return [self.meta_update(self.meta_loss, learned, self.options.blend_lr)]


def _distance(seen: Tensor, stored: Tensor, eps: float) -> Tensor:
    """[D], from statistics [D, 2, C] and [2, C]. A channel counts at most 1, so dead ones can't rule."""
    (mean, var), (stored_mean, stored_var) = seen.unbind(1), stored
    gap = (mean - stored_mean).square() + (var.sqrt() - stored_var.sqrt()).square()
    return (gap / (gap + stored_var + eps)).mean(1)
