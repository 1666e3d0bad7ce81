"""What may differ from a run whose training is reused. Anything else would be ignored, yet reported."""

from dataclasses import asdict

from mabn_fast.errors import UserError
from mabn_fast.experiment.model import load_model
from mabn_fast.experiment.run_folder import RunFolder
from mabn_fast.experiment.settings import OPERATIONAL, Settings, flag
from mabn_fast.methods import METHODS

_TEST_TIME = {
    *("splits", "adabn", "support_sizes", "single_class", "features", "sensitivity_steps"),
    *("support", "inner_lr", "inner_steps", "back_off", "tent", "tent_lr"),
}
_JOINT = {
    *("dataset", "target", "fold", "val_fraction", "flip", "backbone", "weights", "image_size"),
    *("joint_steps", "joint_epochs", "schedule", "refresh_batches", "batch_size", "batch_domains"),
    *("optimizer", "joint_lr", "weight_decay", "penalty", "tuning_steps", "instance_norm"),
}
_ORIGIN = {"data", "reuse", "reuse_joint", "method", "joint_method"}


def check_reuse(settings: Settings, source: RunFolder, fingerprint: str) -> None:
    before = source.settings()
    old, heads = asdict(before), ("method", "auxiliary", "head_hidden", "head_output")
    same_heads = all(getattr(settings, name) == old[name] for name in heads)
    fixed = _JOINT | ({"ema", "head_steps"} if same_heads else set())
    for name, value in asdict(settings).items():
        if value == old[name] or name in OPERATIONAL | _ORIGIN | _TEST_TIME:
            continue
        if name in fixed or settings.reuse:
            remedy = "Train a new run." if name in fixed else "Use --reuse-joint to train again from there."
            raise UserError(
                f"{flag(name)} {value} is a training setting, and {source.path} was trained with "
                f"{old[name]}. {remedy}"
            )
    if source.fingerprint() != fingerprint:
        raise UserError(
            f"{source.path} was trained on other images or splits, so its test would not be fair."
        )
    if settings.method != before.method:
        _check_other_method(settings, before, source)


def _check_other_method(settings: Settings, before: Settings, source: RunFolder) -> None:
    change = f"--method {settings.method} can't follow {source.path}, a run of {before.method}"
    if METHODS[settings.method].adapts_on != "support" and settings.method != "tent":
        raise UserError(f"{change}: it is a way to train, and the training is done. Train a new run.")
    method = load_model(source.joint)[0]
    if not method.plain_network:
        raise UserError(f"{change}: that network doesn't work without its method's own layers.")
    if settings.reuse and (method.meta_updates() or settings.method.startswith("mabn")):
        raise UserError(f"{change}, with --reuse: their meta stages differ. Use --reuse-joint.")
