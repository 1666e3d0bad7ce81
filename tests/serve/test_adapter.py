import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from simulated_sites import CLASSES, files_in, prepared, stock_model
from torch.testing import assert_close

import mabn_fast
from mabn_fast.adaptation.learned import LearnedAdaptation
from mabn_fast.adaptation.site import Change
from mabn_fast.engine import load_tensors, save_tensors
from mabn_fast.errors import UserError
from mabn_fast.nn.norms import Norms
from mabn_fast.serve import pictures

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # the advice has tests of its own

EVERY_KIND_OF_SITE = [
    "",
    "--method mabn --inner-lr 3",
    "--method mabn --scope all --inner-lr 1",
    "--method arm-cml",
]


def table(site):
    return site.change.table


def as_tensor(files):
    return torch.stack([torch.tensor(np.array(Image.open(file))).permute(2, 0, 1) for file in files])


@pytest.mark.parametrize("adapted", [False, True])
def test_predictions_are_the_stock_models(adapter, trained, sites, adapted, any_outputs):
    files, site = files_in(sites / "new"), adapter.adapt(sites / "new") if adapted else None
    scale, shift = site.change.outputs["classifier"] if site else (1, 0)
    expected = (scale * stock_model(trained(), site and table(site))(prepared(files)) + shift).softmax(1)
    assert_close(adapter.probabilities(files, site), expected)
    assert adapter.predict(files, site) == [CLASSES[index] for index in expected.argmax(1)]


def test_an_adabn_site_is_batch_norm_in_training_mode(trained, sites):
    run, files = trained("--method adabn"), files_in(sites / "new")
    adapter = mabn_fast.load(run, "cpu")
    site = adapter.adapt(files, support=len(files))
    assert_close(adapter.probabilities(files, site), stock_model(run).train()(prepared(files)).softmax(1))


def test_deployment_scores_what_training_reported(trained, sites):
    run, files = trained("--method adabn --support 12"), files_in(sites / "new")
    adapter, reported = mabn_fast.load(run, "cpu"), json.loads((run / "results.json").read_bytes())["test"]
    for row, site in ("no_adapt", None), ("matched", adapter.adapt(files)):
        right = [
            name == file.parent.name for name, file in zip(adapter.predict(files, site), files, strict=True)
        ]
        assert np.mean(right) == pytest.approx(reported[row]["accuracy"])


def test_every_form_of_input_gives_the_same(adapter, sites, tmp_path):
    files = files_in(sites / "new")
    (listing := tmp_path / "list.txt").write_text("\n".join(map(str, files)), encoding="utf-8")
    site = adapter.adapt(files, len(files), "mabn-plus")
    expected = adapter.probabilities(files, site)
    small = [Image.open(file).resize((16, 16), Image.Resampling.BILINEAR) for file in files]
    pixels = torch.tensor(np.stack(small)).permute(0, 3, 1, 2)
    pictures = [Image.open(file) for file in files]
    for images in sites / "new", str(sites / "new"), listing, pictures, pixels, pixels / 255, list(pixels):
        assert_close(table(adapter.adapt(images, len(files), "mabn-plus")), table(site))
        assert_close(adapter.probabilities(images, site), expected)
    for one in files[0], pictures[0], pixels[0], pixels[:1].double() / 255:
        assert_close(adapter.probabilities(one, site), expected[:1])
    assert adapter.predict([]) == []


def test_a_tensor_is_resized_as_its_file_is(adapter, sites):
    file = files_in(sites)[0]
    from_tensor, from_file = (adapter.served.reader(x) for x in (as_tensor([file])[0], str(file)))
    assert_close(from_tensor, from_file, atol=1 / 255, rtol=0)  # Pillow rounds after each axis


def test_a_grey_tensor_is_three_equal_channels(adapter):
    grey = torch.rand(2, 1, 9, 40)
    assert_close(adapter.probabilities(grey), adapter.probabilities(grey.repeat(1, 3, 1, 1)))


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.full((2, 3, 8, 8), 200.0), "between 0 and 1"),
        (torch.full((2, 3, 8, 8), -1.5), "between 0 and 1"),
        (torch.full((2, 3, 8, 8), torch.nan), "NaN"),
        (torch.zeros(2, 8, 8, 3), r"\[N, 3, H, W\]"),
        (torch.zeros(2, 3, 8, 8, dtype=torch.int64), "int64"),
        (np.zeros((2, 5, 8, 8)), r"\[N, 3, H, W\]"),
        (None, "NoneType"),
        ([], "no images"),
        ("no such folder", "no such folder"),
    ],
)
def test_bad_images_are_named(adapter, images, message):
    with pytest.raises(UserError, match=message):
        adapter.adapt(images)


def test_only_the_drawn_images_are_decoded(adapter, sites, monkeypatch):
    read, decoded = pictures.read_image, []
    monkeypatch.setattr(pictures, "read_image", lambda file, *how: decoded.append(file) or read(file, *how))
    site = adapter.adapt(sites / "new")
    drawn = list(decoded)
    assert site.support == len(set(drawn)) == len(drawn) == 4
    assert drawn != [str(file) for file in files_in(sites / "new")[:4]]
    assert torch.equal(table(adapter.adapt(drawn)), table(site))
    assert adapter.adapt(sites / "new", support=7).support == 7


@pytest.mark.parametrize("flags", EVERY_KIND_OF_SITE)
def test_adapting_changes_nothing_in_the_model(trained, sites, flags, any_outputs):
    adapter = mabn_fast.load(trained(flags), "cpu")
    before, random_state = adapter.probabilities(sites / "new"), torch.get_rng_state()
    site = adapter.adapt(sites / "new")
    assert not torch.allclose(adapter.probabilities(sites / "new", site), before)
    assert torch.equal(adapter.probabilities(sites / "new"), before)
    assert_close(
        adapter.served.model.state_dict(), load_file(trained(flags) / "model.safetensors"), atol=0, rtol=0
    )
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("flags", EVERY_KIND_OF_SITE)
def test_a_prediction_ignores_its_batch_and_earlier_sites(trained, sites, flags):
    adapter, files = mabn_fast.load(trained(flags), "cpu"), files_in(sites / "new")
    new, east = adapter.adapt(sites / "new"), adapter.adapt(sites / "east")
    assert_close(adapter.adapt(sites / "new").change.tensors, new.change.tensors, atol=0, rtol=0)
    mixed = [east, None, new, new, east, None, None, new, east, east, new, None]
    alone = torch.cat([adapter.probabilities(file, site) for file, site in zip(files, mixed, strict=True)])
    assert_close(adapter.probabilities(files, mixed), alone)


def test_several_sites_share_one_pass(adapter, sites, monkeypatch):
    passes = []
    new, east = adapter.adapt(sites / "new"), adapter.adapt(sites / "east")
    lend = Norms.lend
    monkeypatch.setattr(Norms, "lend", lambda norms, lent: passes.append(lent[0].domain) or lend(norms, lent))
    adapter.predict(files_in(sites)[:4], [new, None, east, new])
    assert [domain.tolist() for domain in passes] == [[0, 1, 2, 0]]
    with pytest.raises(UserError, match="2 sites for 4 images"):
        adapter.predict(files_in(sites)[:4], [new, east])
    with pytest.raises(UserError, match="load_site"):
        adapter.predict(files_in(sites)[:4], "site.safetensors")


@pytest.mark.parametrize("flags", ["", "--method mabn --inner-lr 3", "--method adabn"])
def test_small_and_one_sided_supports(trained, sites, flags):
    adapter, one_class = mabn_fast.load(trained(flags), "cpu"), files_in(sites / "new" / "dog")
    for count in 1, 3, 4:  # the run asks for 4
        site = adapter.adapt(one_class[:count])
        assert site.support == count
        assert adapter.probabilities(sites / "new", site).isfinite().all()
    assert_close(adapter.adapt(one_class, support=100).change.tensors, site.change.tensors, atol=0, rtol=0)
    with pytest.raises(UserError, match="at least 1"):
        adapter.adapt(one_class, support=0)


def test_the_callers_modes_make_no_difference(trained, sites):
    run = trained("--method mabn --inner-lr 3")
    expected = mabn_fast.load(run, "cpu").adapt(sites / "new", method="mabn")
    with torch.inference_mode(), torch.autocast("cpu"):
        site = mabn_fast.load(run, "cpu").adapt(sites / "new", method="mabn")
    assert torch.equal(table(site), table(expected))


def test_threads_may_share_an_adapter(adapter, sites):
    pixels = {name: as_tensor(files_in(sites / name)[::3]) for name in ("east", "west", "new")}

    def serve(name):
        return adapter.probabilities(pixels["new"], name and adapter.adapt(pixels[name]))

    names = [*pixels, None]
    expected, interval = [serve(name) for name in names], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert_close(list(pool.map(serve, names * 6)), expected * 6)
    finally:
        sys.setswitchinterval(interval)


def test_a_site_belongs_to_its_model(adapter, trained, sites, site_file, tmp_path):
    assert site_file.stat().st_size < 4000
    shutil.copy(trained() / "model.safetensors", tmp_path)  # all that a server needs
    moved = mabn_fast.load(tmp_path, "cpu")
    assert torch.equal(table(moved.load_site(site_file)), table(adapter.adapt(sites / "new", support=12)))
    other = mabn_fast.load(trained("--method adabn"), "cpu")  # a table of the same shape
    with pytest.raises(UserError, match="another model"):
        other.load_site(site_file)
    with pytest.raises(UserError, match="another model"):
        other.predict(sites / "new", adapter.load_site(site_file))


def test_a_method_without_sites_only_predicts(trained, sites):
    adapter = mabn_fast.load(trained("--method dsbn"), "cpu")
    assert len(adapter.predict(sites / "new")) == 12
    with pytest.raises(UserError, match="--method dsbn"):
        adapter.adapt(sites / "new")


def test_a_folder_without_a_model(trained, tmp_path):
    with pytest.raises(UserError, match="not a run folder"):
        mabn_fast.load(tmp_path)
    shutil.copy(trained() / "settings.json", tmp_path)
    with pytest.raises(UserError, match="has not finished"):
        mabn_fast.load(tmp_path)


def test_a_model_with_other_parameters(trained, tmp_path):
    tensors, metadata = load_tensors(trained() / "model.safetensors", "model")
    save_tensors(tmp_path / "model.safetensors", tensors | {"novel": torch.zeros(1)}, "model", metadata)
    with pytest.raises(UserError, match="another release"):
        mabn_fast.load(tmp_path)


def test_a_run_adapts_only_to_the_images_that_pass_the_guard(trained, sites):
    adapter, files = mabn_fast.load(trained("--method adabn"), "cpu"), files_in(sites / "new")[::3]
    blank = torch.zeros(2, 3, 16, 16)
    site = adapter.adapt([files, blank], support=6)
    assert site.advice == "use" and torch.equal(table(site), table(adapter.adapt(files)))


@pytest.mark.parametrize("flags", EVERY_KIND_OF_SITE)
def test_useless_images_leave_a_run_as_it_was(trained, sites, flags, tmp_path):
    adapter, files = mabn_fast.load(trained(flags), "cpu"), files_in(sites / "new")
    useless = {
        "blank": torch.zeros(32, 3, 16, 16),
        "copies": files[:1] * 32,
        "noise": torch.rand(32, 3, 16, 16),
    }
    for cause, images in (useless | {"few": files[:1]}).items():
        with pytest.warns(UserWarning, match=cause):
            adapter.adapt(images, support=32).save(tmp_path / "site")
        site = adapter.load_site(tmp_path / "site")
        assert site.advice == "unusable" and cause in site.reason
        assert torch.equal(adapter.probabilities(files, site), adapter.probabilities(files))


def test_a_run_of_plain_training_adapts_as_any_model(trained, sites, any_outputs):
    run, files = trained("--method erm --batch-size 32"), files_in(sites / "new")
    site, expected = (
        mabn_fast.load(run, "cpu").adapt(files),
        mabn_fast.Adapter(stock_model(run)).adapt(prepared(files)),
    )
    assert (site.support, site.advice) == (12, expected.advice)
    assert_close(table(site), table(expected))


@pytest.mark.parametrize(("scale", "advice"), [(0.1, "unusable"), (1.0, "use")])
def test_a_runs_site_that_blurs_its_predictions_is_not_applied(adapter, sites, monkeypatch, scale, advice):
    own = adapter.served.model.norms.table()
    monkeypatch.setattr(LearnedAdaptation, "adapt_together", lambda *_: [Change(scale * own)])
    site = adapter.adapt(sites / "new", support=12)
    assert site.advice == advice and bool(site.change) == (advice == "use")
    assert torch.equal(table(adapter.adapt(sites / "new", 12, "mabn-plus")), scale * own)
