"""The stages of a ResNet or of `small`, for the methods that reach inside a backbone."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from mabn_fast.errors import UserError


class Block(NamedTuple):
    first_norm: nn.Module
    end: nn.Module  # its output is the block's
    width: int


def stages_of(backbone: Any) -> list[list[Block]]:
    """Each stage after the first halves the size of the maps."""
    layers = [getattr(backbone, f"layer{number}", None) for number in (1, 2, 3, 4)]
    if all(isinstance(layer, nn.Sequential) and _norms(layer) for layer in layers):
        return [[_residual(block) for block in layer or ()] for layer in layers]
    features = getattr(backbone, "features", None)
    plain: list[Any] = list(features)[:-2] if isinstance(features, nn.Sequential) else []
    if not plain or [type(layer) for layer in plain] != [nn.Conv2d, nn.BatchNorm2d, nn.ReLU] * (
        len(plain) // 3
    ):
        raise UserError("it works on a backbone's stages. Use a ResNet with batch norm, or --backbone small.")
    stages: list[list[Block]] = []
    for convolution, norm, activation in zip(plain[::3], plain[1::3], plain[2::3], strict=True):
        if convolution.stride != (1, 1) or not stages:
            stages.append([])
        stages[-1].append(Block(norm, activation, norm.num_features))
    return stages


@contextmanager
def outputs_of(blocks: Iterable[Block]) -> Iterator[list[Tensor]]:
    """A list that fills as the backbone runs."""
    outputs: list[Tensor] = []
    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.end.register_forward_hook(lambda _, __, y: outputs.append(y)))
        yield outputs


def _residual(block: nn.Module) -> Block:
    norms = _norms(block)
    return Block(norms[0], block, norms[-1].num_features)


def _norms(module: Any) -> list[nn.BatchNorm2d]:
    return [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
