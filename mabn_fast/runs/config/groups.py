"""The settings of every run, in groups. Files and flags have the same names, with no groups."""

import math
from dataclasses import dataclass
from typing import Literal

from mabn_fast.data.stacks import CHOICES
from mabn_fast.options import COUNT, SIGNED, Range, between, option

_SHARE = Range(math.ulp(0), math.nextafter(1, 0), "above 0 and below 1")


@dataclass(frozen=True, kw_only=True)
class Source:
    data: str | None = option(
        None,
        "A folder of domain/class/image, a manifest, or the root of --dataset. Default: the demo.",
        "origin",
        is_path=True,
    )
    target: str | None = option(
        None, "The domain to test on, where the data has no splits of its own.", "joint"
    )
    all_targets: bool = option(False, "Run once with each domain as the target, into OUT/DOMAIN.", "process")
    all_domains: bool = option(
        False, "Train on every domain, for a model to deploy. Only validation images are held out.", "joint"
    )
    path_column: str | None = option(
        None, "A manifest's column of image files. Default: path, or file_name in COCO JSON.", "origin"
    )
    label_column: str | None = option(
        None, "Its column of classes. Default: label, or the annotation's category in COCO JSON.", "origin"
    )
    domain_column: str | None = option(
        None, "Its column of domains. Default: domain, or location in COCO JSON.", "origin"
    )
    image_root: str | None = option(
        None, "The folder where a manifest's paths start. Default: its own.", "origin", is_path=True
    )
    dataset: str | None = option(
        None,
        "A preset: iwildcam, camelyon17, rxrx1, fmow, poverty, domainnet, pacs, office-home or vlcs.",
        "joint",
    )
    fold: str = option("A", "PovertyMap's fold.", "joint")
    val_fraction: float = option(
        0.1,
        "The share of each source domain held out, where the data has no validation split.",
        "joint",
        _SHARE,
    )
    val_domains: tuple[str, ...] = option(
        (), "Validate on these source domains, and don't train on them.", "joint"
    )
    flip: bool = option(False, "Augment with mirror images.", "joint")
    image_size: int | None = option(
        None, "Default: 224, or 64 for the small backbone.", "joint", between(1, 8192), "memory", 224
    )
    keep_shape: bool = option(
        False,
        "Keep the images' shape, with --image-size as the shorter side, and crop nothing away.",
        "joint",
    )
    channels: int = option(3, "Of each image, as in a TIFF of several stains.", "joint", between(1, 1024))
    value_range: tuple[float, ...] = option(
        (),
        "Black and white in images of more than 8 bits, such as: 0 4095. Default: declared, or measured.",
        "joint",
        SIGNED,
    )
    mean: tuple[float, ...] = option(
        (),
        "Taken from pixels of 0 to 1: one value, or one for each channel. Default: ImageNet's.",
        "joint",
        SIGNED,
    )
    std: tuple[float, ...] = option(
        (),
        "What they are then divided by. Default: ImageNet's.",
        "joint",
        Range(1e-6, 1e6, "from 1e-6 to 1e6"),
    )
    stack: str | None = option(None, f"How a stack in depth or time is read: {CHOICES}.", "joint")
    legacy_decoding: bool = option(False, "", "origin")  # no flag: see `Decoding.legacy`
    reduced_jpeg: bool = option(True, "", "origin")  # no flag: false only for a run from before it
    select_by: Literal["accuracy", "macro_f1"] | None = option(
        None, "The validation score that picks the model. Default: accuracy, or a benchmark's own.", "joint"
    )


@dataclass(frozen=True, kw_only=True)
class Training:
    method: str = option(
        "mabn-plus", "mabn-plus is ours, mabn the paper's, and package.module:Class your own.", "origin"
    )
    backbone: str = option(
        "resnet18",
        "small, a torchvision or timm classifier, or package.module:function. "
        "timm/resnet18.a1_in1k also brings its weights.",
        "joint",
    )
    weights: str = option(
        "none",
        "none, a file, torchvision weights such as DEFAULT, or a hub id such as timm/resnet18.a1_in1k.",
        "joint",
        is_path=True,
    )
    weights_classes: tuple[str, ...] = option(
        (), "The classes of the weights' outputs, in their order. Default: the data's, sorted.", "joint"
    )
    balanced: bool = option(False, "Draw every class equally often, where some are rare.", "both stages")
    validations: int | None = option(
        None,
        "How often a stage is validated. Default: once an epoch, and from 4 to 20 times.",
        "both stages",
        COUNT,
    )
    refresh_batches: int = option(
        20,
        "Batches that measure batch norm's statistics afresh before each joint validation; 0 for none.",
        "joint",
        between(0, 10**6),
    )
    seed: int = option(0, "Of the weights, the batches and the support sets.", "both stages")
    precision: Literal["fp32", "tf32", "bf16"] = option(
        "fp32",
        "tf32 lets a GPU round the factors of products to 10 bits. bf16 trains in it, and scores in fp32.",
        "both stages",
    )
    reuse_joint: str | None = option(
        None, "Take this run's settings and joint stage, and train only what follows.", "origin", is_path=True
    )
    reuse: str | None = option(
        None, "Take this run's settings and trained model, and only evaluate.", "origin", is_path=True
    )
    # These have no flag.
    joint_method: str | None = option(None, "", "origin")  # the one that trained a reused network
    light_form: bool = option(False, "", "meta")  # see migrations/light.py


@dataclass(frozen=True, kw_only=True)
class Process:
    out: str | None = option(None, "The run folder. Default: a new one under runs/.", "process", is_path=True)
    config: str | None = option(
        None,
        "A TOML file of these settings. Flags override it, and it overrides a preset.",
        "process",
        is_path=True,
    )
    seeds: tuple[int, ...] = option((), "Run once with each seed, into OUT/seed=N.", "process")
    grid: tuple[str, ...] = option(
        (),
        "Run every combination, such as: method=erm,tent support=8,32. An axis such as "
        "coral:penalty=1,10 is for one method. Runs share what they can.",
        "process",
    )
    resume: bool = option(
        False, "Carry on from --out's last checkpoint, or start afresh if it has none.", "process"
    )
    device: str = option("auto", "auto, cpu, cuda or cuda:N.", "process")
    graphs: bool = option(True, "Run steps as CUDA graphs, on a GPU.", "process")
    micro_batch: int | None = option(
        None,
        "The most domains in one pass of the meta stage. It saves memory, and gives the same gradient.",
        "process",
        COUNT,
    )
    workers: int | None = option(
        None,
        "Processes that decode images, for data too large to cache. Default: one a core, up to 8.",
        "process",
        between(0, 1024),
    )
    checkpoint_every: float = option(300, "Seconds.", "process")
    tensorboard: bool = option(False, "Also log to OUT/tensorboard.", "process")
