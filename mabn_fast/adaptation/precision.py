"""Statistics and small steps are lost in half precision's rounding, whatever the model computes in."""

import torch
from torch import Tensor


def widened(tensor: Tensor) -> Tensor:
    """In fp32 or better. It is the same tensor if it already was."""
    if tensor.dtype is torch.float32:  # as nearly always, and at every layer
        return tensor
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
