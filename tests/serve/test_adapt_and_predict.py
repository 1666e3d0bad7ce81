import io
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from simulated_sites import command, files_in, read_rows

import mabn_fast
from mabn_fast import adapt, export, predict
from mabn_fast.cli import predictions
from mabn_fast.cli.journal import Journal
from mabn_fast.data import Preprocessing
from mabn_fast.errors import UserError
from mabn_fast.runs.config import resolve
from mabn_fast.runs.model import Blueprint, save_model
from mabn_fast.serve import pictures
from mabn_fast.text import as_text


@pytest.fixture
def photos(sites, tmp_path, monkeypatch):
    """A copy of the new site's images, under the current folder."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(sites / "new", tmp_path / "photos")


def test_from_images_to_a_csv(adapter, trained, photos):
    (photos / "Thumbs.db").write_bytes(b"no image")
    assert command(adapt, trained(), photos, "--support", 9, "--out", "new/site.safetensors") == 0
    how = "--site", "new/site.safetensors"
    assert command(predict, trained(), photos, *how, "--out", "p.csv") == 0
    rows, files, site = read_rows("p.csv"), files_in(photos), adapter.adapt(photos, support=9)
    assert (
        ",".join(rows[0])
        == "path,prediction,confidence,site,advice,runner_up,runner_up_confidence,verdict,reason"
    )
    assert {(row["site"], row["advice"]) for row in rows} == {("new/site.safetensors", site.advice)}
    assert [row["path"] for row in rows] == list(map(str, files))
    assert [row["prediction"].lstrip("'") for row in rows] == adapter.predict(files, site)
    confidences = adapter.probabilities(files, site).amax(1).tolist()
    assert [float(row["confidence"]) for row in rows] == pytest.approx(confidences, abs=1e-6)
    seconds, classes = adapter.probabilities(files, site).median(1)  # of three
    assert [row["runner_up"].lstrip("'") for row in rows] == [adapter.classes[index] for index in classes]
    assert [float(row["runner_up_confidence"]) for row in rows] == pytest.approx(seconds.tolist(), abs=1e-6)


def test_a_suffix_is_honoured_or_refused(trained, photos, tmp_path, capsys):
    for out in "p.csv", "p.TSV":
        assert command(predict, trained(), photos, "--out", out) == 0
    assert (tmp_path / "p.TSV").read_bytes() == (tmp_path / "p.csv").read_bytes().replace(b",", b"\t")
    for module, out in (predict, "p.xlsx"), (predict, "p.csv.gz"), (predict, "p.json"), (adapt, "site.json"):
        assert command(module, trained(), photos, "--out", out) == 2
        assert "can't write" in capsys.readouterr().err and not (tmp_path / out).exists()


def test_a_bad_file_never_stops_adapting(adapter, trained, photos, capsys):
    good, how = files_in(photos)[:2], ("--method", "adabn", "--out", "site")
    expected = adapter.adapt(good, method="adabn")
    for number in range(9):
        (photos / f"cut{number}.png").write_bytes(good[0].read_bytes()[:200])
    bad = sorted(photos.glob("cut*"))
    assert command(adapt, trained(), *bad, good[0], "--support", 1, *how) == 0
    assert "cut" in capsys.readouterr().err and adapter.load_site("site").support == 1
    with pytest.warns(UserWarning, match=r"cut0\.png.*skipped"):
        torch.testing.assert_close(
            adapter.adapt([bad[0], *good], method="adabn").change.tensors, expected.change.tensors
        )
    with pytest.raises(UserError, match=r"cut0\.png"):
        adapter.adapt(bad[:2])


def test_a_list_as_windows_saves_it(trained, photos):
    (photos / "list.TXT").write_bytes('\ufeff"dog\\0.png"\r\n\r\n 猫 $1/1.png \r\n'.encode())
    assert command(predict, trained(), "photos/list.TXT", "photos/dog/2.png", "--out", "p.csv") == 0
    paths = [row["path"] for row in read_rows("p.csv")]
    assert paths == ["photos/dog/0.png", "photos/猫 $1/1.png", "photos/dog/2.png"]


def test_unreadable_images_lose_no_other_row(trained, photos, capsys):
    assert command(predict, trained(), photos, "--out", "clean.csv") == 0
    (photos / "dog" / "1 cut.png").write_bytes((photos / "dog" / "1.png").read_bytes()[:200])
    for number in range(16):  # enough to fill a whole batch
        (photos / f"empty{number}.jpg").touch()
    assert command(predict, trained(), photos, "gone.png", "--out", "p.csv") == 1
    errors = capsys.readouterr().err
    assert all(name in errors for name in ("1 cut.png", "empty0.jpg", "empty15.jpg", "gone.png", "12 of 30"))
    for row, clean in zip(read_rows("p.csv"), read_rows("clean.csv"), strict=True):
        assert (row["path"], row["prediction"]) == (clean["path"], clean["prediction"])
        assert float(row["confidence"]) == pytest.approx(float(clean["confidence"]), abs=2e-6)


@pytest.mark.parametrize(("cores", "most"), [(1, [8, 16, 24]), (64, [16, 24, 24])])
def test_one_batch_is_decoded_ahead_if_cores_are_idle(adapter, photos, monkeypatch, cores, most):
    monkeypatch.setattr(predictions.os, "cpu_count", lambda: cores)
    read, decoded, seen = pictures.read_image, [], []
    monkeypatch.setattr(pictures, "read_image", lambda *args: decoded.append(1) or read(*args))
    group = predictions.SiteFiles(list(map(str, files_in(photos))) * 2, None)
    predictions.write_predictions(
        adapter, [group], photos / "p.csv", Journal(io.BytesIO()), advance=lambda _: seen.append(len(decoded))
    )
    assert len(seen) == 3 and all(map(int.__le__, seen, most))


def test_names_stay_text_in_a_spreadsheet(adapter, trained, photos, monkeypatch):
    monkeypatch.setattr(type(adapter), "scores_of", lambda _, images, site: torch.eye(3)[[0] * len(images)])
    names = ["=1+1.png", "@home.png", "+a.png", 'a,"b".png']
    for name in names:
        shutil.copy(photos / "dog" / "0.png", name)
    assert command(predict, trained(), *names, "--out", "p.csv") == 0
    rows = read_rows("p.csv")
    assert [row["path"] for row in rows] == ["./=1+1.png", "./@home.png", "./+a.png", 'a,"b".png']
    assert {row["prediction"] for row in rows} == {"'=cat"}
    assert [as_text(cell) for cell in ("-2", "\t=1", "a-b")] == ["'-2", "'\t=1", "a-b"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_utf8_is_spelt_out(trained, photos):
    shutil.copy(photos / "dog" / "0.png", photos / os.fsdecode(b"caf\xe9.png"))
    assert command(predict, trained(), photos, "--out", photos / "p.csv") == 0
    assert r"caf\xe9.png," in (photos / "p.csv").read_text("utf-8")


def test_regression_on_bands(tmp_path):
    """A model like PovertyMap's, whose every prediction is negative."""
    settings = resolve({"method": "adabn", "backbone": "small", "image_size": 16})
    bands = Preprocessing(16, 8, (0.0,) * 8, (1.0,) * 8, photometric=False, comes_normalised=True)
    blueprint = Blueprint(settings, (), 2, bands)
    method, bands = blueprint.build(pretrained=False), torch.randn(3, 8, 16, 16)
    method.network.classifier.bias.fill_(-5)
    save_model(tmp_path / "model.safetensors", method, blueprint, {})
    for number, image in enumerate(bands):
        np.savez(tmp_path / f"{number}.npz", x=image.numpy())
    assert command(predict, tmp_path, tmp_path, "--out", tmp_path / "p.csv") == 0
    rows, adapter = read_rows(tmp_path / "p.csv"), mabn_fast.load(tmp_path, "cpu")
    values = torch.tensor([float(row["prediction"]) for row in rows])
    torch.testing.assert_close(values, mabn_fast.revert(method.network)(bands)[:, 0])
    assert values.tolist() == adapter.predict(bands) and (values < 0).all()
    assert {row["confidence"] for row in rows} == {""}
    with pytest.raises(UserError, match="regression"):
        adapter.probabilities(bands)


@pytest.mark.parametrize(
    ("module", "arguments", "message"),
    [
        (predict, ["fotos"], "no folder or file 'fotos'"),
        (predict, ["empty"], "no images in empty"),
        (predict, ["broken.png"], "No image could be read"),
        (predict, ["utf16.txt"], "not UTF-8"),
        (predict, ["photos", "--site", "broken.png"], "not a site file"),
        (predict, ["photos", "--site", "absent"], "absent"),
        (predict, ["photos", "--device", "tpu"], "tpu"),
        (predict, [], "Name the images"),
        (adapt, ["broken.png"], "broken.png"),
        (adapt, ["photos", "--support", "0"], "at least 1"),
    ],
)
def test_a_mistake_leaves_the_old_output(trained, photos, tmp_path, capsys, module, arguments, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "broken.png").write_bytes(b"no image")
    (tmp_path / "utf16.txt").write_text("photos/dog/0.png", encoding="utf-16")
    (tmp_path / "old").write_text("precious")
    before = set(tmp_path.iterdir())
    assert command(module, trained(), *arguments, "--out", "old") == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "old").read_text() == "precious" and set(tmp_path.iterdir()) == before


def test_an_interruption_leaves_the_old_output(adapter, trained, photos, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(type(adapter), "scores_of", interrupt)
    (tmp_path / "old").write_text("precious")
    assert command(predict, trained(), photos, "--out", "old") == 130
    assert (tmp_path / "old").read_text() == "precious" and len(list(tmp_path.iterdir())) == 2


def test_no_command_overwrites_an_input_or_a_run(trained, site_file, photos, tmp_path):
    run, site = shutil.copytree(trained(), tmp_path / "run"), shutil.copy(site_file, tmp_path)
    (tmp_path / "list.txt").write_text("photos/dog/0.png")
    (tmp_path / "link.safetensors").symlink_to(run / "joint.safetensors")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    kept = ["run/model.safetensors", "run/results.json", "link.safetensors", "run"]
    for module, arguments, outs in (
        (adapt, ["list.txt"], [*kept, "list.txt", photos / "dog" / "0.png"]),
        (predict, ["list.txt", "--site", site], [*kept, "list.txt", photos / "dog" / "0.png", site]),
        (export, ["--site", site], [*kept, site]),
    ):
        assert [command(module, run, *arguments, "--out", out) for out in outs] == [2] * len(outs)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
    assert command(adapt, run, photos, "--out", run / "site.safetensors") == 0


def test_a_run_brings_its_reference_and_a_command_takes_another(trained, sites, photos):
    run, known = trained("--method erm"), shutil.copytree(photos, Path("known"))
    for file in files_in(photos):
        ImageOps.mirror(Image.open(file)).save(known / file.name.replace(".", f"{file.parent.name}."))
    adapter = mabn_fast.load(run, "cpu")
    assert "from the reference" in (site := adapter.adapt(photos)).reason and site.advice != "unneeded"
    mabn_fast.load(run, "cpu", reference=known).save("known.safetensors")
    Path("known.csv").write_text("\n".join(["picture", *map(str, files_in(known))]))
    for how in [known], ["known.safetensors"], ["known.csv", "--path-column", "picture"]:
        assert command(adapt, run, photos, "--reference", *how, "--out", "site.safetensors") == 0
        assert adapter.load_site("site.safetensors").advice == "unneeded"


@pytest.mark.parametrize(
    ("module", "flags", "message"),
    [
        (adapt, "--reference known.safetensors --out known.safetensors", "would be lost"),
        (predict, "--each-site --reference known.csv --out known.csv", "would be lost"),
        (predict, "--reference known.csv --out p.csv", "--each-site"),
    ],
)
def test_a_reference_is_neither_overwritten_nor_ignored(
    trained, sites, photos, capsys, module, flags, message
):
    mabn_fast.load(trained(), "cpu").save("known.safetensors")
    Path("known.csv").write_text("\n".join(["path", *map(str, files_in(sites))]))
    Path("cameras").mkdir()
    shutil.copytree(photos, "cameras/one")
    assert command(module, trained(), "cameras", *flags.split()) == 2
    assert message in capsys.readouterr().err
