"""A weight that stays as it is, packed once as the CPU's convolutions read it (csrc/cpu/convolution.h).

Any other weight is rearranged in the cache at each call, since an edit through `.data` changes no version.
"""

from torch import Tensor

_STRIP_BYTES = 256


class Strips:
    """They are made on first use, so a weight that no such kernel reads takes no more memory."""

    _packed: Tensor | None = None

    def serve(self, weight: Tensor) -> None:
        """For an owner who knows that nothing will edit it."""
        vars(weight)["_mabn_strips"] = self

    def of(self, weight: Tensor) -> Tensor:
        if self._packed is None:
            outputs, inputs, *taps = weight.shape
            width = _STRIP_BYTES // weight.itemsize
            packed = weight.new_zeros(-(-outputs // width), *taps, inputs, width)
            for strip, part in zip(packed, weight.detach().split(width), strict=True):
                strip[..., : len(part)] = part.permute(2, 3, 1, 0)
            self._packed = packed
        return self._packed


def strips_of(weight: Tensor) -> Tensor | None:
    strips: Strips | None = getattr(weight, "_mabn_strips", None)
    return None if strips is None else strips.of(weight)
