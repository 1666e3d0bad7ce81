"""Small sites adapt in one pass, and each gets what it would alone."""

import pytest
import torch
from simulated_sites import command, read_rows
from torch import nn
from torch.testing import assert_close

from mabn_fast import Adapter, predict
from mabn_fast.adaptation import guarded
from mabn_fast.adaptation.learned import LearnedAdaptation
from mabn_fast.serve.sharing import read_together

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def classifier(norm=nn.BatchNorm2d):
    layers = nn.Conv2d(3, 8, 3), norm(8), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), norm(16), nn.ReLU()
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)).double()
    torch.optim.swa_utils.update_bn([images(64)], model)
    with torch.no_grad():  # so that every class is predicted
        model[-1].weight *= 30
        model[-1].bias -= model.eval()(images(64)).mean(0)
    return model


def images(count, side=12):
    return torch.randn(count, 3, side, side, dtype=torch.float64).cumsum(-1).cumsum(-2) / side


def varied_sites():
    shifted = [0.5 * images(20) + 2, 0.6 * images(9) - 2, 0.4 * images(32) + 1]
    with_blanks = torch.cat([0.5 * images(14) + 3, torch.zeros(2, 3, 12, 12)])
    odd = [images(3), images(0), 0.5 * images(10, side=14) + 2, 0.5 * images(40) + 2]
    return [[*each] for each in (shifted[0], images(25), *odd, with_blanks, *shifted[1:])]


@pytest.fixture
def passes(monkeypatch):
    """The numbers of images of the sites in each."""

    def spy(subject, supports, *rest):
        seen.append([len(each.images) for each in supports])
        return adapt(subject, supports, *rest)

    seen, adapt = [], guarded.adapt_together
    monkeypatch.setattr(guarded, "adapt_together", spy)
    return seen


def assert_as_if_alone(adapter, given, method=None, **how):
    together = adapter.adapt_to_each(given, None, method, print, **how)
    for site, own in zip(together, given, strict=True):
        if (alone := adapter.adapt_to(own, None, method, print, **how)) is None:
            assert site is None
        else:
            assert repr(site) == repr(alone)
            assert_close(site.change.tensors, alone.change.tensors, equal_nan=True)
    return together


@pytest.mark.parametrize("way", ["stored", "reference", "group norm", "no norm", "learned", "steps", "adabn"])
def test_each_site_is_what_it_would_be_alone(passes, way):
    norms = {"group norm": lambda width: nn.GroupNorm(2, width), "no norm": nn.Identity}
    reference = images(64) if way in ("reference", *norms) else None
    adapter = Adapter(classifier(norms.get(way, nn.BatchNorm2d)), classes=[*"abcd"], reference=reference)
    if way in ("learned", "steps"):
        adapter.learned = LearnedAdaptation(adapter.served.subject.norms, int(way == "steps")).double()
        for parameter in adapter.learned.corrections.parameters():
            parameter.data.normal_(0, 0.1)
    together = assert_as_if_alone(adapter, varied_sites(), "adabn" if way == "adabn" else None, on_trial=True)
    assert passes[:3] == [[20, 25, 3, 16, 9, 32], [10], [40]]
    assert sum(bool(site and site.change) for site in together) == 8


def test_only_the_sites_that_need_it_are_in_the_second_pass():
    adapter, rows = Adapter(classifier(), classes=[*"abcd"], reference=(known := images(64))), []
    given = [[*0.5 * images(20) + 2], [*known[:30]], [*images(3)], [*0.6 * images(12) - 2]]
    together = assert_as_if_alone(adapter, given)
    assert [site.advice for site in together[1:3]] == ["unneeded", "unusable"]
    with adapter.served.borrowed() as subject:
        subject.norms.model.register_forward_pre_hook(lambda _, x: rows.append(len(x[0])))
    adapter.adapt_to_each(given, None, None, print)
    assert rows == [62, 32]


def test_a_site_that_overflows_harms_no_other():
    model = classifier().float()
    model[0].weight.data[0] *= 1e6
    adapter = Adapter(model, classes=[*"abcd"], reference=images(64).float())
    usual = [*(0.5 * images(20) + 2).float()]
    first, second = (
        adapter.adapt_to_each([usual, [*(scale * images(20)).float()]], None, None, print)
        for scale in (1, 1e15)
    )
    assert "overflow" in second[1].reason and repr(first[0]) == repr(second[0])
    assert_close(first[0].change.tensors, second[0].change.tensors, rtol=0, atol=0)


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.model, self.function = classifier(), function

    def forward(self, x):
        return self.function(self.model, x)


@pytest.mark.parametrize(
    "function",
    [
        lambda model, x: sum(model(torch.cat([x, x.flip(3)])).chunk(2)),
        lambda model, x: model(x) + model(x.flip(3)),
        lambda model, x: model(x / x.abs().max()),
    ],
)
def test_a_model_that_mixes_or_repeats_its_rows_takes_one_site_at_a_time(passes, function):
    assert_as_if_alone(Adapter(Around(function), classes=[*"abcd"]), varied_sites()[:2])
    assert passes[:2] == [[20], [25]]


def test_large_images_share_no_more_than_a_batch(passes, monkeypatch):
    monkeypatch.setattr("mabn_fast.serve.sharing.PIXELS", 12 * 12 * 20)
    Adapter(classifier(), classes=[*"abcd"]).adapt_to_each(
        [[*images(12)] for _ in range(5)], None, None, print
    )
    assert passes == [[12, 12], [12, 12], [12]]


def test_only_small_neighbours_are_read_together():
    counts = [9, 30, 33, 32, 32, 32, 32, 1, 20]
    assert [*read_together(counts, int, 64)] == [[9, 30], [33], [32] * 4, [1, 20]]
    assert [*read_together(counts[-3:], int, 16)] == [[32], [1], [20]]


def test_the_command_shares_passes(trained, sites, passes, tmp_path, monkeypatch):
    flags = trained(), sites, "--each-site", "--support", 8, "--out"
    passes.clear()  # of the training
    assert command(predict, *flags, tmp_path / "together.csv") == 0 and passes == [[8, 8, 8]]
    monkeypatch.setattr("mabn_fast.serve.sharing.HELD", 8)
    assert command(predict, *flags, tmp_path / "alone.csv") == 0 and passes[1:] == [[8]] * 3
    assert read_rows(tmp_path / "together.csv") == read_rows(tmp_path / "alone.csv")
