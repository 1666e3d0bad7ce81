"""Variants of mabn-plus that docs/results.md compares it with. Takes the train command's flags."""

import sys
from dataclasses import dataclass, replace

import torch
from torch import nn

from mabn_fast import affine_call, affine_table, convert
from mabn_fast.methods import METHODS
from mabn_fast.methods.base import group_means
from mabn_fast.methods.mabn import MabnOptions, head_stage
from mabn_fast.methods.mabn_plus import MabnPlus, MabnPlusOptions
from mabn_fast.models.byol import Byol
from mabn_fast.train import main


class WholeLayers(MabnPlus):
    """No strength of its own for each channel."""

    def meta_updates(self):
        return [self.meta_update(self.meta_loss, [self.threshold, self.strength], self.options.blend_lr)]


@dataclass(frozen=True, kw_only=True)
class BothOptions(MabnPlusOptions, MabnOptions):
    pass


class ThenByol(MabnPlus):
    """The blend, then MABN's step, with a meta-learned rate for each gamma and beta, on full episodes."""

    options: BothOptions

    def __init__(self, network, task, options):
        super().__init__(network, task, options)
        self.byol = convert(
            Byol(network.backbone, network.width, options.head_hidden, options.head_output, 0, False)
        )
        self.log_rates = nn.Parameter(torch.zeros_like(affine_table(network)))

    def stages(self):
        joint, meta = super().stages()
        return [joint, head_stage(self, self.byol, self.options.head_steps), meta]

    def adapt(self, support):
        tables, learning = super().adapt(support)["table"], torch.is_grad_enabled()
        with torch.enable_grad():
            tables = tables if learning else tables.requires_grad_()
            domain = support.group.repeat(self.byol.copies)
            _, losses = self.byol(
                lambda views: affine_call(self.network.backbone, tables, domain, views), support
            )
            (gradient,) = torch.autograd.grad(
                group_means(losses, support).sum(), tables, create_graph=learning
            )
        return {"table": tables - self.options.inner_lr * self.log_rates.exp() * gradient}

    def meta_loss(self, episodes):
        support, query = episodes.restyled(self.options.restyle).split(self.options.support)
        outputs = affine_call(self.network, self.adapt(support)["table"], query.group, query.plain())
        return group_means(self.task.losses(outputs, query.labels), query).sum()

    def meta_updates(self):
        (update,) = super().meta_updates()
        return [replace(update, parameters=[*update.parameters, self.log_rates])]


METHODS["whole-layers"], METHODS["then-byol"] = WholeLayers, ThenByol

if __name__ == "__main__":
    sys.exit(main())
