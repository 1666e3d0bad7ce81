"""`Adapter.fit`: meta-trains the adaptation of any model, on the loop that `train` uses."""

import signal
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
from rich.console import Console
from torch import Tensor
from torch.utils import _pytree as pytree

from mabn_fast import engine
from mabn_fast.adaptation.learned import CLIP, RATE, LearnedAdaptation
from mabn_fast.adaptation.logits import logits_of
from mabn_fast.adaptation.steps import by_domain, outputs_by_domain, total
from mabn_fast.data.episodes import episodes
from mabn_fast.deploy.sources import Sources
from mabn_fast.engine.progress import progress_bar
from mabn_fast.errors import UserError
from mabn_fast.nn.fusable import Fusable
from mabn_fast.nn.norms import Columns, Norms

Loss = Callable[[Any, Any], Tensor]  # of the outputs and the targets of one domain's query images


class Fitting:
    """Building one tries an episode's images on the model, so that a mistake shows before the loop starts."""

    def __init__(
        self,
        learned: LearnedAdaptation,
        norms: Norms,
        sources: Sources,
        loss: Loss | None,
        domains: int,
        support: int,
        query: int,
        shift: float,
    ) -> None:
        self.learned, self.norms, self.sources = learned, norms, sources
        self.domains, self.support, self.query, self.shift = domains, support, query, shift
        rows, _ = next(sources.batches(1, 1, 3, range(1)))
        images, targets = sources.fetch(rows, 1)
        self.dtype, self.layout = images.dtype, pytree.tree_structure(targets)
        self.has_targets = targets is not None
        outputs, self.mixes = _probed(norms, images[0, 1:])
        self.loss = loss or _usual_loss(outputs, targets, sources.classes)

    def run(
        self, name: str, steps: int, seed: int, bf16: bool, checkpoint: Path | None, graphs: bool, quiet: bool
    ) -> None:
        device = next(self.learned.parameters()).device
        with (
            engine.World.start(device) as world,
            TemporaryDirectory() as folder,
            torch.random.fork_rng([device] if device.type == "cuda" else []),  # the loop seeds each step
            progress_bar(Console(stderr=True, quiet=quiet or not world.is_main), "fit", steps) as bar,
        ):
            self.domains = max(self.domains, world.size)
            parameters: list[Tensor] = [*self.learned.parameters()]
            update = engine.Update(
                self._step_loss, [(parameters, RATE * self.domains**0.5)], separable=True, clip=CLIP
            )
            stage = engine.Stage(
                name, steps, self.learned, [update], partial(self._batches, world, steps), None, 1
            )
            stage.decay, stage.rate = partial(engine.cosine, steps), "the scale of the loss or of the images"
            path = checkpoint or Path(folder, "checkpoint.safetensors")
            try:
                engine.train(
                    stage,
                    world=world,
                    checkpoint=path,
                    seed=seed,
                    precision="bf16" if bf16 else "fp32",
                    graphs=graphs,
                    micro_batch=None if self.mixes else 1,
                    log_every=10,
                    report=bar.show,
                )
            except engine.Interrupted as stop:
                signal.raise_signal(stop.signal)  # the program's own handler is back in place
                raise
            except UserError as error:
                raise UserError(_in_python(str(error))) from error
            world.on_main(path.unlink)  # or a later fit would find itself finished

    def _batches(self, world: engine.World, steps: int, done: int) -> Iterator[list[engine.Tensors]]:
        for rows, noise in self.sources.batches(self.domains, self.support, self.query, range(done, steps)):
            rows = world.share(rows, separable=True)
            images, targets = self.sources.fetch(rows, self.support)
            leaves = pytree.tree_leaves(targets) if self.has_targets else []
            batch = {f"target {i}": leaf.unflatten(0, (len(rows), -1)) for i, leaf in enumerate(leaves)}
            yield [batch | {"images": images, "noise": world.share(noise, separable=True)}]

    def _step_loss(self, batch: engine.Tensors) -> Tensor:
        images, norms = batch["images"], self.norms
        precise = images.to(torch.promote_types(images.dtype, torch.float32))
        support, counts, query = episodes(precise, batch["noise"].to(precise.dtype), self.support, self.shift)
        if self.has_targets:
            leaves = [batch[f"target {i}"].flatten(0, 1) for i in range(self.layout.num_leaves)]
            targets = pytree.tree_unflatten(leaves, self.layout)
        else:
            with torch.no_grad():
                targets = norms.model(images[:, self.support :].flatten(0, 1))
        tables = self.learned(norms, support.to(self.dtype), counts)
        pairs = outputs_by_domain(norms, tables, query.to(self.dtype)), by_domain(targets, len(tables))
        return total([*map(self.loss, *pairs)], "loss") / self.domains


def _probed(norms: Norms, images: Tensor) -> tuple[Any, bool]:
    """The outputs, and whether domains can share a pass: only fused norms with a row an image let them."""
    rows = set()

    def columns(i: int, x: Tensor) -> Columns:
        rows.add(len(x) if isinstance(norms[i].module, Fusable) else None)
        return Columns(*norms[i].affine)

    with norms.lend(columns):
        outputs = norms.model(images)
    leaves = pytree.tree_leaves(outputs)
    rows |= {len(leaf) if isinstance(leaf, Tensor) and leaf.dim() else None for leaf in leaves}
    return outputs, rows == {len(images)} and not isinstance(outputs, list)


def _usual_loss(outputs: Any, targets: Any, classes: range) -> Loss:
    scores = _scores(outputs)
    if scores is None:
        raise UserError("This model returns no scores that fit can compare. Give it loss(outputs, targets).")
    is_classifier = scores.dim() > 1 and scores.shape[1] > 1
    if targets is None:
        return _disagreement if is_classifier else lambda new, old: _squared_error(new, _scores(old))
    if isinstance(targets, Tensor) and targets.is_floating_point() and targets.numel() == scores.numel():
        return _squared_error
    if isinstance(targets, Tensor) and not targets.is_floating_point() and is_classifier:
        if classes and not 0 <= classes[0] <= classes[-1] < scores.shape[1]:
            raise UserError(
                f"The classes run from {classes[0]} to {classes[-1]}, for {scores.shape[1]} outputs."
            )
        if targets.shape == scores[:, 0].shape:
            return _cross_entropy
    found = f"{list(targets.shape)} in {targets.dtype}" if isinstance(targets, Tensor) else "of several parts"
    raise UserError(
        f"No usual loss compares outputs {list(scores.shape)} with targets {found}. "
        "Give fit a loss(outputs, targets)."
    )


def _scores(outputs: Any) -> Any:
    return outputs if isinstance(outputs, Tensor) else logits_of(outputs)


def _cross_entropy(outputs: Any, labels: Tensor) -> Tensor:
    """A mask's labels that name no output, such as 255, are void."""
    scores = _scores(outputs)
    labels = torch.where((labels >= 0) & (labels < scores.shape[1]), labels.long(), -1)
    return F.cross_entropy(scores, labels, ignore_index=-1, reduction="none")


def _disagreement(outputs: Any, unshifted: Any) -> Tensor:
    """Over all the logits. A cross-entropy would reward favouring the few classes that the sources show."""
    new, old = (_scores(each) for each in (outputs, unshifted))
    new, old = ((each - each.mean(1, keepdim=True)).flatten() for each in (new, old))
    return 100 * (1 - F.cosine_similarity(new, old, dim=0))  # so that the clip evens out the episodes


def _squared_error(outputs: Any, values: Tensor) -> Tensor:
    scores = _scores(outputs)
    return (scores - values.reshape_as(scores).to(scores.dtype)).square()


def _in_python(message: str) -> str:
    """The loop's advice names the flags of the train command."""
    message = message.replace("--micro-batch or --image-size", "domains, support or query")
    return message.replace("Run with --no-graphs", "Pass graphs=False")
