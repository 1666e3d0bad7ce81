"""`score` marks the images that a run trained or validated on, and keeps them out of the total."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image, ImageOps
from simulated_sites import CLASSES, command, files_in, prepared, stock_model, train

from mabn_fast import score
from mabn_fast.data import readers
from mabn_fast.engine import load_tensors, save_tensors

ERM = "--method erm"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scored(*arguments, out="scores"):
    assert command(score, *arguments, "--out", out) == 0
    return json.loads(Path(out).read_bytes())


def counts(scores):
    return scores["images"], scores["trained_on"], scores["validated_on"]


def accuracy(run, files):
    predicted = stock_model(run)(prepared(files)).argmax(1)
    right = [CLASSES[index] == file.parent.name for index, file in zip(predicted, files, strict=True)]
    return pytest.approx(sum(right) / len(right))


def test_only_the_held_out_site_is_in_the_total(trained, sites, capsys):
    run = trained(ERM)
    scores = scored(run, sites, "--each-site")
    east, new = scores["sites"]["east"], scores["sites"]["new"]
    assert (counts(scores), counts(east), counts(new)) == ((12, 22, 2), (12, 11, 1), (12, 0, 0))
    assert (east["in_total"], new["in_total"]) == (False, True)
    assert scores["no_adapt"] == new["no_adapt"] and scores["matched"] == new["matched"]
    assert scores["no_adapt"]["accuracy"] == accuracy(run, files_in(sites / "new"))
    assert east["no_adapt"]["accuracy"] == accuracy(run, files_in(sites / "east"))
    assert capsys.readouterr().out.count("12*") == 2


def test_they_are_known_in_another_place_and_format_to_the_model_file_alone(trained, sites, capsys):
    Path("alone").mkdir()
    shutil.copy(trained(ERM) / "model.safetensors", "alone")
    for number, file in enumerate(files_in(sites / "east")):
        (folder := Path("mixed", file.parent.name)).mkdir(parents=True, exist_ok=True)
        Image.open(file).save(folder / f"copy{number}.bmp")
        ImageOps.mirror(Image.open(file)).save(folder / file.name)
    scores = scored("alone", "mixed")
    assert counts(scores) == counts(scores["sites"]["mixed"]) == (12, 11, 1)
    assert scores["sites"]["mixed"]["no_adapt"]["accuracy"] == accuracy(
        Path("alone"), files_in(Path("mixed"))
    )
    assert "12 (+12*)" in capsys.readouterr().out


def test_there_is_no_total_of_seen_images_alone(trained, sites):
    scores = scored(trained(ERM), sites / "east", out="s.json")
    assert counts(scores) == (0, 11, 1) and scores["no_adapt"] is scores["matched"] is None
    assert Path("s.confusions.png").exists()


def test_a_set_too_large_to_cache_and_a_run_that_reuses_it(sites, monkeypatch):
    monkeypatch.setattr(readers, "CACHE_BYTES", 0)
    train(sites, "first", f"{ERM} --joint-steps 1 --val-domains west")
    train(sites, "second", "--method adabn --joint-steps 1 --reuse first")
    assert counts(scored("second", sites)) == (13, 11, 12)  # with one of east that no split took


def test_an_older_run_knows_them_while_its_data_can_be_found(sites, capsys, monkeypatch):
    run = train(shutil.copytree(sites, "data"), Path("run"), f"{ERM} --joint-steps 1")
    for file in run.glob("*.safetensors"):
        tensors, metadata = load_tensors(file, "model")
        save_tensors(file, tensors, "model", {key: metadata[key] for key in ("blueprint", "history")})
    assert counts(scored(run, sites / "east")) == (0, 11, 1)
    with monkeypatch.context() as patch:
        patch.setattr(readers, "CACHE_BYTES", 0)
        patch.setattr("mabn_fast.runs.trainer.usual_workers", lambda: 0)
        assert counts(scored(run, sites / "east")) == (0, 11, 1)
    Path("data").rename("moved")
    assert counts(scored(run, "moved")) == (12, 22, 2)
    capsys.readouterr()
    assert counts(scored(run, "moved/east")) == (12, None, None)
    assert "train --reuse run --data" in capsys.readouterr().err
    train("moved", "copy", f"{ERM} --joint-steps 1 --reuse run")
    assert counts(scored("copy", "moved/east")) == (0, 11, 1)
