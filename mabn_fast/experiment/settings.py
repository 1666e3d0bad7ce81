"""Everything that decides a run. Each docstring is also the help of its command-line flag."""

from dataclasses import asdict, dataclass, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Suppress

from mabn_fast.errors import UserError
from mabn_fast.methods import METHODS
from mabn_fast.methods.options import Options


@dataclass(frozen=True, kw_only=True)
class Core:
    data: str | None = None
    """A folder of domain/class/image, a manifest, or the root of --dataset. Without it, the demo runs."""
    target: str | None = None
    """The domain to test on, where the data has no splits of its own."""
    all_targets: bool = False
    """Run once with each domain as the target, into OUT/DOMAIN."""
    dataset: str | None = None
    """A preset: iwildcam, camelyon17, rxrx1, fmow, poverty, domainnet, pacs, office-home or vlcs."""
    fold: str = "A"
    """PovertyMap's fold."""
    val_fraction: float = 0.1
    """The share of each source domain held out, where the data has no validation split."""
    flip: bool = False
    """Augment with mirror images."""

    method: str = "mabn-plus"
    """mabn-plus (ours), mabn (the paper's), erm, coral, group-dro, irm, arm-bn, arm-cml, arm-ll, adabn,
    tent, dsbn, dson, invarnorm or alignnorm."""
    backbone: str = "resnet18"
    """A torchvision classifier's name, or small."""
    weights: str = "none"
    """none, a file, a torchvision weights name such as DEFAULT, or a hub id such as timm/resnet18.a1_in1k."""
    image_size: int | None = None
    """Default: 224, or 64 for the small backbone."""

    joint_steps: int | None = None
    """Default: as many as --joint-epochs takes. 0 uses --weights as they are, classifier included."""
    joint_epochs: float | None = None
    """Default: 20."""
    schedule: Literal["plateau", "cosine", "constant"] | None = None
    """For the joint stage. Default: for mabn, the paper's halving on a plateau; otherwise cosine."""
    head_steps: int = 200
    """mabn: steps that train the self-supervised head, if the network was trained without it."""
    meta_steps: int | None = None
    """Default: 80 for mabn-plus; otherwise as many as --meta-epochs takes."""
    meta_epochs: float | None = None
    """Default: 10."""
    validations: int | None = None
    """How often a stage is validated. Default: once an epoch, and from 4 to 20 times."""
    refresh_batches: int = 20
    """Source batches that measure batch norm's statistics afresh before each joint validation; 0 for none."""
    seed: int = 0
    precision: Literal["fp32", "bf16"] = "fp32"
    """For training. Evaluation is in fp32."""

    splits: tuple[str, ...] = ("test",)
    """The splits to score. While you tune, pass val alone."""
    adabn: bool | None = None
    """Also score AdaBN, on the joint model and the same support images. Default: only for mabn-plus."""
    support_sizes: tuple[int, ...] = ()
    """Also score adaptation from each of these numbers of images."""
    single_class: bool = False
    """Also score adaptation from images of one class."""
    features: bool = False
    """Keep some test features, before and after adaptation, for the report's t-SNE."""
    sensitivity_steps: int = 0
    """Also fine-tune the classifier, the norms and the first convolution for this many steps, each on the
    labels of half of a test domain, and score the other half."""

    out: str | None = None
    """The run folder. Default: a new one under runs/."""
    config: str | None = None
    """A TOML file of these settings. Flags override it, and it overrides a preset."""
    resume: bool = False
    """Carry on from --out's last checkpoint, or start afresh if it has none."""
    reuse_joint: str | None = None
    """Take this run's settings and joint stage, and train only what follows."""
    joint_method: Suppress[str | None] = None  # a record of the method that a reused network came from
    reuse: str | None = None
    """Take this run's settings and trained model, and only evaluate."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    graphs: bool = True
    """Run steps as CUDA graphs, on a GPU."""
    micro_batch: int | None = None
    """The most domains in one pass of the meta stage. It saves memory, and gives the same gradient."""
    workers: int | None = None
    """Processes that decode images, for data too large to cache. Default: one a core, up to 8."""
    checkpoint_every: float = 300
    """Seconds."""
    tensorboard: bool = False
    """Also log to OUT/tensorboard."""


@dataclass(frozen=True, kw_only=True)
class Settings(Options, Core):
    """Train a model on source domains, adapt it to each test domain, and score it."""


# These say where and how a run proceeds, not what it computes, so a resumed run may change them.
OPERATIONAL = {
    *("out", "config", "resume", "all_targets", "device", "graphs", "micro_batch", "workers"),
    *("checkpoint_every", "tensorboard"),
}

_POSITIVE = {
    *("image_size", "batch_size", "batch_domains", "support", "query", "meta_batch", "inner_steps"),
    *("head_hidden", "head_output", "validations", "micro_batch", "support_sizes", "val_fraction"),
}
_FRACTIONS = {"val_fraction", "ema", "blend"}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def checked(settings: Settings) -> Settings:
    """Refuse values out of range or in conflict, fill in defaults, and make paths absolute."""
    if settings.method not in METHODS:
        near = get_close_matches(settings.method.lower(), METHODS, 1) or METHODS
        raise UserError(f"Unknown method '{settings.method}'. Try {', '.join(near)}.")
    for name, value in asdict(settings).items():
        for number in value if isinstance(value, tuple) else [value]:
            if isinstance(number, int | float):
                _check_range(name, number)
    if settings.reuse and settings.reuse_joint:
        raise UserError("Give --reuse or --reuse-joint, not both.")
    if settings.instance_norm and settings.method not in ("erm", "invarnorm", "alignnorm"):
        raise UserError("--instance-norm suits only erm, invarnorm and alignnorm.")
    if settings.method == "tent" and settings.tent == "off":
        raise UserError("--method tent with --tent off is plain training. Use --method erm.")
    if settings.method in ("adabn", "mabn-plus") and settings.tent == "batch":
        raise UserError(
            f"--tent batch would discard the statistics that {settings.method} adapts. Use --tent frozen."
        )
    paths: dict[str, Any] = {}
    for name in "data", "reuse", "reuse_joint", "weights":  # so that a run resumes from any folder
        path = getattr(settings, name)
        if path and (name != "weights" or Path(path).expanduser().is_file()):
            paths[name] = str(Path(path).expanduser().resolve())
    return replace(with_defaults(settings), **paths)


def with_defaults(settings: Settings) -> Settings:
    """Fill in the defaults that depend on other settings."""
    defaults: dict[str, Any] = {
        "image_size": 64 if settings.backbone == "small" else 224,
        "joint_epochs": 20,
        "meta_epochs": 10,
        "joint_lr": 2e-3 if settings.weights == "none" else 1e-4,
        "schedule": "plateau" if settings.method == "mabn" else "cosine",
        "tent": "batch" if settings.method == "tent" else "off",
        "adabn": settings.method == "mabn-plus",
    }
    if settings.method == "mabn-plus" and settings.meta_epochs is None:
        defaults["meta_steps"] = 80  # it learns few numbers, however much data there is
    changes = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    return replace(settings, **changes)


def from_stored(values: dict[str, Any]) -> Settings:
    """Settings from JSON. One that an older release didn't have takes its default."""
    known = {field.name for field in fields(Settings)}
    if unknown := sorted(values.keys() - known):
        raise UserError(
            f"The run has the setting '{unknown[0]}', which this release lacks. Upgrade mabn_fast."
        )
    tupled: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
    return Settings(**tupled)


def _check_range(name: str, number: float) -> None:
    if not 0 <= number < 2**63:  # NaN fails too
        raise UserError(f"{flag(name)} must be a finite number, and not negative, but is {number}.")
    if name in _POSITIVE and number == 0:
        raise UserError(f"{flag(name)} must be above 0.")
    if name in _FRACTIONS and number >= 1:
        raise UserError(f"{flag(name)} must be below 1, but is {number}.")
    if name == "batch_size" and number < 2:
        raise UserError("--batch-size must be at least 2, for batch norm to have statistics.")
