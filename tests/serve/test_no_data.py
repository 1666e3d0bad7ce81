"""Pixels that a file declares to be no-data stay out of what a site is made from."""

import io

import numpy as np
import pytest
import torch
from image_files import GEOGRAPHIC, in_bits, no_data_tag, tiff, tifffile
from PIL import Image
from torch import nn
from torchvision.transforms.functional import to_tensor

from mabn_fast.data import Preprocessing
from mabn_fast.data.no_data import mirrored
from mabn_fast.errors import NoData, UnreadableImage
from mabn_fast.serve.pictures import RunReader
from mabn_fast.serve.readers import ModelReader

GROUND = np.random.default_rng(0).integers(1, 255, (16, 16, 3), dtype=np.uint8)
LOWEST = np.finfo(np.float32).min


@pytest.fixture(params=["model", "run"])
def reader(request):
    return (
        RunReader(Preprocessing(16)) if request.param == "run" else ModelReader(nn.Conv2d(3, 1, 1), to_tensor)
    )


def marked(values, marker, is_declared=True):
    def tile(gaps):
        tags = no_data_tag(marker) if is_declared else []
        return tiff(
            np.where(gaps[..., None], values.dtype.type(marker), values), photometric="rgb", extratags=tags
        )

    return tile


def with_a_mask(gaps):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(GROUND * ~gaps[..., None], extratags=GEOGRAPHIC, metadata=None)
        writer.write(~gaps, photometric="mask", subfiletype=4, metadata=None)
    return file.getvalue()


FLOATS = GROUND / np.float32(255)
TILES = {
    "0 in 8 bits": marked(GROUND, 0),
    "0 in 16 bits": marked(in_bits(GROUND, 16), 0),
    "65535": marked(in_bits(GROUND, 16), 65535),
    "-9999": marked(FLOATS, -9999),
    "lowest float": marked(FLOATS, LOWEST),
    "NaN": marked(FLOATS, np.nan),
    "undeclared NaN": marked(FLOATS, np.nan, is_declared=False),
    "mask": with_a_mask,
    "alpha": lambda gaps: tiff(
        np.dstack([GROUND, ~gaps * np.uint8(255)]), extratags=GEOGRAPHIC, metadata=None
    ),
    "masked array": lambda gaps: np.ma.masked_array(GROUND, np.dstack([gaps] * 3)),
    "array with NaN": lambda gaps: np.where(gaps[..., None], np.nan, FLOATS),
}


def edge(columns):
    return np.broadcast_to(np.arange(16) < columns, (16, 16))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", TILES)
def test_adapting_sees_a_mirror_image_in_place_of_no_data(reader, name):
    tile, expected = TILES[name](edge(5)), np.pad(GROUND[:, 5:], ((0, 0), (5, 0), (0, 0)), "symmetric")
    assert torch.equal(reader.for_adapting(tile), to_tensor(expected))
    assert torch.equal(reader(tile)[..., 5:], to_tensor(GROUND)[..., 5:])
    assert torch.equal(reader.for_adapting(TILES[name](edge(0))), to_tensor(GROUND))
    with pytest.raises(NoData):
        reader.for_adapting(TILES[name](edge(9)))


@pytest.mark.parametrize("side", ["msk", "aux.xml"])
@pytest.mark.parametrize(("suffix", "bits"), [("tif", 8), ("tif", 16), ("jp2", 8)])
def test_no_data_that_is_declared_beside_the_file(reader, side, suffix, bits, tmp_path):
    values, file = (
        (GROUND if bits == 8 else in_bits(GROUND, 16)) * ~edge(5)[..., None],
        tmp_path / f"a.{suffix}",
    )
    tifffile.imwrite(file, values) if suffix == "tif" else Image.fromarray(values).save(file)
    band = '<PAMRasterBand band="1"><NoDataValue>0.00000000000000E+00</NoDataValue></PAMRasterBand>'
    content = tiff(~edge(5) * np.uint8(255)) if side == "msk" else f"<PAMDataset>{band}</PAMDataset>".encode()
    (beside := tmp_path / f"{file.name}.{side}").write_bytes(content)
    expected = np.pad(GROUND[:, 5:], ((0, 0), (5, 0), (0, 0)), "symmetric")
    assert torch.equal(reader.for_adapting(str(file)), to_tensor(expected))
    assert torch.equal(reader(str(file)), to_tensor(GROUND * ~edge(5)[..., None]))
    beside.write_bytes(tiff(GROUND[:8, :, 0]))
    with pytest.raises(UnreadableImage, match=beside.name):
        reader(str(file))


@pytest.mark.parametrize("name", ["65535", "-9999", "NaN", "mask", "alpha"])
def test_a_tile_of_no_data_can_still_be_predicted(reader, name):
    assert reader(TILES[name](edge(16))).isfinite().all()


def test_a_pure_colour_is_not_no_data(reader):
    red = GROUND * np.uint8([1, 0, 0])
    assert torch.equal(reader.for_adapting(marked(red, 0)(edge(0))), to_tensor(red))


def test_only_an_image_with_no_gap_is_kept_for_predicting(reader):
    kept, tile = [], marked(GROUND, 0)
    for columns in 3, 0:
        reader.for_adapting(tile(edge(columns)), lambda _, image: kept.append(image))
    assert len(kept) == 1 and torch.equal(kept[0], reader(tile(edge(0))))


@pytest.mark.parametrize("gaps", [np.tri(16, k=-3, dtype=bool), GROUND[..., 0] < 120, edge(15)])
def test_a_gap_of_any_shape_is_filled_from_the_rest(gaps):
    places = np.arange(256).reshape(1, 16, 16)
    filled = mirrored(places, gaps)[0]
    assert np.array_equal(filled[~gaps], places[0][~gaps]) and not gaps.flat[filled.ravel()].any()
