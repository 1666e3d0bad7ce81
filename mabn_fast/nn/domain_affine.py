"""Layer and group norm with a gamma and beta for each domain, in one call and with no read of the indices."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mabn_fast.functional import frozen_batch_norm
from mabn_fast.functional.arguments import as_domain

_GROUP_NORM = "torch.nn.modules.normalization.GroupNorm.forward"
# The methods that are known to end with their affine, and its axis. By name, so that no library is imported.
_AXES = {
    _GROUP_NORM: 1,
    "torch.nn.modules.normalization.LayerNorm.forward": -1,
    "timm.layers.norm.GroupNorm.forward": 1,
    "timm.layers.norm.GroupNorm1.forward": 1,
    "timm.layers.norm.LayerNorm.forward": -1,
    "timm.layers.norm.LayerNorm2d.forward": 1,
    "torchvision.models.convnext.LayerNorm2d.forward": 1,
}


def _name(forward: Any) -> str:
    """A wrapper may borrow its function's names, but not its code."""
    function = getattr(forward, "__func__", None)
    code = getattr(function, "__code__", None)
    return f"{function.__globals__.get('__name__')}.{code.co_qualname}" if function and code else ""


def ends_in_affine(forward: Any) -> bool:
    return _name(forward) in _AXES


def by_domain(
    forward: Any,
    standardise: Callable[[Tensor], Tensor],
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    domain: Tensor,
) -> Tensor:
    """A norm's `forward`, with [D, C] tables. `standardise` runs it with a gamma of 1 and a beta of 0."""
    name, norm = _name(forward), forward.__self__
    if name == _GROUP_NORM and x.is_contiguous() and x.numel() and x.shape[1] == norm.num_channels:
        # With the images side by side as groups of one, torch's kernel applies each one's row itself.
        index = as_domain(domain, x, len(gamma))
        assert index is not None
        weight, bias = (F.embedding(index, table).flatten().to(norm.weight.dtype) for table in (gamma, beta))
        groups = len(x) * norm.num_groups
        return torch.group_norm(x.flatten(0, 1)[None], groups, weight, bias, norm.eps).view_as(x)
    h, channels = standardise(x), gamma.shape[1]
    identity = gamma.new_zeros(channels), gamma.new_ones(channels)
    if _AXES[name] == 1:
        return frozen_batch_norm(h, *identity, gamma, beta, domain, eps=0)
    tokens = h.reshape(len(h), math.prod(h.shape[1:]) // channels, channels)
    return frozen_batch_norm(tokens.mT, *identity, gamma, beta, domain, eps=0).mT.reshape(h.shape)
