"""Our method, not the paper's. It keeps MABN's contract, but meta-learns a correction to the training-free
blend (adaptation/learned.py), through the whole support pass. The network stays as the joint stage left it.

The network has memorised its source images, so each episode is given a simulated shift.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from mabn_fast.adaptation.learned import LearnedAdaptation
from mabn_fast.adaptation.meta import MetaObjective, meta_update
from mabn_fast.data import Batch
from mabn_fast.data.episodes import SKEWED
from mabn_fast.engine import Stage, Update
from mabn_fast.methods.base import Method
from mabn_fast.methods.options import MetaOptions
from mabn_fast.options import option


@dataclass(frozen=True, kw_only=True)
class MabnPlusOptions(MetaOptions):
    meta_steps: int | None = 200
    adabn: bool | None = True
    restyle: float = option(
        1.5, "Strength of the simulated shift in each episode; 0 for none.", "meta", risk="overflow"
    )
    # With no flag, as neither gained anything: a stored run may have them.
    reframe: float = option(0.0, "", "meta")
    gradient_steps: int = option(0, "", "meta")
    blend_lr: float = option(0.1, "Scales the rate of the meta stage.", "meta", risk="overflow")


class MabnPlus(Method):
    options: MabnPlusOptions
    needs = ("batch norm",)

    def meta_parts(self) -> LearnedAdaptation:
        return LearnedAdaptation(self.norms, self.options.gradient_steps)

    def adaptation(self) -> LearnedAdaptation:
        return self.learned

    def meta_loss(self, groups: Batch) -> Tensor:
        options = self.options
        episodes = groups.as_episodes(options.support, options.restyle)
        labels = groups.split(options.support)[1].labels
        return MetaObjective(self.learned, self.norms, self.task.losses, self.reference)(*episodes, labels)

    def meta_updates(self) -> list[Update]:
        scale = self.options.blend_lr / MabnPlusOptions.blend_lr
        update = meta_update(self.learned, self.meta_loss, self.options.meta_batch, scale)
        return [replace(update, draw=replace(self.episodes, skewed=SKEWED if self.task.classes else 0))]

    def meta_stage(self) -> Stage:
        """It keeps its last step, which runs/meta_check.py then compares with the blend."""
        return replace(super().meta_stage(), schedule="cosine", keeps_best=False)
