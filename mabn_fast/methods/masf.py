"""MASF (Dou et al., 2019): after a step on some source domains, the classes should be confused alike in
another (the global loss), and cluster whatever their domain (the local loss).

As in the authors' code: A first-order step, clipped to 2, at the outer rate. Temperature 2. Semi-hard
triplets with margin 10 and weight 0.005. The metric network's Adam runs at 1e-5.

Our own: One optimiser step on the sum of the losses, where the code takes one for each and clips the second.
Under SGD, the metric network has the common rate. `--penalty` scales both further losses.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from mabn_fast.data import Batch
from mabn_fast.engine import Update
from mabn_fast.methods.base import Method, Problem
from mabn_fast.methods.experts import regrouped
from mabn_fast.methods.options import PenaltyOptions
from mabn_fast.models.network import Network
from mabn_fast.nn.inner_step import refusing_checkpoints

TEMPERATURE, MARGIN, LOCAL_WEIGHT, CLIP = 2.0, 10.0, 0.005, 2.0
# The authors' rate for the metric network. Adam ignores a loss's small weight, and at a rate that suits
# training from scratch, it inflates the embeddings until one triplet's gradient swamps the task's.
METRIC_ADAM_LR = 1e-5


class Masf(Method):
    options: PenaltyOptions
    needs = "classes", "two domains"

    def __init__(self, network: Network, task: Problem, options: PenaltyOptions) -> None:
        super().__init__(network, task, options)
        self.metric = nn.Sequential(
            nn.Linear(network.width, 1024), nn.LeakyReLU(0.2), nn.Linear(1024, 256), nn.LeakyReLU(0.2)
        )

    def joint_updates(self) -> list[Update]:
        update = self.joint_update(self.joint_loss, self.network.parameters(), self.batch_domains)
        rate = METRIC_ADAM_LR if update.optimizer == "adam" else self.options.joint_lr or 0
        update.parameters.append(([*self.metric.parameters()], rate))
        return [update]

    @refusing_checkpoints()
    def joint_loss(self, batch: Batch) -> Tensor:
        first = (batch.uniform(1)[0] * batch.groups).long()
        order = (first + torch.arange(batch.groups, device=first.device)) % batch.groups
        images, labels = regrouped(batch.augmented(), order), regrouped(batch.labels, order)
        train = slice(-batch.size)  # the last group is the meta-test domain
        task = self.task.losses(self.network(images[train]), labels[train]).mean()

        backbone, classifier = self._stepped(task)
        features = functional_call(self.network.backbone, backbone, images)
        logits = functional_call(self.network.classifier, classifier, features)
        alignment = _class_alignment(logits.view(batch.groups, batch.size, -1), labels.view(batch.groups, -1))
        return task + self.penalty(1.0) * (
            alignment + LOCAL_WEIGHT * _triplets(self.metric(features), labels)
        )

    def _stepped(self, loss: Tensor) -> list[dict[str, Tensor]]:
        """First order, and with each tensor's gradient clipped, as in the authors' code."""
        parts = [dict(part.named_parameters()) for part in (self.network.backbone, self.network.classifier)]
        slopes = iter(
            torch.autograd.grad(loss, [w for part in parts for w in part.values()], retain_graph=True)
        )

        def stepped(weight: Tensor, slope: Tensor) -> Tensor:
            return weight - (self.options.joint_lr or 0) * slope / (slope.norm() / CLIP).clamp(min=1)

        return [{name: stepped(weight, next(slopes)) for name, weight in part.items()} for part in parts]


def _class_alignment(logits: Tensor, labels: Tensor) -> Tensor:
    """The symmetric KL divergence between the last group's soft prediction for a class and each other's."""
    members = F.one_hot(labels, logits.shape[2]).to(logits.dtype)
    counts = members.sum(1)
    soft = (members.mT @ logits / counts.clamp(min=1)[..., None] / TEMPERATURE).log_softmax(2)
    divergences = ((soft[:-1].exp() - soft[-1].exp()) * (soft[:-1] - soft[-1])).sum(2) / 2
    return (divergences * (counts[:-1] * counts[-1] > 0)).mean()  # a class counts where both groups have it


def _triplets(embeddings: Tensor, labels: Tensor) -> Tensor:
    """Each pair of one class takes the nearest negative beyond the positive, or else the furthest."""
    distances = (embeddings[:, None] - embeddings).square().sum(2)
    negative = labels[:, None] != labels
    further = negative[:, None] & (distances[:, None] > distances[..., None])  # anchor, positive, negative
    semi_hard = torch.where(further, distances[:, None], torch.inf).amin(2)
    furthest = torch.where(negative, distances, 0).amax(1, keepdim=True)
    losses = (MARGIN + distances - torch.where(further.any(2), semi_hard, furthest)).relu()
    itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    pairs = ~(negative | itself) & negative.any(1, keepdim=True)
    return (losses * pairs).sum() / pairs.sum().clamp(min=1)
