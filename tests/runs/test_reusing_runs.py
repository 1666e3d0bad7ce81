"""--reuse, --reuse-joint and --all-targets."""

import shlex
import shutil

import pytest
from parsing import parse_settings
from tiny_runs import (
    DOMAINS,
    TINY,
    assert_identical,
    assert_same_run,
    contents,
    results_of,
    settings_of,
    train,
    weights_of,
    words,
)

import mabn_fast
from mabn_fast.engine.destination import check_destination
from mabn_fast.errors import UserError
from mabn_fast.train import main


@pytest.mark.parametrize("method", ["mabn", "mabn-plus"])
def test_a_reused_joint_stage_gives_the_run_that_training_it_again_would(trained, tmp_path, method):
    source = trained(f"--method {method}")
    train(tmp_path, "--reuse-joint", source, "--meta-steps 3")
    assert_same_run(tmp_path, source)
    assert settings_of(tmp_path)["joint_method"] is None


@pytest.mark.parametrize("method", ["mabn", "mabn-plus"])
def test_a_reused_joint_stage_is_followed_by_the_default_meta_stage(trained, method):
    reusing = parse_settings(["--reuse-joint", str(trained("--method mabn")), "--method", method])
    fresh = parse_settings(["--data", "any", "--method", method])
    assert all(reusing.values()[name] == fresh.values()[name] for name in ("meta_steps", "meta_epochs"))


def test_invarnorm_feeds_mabns_meta_stage(trained, tmp_path):
    source, out = trained("--method invarnorm"), tmp_path / "mabn"
    results = train(out, "--reuse-joint", source, "--method mabn --meta-steps 2")
    assert list(results["history"]) == ["joint", "heads", "meta"]
    assert results["test"]["joint"] == results_of(source)["test"]["no_adapt"]
    assert_identical(weights_of(out, "joint", "network."), weights_of(source, prefix="network."))
    train(tmp_path / "again", "--reuse", out)
    assert settings_of(out)["joint_method"] == settings_of(tmp_path / "again")["joint_method"] == "invarnorm"


@pytest.mark.parametrize(
    "flags", ["--tent frozen", "--tent batch", "--support 2 --adabn True --inner-lr 0.1"]
)
def test_evaluating_again_trains_nothing(trained, tmp_path, flags):
    source = trained("--method mabn")
    before = contents(source)
    results = train(tmp_path, "--reuse", source, flags)
    assert contents(source) == before
    assert_identical(weights_of(tmp_path), weights_of(source))
    assert results["history"] == results_of(source)["history"]
    assert results["sees_test_batch"] == ("tent" in flags)
    details = results["details"]["test"]
    assert ("adabn" in details["comparisons"]) == ("adabn" in flags)
    assert (details["step_size"] == results_of(source)["details"]["test"]["step_size"]) == ("tent" in flags)


@pytest.mark.parametrize("method", ["adabn", "tent"])
def test_a_test_time_method_on_an_erm_run_equals_its_own_run(trained, tmp_path, method):
    train(tmp_path, "--reuse", trained("--method erm"), "--method", method)
    assert_same_run(tmp_path, trained(f"--method {method}"))


@pytest.mark.parametrize(
    ("source", "how", "flags", "cause"),
    [
        ("mabn", "--reuse", "--meta-lr 0.1", "--meta-lr 0.1 is a training setting"),
        ("mabn", "--reuse", "--meta-epochs 4", "Use --reuse-joint"),
        ("mabn", "--reuse", "--seed 1", "--seed 1 is a training setting"),
        ("mabn", "--reuse", "--method adabn", "meta stages differ"),
        ("erm", "--reuse", "--method mabn-plus", "meta stages differ"),
        ("mabn", "--reuse-joint", "--joint-epochs 4", "Train a new run"),
        ("mabn", "--reuse-joint", "--ema 0.5", "--ema 0.5 is a training setting"),
        ("erm", "--reuse-joint", "--image-size 32", "--image-size 32"),
        ("erm", "--reuse-joint", "--target art", "--target art"),
        ("erm", "--reuse-joint", "--method coral", "a way to train"),
        ("dsbn", "--reuse-joint", "--method mabn", "own layers"),
    ],
)
def test_what_reuse_would_ignore_or_misreport_is_refused(
    trained, refusal, tmp_path, source, how, flags, cause
):
    assert cause in refusal(how, trained(f"--method {source}"), flags, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_other_images_are_refused_but_moved_ones_are_not(images, trained, refusal, tmp_path):
    moved, source = shutil.copytree(images, tmp_path / "moved"), trained("--method erm")
    train(tmp_path / "same", "--reuse", source, "--data", moved)
    assert results_of(tmp_path / "same")["test"] == results_of(source)["test"]
    (moved / "art" / "cat" / "0.png").unlink()
    assert "other images" in refusal("--reuse", source, "--data", moved, "--out", tmp_path / "other")
    assert "have changed" in refusal("--resume --data", moved, "--out", tmp_path / "same")


def test_all_targets_runs_each_and_resumes_with_no_flags(images, trained, refusal, tmp_path):
    flags = shlex.join(TINY), "--method erm --all-targets --data", images, "--out", tmp_path
    assert main(words(*flags)) == 0
    assert [settings_of(tmp_path / domain)["target"] for domain in DOMAINS] == list(DOMAINS)
    assert_same_run(tmp_path / "sketch", trained("--method erm"))
    with pytest.raises(UserError, match="a run for each target"):
        mabn_fast.load(tmp_path)
    with pytest.raises(UserError, match="own files"):
        check_destination(tmp_path / "all-targets.json")

    shutil.rmtree(tmp_path / "art")
    assert "clip is already in use" in refusal(*flags)
    assert not (tmp_path / "art").exists()
    assert "--seed 1" in refusal("--out", tmp_path, "--resume --seed 1")
    shutil.rmtree(tmp_path / "sketch")
    assert main(words("--out", tmp_path, "--resume")) == 0
    assert_same_run(tmp_path / "sketch", trained("--method erm"))
