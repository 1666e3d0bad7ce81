"""A run keeps how its images were read, and deployment reads them so."""

import json
import shutil

import numpy as np
import torch
from image_files import in_bits, tifffile
from PIL import Image
from tiny_runs import settings_of, train, train_tiny

import mabn_fast
from mabn_fast import predict, score
from mabn_fast.cli.flags import Reading


def in_12_bits(images, root, save):
    """Gives the last file, and its bytes."""
    for file in images.rglob("*.png"):
        copy = root / file.relative_to(images).with_suffix(".tif")
        copy.parent.mkdir(parents=True, exist_ok=True)
        save(copy, in_bits(pixels := np.asarray(Image.open(file).convert("L")), 12))
    return copy, pixels


def as_stack(path, values):
    values[0, 0] = 65535
    tifffile.imwrite(path, np.stack([values // 2, values]), imagej=True, metadata={"axes": "ZYX"})


def test_a_stack_of_12_bits_is_read_as_in_training(images, tmp_path, refusal, capsys):
    file, pixels = in_12_bits(images, data := tmp_path / "data", as_stack)
    (pixels := pixels.copy())[0, 0] = 255
    run = tmp_path / "run"
    assert "--stack" in refusal("--out", run, "--target art --data", data)
    train_tiny(data, run, "--method erm --stack max")
    assert "white 4095" in capsys.readouterr().out
    adapter = mabn_fast.load(run, "cpu")
    torch.testing.assert_close(adapter.outputs(file), adapter.outputs(pixels))
    first, _ = Reading(stack="first").load(str(run), "cpu")
    torch.testing.assert_close(first.outputs(file), adapter.outputs(tifffile.imread(file)[0]))
    assert predict.main([str(run), str(file), "--stack", "3", "--out", str(tmp_path / "p.csv")]) == 2
    assert "2 planes" in capsys.readouterr().err

    def scored(*flags):
        out = tmp_path / "scores"
        assert score.main([str(run), str(data), *flags, "--out", str(out)]) == 0
        scores = json.loads(out.read_bytes())
        return scores["images"], scores["trained_on"]

    new, seen = scored()
    assert seen and scored("--stack", "first") == (new, seen)
    tifffile.imwrite(file.with_name("deeper.tif"), in_bits(pixels, 16))
    assert scored("--value-range", "0", "65535") == (new + 1, seen)


def test_a_run_that_stores_no_way_of_reading_is_reused_with_the_old_one(images, trained, tmp_path):
    shutil.copytree(trained("--method erm"), old := tmp_path / "old")
    stored = json.loads((old / "settings.json").read_bytes())
    assert stored["settings"].pop("legacy_decoding") is False
    (old / "settings.json").write_text(json.dumps(stored), "utf-8")
    train(tmp_path / "new", "--reuse", old, "--device cpu --workers 0")
    assert settings_of(tmp_path / "new")["legacy_decoding"] is True
    assert mabn_fast.load(tmp_path / "new", "cpu").served.reader.preprocessing.legacy_decoding
