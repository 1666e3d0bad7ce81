"""`Adapter.score` and `changed`, on any model and any form of data, against scikit-learn."""

import json
import shutil

import numpy as np
import pytest
import torch
from simulated_sites import CLASSES, command, files_in
from sklearn import metrics
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import ImageFolder
from trained_models import classifier, faded, labelled

from mabn_fast import Adapter, score
from mabn_fast.errors import UserError


@pytest.fixture
def case():
    (images, labels), adapter = labelled(40), Adapter(classifier(), classes=[*"abcd"], batch_size=16)
    return adapter, adapter.adapt(images := faded(images)), images, labels


def test_partly_labelled_data_in_every_form(case):
    adapter, site, images, labels = case
    known = np.arange(40) % 3 > 0
    gappy = [int(label) if has else None for label, has in zip(labels, known, strict=True)]
    scores = adapter.score((images, gappy), site)
    before, after = (model(images).argmax(1).numpy() for model in (classifier(), adapter.folded(site)))
    assert adapter.changed(images, site) == np.flatnonzero(before != after).tolist() != []
    assert (scores["images"], scores["unlabeled"], scores["changed"]) == (26, 14, (before != after).sum())
    for name in "accuracy", "balanced_accuracy":
        old, new = (getattr(metrics, f"{name}_score")(labels[known], each[known]) for each in (before, after))
        for row, expected in {"no_adapt": old, "matched": new, "change": new - old}.items():
            low, high = scores[row]["intervals"][name]
            assert (
                scores[row][name] == pytest.approx(expected) and low <= expected <= high and high - low > 0.1
            )
    names = ["" if label is None else "ABCD"[label] for label in gappy]
    with_nan = TensorDataset(images, labels.float().masked_fill(~torch.tensor(known), torch.nan))
    dicts = [{"image": image, "label": name} for image, name in zip(images, names, strict=True)]
    for form in (
        zip(images, gappy, strict=True),
        with_nan,
        DataLoader(with_nan, 7),
        dicts,
        DataLoader(dicts, 7),
    ):
        assert adapter.score(form, site) == scores


def test_a_site_for_each_name(case):
    adapter, site, images, labels = case
    scores = adapter.score((images, labels, torch.arange(40) // 20), {1: site})["sites"]
    assert scores["0"]["changed"] == 0 and scores["0"]["advice"] is None
    assert scores["1"] == adapter.score((images[20:], labels[20:]), site)["sites"]["images"]
    with pytest.raises(UserError, match="No image is of the site north"):
        adapter.score((images, labels), {"north": site})


def test_it_gives_what_the_command_does(trained, adapter, site_file, sites, tmp_path):
    site, files = adapter.load_site(site_file), files_in(sites / "new")
    lines = [f"{file},{file.parent.name * (n % 2)}" for n, file in enumerate(files)]
    (tmp_path / "some.csv").write_text("\n".join(["path,label", *lines]), "utf-8")
    for data in sites, tmp_path / "some.csv":
        assert command(score, trained(), data, "--site", site_file, "--out", tmp_path / "s") == 0
        assert (scores := adapter.score(data, site)) == json.loads((tmp_path / "s").read_bytes())
    assert (scores["images"], scores["unlabeled"]) == (6, 6)
    pairs = zip(files, adapter.predict(files), adapter.predict(files, site), strict=True)
    assert adapter.changed(sites / "new", site) == [str(file) for file, old, new in pairs if old != new]


def test_a_site_with_no_labels_has_no_figures(trained, sites, tmp_path):
    shutil.copytree(sites / "new", tmp_path / "all/new")
    shutil.copytree(sites / "new/dog", tmp_path / "all/unsorted")
    assert command(score, trained(), tmp_path / "all", "--each-site", "--out", tmp_path / "s.json") == 0
    own = json.loads((tmp_path / "s.json").read_bytes())["sites"]["unsorted"]
    assert (own["images"], own["unlabeled"], own["matched"]) == (0, 4, None)


def test_an_image_folder_that_lacks_a_class_goes_by_its_names(adapter, sites, tmp_path):
    shutil.copytree(sites / "new", tmp_path / "new", ignore=shutil.ignore_patterns(CLASSES[0]))
    assert (
        adapter.score(ImageFolder(tmp_path / "new"))["no_adapt"]
        == adapter.score(tmp_path / "new")["no_adapt"]
    )


def test_a_datasets_own_names(case):
    adapter, _, images, labels = case
    expected, (renamed, fewer) = (
        adapter.score((images, labels)),
        (TensorDataset(images, labels) for _ in "12"),
    )
    renamed.classes, fewer.classes = ["a", "bee", "c", "d"], ["a", "c", "d"]
    assert (
        adapter.score(renamed)
        == adapter.score(DataLoader([*zip(images, labels.tolist(), strict=True)], 3, collate_fn=list))
        == expected
    )
    with pytest.raises(UserError, match="in different ways"):
        adapter.score(renamed + fewer)
    with pytest.warns(UserWarning, match="lacks the class x"):
        assert adapter.score((images, ["x"] * 40))["no_adapt"]["accuracy"] == 0


def test_labels_and_values():
    model, (images, labels) = classifier(), labelled(30)
    outputs, hot = model(images).detach(), torch.eye(4)[labels].maximum(torch.eye(4)[labels.flip(0)])
    adapter = Adapter(model, classes=[*"abcd"], task="multi-label")
    found = adapter.score((images, hot))["no_adapt"]
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(hot, outputs > 0, average="macro"))
    assert found["exact_match"] == pytest.approx(metrics.accuracy_score(hot, outputs > 0))
    names = [json.dumps(["abcd"[n] for n in row.nonzero()]) for row in hot]
    assert adapter.score((images, names))["no_adapt"] == found
    found = Adapter(model, task="regression").score((images, hot))["no_adapt"]
    assert found["mae"] == pytest.approx(metrics.mean_absolute_error(hot, outputs), rel=1e-4)
    assert found["rmse"] == pytest.approx(metrics.mean_squared_error(hot, outputs) ** 0.5, rel=1e-4)
    assert found["intervals"]["mae"][0] < found["mae"] < found["intervals"]["mae"][1]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda images: images, "not a Tensor"),
        (lambda images: (images, [0]), "1 targets or sites for 40 images"),
        (lambda images: (images, 1), "1 targets or sites"),
        (lambda images: [(images[0], 1, images[0, 0, 0])], "the name of its site"),
        (lambda images: (images, torch.full((40, 1), torch.nan)), "No labelled image"),
        (lambda images: (images, [4] * 40), "index below 4"),
        (lambda images: (images, [0.5] * 40), "index below 4"),
        (lambda images: [*images], "No labelled image"),
        (lambda _: [], "No image"),
    ],
)
def test_mistakes(case, data, message):
    with pytest.raises(UserError, match=message):
        case[0].score(data(case[2]))
