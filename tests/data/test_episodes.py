"""Episodes hold shifts and none, many images and few, even classes and skewed."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from mabn_fast.data.episodes import EPISODE_NOISE, FEW, episodes
from mabn_fast.data.sampling import Draw, Sampler
from mabn_fast.data.shifts import SHIFT_NOISE, shifted


@pytest.mark.parametrize("shape", [(5,), (2, 33), (3, 9, 12), (1, 1, 1), (4, 3, 4, 5)])
def test_a_domains_shift_depends_on_its_own_noise_alone(shape):
    pixels, noise = torch.rand(12, 2, *shape), torch.rand(12, SHIFT_NOISE)
    together = shifted(pixels, noise)
    assert together.shape == pixels.shape and 0 <= together.min() <= together.max() <= 1
    assert not torch.allclose(together, pixels, atol=0.05)
    assert_close(together[5:9], shifted(pixels[5:9], noise[5:9]))


def test_shifts_range_from_none_to_severe_and_move_nothing():
    pixels = torch.full((300, 1, 3, 16, 16), 0.2)
    pixels[..., 2:8, 2:8] = 0.8
    after = shifted(pixels, torch.rand(300, SHIFT_NOISE))
    change = (after - pixels).flatten(1).abs().mean(1)
    assert 0.12 < (change == 0).float().mean() < 0.32 and change.max() > 0.25
    assert torch.corrcoef(torch.stack([after.mean(0).flatten(), pixels[0].flatten()]))[0, 1] > 0.95


def test_an_episode_is_the_same_on_any_scale():
    images, noise = torch.rand(8, 6, 3, 8, 8).double(), torch.rand(8, EPISODE_NOISE).double()
    images[:, :, 2] = 0.5  # a constant channel has no range to scale by
    scale = torch.tensor([1000, 0.01, 3])[:, None, None]
    plain, scaled = episodes(images, noise, 4), episodes(images * scale - 7, noise, 4)
    assert_close(scaled.query, plain.query * scale - 7)


def test_some_support_sets_repeat_a_few_images():
    images = torch.arange(12.0).expand(400, -1)[:, :, None]
    support, counts, query = episodes(images, torch.rand(400, EPISODE_NOISE), 8, strength=0)
    assert [len(own.unique()) for own in support.view(400, 8)] == counts.tolist()
    assert set(counts.tolist()) == set(range(1, 9)) and (counts < 8).float().mean() == pytest.approx(
        FEW, abs=0.08
    )
    assert query.view(400, 4).equal(images[:, 8:, 0])


def test_only_support_sets_are_skewed_and_they_share_no_image_with_the_query():
    labels = torch.arange(200) % 5

    def largest_shares(skewed):
        sampler = Sampler([torch.arange(200)], labels, Draw(60, 40, support=20, skewed=skewed), "a set")
        rows = sampler.rows(np.random.default_rng(0))
        assert not (rows[:, :20, None] == rows[:, None, 20:]).any()
        return [np.mean([own.bincount().max() / 20 for own in part]) for part in labels[rows].split(20, 1)]

    assert max(largest_shares(0)) < 0.4
    support, query = largest_shares(1)
    assert support > 0.6 and query < 0.4
