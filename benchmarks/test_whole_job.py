"""Commands as a user waits for them, start-up included."""

import csv
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from common import listed, pixels, ratio
from PIL import Image

import mabn_fast
from mabn_fast.cli.entry import COMMANDS

MODEL, RIVALS = "timm/resnet18.a1_in1k", Path(__file__).with_name("rivals")


@pytest.fixture(autouse=True)
def _on_a_cpu(device):
    if device.type != "cpu":
        pytest.skip("not a CPU")


@pytest.fixture(scope="module")
def adapter():
    try:
        return mabn_fast.load(MODEL, "cpu")
    except mabn_fast.errors.UserError as error:
        pytest.skip(str(error))


def python(*words):
    return lambda: subprocess.run(
        [sys.executable, *map(str, words)], check=True, capture_output=True, timeout=300
    )


def predict(*words):
    return python("-m", "mabn_fast.predict", *words, "--device", "cpu")


def column(path, start=0):
    return np.array([row[1] for row in csv.reader(path.read_text().splitlines())][start:])


def write_frames(folder, count):
    """Simulated frames of 8 megapixels: enlarged photos, with a sensor's noise."""
    noise = np.random.default_rng(0).normal(0, 4, (2448, 3264 + count, 1)).astype(np.int16)

    def write(number, photo):
        large = Image.fromarray(photo.permute(1, 2, 0).numpy()).resize((3264, 2448))
        frame = (np.asarray(large) + noise[:, number : number + 3264]).clip(0, 255).astype(np.uint8)
        Image.fromarray(frame).save(folder / f"{number:03}.jpg", quality=90)

    folder.mkdir()
    with ThreadPoolExecutor() as pool:
        return [*pool.map(write, range(count), pixels(count, 224))]


def test_help(race, record):
    seconds = race({name: python("-m", f"mabn_fast.{name}", "--help") for name in COMMANDS}, rounds=3)
    record("`--help`, the slowest command's", f"{max(seconds.values()):.2f} s", listed(seconds))


@pytest.mark.full
def test_large_jpegs(race, record, quick, adapter, tmp_path):
    count = len(write_frames(frames := tmp_path / "frames", 4 if quick else 384))
    runs = {"ours": predict(MODEL, frames, "--out", tmp_path / "ours.csv")}
    runs["timm"] = python(RIVALS / "predict_timm.py", MODEL, frames, tmp_path / "timm.csv")
    if find_spec("openvino") and find_spec("onnx"):
        torch.onnx.export(adapter.folded(), (torch.rand(1, 3, 224, 224),), onnx := tmp_path / "model.onnx")
        runs["OpenVINO"] = python(RIVALS / "predict_openvino.py", onnx, frames, tmp_path / "OpenVINO.csv")
    seconds = race(runs, rounds=3)

    decoded_whole = (Image.open(file).copy() for file in sorted(frames.iterdir()))
    exact, classes = np.array(adapter.predict(decoded_whole)), np.array(adapter.classes)
    answers = {name: classes[column(tmp_path / f"{name}.csv").astype(int)] for name in [*runs][1:]}
    changed = {
        name: (own != exact).mean()
        for name, own in ({"ours": column(tmp_path / "ours.csv", 1)} | answers).items()
    }
    assert max(changed.values()) < 0.3
    ratios = ", ".join(f"{ratio(seconds[name], seconds['ours'])} {name}" for name in answers)
    detail = ", ".join(f"{name} {share:.1%}" for name, share in changed.items())
    record(
        f"`predict` on {count} JPEGs of 8 megapixels",
        ratios,
        f"{listed(seconds)}; changed by the decoder: {detail}",
    )


@pytest.mark.full
def test_many_small_sites(race, record, quick, tmp_path):
    """Each site has a tint of its own, so nearly all are adapted."""
    rng, count = np.random.default_rng(0), 3 if quick else 200
    for site in range(count + 1):
        (folder := tmp_path / ("sites" if site else "known") / f"site-{site}").mkdir(parents=True)
        tint = rng.uniform(0.1, 0.6, 3) if site else 1
        for number, image in enumerate(pixels(32, 64, site).permute(0, 2, 3, 1).numpy()):
            Image.fromarray((image * tint).astype(np.uint8)).save(folder / f"{number}.jpg", quality=90)
    timm = pytest.importorskip("timm")
    (tmp_path / "model").mkdir()
    model = timm.create_model(
        f"hf-hub:{MODEL}", pretrained=True, pretrained_cfg_overlay={"input_size": (3, 64, 64)}
    )
    timm.models.save_for_hf(model, tmp_path / "model", safe_serialization=True)
    job, out = (tmp_path / "model", tmp_path / "sites", "--out"), tmp_path / "adapted.csv"
    runs = {
        "unadapted": predict(*job, tmp_path / "plain.csv"),
        "each site": predict(*job, out, "--each-site", "--reference", tmp_path / "known"),
    }
    seconds = race(runs, rounds=2)
    used = np.mean([row["advice"] == "use" for row in csv.DictReader(out.read_text().splitlines())])
    work = f"`predict --each-site` on {count} sites of 32 images, ResNet-18 at 64 px"
    record(
        work,
        f"{ratio(seconds['each site'], seconds['unadapted'])} the time",
        f"{listed(seconds)}; {used:.0%} adapted",
    )
