"""TENT (Wang et al., 2021): one step on gamma and beta for each test batch, to lower its entropy."""

from typing import ClassVar

from mabn_fast.errors import UserError
from mabn_fast.methods.base import Method
from mabn_fast.methods.options import Options


class Tent(Method):
    """Plain training. The `tent` option, which any method may set, does the rest."""

    options: Options
    defaults: ClassVar = {"tent": "batch"}
    needs_batch_norm = True
    trains_plainly = True

    @classmethod
    def check(cls, options: Options) -> None:
        if options.tent == "off":
            raise UserError("with --tent off, it is plain training. Use --method erm.")

    @classmethod
    def follows_any_training(cls) -> bool:
        return True
