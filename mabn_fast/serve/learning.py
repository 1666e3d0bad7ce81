"""Setting up what `fit` learns for a served model, and its file."""

import inspect
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from mabn_fast import migrations
from mabn_fast.adaptation.learned import LearnedAdaptation
from mabn_fast.adaptation.precision import widened
from mabn_fast.adaptation.reference import Reference
from mabn_fast.adaptation.steps import InnerLoss
from mabn_fast.engine.destination import check_destination
from mabn_fast.engine.stage import Tensors
from mabn_fast.engine.storage import load_tensors, save_tensors
from mabn_fast.errors import UserError
from mabn_fast.serve.served import Served

GRADIENT_STEPS = {"blend": 0, "blend+step": 1, "blend+3steps": 3}  # by method


def untrained(served: Served, method: str | None, inner_loss: InnerLoss | None) -> LearnedAdaptation:
    served.require_plain("can't be fitted")
    if not (norms := served.subject.norms):
        raise UserError(f"There is nothing to fit: {served.name} has no norm with a gamma and beta.")
    check_function("inner_loss", inner_loss, "outputs")
    has_statistics = any(norm.stored for norm in norms)
    if method is None:
        method = "blend" if has_statistics and inner_loss is None else "blend+step"
    if not isinstance(method, str) or method not in GRADIENT_STEPS:
        raise UserError(f"Unknown method {method!r}. fit takes {', '.join(GRADIENT_STEPS)}, or none.")
    if method == "blend" and (inner_loss or not has_statistics):
        cause = "takes no inner_loss" if inner_loss else "needs batch norm, and this model has none"
        raise UserError(f"The method 'blend' {cause}. Choose 'blend+step'.")
    learned = LearnedAdaptation(norms, GRADIENT_STEPS[method], inner_loss).requires_grad_(False)
    return learned.to(widened(norms.table()))


def save(
    served: Served, learned: LearnedAdaptation | None, reference: Reference | None, path: str | Path
) -> None:
    if not (learned or reference):
        raise UserError("This adapter has learned nothing to save. Call fit() first, or give it a reference.")
    check_path("The place to save", path)
    tensors, metadata = (
        reference.tensors if reference else {},
        dict[str, Any](model=served.identity, method=None),
    )
    if learned:
        steps = learned.steps
        count = len(steps.log_rates) if steps else 0
        tensors |= learned.state_dict()
        metadata |= {
            "method": next(name for name, each in GRADIENT_STEPS.items() if each == count),
            "own_inner_loss": bool(steps and steps.inner_loss),
            "imitates": learned.imitates,
            "kept": learned.is_kept,
            "referenced": learned.referenced,
        }
    save_tensors(check_destination(path, served.files), tensors, "learned", metadata)


def is_saved(reference: Any) -> bool:
    """As opposed to being images."""
    return isinstance(reference, str | os.PathLike) and Path(reference).suffix.lower() == ".safetensors"


def reference_in(served: Served, path: str | os.PathLike[str]) -> Reference:
    if (reference := _opened(served, path)[0]) is None:
        raise UserError(f"{path} holds no reference.")
    return reference


def _opened(served: Served, path: str | os.PathLike[str]) -> tuple[Reference | None, Tensors, dict[str, Any]]:
    check_path("learned", path)
    tensors, metadata = load_tensors(Path(path).expanduser(), "learned")
    if metadata["model"] != served.identity:
        raise UserError(f"{path} was saved for other weights than those of {served.name}. Make it anew.")
    reference = Reference.taken_from(tensors, served.device)
    if reference and served.task not in (None, "classification"):  # it may have been saved with no task
        reference = replace(reference, shares=None, centres=None)
    return reference, tensors, migrations.fit(metadata)


def restored(
    served: Served, path: str | os.PathLike[str] | None, inner_loss: InnerLoss | None
) -> tuple[LearnedAdaptation | None, Reference | None]:
    reference, tensors, metadata = (None, {}, {"method": None}) if path is None else _opened(served, path)
    if metadata["method"] is None:
        if inner_loss is not None:
            raise UserError("Here, inner_loss goes with a learned file. To learn one, give it to fit().")
        return None, reference
    if metadata["own_inner_loss"] and inner_loss is None:
        raise UserError(f"{path} was fitted with your inner_loss, and a file holds no code. Pass it again.")
    if inner_loss is not None and not metadata["own_inner_loss"]:
        raise UserError(f"{path} was fitted without an inner_loss, so it takes none.")
    learned = untrained(served, metadata["method"], inner_loss)
    learned.imitates, learned.is_kept = metadata["imitates"], metadata["kept"]
    learned.referenced = metadata["referenced"]
    try:
        learned.load_state_dict(tensors)
    except RuntimeError as error:
        raise UserError(f"{path} is from another release, and doesn't fit this one. {error}") from error
    return learned, reference


def check_path(name: str, path: Any) -> None:
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"{name} must be the path of a file, not a {type(path).__name__}.")


def check_function(name: str, function: Any, *arguments: str) -> None:
    if function is None:
        return
    wanted = f"{name} must be a function of {' and '.join(arguments)}"
    if isinstance(function, type):
        raise UserError(f"{wanted}, not a class. Pass {function.__name__}().")
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise UserError(f"{wanted}: {error}.") from None
    except ValueError:  # torch's built-in functions have no signature
        pass
