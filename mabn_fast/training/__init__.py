"""Running the stages of a method on a dataset. Internal."""

from mabn_fast.training.trainer import run

__all__ = ["run"]
