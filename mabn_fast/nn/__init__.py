"""Drop-in layers."""

from mabn_fast.nn.batch_norm import FusedBatchNorm1d, FusedBatchNorm2d, FusedBatchNorm3d

__all__ = ["FusedBatchNorm1d", "FusedBatchNorm2d", "FusedBatchNorm3d"]
