"""One file a method: its options, its stages, and how it adapts. No I/O."""

from mabn_fast.methods.adabn import AdaBn
from mabn_fast.methods.alignnorm import AlignNorm
from mabn_fast.methods.arm_bn import ArmBn
from mabn_fast.methods.arm_cml import ArmCml
from mabn_fast.methods.arm_ll import ArmLl
from mabn_fast.methods.base import Method
from mabn_fast.methods.coral import Coral
from mabn_fast.methods.dsbn import Dsbn
from mabn_fast.methods.dson import Dson
from mabn_fast.methods.group_dro import GroupDro
from mabn_fast.methods.invarnorm import InvarNorm
from mabn_fast.methods.irm import Irm
from mabn_fast.methods.mabn import Mabn
from mabn_fast.methods.mabn_plus import MabnPlus
from mabn_fast.methods.shared_norm import SharedNorm
from mabn_fast.methods.tent import Tent

METHODS: dict[str, type[Method]] = {
    "mabn": Mabn,
    "mabn-plus": MabnPlus,
    "erm": SharedNorm,
    "coral": Coral,
    "group-dro": GroupDro,
    "irm": Irm,
    "arm-bn": ArmBn,
    "arm-cml": ArmCml,
    "arm-ll": ArmLl,
    "adabn": AdaBn,
    "tent": Tent,
    "dsbn": Dsbn,
    "dson": Dson,
    "invarnorm": InvarNorm,
    "alignnorm": AlignNorm,
}
