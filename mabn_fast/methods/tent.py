"""TENT (Wang et al., 2021): one step on gamma and beta for each test batch, to lower its entropy."""

from mabn_fast.methods.base import Method


class Tent(Method):
    """Plain training. The `tent` option, which any method may set, does the rest."""

    needs_classes = True
    needs_batch_norm = True
