"""Running the stages of a method on a dataset. Internal."""

from mabn_fast.training.studies import run

__all__ = ["run"]
