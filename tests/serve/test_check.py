"""`check`, from asking for labels to `predict --sites` and an export. The labeller is simulated."""

import csv
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from simulated_sites import CLASSES, command, read_rows, train
from tiny_hub_models import resnet

import mabn_fast
from mabn_fast import adapt, check, export, predict
from mabn_fast.adaptation import evidence

SITES = {"007": (0.2, 0.2, 0.2), "=café 1": (0.15, 0.3, 0.1), "north": (0.1, 0.1, 0.15)}


@pytest.fixture(scope="module")
def run(sites, tmp_path_factory):
    return train(sites, tmp_path_factory.mktemp("run"), "--method erm --joint-steps 60")


@pytest.fixture(scope="module")
def made(run, tmp_path_factory):
    """Dim cameras with no labels, and their review. The guard is made to decline the last."""
    root, rng, (y, x) = tmp_path_factory.mktemp("made"), np.random.default_rng(0), np.mgrid[:20, :24]
    for site, tint in SITES.items():
        (root / "cameras" / site).mkdir(parents=True)
        for number in range(90):
            stripes = (x // 3, y // 3, x // 3 + y // 3)[number % 3] + number // 3
            ground = Image.fromarray(rng.integers(0, 256, (3, 3, 3), np.uint8)).resize((24, 20))
            pixels = (stripes[..., None] % 2 * 150 + 0.4 * np.asarray(ground)) * tint
            Image.fromarray(pixels.astype(np.uint8)).save(root / "cameras" / site / f"{number}.png")
    with mock.patch.object(evidence, "objection", side_effect=[None, None, "These images are declined."]):
        assert command(check, run, root / "cameras", "--each-site", "--out", root / "review") == 0
    return root


@pytest.fixture(autouse=True)
def _with_a_copy(made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(made / "review", "review")
    Path("cameras").symlink_to(made / "cameras")


@pytest.fixture(scope="module")
def answers(run, made):
    """By path, without adapting and with it whatever the advice, as `Adapter` gives them."""
    adapter, found = mabn_fast.load(run), {}
    for folder in (made / "cameras").iterdir():
        files = sorted(map(str, folder.iterdir()))
        site = adapter.adapt(files, method="blend")
        found |= zip(
            files, zip(adapter.predict(files), adapter.predict(files, site), strict=True), strict=True
        )
    return found


def rows_in(file="review/labels.csv"):
    return list(csv.DictReader(Path(file).read_text("utf-8-sig").splitlines()))


def save(rows, file="review/labels.csv", encoding="utf-8", **dialect):
    with open(file, "w", encoding=encoding, newline="") as out:
        writer = csv.DictWriter(out, [*rows[0]], **dialect)
        writer.writeheader()
        writer.writerows(rows)


def label(answers, sides, file="review/labels.csv"):
    """`sides` gives, by a site's folder, the answer that is right at each number: 0 before, and 1 after."""
    rows = rows_in(file)
    for row in rows:
        if side := sides.get(Path(row["path"]).parent.name):
            row["label"] = answers[row["path"]][side(int(row["number"]))]
    save(rows, file)
    return rows


def verdicts(run, *flags):
    assert command(check, run, "review", *flags) == 0
    return {row["site"].lstrip("'"): row for row in rows_in("review/verdicts.csv")}


def test_it_asks_only_for_changed_images_and_gives_no_answer_away(answers):
    rows = rows_in()
    assert [*rows[0]][:3] == ["path", "site", "label"] and not any(row["label"] for row in rows)
    assert [(row["site"], int(row["number"])) for row in rows] == [
        (site, n) for site in ("007", "'=café 1", "north") for n in range(1, 21)
    ]
    assert all(len(set(answers[row["path"]])) == 2 for row in rows)
    assert not any(name in Path("review/labels.csv").read_text("utf-8") for name in CLASSES)
    for row in rows:  # each sheet has the image, enlarged, under its number
        place, sheet = int(row["number"]) - 1, Image.open(Path("review", row["sheet"]))
        width, height = (sheet.width - 12) // 5, (sheet.height - 12) // 4
        left, top = 13 + place % 5 * width, 53 + place // 5 * height
        tile = sheet.crop((left, top, left + 400, top + 333)).resize((24, 20), Image.Resampling.BOX)
        distances = {r["path"]: np.abs(np.asarray(tile, float) - Image.open(r["path"])).mean() for r in rows}
        assert min(distances, key=distances.get) == row["path"]


def test_verdicts_override_the_advice_in_predict_and_export(run, answers, capsys):
    typed = label(answers, {"007": lambda _: 0, "=café 1": lambda n: n % 2, "north": lambda _: 1})
    found = verdicts(run)
    assert [(row["advice"], row["verdict"], row["applied"]) for row in found.values()] == [
        ("use", "harms", "no"),
        ("use", "undecided", "yes"),
        ("unusable", "helps", "yes"),
    ]
    changed = sum(len(set(pair)) == 2 for path, pair in answers.items() if "007" in path)
    assert (int(found["007"]["changed"]), float(found["007"]["change"])) == (changed, round(-changed / 90, 4))
    labels = [row["label"] for row in typed[:20]]
    assert json.loads(found["007"]["lost"]) == {name: labels.count(name) for name in set(labels)}
    assert "harms" in capsys.readouterr().out

    shutil.copytree("cameras", "moved")
    shutil.copytree("cameras/007", "moved/unchecked")
    assert command(predict, run, "moved", "--sites", "review", "--out", "p.csv") == 0
    by_name = {Path(path).parts[-2:]: pair for path, pair in answers.items()}
    for row in read_rows("p.csv"):
        site, name = Path(row["path"]).parts[1:]
        pair = by_name[site.replace("unchecked", "007"), name]
        assert row["prediction"].lstrip("'") == pair[site != "007"]
        assert (
            row["verdict"] == found.get(site, {"verdict": ""})["verdict"] and "These images" in row["reason"]
        )

    states = {}
    for name in "007", "north":
        assert command(export, run, "--site", f"review/{found[name]['file']}", "--out", f"{name}.pt") == 0
        record, states[name] = (
            json.loads(Path(f"{name}.pt.json").read_bytes())["site"],
            torch.load(f"{name}.pt"),
        )
        assert (record["file"], record["verdict"]) == (f"{name}.safetensors", found[name]["verdict"])
    plain = mabn_fast.load(run).folded().state_dict()
    assert [all(state[key].equal(plain[key]) for key in plain) for state in states.values()] == [True, False]


def test_predict_goes_by_the_labels_as_they_are_now(run, answers):
    assert {row["verdict"] for row in verdicts(run).values()} == {"undecided"}
    label(answers, {"north": lambda _: 1})
    assert command(predict, run, "cameras", "--sites", "review", "--out", "p.csv") == 0
    assert {row["verdict"] for row in read_rows("p.csv") if "north" in row["path"]} == {"helps"}
    assert command(predict, run, "cameras/north", "--sites", "review", "--out", "p.csv") == 0
    assert {row["verdict"] for row in read_rows("p.csv")} == {"helps"}


def test_labels_as_spreadsheets_save_them(run, answers):
    rows = label(answers, dict.fromkeys(SITES, lambda n: n > 3))
    expected = verdicts(run)
    assert {row["verdict"] for row in expected.values()} == {"helps"}
    retyped = [
        {"Notes": "a; b", "Label": f" '{row['label'].upper()} ", "Site": 7, "PATH": row["path"]}
        for row in rows
    ]
    for how in {"delimiter": ";", "encoding": "utf-8-sig"}, {"delimiter": "\t", "quoting": csv.QUOTE_ALL}:
        save([*retyped[::-1], dict.fromkeys(retyped[0], "")], **how)
        assert verdicts(run) == expected


def test_more_labels_go_in_a_new_file_and_count_with_the_first(run, answers):
    label(answers, {"007": lambda n: n % 4 > 0 and n > 1, "north": lambda _: 1})
    before = Path("review/labels.csv").read_bytes()
    assert verdicts(run, "--more", "--labels", 25)["007"]["verdict"] == "undecided"
    more = label(answers, {"007": lambda _: 1}, "review/labels-2.csv")
    assert {row["site"] for row in more} == {"007", "'=café 1"}
    assert [int(row["number"]) for row in more[:25]] == [*range(21, 46)]
    assert not {row["path"] for row in more} & {row["path"] for row in rows_in()}
    assert (
        all(Path("review", row["sheet"]).exists() for row in more)
        and len({r["sheet"] for r in more[:25]}) == 2
    )
    found = verdicts(run)["007"]
    assert (found["verdict"], found["labelled"]) == ("helps", "45")
    assert command(check, run, "cameras", "--each-site", "--out", "review") == 2
    assert Path("review/labels.csv").read_bytes() == before


def test_other_and_unasked_labels_decide_nothing(run, answers, capsys):
    rows = [row | {"label": "Other"} for row in rows_in()]
    unasked = [rows[0] | {"path": path, "label": pair[1]} for path, pair in answers.items()]
    save(rows + [row for row in unasked if row["path"] not in {each["path"] for each in rows}])
    assert {(r["verdict"], r["labelled"], r["change"]) for r in verdicts(run).values()} == {
        ("undecided", "20", "0.0000")
    }
    assert "Left out 210 labels" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows: save([rows[0] | {"label": "dgo"}]), "row 2: 'dgo'. Is it dog?"),
        (lambda rows: save([rows[0] | {"label": name} for name in CLASSES]), "has two labels"),
        (lambda rows: save(rows, encoding="cp1252"), "CSV UTF-8"),
        (lambda rows: save([{"path": "a"}]), "no label column"),
        (lambda _: Path("review/labels.csv").write_text("path,label,sheet;\na,,b;dog"), "as one column"),
        (lambda _: Path("review/labels.csv").unlink(), "Can't read review/labels.csv"),
        (lambda _: Path("review/review.json").write_text('{"format": 1}'), "damaged"),
        (lambda _: Path("review/review.json").write_text('{"format": 2}'), "Upgrade"),
    ],
)
def test_a_spoilt_review(run, capsys, spoil, message):
    spoil(rows_in())
    assert command(check, run, "review") == 2
    assert message in capsys.readouterr().err and not Path("review/verdicts.csv").exists()


@pytest.mark.parametrize(
    ("module", "arguments", "message"),
    [
        (check, "cameras", "not a review"),
        (check, "review --out new", "only --more"),
        (check, "review --value-range 0 9", "another --value-range"),
        (check, "cameras --out new --labels 4", "from 5"),
        (check, "cameras --out cameras", "already in use"),
        (check, "cameras --out new --method nope", "Unknown method"),
        (predict, "cameras --out p.csv --sites cameras", "not a folder that check wrote"),
        (predict, "review/sheets --out p.csv --sites review", "Give the folder that holds them"),
        (predict, "cameras --out review/labels.csv", "a review's own files"),
        (predict, "cameras --out p.csv --sites review --site s", "not both"),
    ],
)
def test_mistakes(run, capsys, module, arguments, message):
    assert command(module, run, *arguments.split()) == 2
    assert message in capsys.readouterr().err and not Path("new").exists()


def test_another_model_is_refused(trained, capsys):
    assert command(check, trained(), "review") == 2
    assert "of another model" in capsys.readouterr().err
    model = resnet(Path("hub"), id2label={0: "a", 1: "b"}, problem_type="multi_label_classification")
    assert command(check, model, "cameras", "--out", "new") == 2


def test_one_site_from_its_file_with_an_unreadable_image(run, answers, capsys):
    shutil.rmtree("review")
    shutil.copytree("cameras/007", "007")
    assert command(adapt, run, "007", "--out", "site.safetensors") == 0
    Path("007/cut.png").touch()
    assert command(check, run, "007", "--site", "site.safetensors", "--out", "review") == 1
    assert command(predict, run, "cameras/north", "--sites", "review", "--out", "p.csv") == 2
    assert "cut.png" in capsys.readouterr().err
    by_name = {Path(path).name: pair for path, pair in answers.items() if "007" in path}
    save([row | {"label": by_name[Path(row["path"]).name][0]} for row in rows_in()])
    assert verdicts(run)["007"]["verdict"] == "harms"
    assert command(predict, run, "cameras/007", "--sites", "review", "--out", "p.csv") == 0
    assert all(
        row["prediction"].lstrip("'") == by_name[Path(row["path"]).name][0] for row in read_rows("p.csv")
    )


def test_nothing_is_asked_where_too_little_changes(run, sites, capsys):
    shutil.rmtree("review")
    assert command(check, run, sites / "east", "--out", "review") == 0
    assert not rows_in() and "too few predictions" in capsys.readouterr().err
    assert verdicts(run, "--more")["east"]["verdict"] == "undecided"
