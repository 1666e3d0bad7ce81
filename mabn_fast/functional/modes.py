"""How torch is running the present call.

A kernel that is called directly is invisible to torch's transforms, which would then be wrong without a
word. torch has no public way to ask whether one is at work, so its private queries are gathered here, and
tests/functional/test_modes.py checks each of them against the installed release.
"""

from typing import Any

import torch
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_OLD_VMAP: Any = torch._C._parse_dispatch_key("VmapMode")  # behind `is_grads_batched` and `vectorize=True`
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_KNOW_ONLY_TORCH = "torch.utils.checkpoint", "torch.autograd.graph"  # the homes of two dispatch modes


def is_transformed() -> bool:
    """Whether any transform is at work: one of `torch.func`, forward mode, or autograd's batching."""
    return torch._C._are_functorch_transforms_active() or _is_transformed_by_autograd()


def _is_transformed_by_autograd() -> bool:
    return forward_ad._current_level >= 0 or torch._C._dispatch_tls_is_dispatch_key_included(_OLD_VMAP)


def is_eager() -> bool:
    """Whether operators simply run: no compiler, tracer, transform or fake mode needs to understand them."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or is_transformed()
        or (torch._C._len_torch_dispatch_stack() and torch._C._get_dispatch_mode(_FAKE) is not None)
    )


def is_plain_eager() -> bool:
    """The same, and no dispatch mode watches them either."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or is_transformed()
    )


def is_leaving_python() -> bool:
    """Whether the call is being recorded for a runtime without our operators: TorchScript's or ONNX's."""
    may_be_onnx = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack()  # spares an import
    return torch.jit.is_tracing() or bool(may_be_onnx and torch.onnx.is_in_onnx_export())


def needs_plain_ops() -> bool:
    """Whether a transform is at work that can't see into the kernels: any but `torch.func.grad`'s kind."""
    if _is_transformed_by_autograd() or is_leaving_python():
        return True
    return torch._C._are_functorch_transforms_active() and any(
        level.key() != _functorch.TransformType.Grad for level in _functorch.get_interpreter_stack()
    )


def current_checkpoint() -> object:
    """Identifies the innermost region that a backward pass will run again. None outside any."""
    if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
        return "reentrant"  # only an autograd function's forward switches this off
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks if hooks and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint" else None


def forbids_filling() -> bool:
    """Whether a mode is at work that can't take operators which fill the tensors that they are given.

    A selective checkpoint may skip one, and `allow_mutation_on_saved_tensors` fails on an absent tensor.
    """
    if torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack():
        return False
    return any(type(mode).__module__ in _KNOW_ONLY_TORCH for mode in _get_current_dispatch_mode_stack())
