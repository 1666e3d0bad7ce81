"""The advice, on faulty images and on models whose gap at each depth is known."""

from dataclasses import replace

import pytest
import torch
from adapting import support_of
from torch import nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook
from trained_models import classifier, faded, labelled

from mabn_fast import Adapter
from mabn_fast.adaptation import evidence
from mabn_fast.adaptation.guard import Guard
from mabn_fast.adaptation.learned import LearnedAdaptation
from mabn_fast.adaptation.reference import Reference
from mabn_fast.adaptation.subject import Subject
from mabn_fast.nn.norms import Norms

NO_NORMS = Norms.every(nn.Identity())


def advise(norms, batches, trained=False):
    """The verdict on the images, before any site is tried."""
    return Guard.verdicts([Guard(Subject(norms), support_of(batches), trained)])[0]


def scenes(count, size=32):
    """Smooth, and each with mean 0 and variance 1 in every channel."""
    return functional.instance_norm(torch.randn(count, 3, size, size).cumsum(2).cumsum(3))


def frames(empty):
    """32, of which the empty ones differ in light and in noise, so that none is a copy."""
    images, light = scenes(32), torch.linspace(0.6, 1.4, empty).view(-1, 1, 1, 1)
    images[:empty] = light * (scenes(1) + 0.2 * torch.randn(empty, 3, 32, 32)) + 0.2 * light
    return images


def varied(count=32):
    """Their means lie 0.5 either side of 0 and their variance is 1, so the yardstick is 0.5 deviations."""
    return 0.75**0.5 * scenes(count) + torch.tensor([-0.5, 0.5]).repeat(count // 2).view(-1, 1, 1, 1)


class Gaps(nn.ModuleList):
    """Norm i sees the images at `gaps[i]` deviations from its stored mean. Of each batch, the first `common`
    are given class 0, and the rest alternate."""

    def __init__(self, gaps, common=0):
        super().__init__(nn.BatchNorm2d(3).eval() for _ in gaps)
        self.common = common
        for norm, gap in zip(self, gaps, strict=True):
            norm.running_mean.fill_(gap)

    def forward(self, images):
        for norm in self:
            norm(images)
        places = torch.arange(len(images))
        return 9.0 * functional.one_hot(places % 2 * (places >= self.common), 2)


@pytest.mark.parametrize(
    ("quarters", "usual", "lopsided", "if_trained"),
    [
        ((0, 0, 0, 0), "unneeded", "unneeded", "unneeded"),
        ((0.6, 0.6, 0.2, 0.2), "unneeded", "unneeded", "use"),  # the model copes
        ((1, 0, 0, 0), "use", "use", "use"),  # further than any mix of classes could take it
        ((0.2, 0.4, 0.4, 0.4), "use", "unusable", "use"),  # a texture or a class: only the predictions tell
        ((0.8, 1, 1, 1.2), "use", "unusable", "use"),  # it grows with depth, as that of a class does
        ((0, 0, 0.4, 0.4), "use", "unusable", "unneeded"),
    ],
)
def test_advice_follows_the_gaps_depth_and_the_predicted_mix(quarters, usual, lopsided, if_trained):
    gaps, images = torch.tensor(quarters).repeat_interleave(2), varied()
    assert advise(Norms.every(Gaps(gaps)), [images])[0] == usual
    assert advise(Norms.every(Gaps(gaps, common=24)), [images])[0] == lopsided
    assert advise(Norms.every(Gaps(gaps)), [images], trained=True)[0] == if_trained


@pytest.mark.parametrize(("gap", "advice"), [(0.45, "unneeded"), (0.6, "use")])
def test_a_reference_gives_the_yardstick(gap, advice):
    """So the site's own images may be as alike as those of one class."""
    norms = Norms.every(Gaps([0] * 4, common=32))
    support = replace(
        support_of([0.75**0.5 * scenes(32)]), reference=Reference.measure(norms, [varied()], None)
    )
    support.reference.layers["0"][0] += gap
    assert Guard.verdicts([Guard(Subject(norms), support)])[0][0] == advice


@pytest.mark.parametrize(("empty", "advice"), [(0, "use"), (7, "use"), (8, "unusable"), (32, "unusable")])
def test_empty_frames_are_no_gross_shift(empty, advice):
    norms, images = Norms.every(Gaps([0.8] * 4 + [0.6] * 4, common=24)), frames(empty)
    verdict, reason = advise(norms, [images])
    assert verdict == advice and ("single class or scene" in reason) == (advice == "unusable")
    assert advise(norms, [images], trained=True)[0] == "use"


@pytest.mark.parametrize(("offset", "advice"), [(0, "unneeded"), (1, "use")])
def test_dead_channels_neither_inflate_nor_dilute_the_distance(offset, advice):
    model, images = Gaps([0, 0]), varied() + offset
    alive = advise(Norms.every(model), [images])
    for norm in model:
        norm.running_var[1:] = 0
    images[:, 1] *= 0.1  # one has woken, and one stays dead
    images[:, 2] = 0
    assert advise(Norms.every(model), [images]) == alive and alive[0] == advice


def test_the_sample_is_drawn_from_the_whole_stream():
    norms, usual, unusual = Norms.every(Gaps([0, 0])), varied(40), varied(40) + 2
    assert advise(norms, [usual])[0] == "unneeded"
    assert advise(norms, [usual, unusual])[0] == advise(norms, [unusual, usual])[0] == "use"


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda x: x[:7], "Too few images: adapting needs 8, and got 7."),
        (lambda x: x * 0, "16 are blank"),
        (lambda x: torch.rand(16, 3, 1, 1).expand_as(x), "16 are blank"),
        (torch.rand_like, "16 are noise"),
        (lambda x: torch.rand(16, 1, 20, 20).expand(-1, 3, -1, -1), "16 are noise"),
        (lambda x: functional.interpolate(torch.rand_like(x), 224, mode="bilinear"), "are noise"),
        (lambda x: torch.randn(16, 2, 400), "16 are noise"),
        (lambda x: x[:1] + 0.01 * torch.randn_like(x), "15 are copies"),
        (lambda x: torch.cat([x[:8], x[:8] * torch.inf]), "8 are not finite"),
    ],
)
def test_faulty_sets_are_unusable(spoil, reason):
    advice, given = advise(NO_NORMS, spoil(scenes(16)).split(5))
    assert advice == "unusable"
    assert reason in given


@pytest.mark.parametrize(
    "vary",
    [
        lambda x: x + 2 * torch.randn_like(x),  # a scene under heavy noise
        lambda x: x / 255 - 2,  # a grey level of contrast
        lambda x: (x * 40 + 128).clamp(0, 255).byte(),
        lambda x: torch.sin(torch.rand(16, 1, 1) * torch.arange(500)),
        lambda x: torch.randn(16, 10),
        lambda x: x.unflatten(2, (2, -1)),
        lambda x: x[..., :1, :1],
    ],
)
def test_unusual_images_are_usable(vary):
    assert advise(NO_NORMS, [vary(scenes(16, 64))])[0] == "use"


def test_a_few_images_are_not_judged_by_their_gaps():
    assert advise(Norms.every(Gaps([0] * 6 + [1] * 2)), [scenes(2)], trained=True)[0] == "use"


def test_overflow_is_unusable():
    model = nn.Sequential(nn.Threshold(0, torch.inf), nn.BatchNorm2d(3)).eval()
    assert advise(Norms.every(model), [scenes(8)]) == (
        "unusable",
        "The model's activations overflow on these images.",
    )


@pytest.mark.parametrize("fitted", [False, True])
@pytest.mark.parametrize(("count", "batch_size", "passes"), [(32, 32, 2), (32, 16, 3), (40, 64, 3)])
def test_the_outputs_that_it_compares_are_those_of_the_site(monkeypatch, fitted, count, batch_size, passes):
    """Where adapting has given them, they aren't worked out again."""
    adapter = Adapter(classifier(), reference=labelled(64)[0], batch_size=batch_size)
    if fitted:
        adapter.learned = LearnedAdaptation(adapter.served.subject.norms)
    compared, images, rows = [], faded(labelled(count)[0]), []
    monkeypatch.setattr(evidence, "objection", lambda _, after, *__: compared.extend(after))
    with register_module_forward_hook(
        lambda m, x, _: rows.append(len(x[0])) if type(m) is nn.Linear else None
    ):
        site = adapter.adapt(images)
    assert site.advice == "use" and sum(rows) == count + 32 * (passes - 1)
    found = torch.cat([each.values[0] for each in compared])
    assert (found[:, None] - adapter.outputs(images, site)).norm(dim=2).amin(1).max() < 1e-4
