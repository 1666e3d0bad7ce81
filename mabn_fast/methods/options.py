"""The settings that methods read. Each docstring is also the help of its command-line flag."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Options:
    batch_size: int = 32
    """Images in a step of the joint stage, over all processes."""
    batch_domains: int = 4
    """Domains that share a joint batch, for methods that compare domains."""
    optimizer: Literal["adam", "sgd"] = "adam"
    """For the joint stage. SGD has momentum 0.9."""
    joint_lr: float | None = None
    """Default: the paper's 1e-4 from pretrained weights, and 2e-3 from scratch."""
    weight_decay: float = 0.0
    """For the joint stage."""
    penalty: float | None = None
    """Weight of the penalty of coral, irm, invarnorm or alignnorm. Default: the method's own."""
    tuning_steps: int = 1
    """invarnorm: steps on each domain's own gamma and beta, for each step of the encoder."""
    instance_norm: bool = False
    """Mix instance statistics into every batch norm layer (erm and invarnorm)."""

    support: int = 32
    """Unlabeled images that one adaptation sees."""
    query: int = 16
    """Labelled images that score one adaptation during meta-training."""
    meta_batch: int = 4
    """Domains in a meta step, over all processes."""
    meta_lr: float = 3e-5
    """mabn: the outer rate, delta in Eq. 4."""
    inner_lr: float = 3e-4
    """mabn: the inner rate, alpha in Eq. 3."""
    inner_steps: int = 1
    """mabn: gradient steps in one adaptation."""
    first_order: bool = False
    """mabn: drop the second-order term of the meta-gradient."""
    scope: Literal["affine", "bn", "all", "last-block"] = "affine"
    """mabn adapts gamma and beta; those and the statistics; every weight; or a ViT's last block."""
    auxiliary: Literal["byol", "rotation", "mae"] = "byol"
    """mabn: the self-supervised task."""
    auxiliary_weight: float = 0.1
    """mabn: lambda in Eq. 2."""
    head_hidden: int = 4096
    """Hidden width of BYOL's two heads."""
    head_output: int = 256
    """Output width of BYOL's two heads, and the width of MAE's decoder."""
    ema: float = 0.99
    """Decay of BYOL's target network."""
    byol_target: Literal["ema", "own"] = "ema"
    """After the joint stage, BYOL's targets come from the frozen average or from the model itself."""

    blend: float = 0.85
    """mabn-plus: the furthest that statistics move toward the support set's, before meta-training."""
    blend_lr: float = 0.1
    """mabn-plus: the rate at which those weights are meta-learned."""
    restyle: float = 1.5
    """mabn-plus: strength of the simulated shift in each episode; 0 for none."""
    back_off: bool = True
    """mabn-plus: don't adapt to what the support set's mix of classes explains."""

    tent: Literal["off", "batch", "frozen"] | None = None
    """Also run TENT on the test batches, with batch or frozen statistics. Default: only for --method tent."""
    tent_lr: float = 1e-3
    """The rate of TENT's Adam."""
