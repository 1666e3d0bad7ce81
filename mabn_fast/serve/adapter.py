"""A model in use: adapting it to a site, and predicting."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby, islice, repeat
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from mabn_fast import migrations
from mabn_fast.adaptation.logits import Task, scores_in, tensors_in
from mabn_fast.adaptation.modes import own_modes
from mabn_fast.adaptation.protocol import Adaptation, Support
from mabn_fast.adaptation.reference import FEWEST, IMAGES, Reference
from mabn_fast.adaptation.registry import ADAPTATIONS
from mabn_fast.adaptation.site import NO_CHANGE, Change, Site
from mabn_fast.adaptation.steps import InnerLoss
from mabn_fast.adaptation.subject import Subject
from mabn_fast.data.stream import Skip, readable, warn_of
from mabn_fast.engine.destination import check_destination
from mabn_fast.engine.storage import load_tensors
from mabn_fast.errors import UnreadableImage, UserError
from mabn_fast.serve import answers, learning, sharing
from mabn_fast.serve.checking import check_folded, needs_passes_alone
from mabn_fast.serve.drawing import distinct, draw, shuffled
from mabn_fast.serve.inputs import each_image
from mabn_fast.serve.module import open_module
from mabn_fast.serve.outputs import joined
from mabn_fast.serve.readers import Keep, OneImage, Preprocess, for_files
from mabn_fast.serve.served import Served

Sites = Site | Sequence[Site | None] | None


class Adapter:
    """Adapts any model to a site, from unlabeled images. It works on a copy of the model, in eval mode.

    `preprocess` turns a PIL image into a tensor, so that files work too, and `classes` names the outputs.
    `reference` is images on which the model works, with which sites are compared. With it, any model adapts.
    `learned` is a file that `save` wrote, and `inner_loss` the one that it was fitted with, if any.
    `task` is "classification", "multi-label" or "regression". A transformers model's config states its own.
    `value_range` gives black and white in images of more than 8 bits, and `stack` how to read a stack.
    `images` are paths, bytes, PIL images, arrays or tensors: one, or a list, a dataset or a loader of them.
    `site` is one site, or a list with one site or None for each image. Threads may share an adapter.

    The model is never changed, and later changes to it don't reach the adapter. The copy has its device and
    precision, without `torch.compile`'s or a data-parallel wrapper, and follows the program's TF32 setting.
    On a CPU, calls with few images may make it keep a second, packed copy of its convolutions' weights, and
    calls of one shape get faster after some dozens, with the same results.
    An adapter can be pickled if its `preprocess` can. In a forked process it sets torch to one thread, as
    torch's threads don't survive a fork.

    An image's outputs never depend on the others of its batch. A model that mixes them gets one image a pass,
    and a batch norm with no running statistics is refused unless `batch_size` is 1. Images of different sites
    share a pass only in a classifier with `classes` or a reference.

    Where a target could be taken for an image, the call is refused: in a list or a generator, a tuple of two
    images or a group of three or more batches; and a batch [3, 3, H, W] paired with a tensor [3, H, W]. An
    array of pixels has 8 or 16 bits, or floats from 0 to 1. A run of other channels takes TIFF files, or
    tensors and arrays with their channels first, and a PovertyMap run .npz files.

    The class scores are the output itself, its `logits`, or a dict's `out`. In a tuple, they are the first
    tensor with a column for each of `classes`. A transformers model's task is read as its `pipeline` reads
    it.
    """

    def __init__(
        self,
        model: nn.Module | Served,
        preprocess: Preprocess | None = None,
        classes: Iterable[str] | None = None,
        learned: str | PathLike[str] | None = None,
        inner_loss: InnerLoss | None = None,
        *,
        reference: Any = None,
        batch_size: int | None = None,
        task: Task | None = None,
        value_range: tuple[float, float] | None = None,
        stack: str | int | None = None,
    ) -> None:
        with own_modes():
            self.served = (
                model if isinstance(model, Served) else open_module(model, preprocess, classes, task)
            )
            self.learned, stored = learning.restored(self.served, learned, inner_loss)
        self.served.reader.choose(value_range, stack)
        self.batch_size = self.served.batch_size if batch_size is None else batch_size
        self.classes = self.served.classes  # in the order of the probabilities
        self.reference = (stored or self.served.reference) if reference is None else self._measured(reference)

    @own_modes()
    def _measured(self, images: Any) -> Reference:
        served, faults = self.served, list[UnreadableImage]()
        if learning.is_saved(images):
            return learning.reference_in(served, images)
        served.require_plain("takes no reference")
        read = self._drawn(each_image(images, served.reader), IMAGES, faults.append)
        warn_of(faults, any_left=bool(read))
        if (count := distinct(read)) < FEWEST:
            raise UserError(f"A reference needs at least {FEWEST} different images, and got {count}.")
        with served.borrowed() as subject:
            reference = Reference.measure(subject.norms, served.batches(read, self.batch_size), subject.task)
        if reference is None:
            raise UserError(f"{served.name} overflows on the reference images. {served.overflow}")
        return reference

    @property
    def batch_size(self) -> int:
        """The most images in one pass."""
        return self._batch_size

    @batch_size.setter
    def batch_size(self, value: int) -> None:
        self._batch_size = check_count("batch_size", value)

    def adapt(self, images: Any, support: int | None = None, method: str | None = None) -> Site:
        """Adapt to one site's unlabeled images, or to `support` of them, drawn at random.

        Unless the site's advice is "use", it leaves the model as it was. A `method` that you name, such as
        "adabn", is applied whatever the advice. An unreadable image is skipped, and another drawn.

        Images are drawn and ordered by a hash of their content, so a file and its decoded pixels give
        different draws. Without `support`, up to 512 MB of them are used. Of over 2,048, `support` draws
        among that many. Another image stands in for an unreadable one only from a folder, a manifest or a
        list. A site of more than one batch depends a little on `batch_size`. A run whose method adapts draws
        its own --support.
        """
        served = self.served
        support = served.support if support is None else check_count("The support", support)
        faults = list[UnreadableImage]()
        with own_modes():
            site = self.adapt_to(each_image(images, served.reader), support, method, faults.append)
        warn_of(faults, any_left=site is not None)
        if site is None:
            raise UserError("There are no images to adapt to.")
        if site.advice == "unusable":
            warnings.warn(site.reason, stacklevel=2)
        return site

    def adapt_to(
        self, sources: Iterable[OneImage], count: int | None, method: str | None, skip: Skip, **how: Any
    ) -> Site | None:
        """@private"""
        return self.adapt_to_each([sources], count, method, skip, **how)[0]

    def adapt_to_each(
        self,
        sites: Iterable[Iterable[OneImage]],
        count: int | None,
        method: str | None,
        skip: Skip,
        threaded: bool = False,
        on_trial: bool = False,
        keep: Keep | None = None,
    ) -> list[Site | None]:
        """To `count` of each one's images, whatever their order. None where none is readable.

        A site `on_trial` keeps its change whatever the advice, for labels to decide on. `keep` gets each
        image that a prediction would read the same.

        @private
        """
        drawn = [self._drawn(sources, count, skip, threaded, keep) for sources in sites]
        supports = [
            Support(own, self.batch_size, self.served.prepare, self.reference) for own in drawn if own
        ]
        choose = partial(self._adaptation, method=method)
        adapted = iter(sharing.adapted(self.served, supports, choose, method, on_trial))
        return [next(adapted) if own else None for own in drawn]

    def _drawn(
        self,
        sources: Iterable[OneImage],
        count: int | None,
        skip: Skip,
        threaded: bool = False,
        keep: Keep | None = None,
    ) -> list[Tensor]:
        served = self.served
        drawn, reader = draw(sources, count, served.seed), partial(served.reader.for_adapting, as_usual=keep)
        read = readable(drawn, reader, skip, threaded=threaded, most=count)
        return shuffled((image for _, image in read), served.seed)

    def _adaptation(self, subject: Subject, method: str | None) -> Adaptation:
        if method is None:
            chosen = self.learned if self.learned and self.learned.is_kept else subject.default
        elif method == self.served.method and subject.own:
            chosen = subject.own
        elif isinstance(method, str) and method in ADAPTATIONS:
            chosen = ADAPTATIONS[method]()
        else:
            raise UserError(
                f"Unknown method {method!r}. Choose {', '.join(ADAPTATIONS)}, a run's own, or none."
            )
        if chosen is not subject.own:
            self.served.require_plain("makes no such sites")
        return chosen

    def fit(
        self,
        dataset: Any,
        steps: int = 200,
        *,
        loss: Callable[[Any, Any], Tensor] | None = None,
        inner_loss: InnerLoss | None = None,
        method: str | None = None,
        support: int = 24,
        query: int = 12,
        domains: int = 1,
        shift: float = 1.5,
        seed: int = 0,
        bf16: bool = False,
        checkpoint: str | Path | None = None,
        graphs: bool = True,
        progress: bool = True,
    ) -> Self:
        """Meta-train, afresh, how this adapter adapts. The model's weights stay as they are.

        The items of `dataset` are source images, (image, target) or (image, target, domain). Each step shifts
        `domains` groups of them, adapts to `support` images of each, and scores `query` others by
        `loss(outputs, targets)`. Without targets, it learns to restore what the model gave before the shift.
        `inner_loss(outputs)` adds a gradient step to adapting. An interrupted fit goes on from `checkpoint`.

        A loader gives the items of its sampler, and can't have a `collate_fn`. The shifts move no pixel, so
        masks and boxes stay valid. In a mask, an index that names no output is void. Targets that are all 0
        or 1, or of any other kind than classes, masks and numbers, need a `loss`. Without targets, that gets
        the unshifted outputs in their place.

        A checkpoint knows the images by their content and the loss by its first value, and refuses others. If
        a dataset's transforms draw from a generator of their own, it knows only their number, classes and
        domains, and the loss's name. It is removed at the end.
        """
        from mabn_fast.serve.fitting import Fitting  # adapting loads no progress bar or sampler
        from mabn_fast.serve.sources import Sources

        served = self.served
        counts = {"steps": steps, "support": support, "query": query, "domains": domains}
        steps, support, query, domains = (check_count(*each, unit="") for each in counts.items())
        if not (isinstance(shift, Real) and 0 <= float(shift) <= 10):
            raise UserError(f"shift must be a number from 0 to 10, but is {shift!r}.")
        if not (isinstance(seed, Integral) and int(seed) >= 0):
            raise UserError(f"seed must be a whole number, and not negative, but is {seed!r}.")
        learning.check_function("loss", loss, "outputs", "targets")
        if checkpoint is not None:
            learning.check_path("checkpoint", checkpoint)
        shift, seed = float(shift), int(seed)
        path = None if checkpoint is None else check_destination(checkpoint, served.files)
        with own_modes(), served.borrowed() as subject:
            learned = learning.untrained(served, method, inner_loss)
            sources = Sources(
                dataset, served.reader, lambda images: served.batches(images, len(images)), seed
            )
            fitting = Fitting(learned, subject, sources, loss, domains, support, query, shift, self.reference)
            fitting.run(served.identity, steps, seed, bf16, path, graphs, quiet=not progress)
        self.learned = learned
        return self

    def save(self, path: str | Path) -> None:
        """The reference and any fit, for `Adapter(model, learned=path)`. It holds no image or weight."""
        with own_modes():
            learning.save(self.served, self.learned, self.reference, path)

    @own_modes()
    def load_site(self, path: str | Path) -> Site:
        """A file that `Site.save` or a command wrote. One of other weights is refused."""
        tensors, metadata = load_tensors(Path(path).expanduser(), "site")
        site = Site(Change.of(tensors), **migrations.site(metadata))
        if site.model != self.served.identity:
            raise UserError(
                f"{path} was adapted from another model than {self.served.name}. Adapt this one anew."
            )
        return site

    def outputs(self, images: Any, site: Sites = None) -> Any:
        """Whatever the model returns, for all the images: logits, masks, boxes, embeddings."""
        with own_modes():
            results = list(self.each_batch(self._read(images, site), site))
        if not results:
            raise UserError("There are no images.")
        return joined([outputs for outputs, _ in results], [count for _, count in results])

    def predict(self, images: Any, site: Sites = None) -> list[Any]:
        """Each image's class: its name or, without `classes`, its index. For a multi-label task, a list of
        those that are more likely than not. For regression, its value, or a list if there are several."""
        return answers.predictions(self.served, self.scores_of(self._read(images, site), site))

    def probabilities(self, images: Any, site: Sites = None) -> Tensor:
        """[images, classes], on the CPU. For a multi-label task, each label has a probability of its own."""
        return answers.probabilities(self.served, self.scores_of(self._read(images, site), site))

    def changed(self, images: Any, site: Site) -> list[int | str]:
        """The images whose prediction the site changes: a file by its path, and any other by its position.

        A detector's prediction has changed if its number of sure detections of some class has.
        """
        with own_modes():
            return for_files("serve.scorer").changed(self, each_image(images, self.served.reader), site)

    def score(self, labelled: Any, site: Site | Mapping[str, Site | None] | None = None) -> dict[str, Any]:
        """The figures before and after adapting, with their intervals, as the command writes them.

        `labelled` is a folder or a manifest, a dataset, loader or list of (image, target) or of
        (image, target, site's name), or a tuple of those columns. A target may be None.
        `site` is one for all the images, or a dict of them by name.

        A label may have _ for a space, or be one of ImageNet's synonyms or timm's label names. One that fits
        several classes is refused, and a class that the model lacks counts as wrong. An `ImageFolder`'s
        classes go by their names. Every row of a manifest is scored, whatever its split.

        Your own segmenter returns [images, classes, height, width], and your own detector what torchvision's
        do. Its `preprocess` may resize, but must not crop or pad. Masks of only 0 and 255 are refused.

        Means over classes take those among the labels. The intervals of accuracy are Agresti and Coull's, and
        Bonett and Price's for a change. Those of other tasks come from leaving out each tenth of the images.
        """
        with own_modes():
            return for_files("serve.scorer").score(self, labelled, site)

    def folded(self, site: Site | None = None, images: Any = None) -> nn.Module:
        """A stock copy of the model, in eval mode, with the site in its gamma and beta.

        It is checked against `outputs`: on `images`, or else on the latest that were seen or on made-up ones.

        It is refused if they differ by over 0.1% of an output's largest value, as for a model that reads a
        norm's gamma outside that norm, or a site that gives a negative gamma to a norm that has none. Norms
        that shared a gamma each have their own afterwards. A run's copy takes normalised images.
        """
        with own_modes():
            model = self.served.folded(change := self.change_of(site))
            if change or images is not None:
                check_folded(self.served, model, change, None if images is None else self._read(images, None))
        return model

    def scores_of(self, images: Iterable[Tensor], site: Sites) -> Tensor:
        """[images, outputs] as the model gives them, of images that the reader has read.

        @private
        """
        with own_modes():
            parts = [answers.scores(self.served, *each) for each in self.each_batch(images, site)]
        return torch.cat(parts) if parts else torch.empty(0, max(len(self.classes), 1))

    def _read(self, images: Any, site: Sites) -> Iterator[Tensor]:
        sources = each_image(images, self.served.reader)
        if isinstance(site, list | tuple) and isinstance(sources, Sequence) and len(site) != len(sources):
            raise _one_site_each(len(site), len(sources))
        yield from map(self.served.reader, sources)

    def each_batch(self, images: Iterable[Tensor], site: Sites) -> Iterator[tuple[Any, int]]:
        """Each pass's outputs, with its number of images.

        @private
        """
        served, is_list = self.served, isinstance(site, list | tuple)
        given: Any = site if is_list else [site]
        sites, seen = iter(given) if is_list else repeat(site), 0
        for batch in served.batches(images, self.batch_size):
            chunk, seen = list(islice(sites, len(batch))), seen + len(batch)
            if len(chunk) < len(batch):
                raise _one_site_each(len(given), "more")
            own_sites = {id(each): each for each in chunk}
            changes = {key: self.change_of(each).to(batch.device) for key, each in own_sites.items()}
            if needs_passes_alone(served, batch):
                passes = [[each] for each in chunk]
            elif served.mixes(changes.values(), self.reference):
                passes = [chunk]
            else:
                passes = [[*run] for _, run in groupby(chunk, id)]
            for own, part in zip(passes, batch.split(list(map(len, passes))), strict=True):
                rows = list(dict.fromkeys(map(id, own)))
                if len(rows) == 1 or not any(changes.values()):
                    outputs = served.outputs(part, changes[rows[0]])
                else:
                    domain = torch.tensor([rows.index(id(each)) for each in own], device=batch.device)
                    with served.borrowed() as subject:
                        outputs = subject.mixed(part, [changes[key] for key in rows], domain)
                served.require_finite(_deciding(outputs, served.task), "Predicting with {} gave")
                yield outputs, len(part)
        if is_list and seen < len(given):
            raise _one_site_each(len(given), seen)

    def change_of(self, site: Any) -> Change:
        """What it does to the model: nothing, unless it applies.

        @private
        """
        if site is None:
            return NO_CHANGE
        if not isinstance(site, Site):
            raise UserError(f"A site comes from adapt() or load_site(), not a {type(site).__name__}.")
        if site.model != self.served.identity:
            raise UserError(f"This site was adapted from another model than {self.served.name}.")
        self.served.require_finite(site.change.tensors, "This site of {} holds")
        return site.change if site.applies else NO_CHANGE


def check_count(name: str, value: Any, unit: str = " of images") -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        raise UserError(f"{name} must be a whole number{unit}, at least 1, but is {value!r}.")
    return int(value)


def _deciding(outputs: Any, task: Task | None) -> list[Tensor]:
    """Its tensors, with only the best of the classes' scores: -inf is how a model rules a class out."""
    scores = None if task == "regression" else scores_in(outputs)
    return [each.amax(1) if each is scores and each.numel() else each for each in tensors_in(outputs)]


def _one_site_each(sites: int, images: int | str) -> UserError:
    return UserError(f"There are {sites} sites for {images} images. Give one, or one for each.")
