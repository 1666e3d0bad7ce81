"""Trying a model on some images: that one which we hand over computes what the adapter does, and that
an image's outputs are its own."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from mabn_fast.adaptation import evidence
from mabn_fast.adaptation.layers import Layers
from mabn_fast.adaptation.logits import tensors_in
from mabn_fast.adaptation.site import NO_CHANGE, Change
from mabn_fast.adaptation.subject import Subject
from mabn_fast.engine.precision import arithmetic
from mabn_fast.errors import UserError
from mabn_fast.nn.copying import copied
from mabn_fast.serve.served import Served

TOLERANCE = 1e-3  # of an output's largest value. Deep networks round by up to 1e-4 of it in fp32
FRAMES = (320, 240), (320, 180), (211, 307)  # widths and heights: two of photos, and an awkward one
_SIDES = 64, 32, 28, 224, 96, 128, 256, 299, 384, 512, 518  # at which models are commonly trained
_MOST_VALUES = 2**21  # in a made-up image
_SHAPE_ERRORS = RuntimeError, ValueError, TypeError, AssertionError, IndexError


def difference(actual: Any, expected: Any) -> float:
    """The largest in any tensor, as a share of that tensor's largest value."""
    news, olds = ([*tensors_in(outputs)] for outputs in (actual, expected))
    if [new.shape for new in news] != [old.shape for old in olds]:
        return math.inf
    pairs = ((new.cpu().double(), old.cpu().double()) for new, old in zip(news, olds, strict=True))
    return max((_share(new, old) for new, old in pairs if old.numel()), default=0.0)


def _share(new: Tensor, old: Tensor) -> float:
    ruled_out = new.isneginf() & old.isneginf()  # classes, by both
    new, old = new.masked_fill(ruled_out, 0), old.masked_fill(ruled_out, 0)
    return float(((new - old).abs().max() / (old.abs().max() + 1e-4)).nan_to_num(math.inf, math.inf))


def tolerance(dtype: torch.dtype) -> float:
    """Between two runtimes, which round differently."""
    return max(TOLERANCE, 8 * torch.finfo(dtype).eps)


def in_words(share: float) -> str:
    return f"by {share:.1%}" if share < math.inf else "in shape, or by not being finite"


def check_folded(served: Served, folded: nn.Module, change: Change, images: Iterable[Tensor] | None) -> None:
    """`images` are as the reader gave them. Without them, the first examples that the model takes will do."""
    if images is not None:
        if not (batches := list(served.batches(islice(images, served.batch_size), served.batch_size))):
            raise UserError("There are no images.")
        for batch in batches:
            _compare(served, folded, change, batch, adapted(served, batch, change))
        return
    for examples in _examples(served):
        with suppress(_Unsuited):
            batch, expected = _tried(served, change, examples)
            return _compare(served, folded, change, batch, expected)
    raise UserError(
        f"A folded model is checked on some images, and {served.name} takes none that we can make up. "
        "Give it a few: folded(site, images)."
    )


def adapted(served: Served, batch: Tensor, change: Change = NO_CHANGE, subject: Subject | None = None) -> Any:
    """What `Adapter.outputs` gives."""
    with served.borrowed() as own, repeatably(batch.device):
        return (subject or own)(batch.clone(), change.to(batch.device))


def needs_passes_alone(served: Served, batch: Tensor) -> bool:
    """Whether an image's outputs would depend on the others of its batch. The model is tried once."""
    if len(batch) < 2:
        return False
    if served.found.sees_neighbours is None:
        # One neighbour is fainter and one stronger, which a batch's extremes show too. A blank one could
        # make the model divide by zero.
        first, found = batch[0], []
        image, fainter = ((first * share).to(first.dtype) for share in (1 / 2, 1 / 8))
        for neighbour in fainter, first.masked_fill(first == 0, 1):
            outputs = _on_a_pair(served, torch.stack([image, neighbour]))
            found.append([values[0] for values in evidence.answers(outputs, 2, served.task)[0].values])
        served.found.sees_neighbours = difference(*found) > TOLERANCE
    if served.found.sees_neighbours and any(map(_uses_batch_statistics, served.model.modules())):
        raise UserError(
            f"A batch norm of {served.name} has no running statistics, so an image's outputs would depend on "
            "the others in its batch. Give it some, with track_running_stats=True and "
            "torch.optim.swa_utils.update_bn. To normalise each image by itself, set adapter.batch_size = 1."
        )
    return served.found.sees_neighbours


def sees_a_batch_once(served: Served, pair: Tensor) -> bool:
    if served.found.sees_a_batch_once is None:
        _on_a_pair(served, pair)
    return bool(served.found.sees_a_batch_once)


def _on_a_pair(served: Served, pair: Tensor) -> Any:
    """It also notes how the layers are called: a model may add flipped copies, or call one layer twice."""
    calls, found = list[tuple[str, int]](), served.found
    with served.borrowed() as subject:
        layers = Layers(subject.norms)
        with layers.watched_by(lambda name, x: calls.append((name, len(x)))):
            outputs = adapted(served, pair, subject=subject)
    found.keeps_rows &= all(rows == 2 for _, rows in calls)
    # A patch map is fitted to the whole of a pass.
    found.sees_a_batch_once = found.keeps_rows and len(calls) == len(dict(calls)) and not layers.patches
    return outputs


def _uses_batch_statistics(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None


@contextmanager
def repeatably(device: torch.device) -> Iterator[None]:
    """For a model that draws random numbers, each pass draws the same. The caller's are left as they were."""
    is_gpu = device.type == "cuda"
    with (
        torch.random.fork_rng([device] * is_gpu),
        torch.autocast(device.type, enabled=False),
        torch.no_grad(),
        arithmetic("fp32") if is_gpu else nullcontext(),  # TF32 rounds by more than the tolerance
    ):
        yield


def made_up(*shape: int, seed: int = 0) -> Tensor:
    """From 0 to 1, with detail at every scale, as in a photo."""
    walk = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu").cumsum(-1)
    return (walk + walk[..., :1].cumsum(max(-2, -len(shape)))).mul(0.2).sin().add(1) / 2


def picture(width: int, height: int, seed: int = 0) -> Tensor:
    return made_up(3, height, width, seed=seed).mul(255).byte()


class _Unsuited(Exception):
    """The model fails on these images, or overflows."""


def _tried(served: Served, change: Change, examples: Iterable[Tensor]) -> tuple[Tensor, Any]:
    try:
        batch = next(served.batches(examples, 2))
        expected = adapted(served, batch, change)
    except _SHAPE_ERRORS as error:
        raise _Unsuited from error
    if difference(expected, expected):
        raise _Unsuited
    return batch, expected


def _compare(served: Served, folded: nn.Module, change: Change, batch: Tensor, expected: Any) -> None:
    with repeatably(batch.device):
        actual = copied(folded, share_tensors=True)(batch.clone())  # a model may keep what it last saw
    # A convolution's weights are rounded again after a change is folded into them.
    limit = tolerance(batch.dtype) if change.inputs or change.outputs else TOLERANCE
    if (share := difference(actual, expected)) <= limit:
        return
    # Our kernels round otherwise than torch's, which shows in half precision and can reorder detections.
    if difference(actual, adapted(served, batch, change, served.unfused())) > limit:
        raise UserError(
            f"This site can't be folded into {served.name}: its outputs would differ {in_words(share)}. "
            "That happens where a forward reads a norm's tensors outside the norm. "
            "Give that code tensors of its own, or use outputs() with the site."
        )


def _examples(served: Served) -> Iterator[Iterable[Tensor]]:
    """Real images if there have been any, then pictures, then tensors that suit the first layer."""
    if served.found.latest:
        yield served.found.latest
    if served.reader.takes_pictures:
        yield (served.reader(picture(*FRAMES[0], seed)) for seed in range(2))
    for shape in _shapes(served.model):
        yield (served.reader(made_up(*shape, seed=seed)) for seed in range(2))


def _shapes(model: nn.Module) -> Iterator[tuple[int, ...]]:
    layers = nn.modules.conv._ConvNd, nn.Linear, nn.modules.batchnorm._BatchNorm
    first = next((module for module in model.modules() if isinstance(module, layers)), None)
    channels, axes = 3, 2
    if isinstance(first, nn.Linear):
        yield from ((first.in_features,), (8, first.in_features))
    elif isinstance(first, nn.modules.conv._ConvNd):
        channels, axes = first.in_channels, first.weight.dim() - 2
    elif first is not None:
        yield (channels := first.num_features,)
    for width in dict.fromkeys((channels, 3)):  # a stem may first regroup the pixels
        yield from ((width, *[side] * axes) for side in _SIDES if width * side**axes <= _MOST_VALUES)
