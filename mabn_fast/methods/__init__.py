"""One file a method: its options, its stages, and how it adapts. No I/O."""

from mabn_fast.methods.adabn import AdaBn
from mabn_fast.methods.alignnorm import AlignNorm
from mabn_fast.methods.arm_bn import ArmBn
from mabn_fast.methods.arm_cml import ArmCml
from mabn_fast.methods.arm_ll import ArmLl
from mabn_fast.methods.base import Method
from mabn_fast.methods.coral import Coral
from mabn_fast.methods.cotta import Cotta
from mabn_fast.methods.d_sam import DSam
from mabn_fast.methods.dsbn import Dsbn
from mabn_fast.methods.dson import Dson
from mabn_fast.methods.eata import Eata
from mabn_fast.methods.epi_fcr import EpiFcr
from mabn_fast.methods.group_dro import GroupDro
from mabn_fast.methods.ibn import Ibn
from mabn_fast.methods.invarnorm import InvarNorm
from mabn_fast.methods.irm import Irm
from mabn_fast.methods.jigen import Jigen
from mabn_fast.methods.mabn import Mabn
from mabn_fast.methods.mabn_plus import MabnPlus
from mabn_fast.methods.masf import Masf
from mabn_fast.methods.meta_dmoe import MetaDmoe
from mabn_fast.methods.metareg import MetaReg
from mabn_fast.methods.mmld import Mmld
from mabn_fast.methods.pair import Pair
from mabn_fast.methods.sar import Sar
from mabn_fast.methods.shared_norm import SharedNorm
from mabn_fast.methods.switchable_norm import SwitchableNorm
from mabn_fast.methods.tent import Tent

METHODS: dict[str, type[Method]] = {
    "mabn": Mabn,
    "mabn-plus": MabnPlus,
    "erm": SharedNorm,
    "coral": Coral,
    "group-dro": GroupDro,
    "irm": Irm,
    "pair": Pair,
    "arm-bn": ArmBn,
    "arm-cml": ArmCml,
    "arm-ll": ArmLl,
    "meta-dmoe": MetaDmoe,
    "adabn": AdaBn,
    "tent": Tent,
    "eata": Eata,
    "sar": Sar,
    "cotta": Cotta,
    "dsbn": Dsbn,
    "dson": Dson,
    "invarnorm": InvarNorm,
    "alignnorm": AlignNorm,
    "ibn": Ibn,
    "switchable-norm": SwitchableNorm,
    "jigen": Jigen,
    "masf": Masf,
    "metareg": MetaReg,
    "mmld": Mmld,
    "epi-fcr": EpiFcr,
    "d-sam": DSam,
}
