"""A JPEG that will be shrunk a lot is decoded at a fraction of its size, unless a run trained otherwise."""

import json
import lzma
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps, JpegImagePlugin
from simulated_sites import command, files_in, read_rows, train
from tiny_hub_models import photo, resnet, timm_resnet
from torchvision.transforms import functional

import mabn_fast
from mabn_fast import predict, score
from mabn_fast.data.stream import one_ahead


@pytest.fixture
def decoded(monkeypatch, tmp_path):
    """The size of each JPEG that has been decoded. frame.jpg is 800 x 600, and lies on its side."""
    monkeypatch.chdir(tmp_path)
    (exif := Image.Exif())[274] = 6
    photo(800, 600).save("frame.jpg", exif=exif, quality=95)
    sizes, end = [], JpegImagePlugin.JpegImageFile.load_end
    monkeypatch.setattr(
        JpegImagePlugin.JpegImageFile, "load_end", lambda own: sizes.append(own.size) or end(own)
    )
    return sizes


@pytest.mark.parametrize("keep_shape", [False, True])
@pytest.mark.parametrize(("make", "size"), [(timm_resnet, (200, 150)), (resnet, (100, 75))])
def test_a_hub_model_keeps_twice_the_pixels_that_it_needs(decoded, make, size, keep_shape):
    reader = mabn_fast.load(make(Path("model")), keep_shape=keep_shape).served.reader
    size = (100, 75) if keep_shape else size  # it has no crop to allow for
    reduced, whole = reader("frame.jpg"), reader(given := Image.open("frame.jpg"))
    assert (
        decoded == [size, (800, 600)]
        and given.size == (800, 600)
        and reader.size_of("frame.jpg") == (800, 600)
    )
    assert (reduced - whole).norm() < 0.03 * whole.norm()


def test_your_own_preprocessing_gets_every_pixel(decoded):
    assert mabn_fast.Adapter(torch.nn.Identity(), functional.to_tensor).outputs("frame.jpg").shape == (
        1,
        3,
        800,
        600,
    )


def test_a_run_reads_them_as_it_did_in_training(decoded, sites):
    for file in files_in(sites):
        (path := Path("data", *file.with_suffix(".jpg").parts[-3:])).parent.mkdir(parents=True, exist_ok=True)
        Image.open(file).resize((160, 130)).save(path)
    run = train("data", Path("run"), "--method erm")
    assert command(score, run, "data/east", "--out", "s") == 0 and set(decoded) == {(40, 33)}
    assert json.loads(Path("s").read_bytes())["images"] == 0  # it knows them all again


def test_a_stored_run_decodes_them_whole(decoded):
    stored = Path(__file__).parents[1] / "migrations/format1/run"
    (run := Path(shutil.copytree(stored, "run"))).joinpath("model.safetensors").write_bytes(
        lzma.decompress((stored / "model.safetensors.xz").read_bytes())
    )
    reader = mabn_fast.load(run).served.reader
    image = ImageOps.exif_transpose(Image.open("frame.jpg")).resize(
        reader.preprocessing.shape, Image.Resampling.BILINEAR
    )
    assert np.array_equal(reader("frame.jpg").mul(255).round().permute(1, 2, 0), image)


def test_reading_ahead(trained, sites, tmp_path, monkeypatch):
    second = threading.Event()
    ahead = one_ahead(lambda number: (number == 2 and second.set()) or number, [1, 2, 3])
    assert next(ahead) == 1 and second.wait(60) and [*ahead] == [2, 3]
    for cores in 1, 999:
        monkeypatch.setattr("os.cpu_count", lambda cores=cores: cores)
        assert command(predict, trained(), sites, "--each-site", "--out", tmp_path / f"{cores}.csv") == 0
    assert read_rows(tmp_path / "1.csv") == read_rows(tmp_path / "999.csv")
