"""Every method through the command: the rows that it reports, and its real steps as graphs."""

import gc

import pytest
from replay import cpu_graphs
from tiny_runs import assert_same_run, results_of, settings_of, train_tiny, weights_of

from mabn_fast.engine import Graphed
from mabn_fast.methods import METHODS

META = {"joint", "no_adapt", "matched", "mismatched"}
ROWS = dict.fromkeys(METHODS, frozenset({"no_adapt"})) | {
    **dict.fromkeys(["mabn", "mabn-plus"], META),
    **dict.fromkeys(["arm-bn", "arm-cml", "arm-ll"], frozenset({"matched"})),
    "adabn": META - {"joint"},
    "tent": {"no_adapt", "matched"},
}
VARIANTS = [
    "mabn --precision bf16",
    "mabn --scope bn --inner-steps 2 --byol-target own --micro-batch 1",
    "mabn --scope all --auxiliary rotation --first-order",
    "invarnorm --instance-norm",
]


@pytest.mark.parametrize("method", METHODS)
def test_results_have_the_methods_rows(trained, method):
    run = trained(f"--method {method}")
    results = results_of(run)
    assert (results["format"], results["method"], results["backend"]) == (1, method, "cpu")
    assert results["test"].keys() == ROWS[method]
    assert results["sees_test_batch"] == method.startswith(("arm", "tent"))
    for row, scores in results["test"].items():
        assert scores["accuracy"] == pytest.approx(results["details"]["test"]["by_domain"][row]["sketch"])
    assert list(results["history"]) == (["joint", "meta"] if "joint" in ROWS[method] else ["joint"])
    assert settings_of(run)["method"] == method
    assert all(tensor.isfinite().all() for tensor in weights_of(run).values())
    assert not list(run.glob("checkpoint*"))


@pytest.mark.parametrize("flags", [*METHODS, *VARIANTS])
def test_replays_equal_eager_steps(images, trained, tmp_path, flags):
    eager = trained(f"--method {flags}")
    with cpu_graphs() as graphs:
        results = train_tiny(images, tmp_path, "--method", flags)
    assert_same_run(tmp_path, eager)
    stages, adapts = len(results["history"]), METHODS[results["method"]].adapts_on is not None
    assert [graph.replays for graph in graphs].count(3) >= stages
    assert (len(graphs) > stages) == adapts


def test_a_finished_run_frees_its_graphs_at_once(images, tmp_path):
    """Or each of --all-targets' runs would keep GPU memory until the collector came by."""
    gc.collect()
    gc.disable()
    try:
        before = sum(type(each) is Graphed for each in gc.get_objects())
        with cpu_graphs() as graphs:
            train_tiny(images, tmp_path, "--method mabn")
        assert graphs
        assert sum(type(each) is Graphed for each in gc.get_objects()) == before
    finally:
        gc.enable()
