"""The manual's snippets run as written, on simulated files, and its links hold. Models are made smaller."""

import csv
import json
import re
import shlex
import subprocess
import sys
from importlib import import_module
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import models
from trained_models import accuracy, classifier, faded, labelled

import mabn_fast
from mabn_fast import Adapter, affine_table, convert
from mabn_fast.adaptation.registry import ADAPTATIONS
from mabn_fast.cli.train_flags import parse_study
from mabn_fast.methods import METHODS

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "docs" / "walk-throughs"
SMALLER = shlex.split(
    "--backbone small --weights none --image-size 16 --joint-steps 2 --meta-steps 1 --batch-size 8 "
    "--support 4 --query 4 --meta-batch 1 --validations 1 --refresh-batches 1 --workers 0 --device cpu"
)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def snippets(page):
    return re.findall(r"```(\w+)\n(.*?)```", (PAGES / page).read_text("utf-8"), re.DOTALL)


def follow(page):
    return run(snippets(page))


def run(blocks, smaller=SMALLER, **names):
    """Returns the names that their Python defines."""
    for kind, text in blocks:
        if kind == "python":
            exec(text, names)
        elif kind == "toml":
            Path("survey.toml").write_text(text)
        elif kind == "sh":
            for line in filter(None, text.replace("\\\n", "").splitlines()):
                program, command, *words = shlex.split(line, comments=True)
                assert program == "mabn-fast"
                assert import_module(f"mabn_fast.{command}").main(words + smaller * (command == "train")) == 0
    return names


def write(
    root, *levels, suffix=".jpg", save=lambda path, pixels: Image.fromarray(pixels[..., :3]).save(path)
):
    """Three wide, smooth images in each folder. Gives their paths under `root`."""
    rng, files = np.random.default_rng(0), [Path(*parts) for parts in product(*levels, "abc")]
    for file in (files := [file.with_suffix(suffix) for file in files]):
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        save(root / file, rng.integers(0, 256, (2, 4, 5), dtype=np.uint8).repeat(8, 0).repeat(8, 1))
    return files


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text("utf-8").splitlines()))


def test_camera_traps():
    files = write(Path("frames"), ("creek", "ridge"), species := ("empty", "deer", "fox"))
    survey = {
        "images": [{"id": n, "file_name": str(f), "location": f.parts[0]} for n, f in enumerate(files)],
        "annotations": [
            {"image_id": n, "category_id": species.index(f.parts[1])} for n, f in enumerate(files)
        ],
        "categories": [{"id": n, "name": name} for n, name in enumerate(species)],
    }
    Path("survey.json").write_text(json.dumps(survey))
    write(Path("new-cameras"), ("marsh", "pass"))
    follow("camera-traps.md")
    assert json.loads(Path("scores.json").read_bytes())["sites"]["ridge"]["images"] == 9
    assert Path("scores.confusions.pdf").exists()
    rows = rows_of("predictions.csv")
    assert [row["site"] for row in rows] == ["new-cameras/marsh"] * 3 + ["new-cameras/pass"] * 3
    assert all(row["prediction"] != row["runner_up"] in species for row in rows)


def test_microscope():
    imwrite = pytest.importorskip("tifffile").imwrite
    how = {"suffix": ".tif", "save": lambda path, pixels: imwrite(path, pixels.T.astype(np.uint16) * 16)}
    files = write(Path(), ("plate-2", "plate-3"), ("control", "drug"), **how)
    lines = [f"{file},{file.parts[1]},{file.parts[0]}" for file in files]
    Path("plates.csv").write_text("\n".join(["File,Treatment,Plate", *lines]))
    write(Path("plate-9"), **how)
    follow("microscope.md")
    assert [row["site"] for row in rows_of("plate-9.csv")] == ["plate-9.safetensors"] * 3


def test_slides():
    write(Path("labelled"), "123", ("parasitized", "uninfected"), "xy")
    write(Path("new-slides"), ("slide-7", "slide-8"), "wxyz")
    follow("slides.md")
    assert [row["site"] for row in rows_of("review/verdicts.csv")] == ["slide-7", "slide-8"]
    record = (
        pytest.importorskip("onnxruntime")
        .InferenceSession("slide-7.onnx")
        .get_modelmeta()
        .custom_metadata_map
    )
    assert json.loads(record["site"])["verdict"] == rows_of("predictions.csv")[0]["verdict"] == "undecided"


def test_own_model(any_outputs):
    torch.save(models.resnet18(num_classes=3).state_dict(), "model.pt")
    files = write(Path("clinic"), "123")
    dim = {"save": lambda path, pixels: Image.fromarray(pixels[..., :3] // 8).save(path)}
    write(Path("training"), "123456", **dim)
    write(Path("checked"), ("benign", "normal"))
    page = follow("own-model.md")
    assert page["scores"]["images"] == 6
    assert page["site"].advice == "use" and Path("clinic.safetensors").exists()
    page["model"].eval().load_state_dict(torch.load("clinic.pt"))
    outputs = page["model"](torch.stack([page["preprocess"](Image.open("clinic" / file)) for file in files]))
    assert page["names"] == [page["adapter"].classes[index] for index in outputs.argmax(1)]


def test_study(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)  # half of its time
    write(Path("pacs"), ("cartoon", "photo", "sketch"), ("dog", "horse"))
    blocks = snippets("study.md")
    Path("mine.py").write_text(dict(blocks)["python"])
    monkeypatch.syspath_prepend(Path.cwd())
    with mock.patch.dict(METHODS):
        run([(kind, text) for kind, text in blocks if kind == "sh"], smaller=SMALLER[2:])
    assert {row["split"] for row in rows_of("tuning/report.csv")} == {"val"}
    rows = [row for row in rows_of("report/report.csv") if row["source"] == "ours"]
    assert len({row["group"] for row in rows}) == 4 and {row["runs"] for row in rows} == {"2"}


def test_the_readme_and_the_commands_page():
    write(Path("ROOT"), ("photo", "sketch"), ("dog", "horse"))
    write(Path("cameras"), ("marsh", "pass"))
    for name, folder in {"photos": "cameras", "labelled": "ROOT"}.items():
        Path(name).symlink_to(folder)
    blocks = [
        block
        for page in (
            "README",
            "docs/adapter",
            "docs/predicting",
            "docs/exporting",
            "docs/checking",
            "docs/formats",
        )
        for block in snippets(ROOT / f"{page}.md")
    ]
    # Tested elsewhere: the scripts, a hub model and ONNX.
    blocks = [
        (kind, re.sub(r"timm/resnet50\S+|runs/demo", "runs/mine", text).replace(".onnx", ".pt"))
        for kind, text in sorted(blocks, key=lambda block: "mabn-fast train" not in block[1])
        if "scripts/" not in text and "onnxruntime" not in text
    ]
    blocks = [(kind, text.replace(" review", f" review{n}")) for n, (kind, text) in enumerate(blocks)]
    model, (images, labels) = classifier(), labelled(32)
    page = run(
        blocks,
        model=model,
        source_images=labelled(64)[0],
        labelled=(images, labels),
        unlabeled_images=faded(images),
    )
    assert accuracy(page["adapted"], faded(images), labels) > accuracy(model, faded(images), labels) + 0.2
    assert len(rows_of("predictions.csv")) == 6 and Path("model.pt").exists()
    assert json.loads(Path("scores.json").read_bytes())["sites"].keys() == {"photo", "sketch"}


def test_the_other_pages_commands_are_accepted():
    """They would train for long, so they are only parsed."""
    pages = "data", "images", "methods", "meta-training", "papers", "studies"
    for kind, text in (block for page in pages for block in snippets(ROOT / f"docs/{page}.md")):
        for line in re.findall(r"train (--.*)", text.replace("\\\n", "")) * (kind == "sh"):
            assert parse_study(shlex.split(line, comments=True)).runs


def test_the_page_on_fitting():
    known, labels = labelled(64)
    blocks = [
        (kind, text.replace("(labelled)", "(labelled, 4)")) for kind, text in snippets(ROOT / "docs/fit.md")
    ]
    dataset = [*zip(known, labels, strict=True)]
    page = run(
        blocks,
        mabn_fast=mabn_fast,
        model=classifier(),
        source_images=known,
        labelled=dataset,
        unlabeled_images=faded(known),
    )
    assert page["site"].advice == "use" and page["adapter"].learned and page["adapter"].reference


def test_the_tables_are_those_of_the_raw_results():
    subprocess.run([sys.executable, ROOT / "benchmarks" / "figures", "--check"], check=True)


def test_every_link_leads_somewhere():
    broken = []
    for page in *ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "csrc" / "README.md":
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            text = target.read_text("utf-8") if anchor and target.exists() else ""
            headings = [re.sub(r"[^\w -]", "", each).lower() for each in re.findall(r"(?m)^#+ (.*)", text)]
            if not target.exists() or (
                anchor and anchor not in [each.replace(" ", "-") for each in headings]
            ):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken


def test_the_architecture_pages_adaptation():
    page, model, images = (
        run(snippets(ROOT / "docs" / "architecture.md")),
        classifier(),
        faded(labelled(32)[0]),
    )
    with mock.patch.dict(ADAPTATIONS, half=page["PartWay"]):
        half, whole = (Adapter(model).adapt(images, method=name).change.table for name in ("half", "adabn"))
    torch.testing.assert_close(2 * half - whole, affine_table(convert(model)))
