"""How much of a support set's statistics is due to the classes that it shows, and not to its domain."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mabn_fast.data import Batch
from mabn_fast.functional.statistics import domain_statistics
from mabn_fast.nn.norms import Columns, Norms, joined

FULL_SKEW = 0.25  # that of about four images drawn at random
EPS = 1e-5


class ClassMix(nn.Module):
    """The sources' statistics class by class. `shares` are [D, classes], and each row adds up to 1."""

    prior: Tensor  # the classes' shares in the sources
    moments: Tensor  # [classes, 2, channels]: the means of x and x^2, with x measured from the stored mean

    def __init__(self, classes: int, channels: int) -> None:
        super().__init__()
        self.register_buffer("prior", torch.full((classes,), 1 / classes))
        self.register_buffer("moments", torch.zeros(classes, 2, channels))

    @torch.no_grad()
    def measure(self, network: nn.Module, batches: Iterable[Batch]) -> None:
        sums, counts = self.moments.zero_(), self.prior.zero_()
        for batch in batches:
            members = F.one_hot(batch.labels, len(counts)).to(sums.dtype)
            sums.flatten(1).addmm_(members.T, _image_moments(network, batch.plain()).flatten(1))
            counts += members.sum(0)
        # One more, average, image in each class stands in where a class is rare.
        self.moments.add_(sums.sum(0) / counts.sum()).div_(counts[:, None, None] + 1)
        self.prior.div_(counts.sum())

    def believed(self, outputs: Tensor) -> Tensor:
        """Each image's classes, as far as the model is sure: a gross shift makes it skewed, but unsure."""
        predicted = outputs.softmax(1, dtype=self.prior.dtype)
        return self.prior.lerp(predicted, predicted.amax(1, keepdim=True).square())

    def skew(self, shares: Tensor) -> Tensor:
        """[D]: 0 for the sources' own mix, about 1 for one class, and about 1 / n for n random images."""
        return (shares - self.prior).square().sum(1) / (1 - self.prior.square().sum()).clamp(min=1e-6)

    def correction(self, shares: Tensor) -> tuple[Tensor, Tensor]:
        """An offset and a factor, each [D, 2, channels], that clear a mean and a variance of these shares.

        A mild skew is mostly ignored. Predictions are skewed by the very shift that is to be corrected.
        """
        belief = (self.skew(shares) / FULL_SKEW).clamp(max=1).square()[:, None]
        mixes = torch.cat([self.prior[None], self.prior + belief * (shares - self.prior)])
        with torch.autocast(shares.device.type, enabled=False):
            mean, square = torch.tensordot(mixes, self.moments, 1).unbind(1)
        var = (square - mean.square()).clamp(min=0) + EPS
        offset, factor = mean[0] - mean[1:], var[0] / var[1:]
        return F.pad(offset[:, None], (0, 0, 0, 1)), F.pad(factor[:, None], (0, 0, 1, 0), value=1)


def _image_moments(network: nn.Module, images: Tensor) -> Tensor:
    norms, each, seen = Norms.fused(network), torch.arange(len(images), device=images.device), {}

    def measured(i: int, x: Tensor) -> Columns:
        seen[i] = domain_statistics(x, each, len(each))
        return Columns(*norms[i].affine)

    with norms.lend(measured):
        network(images)
    mean, var = joined(seen).unbind(1)
    mean = mean - norms.stored()[0]
    return torch.stack([mean, var + mean.square()], dim=1)
