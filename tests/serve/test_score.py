"""`score` gives scikit-learn's figures for what `predict` writes."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image, ImageOps
from simulated_sites import CLASSES, command, files_in, read_rows
from sklearn import metrics
from tiny_hub_models import resnet

import mabn_fast
from mabn_fast import predict, score
from mabn_fast.reports import confusions
from mabn_fast.serve.spellings import Spellings

HOW = "--each-site", "--method", "adabn"


@pytest.fixture
def cameras(sites, tmp_path, monkeypatch):
    """One has no dog, and another a class that the model lacks."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(sites, "cameras")
    shutil.rmtree("cameras/east/dog")
    shutil.copytree("cameras/new/dog", "cameras/west/[bold]wolf")
    for file in files_in(Path("cameras")):  # so that all are new to the run
        ImageOps.mirror(Image.open(file)).save(file)
    return Path("cameras")


def scored(*arguments, status=0):
    """With no suffix, so with no pictures."""
    assert command(score, *arguments, "--out", "scores") == status
    return json.loads(Path("scores").read_bytes())


def assert_scores(actual, rows):
    labels = [Path(row["path"]).parent.name for row in rows]
    predictions, present = [row["prediction"].lstrip("'") for row in rows], sorted(set(labels))
    names = sorted({*labels, *predictions})
    assert actual["accuracy"] == pytest.approx(metrics.accuracy_score(labels, predictions))
    assert actual["macro_f1"] == pytest.approx(
        metrics.f1_score(labels, predictions, labels=present, average="macro")
    )
    recalls = metrics.recall_score(labels, predictions, labels=present, average=None)
    assert actual["recall"] == pytest.approx(dict(zip(present, recalls, strict=True)))
    matrix = [[actual["confusions"].get(label, {}).get(name, 0) for name in names] for label in names]
    assert matrix == metrics.confusion_matrix(labels, predictions, labels=names).tolist()


def test_each_site_before_and_after(trained, cameras, capsys):
    assert command(score, trained(), cameras, *HOW, "--out", "s.json") == 0
    scores, shown = json.loads(Path("s.json").read_bytes()), capsys.readouterr()
    assert (scores["format"], scores["images"], [*scores["sites"]]) == (1, 36, ["east", "new", "west"])
    assert scores["matched"] != scores["no_adapt"]
    for row, how in ("no_adapt", ()), ("matched", HOW):
        assert command(predict, trained(), cameras, *how, "--out", "p.csv") == 0
        rows = read_rows("p.csv")
        assert_scores(scores[row], rows)
        for name, own in scores["sites"].items():
            assert_scores(own[row], [each for each in rows if Path(each["path"]).parts[1] == name])
            assert f"{own[row]['macro_f1']:.4f}" in shown.out
    assert "[bold]wolf" in shown.out and "lacks the class [bold]wolf" in shown.err
    assert Path("s.confusions.png").read_bytes().startswith(b"\x89PNG")
    assert b"/Count 3" in Path("s.confusions.pdf").read_bytes()


def test_folders_a_manifest_and_coco_agree(trained, cameras):
    expected, files = scored(trained(), cameras, *HOW), files_in(cameras)
    lines = [f"{file.parts[2].replace('dog', 'Dog')};{file.parts[1]};{file}" for file in files]
    Path("list.csv").write_text("\n".join(["Species;Camera;File", *lines]), "utf-8-sig")
    columns = "--path-column", "file", "--label-column", "species", "--domain-column", "camera"
    assert scored(trained(), "list.csv", *HOW, *columns) == expected
    content = {
        "images": [
            {"id": str(f), "file_name": str(f.relative_to(cameras)), "location": f.parts[1]} for f in files
        ],
        "annotations": [{"image_id": str(f), "category_id": f.parts[2]} for f in files],
        "categories": [{"id": name, "name": name} for name in {f.parts[2] for f in files}],
    }
    Path("list.json").write_text(json.dumps(content))
    assert scored(trained(), "list.json", *HOW, "--image-root", cameras) == expected
    assert scored(trained(), cameras / "new", *HOW)["sites"] == {"new": expected["sites"]["new"]}


def test_a_site_file_and_an_unreadable_image(trained, site_file, cameras, capsys):
    (cameras / "new/dog/cut.png").touch()
    scores = scored(trained(), cameras / "new", "--site", site_file, status=1)
    assert "cut.png" in capsys.readouterr().err and scores["images"] == 12
    assert command(predict, trained(), cameras / "new", "--site", site_file, "--out", "p.csv") == 1
    assert_scores(scores["matched"], read_rows("p.csv"))
    plain = scored(trained(), cameras / "new", status=1)
    assert plain["matched"] == plain["no_adapt"] == scores["no_adapt"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["typo"], "no folder or manifest at typo"),
        (["cameras/new/dog"], "CLASS/IMAGE"),
        (["other.csv"], f"The labels are wolf, and the classes {CLASSES[0]}"),
        (["twice.csv"], "two labels: dog and wolf"),
        (["twice.csv", "--each-site"], "no domain column"),
        (["sorted.csv", "--each-site"], "sites of sorted.csv are its classes"),
        (["cameras", "--out", "s.csv"], "can't write .csv"),
        (["cameras", "--value-range", "9", "1"], "black and then"),
        (["cameras", "--keep-shape"], "train with it"),
    ],
)
def test_mistakes(trained, cameras, capsys, arguments, message):
    Path("other.csv").write_text("path,label\ncameras/new/dog/0.png,wolf")
    Path("twice.csv").write_text("path,label\ncameras/new/dog/0.png,dog\ncameras/new/dog/0.png,wolf")
    Path("sorted.csv").write_text("path,label,domain\ncameras/new/dog/0.png,dog,Dog")
    assert command(score, trained(), *arguments, *["--out", "s.json"] * ("--out" not in arguments)) == 2
    assert message in capsys.readouterr().err and not list(Path().glob("s.*"))


def test_a_name_too_long_for_its_pictures_is_refused_before_any_work(trained, cameras, capsys):
    assert command(score, trained(), cameras, "--out", out := "x" * 250 + ".json") == 2
    printed = capsys.readouterr()
    assert "too long" in printed.err and not printed.out and not Path(out).exists()


def test_classes_above_sites_are_refused_as_sites(trained, cameras, capsys):
    for folder in cameras.glob("*/*"):
        shutil.copytree(folder, Path("swapped", folder.name, folder.parent.name))
    assert command(score, trained(), "swapped", "--each-site") == 2
    assert "are classes" in capsys.readouterr().err
    assert scored(trained(), "swapped")["no_adapt"] == scored(trained(), cameras)["no_adapt"]


def test_an_image_outside_the_classes_has_no_label_and_a_repeat_counts_once(trained, cameras, capsys):
    shutil.copy("cameras/new/dog/0.png", "cameras/new/stray.png")
    (cameras / "new/lost").symlink_to("nowhere")
    assert scored(trained(), cameras / "new", status=1)["images"] == 12
    printed = capsys.readouterr().err
    assert "Scored 12 of 14" in printed and "1 had no label" in printed and "nowhere" in printed
    Path("list.csv").write_text("path,label" + "\ncameras/new/dog/0.png,dog" * 2)
    assert scored(trained(), "list.csv")["images"] == 1


def test_a_label_may_be_a_synonym_that_only_one_class_has():
    spellings = Spellings(
        ["tench, Tinca tinca", "maillot", "maillot, tank suit", "NA", "na"], {"NA": ["n01"]}
    )
    labels = "Tinca_tinca", "maillot", "tank suit", "na", "n01", "wolf"
    expected = ["tench, Tinca tinca", "maillot", "maillot, tank suit", "na", "NA", None]
    assert [*map(spellings.class_of, labels)] == expected


def test_a_label_that_fits_two_classes_is_refused_until_it_names_one(cameras, capsys):
    model = resnet(Path("hub"), id2label={0: "crane", 1: "fox", 2: "crane"})
    shutil.copytree(cameras / "new/dog", "photos/crane")
    assert command(score, model, "photos") == 2
    assert "'crane' fits 2 of the model's classes: 'crane (0)', 'crane (2)'" in capsys.readouterr().err
    Path("photos/crane").rename("photos/crane (2)")
    predicted = mabn_fast.load(model, "cpu").probabilities("photos").argmax(1)
    assert scored(model, "photos")["no_adapt"]["recall"] == {"crane (2)": (predicted == 2).double().mean()}


def test_a_model_of_several_labels_needs_a_manifest(cameras, capsys):
    labels = {"id2label": {0: "dog", 1: "fox"}, "problem_type": "multi_label_classification"}
    model = resnet(Path("hub"), [1.0, -1.0], **labels)
    assert command(score, model, cameras) == 2
    assert "For multi-label, list the targets in a manifest" in capsys.readouterr().err
    cells = "dog", '"[""dog"", ""fox""]"', "[]", ""
    Path("list.csv").write_text(
        "path,label" + "".join(f"\ncameras/new/dog/{n}.png,{c}" for n, c in enumerate(cells))
    )
    found = scored(model, "list.csv")["no_adapt"]
    assert (found["exact_match"], found["macro_f1"]) == pytest.approx((1 / 3, (0.8 + 0) / 2))


def test_the_picture_shows_the_commonest_classes_and_loses_no_prediction(monkeypatch):
    monkeypatch.setattr(confusions, "CLASSES", 2)
    counts = {"ant": {"ant": 1}, "bee": {"ant": 2, "bee": 1}, "cow": {"bee": 1, "cow": 3}}
    scores = {"no_adapt": {"confusions": counts, "accuracy": 0, "macro_f1": 0}}
    (axes,) = confusions._figure("a site", scores, {"no_adapt": "before"}, str).axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["cow", "bee", "(others)"]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["cow", "bee"]
    assert {text.get_position(): text.get_text() for text in axes.texts} == {
        (0, 0): "3",
        (1, 0): "1",
        (1, 1): "1",
        (2, 1): "2",
    }
