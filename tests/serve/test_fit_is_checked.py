"""A fit is tried on images that it didn't learn from, and isn't used if it does worse there than none."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset
from trained_models import classifier, faded, labelled

from mabn_fast import Adapter
from mabn_fast.errors import UserError
from mabn_fast.serve.learning import untrained
from mabn_fast.serve.sources import Sources

pytestmark = pytest.mark.filterwarnings("ignore:Adapting would")
QUICK = {"support": 12, "query": 8, "progress": False}


def sources_of(dataset):
    return Sources(dataset, Adapter(classifier()).served.reader, lambda each: [torch.stack(each)], 0)


@pytest.mark.parametrize(("size", "held"), [(30, 12), (20, 20)])
def test_no_image_is_both_learned_from_and_checked_on(size, held):
    """Of three domains, a whole one is held out."""
    sources = sources_of(TensorDataset(*labelled(60), torch.arange(60) // size))
    learned = {row for rows, _ in sources.batches(2, 6, 4, range(100)) for row in rows.flatten().tolist()}
    trials = [(rows[0, :n].tolist(), rows[0, n:].tolist()) for rows, n, _ in sources.held_out(8, 4, 60)]
    checked = {row for _, query in trials for row in query}
    assert (len(learned), len(checked), len(learned | checked)) == (60 - held, held, 60)
    assert len({row // size for row in checked}) == (1 if held == size else 2)
    assert not any(set(support) & set(query) for support, query in trials)


@pytest.mark.parametrize(("sizes", "held"), [([100, 100, 16], 44), ([16] + [1] * 40, 12)])
def test_no_domain_is_held_out_that_is_too_small_or_the_only_one_to_learn_from(sizes, held):
    domains = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    assert sources_of(TensorDataset(*labelled(len(domains)), domains))._is_held.sum() == held


def test_a_fit_starts_from_the_rule_with_the_reference(tmp_path):
    """Its images differ from what the stored statistics say, as a frozen backbone's do."""
    known, new = 0.5 * labelled(64)[0] + 1, faded(labelled(32)[0])
    adapter = Adapter(classifier(), reference=known)
    expected = adapter.adapt(new, method="blend").change
    adapter.learned = untrained(adapter.served, None, None)
    without = adapter.adapt_to([*new], None, None, print, on_trial=True).change  # as an older fit was learned
    assert_close(without.tensors, Adapter(classifier()).adapt(new, method="blend").change.tensors)
    adapter.learned.referenced = True
    assert expected.outputs
    assert_close(adapter.adapt_to([*new], None, None, print, on_trial=True).change.tensors, expected.tensors)
    with adapter.served.borrowed() as subject:  # as it is trained
        tables = adapter.learned(subject.norms, new, torch.tensor([32.0]), adapter.reference)
    assert_close(tables[0], expected.table)
    adapter.save(tmp_path / "fit")
    assert Adapter(classifier(), learned=tmp_path / "fit").learned.takes_reference


def test_a_fit_that_learns_its_images_by_heart_is_not_used(tmp_path):
    """The images that it learns from have labels that no others have."""
    model, (images, labels) = classifier(), labelled(60)
    rows = torch.cat([rows.flatten() for rows, _ in sources_of(images).batches(1, 12, 8, range(50))]).unique()
    labels[rows] = labels[rows].clamp(max=2)
    with pytest.warns(UserWarning, match="no better than no fit"):
        adapter = Adapter(model).fit(TensorDataset(images, labels), 40, **QUICK)
    adapter.save(tmp_path / "fit")
    new = faded(labelled(32)[0])
    expected = Adapter(model).adapt(new)
    assert expected.advice == "use"
    for each in adapter, Adapter(model, learned=tmp_path / "fit"):
        assert_close(each.adapt(new).change.tensors, expected.change.tensors, rtol=0, atol=0)


def test_a_fit_that_learns_what_the_blend_cannot_know_is_used():
    """Each domain's targets follow its brightness, which the blend takes out."""
    model = nn.Sequential(nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    images = 0.3 * labelled(96)[0] + torch.tensor([-2.0, 2]).repeat(48)[:, None, None, None]
    dataset = TensorDataset(images, images.mean((2, 3)) / 4, torch.arange(96) % 2)
    adapter = Adapter(model, task="regression").fit(dataset, 40, domains=2, shift=0, **QUICK)
    new = 0.3 * labelled(32)[0] + 2

    def error(site):
        return (adapter.outputs(new, site) - new.mean((2, 3)) / 4).square().mean()

    assert error(adapter.adapt(new)) < 0.2 * min(error(None), error(adapter.adapt(new, method="adabn")))


def test_domains_too_small_to_adapt_to_are_checked_together():
    sources = sources_of(TensorDataset(*labelled(60), torch.arange(60) // 4))
    rows, size, _ = next(sources.held_out(32, 8, 1))
    assert size == 32 and len(rows.unique()) == 40


def test_a_model_that_changes_its_input_is_fitted_as_one_that_does_not():
    class Doubling(nn.Module):
        def __init__(self, multiply):
            super().__init__()
            self.multiply = multiply

        def forward(self, x):
            return self.multiply(x, 2)

    (images, labels), new = labelled(60), faded(labelled(32)[0]) / 2
    dataset = TensorDataset(images / 2, labels)
    sites = [
        Adapter(nn.Sequential(Doubling(multiply), classifier()))
        .fit(dataset, 3, method="blend+step", **QUICK)
        .adapt(new)
        for multiply in (torch.Tensor.mul, torch.Tensor.mul_)
    ]
    assert sites[0].advice == "use"
    assert_close(sites[1].change.tensors, sites[0].change.tensors, rtol=0, atol=0)


def test_the_loss_is_always_called_as_in_a_step():
    def penalty(outputs, labels):
        loss = nn.functional.cross_entropy(outputs, labels)
        return torch.autograd.grad(loss, outputs, create_graph=True)[0].square()

    adapter, dataset = Adapter(classifier()), TensorDataset(*labelled(40))
    assert adapter.fit(dataset, 1, loss=penalty, **QUICK).learned
    with pytest.raises(UserError, match="loss must be a tensor"):
        adapter.fit(dataset, 1, loss=lambda outputs, _: {"loss": outputs.sum()}, **QUICK)
