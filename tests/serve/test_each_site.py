"""`predict --each-site` is `adapt` and `predict` on each site in turn."""

import gc
import io
import shutil

import pytest
from simulated_sites import command, files_in, read_rows

from mabn_fast import adapt, predict
from mabn_fast.adaptation.site import Site
from mabn_fast.cli import predictions
from mabn_fast.cli.journal import Journal
from mabn_fast.data.names import check_sites
from mabn_fast.engine import load_tensors
from mabn_fast.errors import UserError


@pytest.fixture
def cameras(sites, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(sites, tmp_path / "cameras").relative_to(tmp_path)


def test_each_folder_adapts_to_itself(trained, cameras):
    how, expected = ("--method", "adabn", "--support", 9), []
    for name in "east", "new", "west":
        assert command(adapt, trained(), cameras / name, *how, "--out", "site") == 0
        assert command(predict, trained(), cameras / name, "--site", "site", "--out", "one.csv") == 0
        more = {"site": f"cameras/{name}", "advice": load_tensors("site", "site")[1]["advice"]}
        expected += [row | more for row in read_rows("one.csv")]
    assert command(predict, trained(), "cameras/", "--each-site", *how, "--out", "all.csv") == 0
    assert read_rows("all.csv") == expected

    # As a spreadsheet saves it: no labels, and the sites in any order.
    lines = [f"{file.parts[1]};{file}" for file in sorted(files_in(cameras), key=lambda file: file.parts[2:])]
    with open("list.csv", "w", encoding="utf-8-sig", newline="\r\n") as file:
        print("Domain;Path", *lines, sep="\n", file=file)
    assert command(predict, trained(), "list.csv", "--each-site", *how, "--out", "all.csv") == 0
    assert read_rows("all.csv") == [row | {"site": row["site"].partition("/")[2]} for row in expected]


def test_an_odd_site_loses_no_other(trained, cameras, capsys):
    (cameras / "broken").mkdir()
    (cameras / "broken" / "0.png").touch()
    (cameras / "empty").mkdir()
    shutil.copy(cameras / "new/dog/0.png", cameras / "alone.png")
    assert command(predict, trained(), cameras, "--each-site", "--out", "all.csv") == 1
    errors, rows = capsys.readouterr().err, read_rows("all.csv")
    assert errors.count("broken/0.png") == 1 and "warning: cameras: " in errors
    assert len(rows) == 37 and (rows[0]["site"], rows[0]["advice"]) == ("cameras", "unusable")
    assert command(predict, trained(), cameras / "alone.png", "--out", "plain.csv") == 0
    assert read_rows("plain.csv")[0] == rows[0] | {"site": "", "advice": "", "reason": ""}


@pytest.mark.parametrize("folders", [["cameras/new"], ["cameras/new/dog"], ["cameras", "cameras/new"]])
def test_class_folders_are_refused_as_sites(trained, cameras, tmp_path, capsys, folders):
    assert command(predict, trained(), *folders, "--each-site", "--out", "p.csv") == 2
    assert "named as classes" in capsys.readouterr().err and not list(tmp_path.glob("p.csv*"))


ANIMALS, DIGITS = ("red fox, Vulpes vulpes", "elk", "barn", "empty", "hare"), "0123456789"


@pytest.mark.parametrize(
    ("sites", "classes"),
    [
        ("Red_Fox ELK", ANIMALS),
        ("elk hare unknown", ANIMALS),
        ("elk hare empty a b c d", ANIMALS),
        ("n01440764 n01443537", ANIMALS),
        ("0 1", "01"),
    ],
)
def test_classes_are_known_in_other_spellings_and_among_other_folders(sites, classes):
    with pytest.raises(UserError, match="named as classes"):
        check_sites(sites.split(), classes)


@pytest.mark.parametrize(("sites", "classes"), [("barn ridge", ANIMALS), ("1 2 3", DIGITS), ("a b", ())])
def test_a_site_may_share_a_classs_name_by_chance(sites, classes):
    check_sites(sites.split(), classes)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_work_and_memory_are_those_of_a_few_sites_at_a_time(adapter, sites, tmp_path, monkeypatch):
    reader, read, held = type(adapter.served.reader), [], []
    for name in "__call__", "for_adapting":
        call = getattr(reader, name)
        monkeypatch.setattr(
            reader, name, lambda own, x, call=call, **how: read.append(x) or call(own, x, **how)
        )

    def count_sites(_):
        held.append(len(held) in (1, 65) and sum(type(each) is Site for each in gc.get_objects()))

    files = list(map(str, files_in(sites)[:2]))
    groups = predictions.each_site(adapter, ((str(n), files) for n in range(66)), None, None)
    assert (
        predictions.write_predictions(adapter, groups, tmp_path / "p.csv", Journal(io.BytesIO()), count_sites)
        == 132
    )
    assert len(read) == 132 and held[65] <= held[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cameras", "--each-site", "--site", "site"], "not both"),
        (["cameras", "--method", "adabn"], "--each-site"),
        (["cameras", "--each-site", "--support", "0"], "--support"),
        (["cameras", "--each-site", "--method", "tnet"], "tnet"),
        (["cameras/new/dog/0.png", "--each-site"], "folders or manifests"),
        (["paths.csv", "--each-site"], "no domain column"),
    ],
)
def test_mistakes(trained, cameras, tmp_path, capsys, arguments, message):
    (tmp_path / "paths.csv").write_text("path,camera\ncameras/new/dog/0.png,a")
    assert command(predict, trained(), *arguments, "--out", "p.csv") == 2
    assert message in capsys.readouterr().err and not (tmp_path / "p.csv").exists()


def test_a_manifests_missing_file_loses_no_other_row(trained, cameras, tmp_path, capsys):
    (tmp_path / "list.csv").write_text("path,domain\ncameras/new/dog/0.png,a\ngone.png,a")
    assert command(predict, trained(), "list.csv", "--each-site", "--out", "p.csv") == 1
    assert "gone.png" in capsys.readouterr().err and len(read_rows("p.csv")) == 1
