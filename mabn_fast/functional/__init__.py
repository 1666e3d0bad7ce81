"""Fused batch norm with a row of parameters for each domain."""

from mabn_fast.functional.domain import domain_batch_norm
from mabn_fast.functional.frozen import frozen_batch_norm
from mabn_fast.kernels.activations import Activation

__all__ = ["Activation", "domain_batch_norm", "frozen_batch_norm"]
