import pytest
import torch

from mabn_fast.data import open_dataset, row_batches
from mabn_fast.data.demo import choose_digits


@pytest.fixture(scope="module")
def demo():
    return open_dataset(None, None, target=None, size=32)


def test_splits_share_no_camera_and_no_digit(demo):
    cameras = {split: demo.by_domain(split) for split in demo.splits}
    assert [list(own) for own in cameras.values()] == [
        list(range(*at)) for at in [(0, 20), (20, 40), (40, 80)]
    ]
    assert {len(rows) for own in cameras.values() for rows in own.values()} == {150}
    digits = torch.cat([own.unique() for own in choose_digits(torch.Generator().manual_seed(0)).values()])
    assert len(digits) == len(digits.unique())
    assert "simulated" in demo.summary()[0]


def test_labels_fit_the_images_within_a_camera_but_less_so_across_cameras(demo):
    images = torch.stack(list(row_batches(demo, torch.arange(1500).split(150), workers=0, pin=False)))
    images, labels = images.flatten(2).float(), demo.labels[:1500].view(10, 150)

    def nearest_neighbour_accuracy(shift):
        nearest = torch.cdist(images[:, 100:], images[:, :100].roll(shift, 0)).argmin(2)
        return (labels[:, :100].roll(shift, 0).gather(1, nearest) == labels[:, 100:]).float().mean()

    assert nearest_neighbour_accuracy(0) > 0.7
    assert nearest_neighbour_accuracy(1) < 0.5


def test_another_size_shows_the_same_scenes_whatever_the_global_seed(demo):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(123)
        larger = open_dataset(None, None, target=None, size=96)
    assert larger.fingerprint() == demo.fingerprint()
    assert torch.equal(larger.read(11_000)[:, 1::3, 1::3], demo.read(11_000))
