import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torchvision
from image_files import tiff
from safetensors.torch import load_file
from simulated_sites import CLASSES, command, files_in, prepared, read_rows, train
from torch.testing import assert_close

import mabn_fast
from mabn_fast import export, predict
from mabn_fast.models.network import build_model

PAGE = Path(__file__).parents[2] / "docs" / "exporting.md"


def as_recorded(files, preprocessing):
    return prepared(files, *(preprocessing[name] for name in ("size", "mean", "std")))


def test_onnx_agrees_with_predict(trained, sites, site_file, tmp_path, monkeypatch, capsys):
    assert command(export, trained(), "--site", site_file, "--out", tmp_path / "model.onnx") == 0
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    content = (tmp_path / "model.onnx").read_bytes()
    assert torch.__path__[0].encode() not in content
    session = onnxruntime.InferenceSession(content)
    record = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}

    assert command(predict, trained(), sites / "new", "--site", site_file, "--out", tmp_path / "p.csv") == 0
    rows = read_rows(tmp_path / "p.csv")
    for some in rows[:1], rows:  # the batch is dynamic
        images = as_recorded([row["path"] for row in some], record["preprocessing"])
        confidences, indices = (
            torch.tensor(session.run(None, {"images": images.numpy()})[0]).softmax(1).max(1)
        )
        assert [record["classes"][index] for index in indices] == [
            row["prediction"].lstrip("'") for row in some
        ]
        assert_close(confidences, torch.tensor([float(row["confidence"]) for row in some]))

    monkeypatch.chdir(tmp_path)
    Path("photos").symlink_to(Path(rows[0]["path"]).parent)
    exec(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)[-1], {})
    assert capsys.readouterr().out.splitlines()[-1] == rows[0]["prediction"].lstrip("'")


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("", "model.safetensors"),
        ("--method mabn --scope all --inner-lr 1", "model.PT"),
        ("--method adabn --backbone shufflenet_v2_x0_5 --joint-steps 1 --image-size 48", "model.pth"),
    ],
)
def test_a_state_dict_loads_into_the_stock_model(trained, sites, tmp_path, flags, name):
    adapter, files, out = mabn_fast.load(trained(flags), "cpu"), files_in(sites / "new"), tmp_path / name
    (site := adapter.adapt(files, support=12)).save(tmp_path / "site")
    assert command(export, trained(flags), "--site", tmp_path / "site", "--out", out) == 0
    record = json.loads((tmp_path / f"{name}.json").read_bytes())
    assert record["classes"] == list(CLASSES)
    if record["backbone"] == "small":
        model = build_model("small", 3, 3, 16)
    else:
        model = torchvision.models.get_model(record["backbone"], num_classes=3)
    model.load_state_dict(load_file(out) if out.suffix == ".safetensors" else torch.load(out), strict=True)
    outputs = model.eval()(as_recorded(files, record["preprocessing"]))
    assert_close(outputs.softmax(1), adapter.probabilities(files, site))


def test_an_export_can_be_meta_trained_from(adapter, trained, sites, tmp_path):
    assert command(export, trained(), "--out", tmp_path / "model.pt") == 0
    run = train(sites, tmp_path / "run", f"--weights {tmp_path / 'model.pt'} --joint-steps 0")
    assert torch.equal(mabn_fast.load(run, "cpu").probabilities(sites), adapter.probabilities(sites))


@pytest.mark.parametrize(
    ("flags", "name", "message"),
    [
        ("--method dsbn", "model.pt", "can't be exported"),
        ("--method adabn", "model.onnx", "another model"),
        ("", "model.tflite", ".onnx, .pt"),
    ],
)
def test_what_cannot_be_exported(trained, site_file, tmp_path, capsys, flags, name, message):
    assert command(export, trained(flags), "--site", site_file, "--out", tmp_path / name) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_record_says_how_the_run_reads_deep_stacks(tmp_path):
    for number, folder in enumerate(["east/a", "east/b", "new/a", "new/b"]):
        (tmp_path / "sites" / folder).mkdir(parents=True)
        for planes in np.random.default_rng(number).integers(0, 4096, (6, 2, 16, 16), dtype=np.uint16):
            file = tmp_path / "sites" / folder / f"{planes.sum()}.tif"
            file.write_bytes(tiff(planes, imagej=True, metadata={"axes": "ZYX"}))
    run = train(tmp_path / "sites", tmp_path / "run", "--method erm --stack max")
    assert command(export, run, "--out", tmp_path / "model.pt") == 0
    record = json.loads((tmp_path / "model.pt.json").read_bytes())
    assert (record["task"], record["preprocessing"]["stack"]) == ("classification", "max")
    assert record["preprocessing"]["measured_range"] == [0, 4095]
