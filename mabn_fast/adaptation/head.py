"""What is left of a shift in the class scores, told apart from a lopsided mix of classes.

    scores = offset + sharpness * centres[class] + noise

Matching averages takes a common class for a shift, and moves the boundaries into it. Clusters don't move with
the mix, so this mixture is fitted to the site's scores, by EM. The head's bias then takes the offset away.
"""

import torch.nn.functional as F
from torch import Tensor

ROUNDS = 20  # of EM, by when it has settled
SHARPNESS = 0.05, 2  # at 0 the clusters could never part, and no shift makes classes twice as distinct


def class_centres(scores: Tensor) -> Tensor | None:
    """[predicted classes, classes]: the average scores of each. None if there is only one."""
    classes, members = scores.argmax(1).unique(return_inverse=True)
    member_of = F.one_hot(members).to(scores)
    return (member_of / member_of.sum(0)).T @ _level(scores) if len(classes) > 1 else None


def offset_of(scores: Tensor, centres: Tensor) -> Tensor:
    levelled, centres = _level(scores.cpu().double()), centres.cpu().double()
    (count, width), classes = scores.shape, centres.argmax(1)
    belongs, average = levelled[:, classes].softmax(1), levelled.mean(0)
    # All of it happens among the centres, so their products with each other and with the scores are enough.
    centred = levelled - average
    products, among, lengths = centred @ centres.T, centres @ centres.T, centred.square().sum(1, keepdim=True)
    for _ in range(ROUNDS):
        mix = belongs.mean(0)
        toward = products - (products @ mix)[:, None]  # each centre, from their average under this mix
        apart = among.diagonal() - 2 * (with_average := among @ mix) + mix @ with_average
        sharpness = ((belongs * toward).sum() / count / (mix @ apart)).nan_to_num().clamp(*SHARPNESS)
        distances = (lengths - 2 * sharpness * toward + sharpness**2 * apart).clamp(min=0)
        noise = (belongs * distances).sum() / count + 1e-12
        belongs = ((count * mix + 1).log() - distances * (width - 1) / (2 * noise)).softmax(1)
    offset = average - sharpness * mix @ centres
    beyond_chance = (1 - noise / count / offset.square().sum()).clamp(min=0)  # James and Stein
    return (beyond_chance * offset).to(scores)


def _level(scores: Tensor) -> Tensor:
    """Adding to all of an image's scores changes nothing."""
    return scores - scores.mean(1, keepdim=True)
