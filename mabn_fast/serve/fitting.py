"""`Adapter.fit`: meta-trains the adaptation of any model, on the loop that `train` uses."""

import signal
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from rich.console import Console
from torch import Tensor
from torch.utils import _pytree as pytree

from mabn_fast import engine
from mabn_fast.adaptation.learned import LearnedAdaptation
from mabn_fast.adaptation.meta import TRIALS, Loss, MetaObjective, Trial, beats_default, meta_update
from mabn_fast.adaptation.precision import widened
from mabn_fast.adaptation.reference import Reference
from mabn_fast.adaptation.site import Change
from mabn_fast.adaptation.steps import total
from mabn_fast.adaptation.subject import Subject
from mabn_fast.data.episodes import Episodes, episodes
from mabn_fast.engine import failures
from mabn_fast.engine.progress import progress_bar
from mabn_fast.engine.storage import checksum
from mabn_fast.errors import UserError
from mabn_fast.nn.fusable import Fusable
from mabn_fast.nn.norms import Columns, Norms
from mabn_fast.serve.losses import errors, usual_loss
from mabn_fast.serve.sources import Sources, seeded

_REMEDIES = {
    failures.OutOfMemory: "Lower domains, support or query.",
    failures.Diverged: "Lower the scale of the loss or of the images.",
    failures.Uncapturable: "Pass graphs=False.",
    failures.ForeignCheckpoint: "It is of a fit with another model, dataset, loss or argument.",
}
TRIAL_SUPPORT = 32


class Fitting:
    """Building one tries an episode's images on the model, so that a mistake shows before the loop starts."""

    def __init__(
        self,
        learned: LearnedAdaptation,
        subject: Subject,
        sources: Sources,
        loss: Loss | None,
        domains: int,
        support: int,
        query: int,
        shift: float,
        reference: Reference | None = None,
    ) -> None:
        self.reference, learned.referenced = reference, reference is not None
        self.learned, self.subject, self.sources = learned, subject, sources
        self.domains, self.support, self.query, self.shift = domains, support, query, shift
        rows, _ = next(sources.batches(1, 1, 3, range(1)))
        images, targets = sources.fetch(rows, 1)
        self.device, self.dtype, self.layout = images.device, images.dtype, pytree.tree_structure(targets)
        self.has_targets = targets is not None
        outputs, self.mixes = _probed(subject.norms, images[0, 1:])
        learned.imitates = targets is None and loss is None
        if learned.imitates and query < 2:
            raise UserError("Without targets, query must be at least 2, to compare outputs with their mean.")
        self.loss = loss or usual_loss(outputs, targets, sources.classes, sources.are_binary)

    def run(
        self,
        model: str,
        steps: int,
        seed: int,
        bf16: bool,
        checkpoint: Path | None,
        graphs: bool,
        quiet: bool,
    ) -> None:
        """`model` identifies its weights."""
        device = self.device
        with (
            engine.World.start(device) as world,
            TemporaryDirectory() as folder,
            torch.random.fork_rng([device] if device.type == "cuda" else []),  # the loop seeds each step
            progress_bar(Console(stderr=True, quiet=quiet or not world.is_main), "fit", steps) as bar,
        ):
            self.domains = max(self.domains, world.size)
            recipe = self.domains, self.support, self.query, self.shift, steps, seed, bf16
            about = {"model": model, "recipe": recipe, "sources": self.sources.fingerprint}
            about["losses"] = world.on_main(self._losses_mark)
            update = meta_update(self.learned, self._step_loss, self.domains)
            path = checkpoint or Path(folder, "checkpoint.safetensors")
            try:
                engine.train(
                    engine.Stage("fit", steps, self.learned, [update], "cosine"),
                    partial(self._batches, world, steps),
                    world=world,
                    checkpoint=path,
                    seed=seed,
                    identity={"fit": checksum(self.learned.state_dict(), about)},
                    precision="bf16" if bf16 else "fp32",
                    graphs=graphs,
                    micro_batch=None if self.mixes else 1,
                    log_every=10,
                    report=bar.show,
                )
            except engine.Interrupted as stop:
                signal.raise_signal(stop.signal)  # the program's own handler is back in place
                raise
            except failures.Failure as failure:
                raise UserError(f"{failure.cause} {_REMEDIES[type(failure)]}") from failure
            self.learned.is_kept = world.on_main(partial(self._holds_up, min(steps, TRIALS)))
            world.on_main(path.unlink)  # or a later fit would find itself finished
        if not self.learned.is_kept:
            warnings.warn(
                "The fit did no better than no fit on the images that were held out, so it isn't used. "
                "More images may help, above all of each class.",
                stacklevel=3,
            )

    def _losses_mark(self) -> list[str]:
        """Code has no checksum. So the losses are known by their names, and by the first episode's value."""
        losses = self.loss, self.learned.steps and self.learned.steps.inner_loss
        names = [getattr(loss, "__qualname__", type(loss).__qualname__) for loss in losses]
        if not self.sources.repeats:
            return names
        rows, noise = next(self.sources.batches(1, self.support, self.query, range(1)))
        batch = self._on_device(self._batch(rows, noise, self.support))
        support, counts, query = self._episodes(batch, self.support, self.shift)
        loss, _ = self._scored(
            Change(self.learned(self.subject.norms, support, counts, self.reference)[0]), query, batch
        )
        return [*names, f"{loss:.3g}"]  # few digits, as machines round apart

    def _holds_up(self, count: int) -> bool:
        return beats_default(self.learned, self.subject, self.reference, self._trials(count))

    def _trials(self, count: int) -> Iterator[Trial]:
        """Half of them have no simulated shift."""
        for number, (rows, size, noise) in enumerate(self.sources.held_out(TRIAL_SUPPORT, self.query, count)):
            batch = self._on_device(self._batch(rows, noise, size))
            support, _, query = self._episodes(batch, size, self.shift * (1 - number % 2))
            yield support, partial(self._scored, query=query, batch=batch)

    def _scored(self, change: Change, query: Tensor, batch: engine.Tensors) -> tuple[float, int]:
        """The loss and the errors. As in a step, the loss may take gradients, and must have one."""
        targets = self._targets(batch) if self.has_targets else self.subject(self._unshifted(batch))
        table = self.subject.norms.table() if change.table is None else change.table
        with torch.enable_grad():
            outputs = self.subject(query, replace(change, table=table.detach().requires_grad_()))
            return total([self.loss(outputs, targets)], "loss").item(), errors(outputs, targets)

    def _on_device(self, batch: engine.Tensors) -> engine.Tensors:
        return {name: tensor.to(self.device) for name, tensor in batch.items()}

    def _batches(self, world: engine.World, steps: int, done: int) -> Iterator[list[engine.Tensors]]:
        for drawn in self.sources.batches(self.domains, self.support, self.query, range(done, steps)):
            rows, noise = (world.share(each, separable=True) for each in drawn)
            yield [self._batch(rows, noise, self.support)]

    def _batch(self, rows: Tensor, noise: Tensor, support: int) -> engine.Tensors:
        torch.default_generator.manual_seed(seed := int(noise[0, -1] * 2**24))  # for a model that draws
        with seeded(seed):  # so that a resumed fit sees the same images
            images, targets = self.sources.fetch(rows, support)
        leaves = pytree.tree_leaves(targets) if self.has_targets else []
        batch = {f"target {i}": leaf.unflatten(0, (len(rows), -1)) for i, leaf in enumerate(leaves)}
        return batch | {"images": images, "noise": noise}

    def _episodes(self, batch: engine.Tensors, support: int, shift: float) -> Episodes:
        precise = widened(batch["images"])
        first, counts, rest = episodes(precise, batch["noise"].to(precise.dtype), support, shift)
        return Episodes(first.to(self.dtype), counts, rest.to(self.dtype))

    def _step_loss(self, batch: engine.Tensors) -> Tensor:
        objective = MetaObjective(self.learned, self.subject.norms, self.loss, self.reference)
        shifted = self._episodes(batch, self.support, self.shift)
        if self.has_targets:
            return objective(*shifted, self._targets(batch))
        return objective.restoring(*shifted, self._unshifted(batch))

    def _targets(self, batch: engine.Tensors) -> Any:
        leaves = [batch[f"target {i}"].flatten(0, 1) for i in range(self.layout.num_leaves)]
        return pytree.tree_unflatten(leaves, self.layout)

    def _unshifted(self, batch: engine.Tensors) -> Tensor:
        return batch["images"][:, -self.query :].flatten(0, 1)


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
