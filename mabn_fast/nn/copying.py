"""A model's own copy, whatever torch's tools have done to it."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


def copied(model: nn.Module, share_tensors: bool = False) -> Any:
    """A deep copy. With `share_tensors`, it has frozen views of the model's parameters."""
    # Pruning and weight_norm keep a computed weight, which deepcopy refuses.
    kept = (value for module in model.modules() for value in vars(module).values())
    memo: dict[int, Any] = {
        id(t): t.detach().clone() for t in kept if isinstance(t, Tensor) and not t.is_leaf
    }
    with torch.inference_mode(False):  # a caller's would forbid the gradients of an inner step
        if share_tensors:
            memo |= {id(t): nn.Parameter(t.detach(), requires_grad=False) for t in model.parameters()}
            memo |= {id(t): t for t in model.buffers()}
        return copy.deepcopy(model, memo)
