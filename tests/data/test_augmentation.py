import dataclasses
import json

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as TF
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from mabn_fast import migrations
from mabn_fast.data import Batch, Preprocessing, augment, normalise, unlabeled
from mabn_fast.data.batch import draw_noise

RAW = Preprocessing(8, mean=(0, 0, 0), std=(1, 1, 1))
IMAGES = torch.randint(256, (2, 5, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
PIXELS = IMAGES[0] / 255
FORMS = {
    "plain": Batch.plain,
    "augmented": Batch.augmented,
    "distorted": lambda batch: batch.distorted(),
}


def batch_of(images, preprocessing=RAW):
    noise = draw_noise(np.random.default_rng(0), *images.shape[:2]).to(images.device)
    return Batch(unlabeled(images, 0) | {"noise": noise}, preprocessing)


def noise(*values):
    return torch.tensor(values).expand(len(PIXELS), -1)


def test_preprocessing_survives_json():
    original = Preprocessing(32, flip=True)
    assert Preprocessing(**json.loads(json.dumps(dataclasses.asdict(original)))) == original


def test_bands_that_come_normalised_are_known_in_a_run_that_does_not_say_so():
    stored = {"size": 8, "channels": 8, "mean": [0] * 8, "std": [1] * 8, "photometric": False}
    assert Preprocessing(**migrations.preprocessing(stored)).comes_normalised
    assert not Preprocessing(**migrations.preprocessing(stored | {"std": [0.226] * 8})).comes_normalised


def test_normalising_matches_torchvision():
    preprocessing = Preprocessing(8)
    assert_close(
        normalise(IMAGES[0], preprocessing), TF.normalize(PIXELS, preprocessing.mean, preprocessing.std)
    )


def test_standardising_is_per_image_and_channel_and_survives_a_blank_one():
    images = IMAGES[0].clone()
    images[:, 2] = 77
    std, mean = torch.std_mean(normalise(images, Preprocessing(8, per_image_standardise=True)), dim=(2, 3))
    assert_close(mean, torch.zeros(5, 3))
    assert_close(std, noise(1.0, 1.0, 0.0))


@pytest.mark.parametrize("turn", range(4))
@pytest.mark.parametrize("mirror", [False, True])
def test_a_full_crop_only_flips_and_turns_and_only_where_allowed(turn, mirror):
    numbers = noise(1.0, 0.3, 0.5, 0.5, 0.2 if mirror else 0.8, turn / 4 + 0.1)
    allowed = dataclasses.replace(RAW, flip=True, quarter_turns=True)
    expected = PIXELS.rot90(turn, (2, 3))
    assert_close(augment.crop(PIXELS, numbers, 0.8, allowed), expected.flip(3) if mirror else expected)
    assert_close(augment.crop(PIXELS, numbers, 0.8, RAW), PIXELS)


def test_a_quarter_crop_is_the_enlarged_centre():
    expected = torch.nn.functional.interpolate(PIXELS, scale_factor=2, mode="bilinear")[..., 4:12, 4:12]
    assert_close(augment.crop(PIXELS, noise(0.0, 0.5, 0.5, 0.5, 0.0, 0.0), 0.25, RAW), expected)


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ((1.0, 0.5, 0.5, 0.5, 0.0, 1.0), TF.adjust_brightness(PIXELS, 1.4)),
        ((0.5, 0.0, 0.5, 0.5, 0.0, 1.0), TF.adjust_contrast(PIXELS, 0.6)),
        ((0.5, 0.5, 1.0, 0.5, 0.0, 1.0), TF.adjust_saturation(PIXELS, 1.2)),
        ((0.5, 0.5, 0.5, 0.5 + 5 / 3, 0.0, 1.0), TF.adjust_hue(PIXELS, 1 / 3)),  # exact at thirds of a turn
        ((1.0, 1.0, 1.0, 1.0, 0.9, 0.0), TF.rgb_to_grayscale(PIXELS, 3)),
        ((1.0, 1.0, 1.0, 1.0, 0.9, 1.0), PIXELS),
    ],
)
def test_colour_jitter_matches_torchvision(numbers, expected):
    # torchvision's weight for red is 0.2989 where ours is 0.299.
    assert_close(augment.jitter(PIXELS, noise(*numbers)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_forms_differ_repeat_exactly_and_leave_the_batch_alone(dtype):
    images = IMAGES.clone() if dtype == torch.uint8 else IMAGES / 255
    batch, before = batch_of(images), images.clone()
    results = [form(batch) for form in FORMS.values()]
    with torch.autocast("cpu", torch.bfloat16):
        assert_close([form(batch) for form in FORMS.values()], results, rtol=0, atol=0)
    assert torch.equal(images, before)
    assert len(torch.stack(results).unique(dim=0)) == len(FORMS)
    for result in results:
        assert (result.shape, result.dtype) == ((10, 3, 8, 8), torch.float32)
        assert result.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_splitting_first_gives_the_same_images(form):
    batch = batch_of(IMAGES)
    parts = [form(part).unflatten(0, (2, -1)) for part in batch.split(2)]
    assert_close(torch.cat(parts, dim=1).flatten(0, 1), form(batch))
    assert batch.split(2)[1].group.tolist() == [0, 0, 0, 1, 1, 1]


def test_kept_views_follow_their_images_into_parts_and_stay_channels_last():
    batch = batch_of(IMAGES)
    keeping = batch.keeping(augmented=batch.plain(), distorted=-batch.plain(), number=torch.arange(10))
    for part, plain in zip(keeping.split(2), batch.split(2), strict=True):
        assert torch.equal(part.augmented(), plain.plain()) and torch.equal(part.distorted(), -plain.plain())
        assert part.augmented().is_contiguous(memory_format=torch.channels_last)
    assert keeping.split(2)[1].kept("number").tolist() == [2, 3, 4, 7, 8, 9]
    assert batch.kept("number") is None


def test_bands_keep_their_values_where_augmentation_is_geometric_only():
    bands = torch.linspace(-3, 3, 8)[:, None, None].expand(2, 5, 8, 4, 4)
    batch = batch_of(bands, Preprocessing(4, 8, (0,) * 8, (1,) * 8, flip=True, photometric=False))
    for form in FORMS.values():
        assert_close(form(batch), bands.flatten(0, 1))


def test_spare_noise_is_limited():
    assert batch_of(IMAGES).uniform(256).shape == (10, 256)
    with pytest.raises(ValueError, match="256"):
        batch_of(IMAGES).uniform(257)


class Capturable(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert torch.Tag.nondeterministic_seeded not in op.tags, f"{op} draws random numbers"
        assert op is not torch.ops.aten.lift_fresh.default, "a tensor is copied from the host"
        assert op is not torch.ops.aten._local_scalar_dense.default, "a value is read back"
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("standardise", [False, True])
def test_nothing_needs_the_host_or_random_state(standardise):
    batch = batch_of(
        IMAGES, Preprocessing(8, per_image_standardise=standardise, flip=True, quarter_turns=True)
    )
    with Capturable():
        assert [len(form(batch)) for form in FORMS.values()] == [10] * len(FORMS)
        assert len(batch.group) == len(batch.uniform(4)) == 10


@pytest.mark.parametrize("form", ["augmented", "distorted"])
def test_a_frame_that_keeps_its_shape_keeps_its_edges(form):
    def least_seen(frame):
        images = torch.zeros(1, 200, 3, 30, 60, dtype=torch.uint8)
        images[..., 1:4, 1:4] = 255  # an animal in the corner
        how = Preprocessing(30, mean=(0, 0, 0), std=(1, 1, 1), photometric=False, frame=frame)
        return FORMS[form](batch_of(images, how)).flatten(1).amax(1).min()

    assert least_seen(None) == 0 and least_seen((30, 60)) > 0.99
