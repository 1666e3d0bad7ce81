"""What EATA, SAR and CoTTA share as methods: plain training, then a stream of adaptation/ on each domain."""

from collections.abc import Callable
from dataclasses import dataclass

from mabn_fast.adaptation.online import Stream
from mabn_fast.errors import UserError
from mabn_fast.methods.base import Method, Task
from mabn_fast.methods.options import Options, option
from mabn_fast.methods.sessions import Adapt, Session, StreamSession
from mabn_fast.models.network import Network
from mabn_fast.nn.norms import Norms


@dataclass(frozen=True, kw_only=True)
class OnlineOptions(Options):
    online_lr: float | None = option(
        None, "The rate at test time. Default: the authors'.", "test", risk="overflow", usual=1e-2
    )


class Online(Method):
    options: OnlineOptions
    needs_classes = True
    trains_plainly = True

    def __init__(self, network: Network, task: Task, options: OnlineOptions) -> None:
        super().__init__(network, task, options)
        if not Norms.every(network):
            raise UserError("it steps on the norms' gamma and beta, and this backbone has none.")

    @classmethod
    def check(cls, options: OnlineOptions) -> None:
        if options.tent != "off":
            raise UserError("it takes its own steps on each test batch, so --tent can't follow it.")

    @classmethod
    def follows_any_training(cls) -> bool:
        return True

    def open(self, graphed: Callable[[Adapt], Adapt], with_tent: bool = True) -> Session:
        return StreamSession(self.stream(Norms.every(self.network)))

    def stream(self, norms: Norms) -> Stream:
        raise NotImplementedError

    def rate(self, default: float) -> float:
        return default if self.options.online_lr is None else self.options.online_lr
