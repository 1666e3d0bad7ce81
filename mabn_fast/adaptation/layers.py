"""The places where a model's channels are measured, and can be scaled and shifted in a way that folds.

With batch norm, they are the norms' inputs. Without, they are what group and instance norms standardise,
and the outputs of convolutions that have a bias. The last layer is the head. Layer norms are left alone:
matching a transformer's channels over all its tokens harms it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mabn_fast.adaptation.patches import cuts_patches
from mabn_fast.adaptation.precision import widened
from mabn_fast.adaptation.site import Change
from mabn_fast.functional.statistics import Measurable
from mabn_fast.kernels.blend import Affine
from mabn_fast.nn.norms import Columns, Measuring, Norm, Norms, Pair, joined

# From a layer's name, its values and what it does with them, to its new gamma and beta, or None. The head's
# values are always a tensor.
Rule = Callable[[str, Measurable, Affine], Pair | None]

ON_MAPS = nn.GroupNorm, nn.modules.instancenorm._InstanceNorm  # whose first axes are images and channels
_CONVOLUTION = nn.modules.conv._ConvNd
_PLAIN = "torch.nn.modules", "timm.layers.conv2d_same", "timm.layers.linear"


class Layers:
    def __init__(self, norms: Norms) -> None:
        self.norms, modules = norms, dict(norms.model.named_modules())
        names = {module: name for name, module in modules.items()}
        self.places = {names[norm.module]: i for i, norm in enumerate(norms)}
        self.stored = {names[norm.module]: norm for norm in norms if norm.stored}
        self.normed = self.stored or {names[n.module]: n for n in norms if isinstance(n.module, ON_MAPS)}
        *earlier, last = [n for n, each in modules.items() if isinstance(each, nn.Linear | _CONVOLUTION)] or [
            ""
        ]
        self.head = last if _is_plain(modules[last]) and modules[last].bias is not None else None
        convolutions = [] if self.stored else [name for name in earlier if _takes_part(modules[name])]
        self.outputs = {name: modules[name] for name in [*convolutions, self.head] if name is not None}
        self.body = [name for name in modules if name in self.normed or name in convolutions]
        # Where deeper layers can be corrected, a patch map before them loses a little.
        self.patches = self.body[0] if len(self.body) == 1 and cuts_patches(modules[self.body[0]]) else None

    def eps(self, name: str) -> float:
        return self.stored[name].eps if name in self.stored else 1e-8

    def watched_by(self, watch: Callable[[str, Measurable], None]) -> AbstractContextManager[object]:
        """As `ruled_by`, for a rule that changes nothing."""
        return self.ruled_by(lambda name, x, _: watch(name, x), only_watches=True)

    @contextmanager
    def ruled_by(
        self, rule: Rule, domain: Tensor | None = None, only_watches: bool = False
    ) -> Iterator[Callable[[int], Change]]:
        """While it lasts, the model runs under the rule. Yields what gives a domain's latest scales.

        With each image's `domain`, the rule gives a row for each of those. Without, all are domain 0.
        """
        norms, names = self.norms, {norm.module: name for name, norm in self.normed.items()}
        affines, outputs = dict[int, Pair](), dict[str, Tensor]()

        def columns(i: int, x: Measurable) -> Columns:
            norm, name = norms[i], names.get(norms[i].module)
            own, stored = norm.affine, norm.stored
            if name is None or 0 in x.shape:
                return Columns(*own)
            if not (pair := rule(name, x if stored else _standardised(norm, x), Affine(*own, *stored or ()))):
                return Columns(*own)
            affines[i] = pair
            return Columns(*pair, domain)

        def after(name: str, layer: Any, _: Any, y: Tensor) -> Tensor | None:
            # The head's scores count only if there is a row of them for each image.
            is_head = name == self.head
            if not y.numel() or (
                is_head and not (y.dim() > 1 and y.shape[1] == len(layer.bias) == y[0].numel())
            ):
                return None
            if not (pair := rule(name, y.flatten(1) if is_head else y, Affine())) or layer.bias is None:
                return None
            outputs[name] = torch.stack(pair, -2)
            return scaled(y, outputs[name] if domain is None else outputs[name][domain])

        def so_far(row: int) -> Change:
            def own(values: Tensor) -> Tensor:
                return values if domain is None else values[row]

            pairs = [[*map(own, affines[i])] if i in affines else norm.affine for i, norm in enumerate(norms)]
            scales = {name: own(values) for name, values in outputs.items()}
            return Change(widened(joined(pairs)) if self.normed else None, outputs=scales)

        with ExitStack() as stack:
            if self.normed:
                stack.enter_context(norms.lend(Measuring(columns, only_watches)))
            for name, module in self.outputs.items():
                stack.enter_context(module.register_forward_hook(partial(after, name)))
            yield so_far


def scaled(values: Tensor, pairs: Tensor) -> Tensor:
    """`pairs` are a scale and a shift for each channel, [2, C], or one such for each image."""
    scale, shift = pairs.view(-1, 2, pairs.shape[-1], *[1] * (values.dim() - 2)).unbind(1)
    return shift.addcmul(values, scale).to(values.dtype)


def _standardised(norm: Norm, x: Any) -> Tensor:
    """An instance norm is a group norm with a group for each channel."""
    return F.group_norm(x, getattr(norm.module, "num_groups", norm.width), eps=norm.eps)


def _takes_part(layer: Any) -> bool:
    return (
        isinstance(layer, _CONVOLUTION)
        and _is_plain(layer)
        and (layer.bias is not None or cuts_patches(layer))
    )


def _is_plain(layer: nn.Module) -> bool:
    """It computes with its own weight as it stands, a row for each output, so a change folds into that."""
    is_known = type(layer).__module__.startswith(_PLAIN) and isinstance(layer, nn.Linear | _CONVOLUTION)
    return is_known and "weight" in layer._parameters and not getattr(layer, "transposed", False)
