"""The head's offset, on scores that are drawn from the mixture that it fits."""

import pytest
import torch
from torch.testing import assert_close

from mabn_fast.adaptation.head import class_centres, offset_of

CENTRES = torch.tensor([[6.0, -4, -2], [-1, 3, -2], [-3, -2, 5]])


def scores(counts, offset=0, sharpness=1):
    classes = torch.arange(3).repeat_interleave(torch.tensor(counts))
    return offset + sharpness * CENTRES[classes] + 0.4 * torch.randn(len(classes), 3)


@pytest.mark.parametrize("counts", [(11, 11, 10), (27, 3, 2), (2, 27, 3), (16, 16, 0)])
@pytest.mark.parametrize("sharpness", [0.6, 1])
@pytest.mark.parametrize("offset", [(0, 0, 0), (2, -1, -1), (-2, 0, 2)])
def test_the_offset_is_found_whatever_the_mix(counts, sharpness, offset):
    offset = torch.tensor(offset).float()
    drawn = scores(counts, offset, sharpness) + 5 * torch.randn(32, 1)  # which no softmax sees
    assert_close(offset_of(drawn, CENTRES), offset, rtol=0, atol=0.4)


def test_a_shift_that_leaves_one_answer_is_undone():
    drawn = scores((11, 11, 10), torch.tensor([20, -10, -10]), 0.5)
    assert not drawn.argmax(1).any()
    assert (drawn - offset_of(drawn, CENTRES)).argmax(1).bincount().tolist() == [11, 11, 10]


def test_chance_among_many_classes_is_no_offset():
    centres = class_centres(torch.randn(128, 1000))
    drawn = torch.randn(32, 1000)
    assert offset_of(drawn, centres).norm() < 0.3 * drawn.mean(0).norm()
    assert centres.shape[0] <= 128


def test_centres_are_those_of_the_predicted_classes():
    assert_close(class_centres(scores((400, 0, 400))), CENTRES[::2], rtol=0, atol=0.1)
    assert class_centres(scores((20, 0, 0))) is None


@pytest.mark.parametrize("count", [1, 8])
def test_identical_scores_give_a_finite_offset(count):
    assert offset_of(CENTRES[:1].expand(count, -1), CENTRES).isfinite().all()
