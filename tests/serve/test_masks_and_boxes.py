"""Segmenters and detectors in `predict` and `score`, against their own libraries."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from simulated_sites import command, read_rows
from sklearn.metrics import jaccard_score
from tiny_hub_models import detr, saved
from torch import nn
from torchvision.transforms import v2
from torchvision.tv_tensors import BoundingBoxes

import mabn_fast
from mabn_fast import predict, score
from mabn_fast.cli import found_files
from mabn_fast.errors import UserError

HOW = "--each-site", "--method", "adabn"
NAMES = "road", "sky", "=car"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Of two sizes. Two share a stem."""
    monkeypatch.chdir(tmp_path)
    rng, names = np.random.default_rng(0), ["0.jpg", *(f"{n}.png" for n in range(4))]
    paths = [Path("frames", site, name) for site in ("day", "dusk") for name in names]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize((48, 36 + number % 2 * 24)).save(
            path
        )
    return paths


def segformer(**processor):
    sizes = {
        "num_encoder_blocks": 1,
        "depths": [1],
        "sr_ratios": [1],
        "hidden_sizes": [8],
        "patch_sizes": [3],
    }
    sizes |= {"strides": [2], "num_attention_heads": [1], "mlp_ratios": [1], "decoder_hidden_size": 8}
    config = transformers.SegformerConfig(**sizes, id2label=dict(enumerate(NAMES)), initializer_range=0.5)
    kind = transformers.BeitImageProcessor if processor else transformers.SegformerImageProcessor
    model = transformers.SegformerForSemanticSegmentation(config)
    return saved(Path("model"), model, kind(size={"height": 24, "width": 24}, **processor))


def by_its_library(folder, files, site=None):
    """One image at a time, with its size."""
    adapter, processor = mabn_fast.load(folder), transformers.AutoImageProcessor.from_pretrained(folder)
    for file in files:
        model = adapter.folded(adapter.adapt(file.parent, method=site) if site else None)
        with torch.no_grad():
            image = Image.open(file)
            yield processor, model(**processor(image, return_tensors="pt")), [image.size[::-1]]


@pytest.mark.filterwarnings("ignore:Too few")
def test_masks(files, capsys):
    model, expected = segformer(), {}
    for site in None, "adabn":
        results = by_its_library(model, files, site)
        expected[site] = [p.post_process_semantic_segmentation(o, s)[0].numpy() for p, o, s in results]
    assert command(predict, model, "frames", *HOW, "--out", "out") == 0
    rows = read_rows("out/masks.csv")
    assert [row["mask"] for row in rows[:3]] == [f"masks/day/{n}.png" for n in ("0.jpg", "0.png", "1.png")]
    for row, mask in zip(rows, expected["adabn"], strict=True):
        assert (np.asarray(Image.open(Path("out", row["mask"]))) != mask).mean() < 0.002
    picture = np.asarray(Image.open("out/before-after.png"))
    assert (picture[40:380, 486:966] != picture[40:380, 972:1452]).mean() > 0.05
    assert Path("out/classes.txt").read_text().split() == [*NAMES]
    assert command(predict, model, "frames", "--out", "out") == 2

    truth = [np.where(np.arange(48) < 8, 255, mask) for mask in expected[None]]
    for number, mask in enumerate(truth):
        Image.fromarray(mask.astype(np.uint8)).save(f"{number}.png")
    lines = [f"{file},{f'{n}.png' * (n > 0)},{file.parent.name}" for n, file in enumerate(files)]
    Path("list.csv").write_text("\n".join(["path,label,domain", *lines]))
    assert command(score, model, "list.csv", *HOW, "--out", "s.json") == 0
    scores = json.loads(Path("s.json").read_bytes())
    labels, after = (
        np.concatenate([m[:, 8:].ravel() for m in own[1:]]) for own in (truth, expected["adabn"])
    )
    miou = jaccard_score(labels, after, labels=np.unique(labels), average="macro")
    assert (scores["task"], scores["images"], scores["unlabeled"]) == ("segmentation", 9, 1)
    assert [scores[row]["miou"] for row in ("no_adapt", "matched")] == pytest.approx([1, miou], abs=0.003)
    assert scores["change"]["intervals"]["miou"][1] < 0 and "mIoU" in capsys.readouterr().out

    Path("3.png").unlink()
    assert command(score, model, "list.csv") == 1 and "mask 3.png" in capsys.readouterr().err
    Image.new("RGB", (48, 60)).save("3.png")
    assert command(score, model, "list.csv") == 2 and "no colours" in capsys.readouterr().err


def test_a_stopped_job_goes_on_to_the_same_files():
    model, real = segformer(), found_files._png
    assert command(predict, model, "frames", *HOW, "--out", "whole") == 0
    calls = iter(range(99))

    def stopping(*arguments):
        if next(calls) == 7:
            raise KeyboardInterrupt
        return real(*arguments)

    with mock.patch.object(found_files, "_png", stopping):
        assert [command(predict, model, "frames", *HOW, "--out", "parts") for _ in range(2)] == [130, 0]
    whole, parts = (
        {file.relative_to(root): file.read_bytes() for file in root.rglob("*.*")}
        for root in (Path("whole"), Path("parts"))
    )
    assert whole == parts and next(calls) == 13


def test_a_cropped_view_is_refused(capsys):
    model = segformer(do_center_crop=True, crop_size={"height": 16, "width": 16})
    assert (
        command(predict, model, "frames", "--out", "out") == 2 and "--keep-shape" in capsys.readouterr().err
    )
    assert not [*Path().glob("out*")]
    assert command(predict, model, "frames", "--out", "out", "--keep-shape") == 0


def test_boxes(files, capsys):
    model = detr(Path("model"))
    assert command(predict, model, "frames", "--min-score", 0, "--out", "boxes.json") == 0
    written = COCO("boxes.json")
    for number, (processor, outputs, size) in enumerate(by_its_library(model, files), 1):
        (found,), own = processor.post_process_object_detection(outputs, 0, size), written.imgToAnns[number]
        found["boxes"][:, 2:] -= found["boxes"][:, :2]
        torch.testing.assert_close(
            torch.tensor([box["bbox"] for box in own]), found["boxes"], atol=1e-3, rtol=0
        )
        assert [box["category_id"] for box in own] == found["labels"].tolist()
        assert written.imgs[number]["file_name"] == str(files[number - 1].absolute())
    assert Image.open("boxes.before-after.png").height > 6 * 360

    truth, rng = json.loads(Path("boxes.json").read_bytes()), np.random.default_rng(0)
    truth["annotations"] = [
        a | {"bbox": (a["bbox"] + rng.uniform(0, 4, 4)).tolist()} for a in truth["annotations"][:-3:2]
    ]
    Path("truth.json").write_text(json.dumps(truth))
    oracle = COCOeval(COCO("truth.json"), written, "bbox")
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()
    for entry in *truth["categories"], *truth["annotations"]:  # a set's own ids needn't be the model's
        entry["category_id" if "bbox" in entry else "id"] += 50
    Path("truth.json").write_text(json.dumps(truth))
    assert command(score, model, "truth.json", "--out", "s.json") == 0
    found = json.loads(Path("s.json").read_bytes())["no_adapt"]
    assert [found["map"], found["map_50"]] == pytest.approx(oracle.stats[:2]) and 0.02 < found["map"] < 0.9
    assert command(score, model, "frames") == 2 and "COCO JSON" in capsys.readouterr().err
    assert command(predict, model, "frames", "--out", "boxes.csv") == 2


class BrightBox(nn.Module):
    """Finds the bright rectangle, and answers as torchvision's detectors do."""

    def forward(self, images):
        places = [image[0].ge(image.max() / 2).nonzero().flip(1) for image in images]
        boxes = [torch.cat([own.amin(0), own.amax(0) + 1])[None].float() for own in places]
        return [{"boxes": box, "labels": torch.tensor([3]), "scores": torch.ones(1)} for box in boxes]


def test_your_own_models_answer_in_the_pictures_own_pixels():
    pixels = np.zeros((2, 40, 80, 3), np.uint8)
    pixels[:, 10:30, 20:60] = 255
    preprocess = v2.Compose([v2.Resize((20, 20)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    targets = [
        {"boxes": torch.tensor([[20, 10, right, 30]]), "labels": torch.tensor([3])} for right in (60, 22)
    ]
    found = mabn_fast.Adapter(BrightBox(), preprocess).score([*zip(pixels, targets, strict=True)])
    assert found["no_adapt"]["map"] == pytest.approx(51 / 101)

    wide = {"boxes": BoundingBoxes([[20, 10, 40, 20]], format="XYWH", canvas_size=(40, 80)), "labels": [3]}
    for target in wide, [{"bbox": [20, 10, 40, 20], "category_id": 3}]:
        found = mabn_fast.Adapter(BrightBox(), preprocess).score((pixels, [target, {"image_id": 1}]))
        assert found["no_adapt"]["map"] == pytest.approx(1)

    bright = nn.Conv2d(3, 1, 1)
    bright.load_state_dict({"weight": torch.full((1, 3, 1, 1), 4.0), "bias": torch.tensor([-6.0])})
    for model in bright, nn.Sequential(bright, nn.Sigmoid()):
        found = mabn_fast.Adapter(model, preprocess, ["cell"]).score((pixels, pixels[..., 0] > 0))
        assert found["no_adapt"]["iou"] == pytest.approx({"background": 1, "cell": 1}, abs=0.03)
    with pytest.raises(UserError, match="their 255 is void"):
        mabn_fast.Adapter(bright, preprocess).score((pixels, pixels[..., 0]))


def test_a_bare_detr_needs_its_processor(files):
    model = transformers.AutoModelForObjectDetection.from_pretrained(detr(Path("model")))
    shutil.rmtree("model")
    with pytest.raises(UserError, match=r"mabn_fast\.load"):
        mabn_fast.Adapter(model).score([(torch.rand(3, 24, 24), None)])
