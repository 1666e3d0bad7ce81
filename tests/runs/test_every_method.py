"""Every method through the command: the rows that it reports, and its real steps as graphs and resumed."""

import gc
import shlex
import signal
from collections import Counter
from unittest import mock

import pytest
from replay import Dispatched, cpu_graphs
from tiny_runs import assert_same_run, results_of, settings_of, tiny, train_tiny, weights_of, words

from mabn_fast.data import Preprocessing
from mabn_fast.engine import Graphed
from mabn_fast.engine.progress import Bar
from mabn_fast.errors import UserError
from mabn_fast.methods import METHODS
from mabn_fast.runs.config import resolve
from mabn_fast.runs.model import Blueprint
from mabn_fast.train import main

ONLINE = "tent", "eata", "sar", "cotta"
META = {"joint", "no_adapt", "matched", "mismatched"}
ROWS = dict.fromkeys(METHODS, frozenset({"no_adapt"})) | {
    **dict.fromkeys(["mabn", "mabn-plus", "meta-dmoe"], META),
    **dict.fromkeys(["arm-bn", "arm-cml", "arm-ll"], frozenset({"matched"})),
    **dict.fromkeys(["adabn", "blend"], META - {"joint"}),
    **dict.fromkeys(ONLINE, frozenset({"no_adapt", "matched"})),
    "pair": {"joint", "no_adapt"},
}
STAGES = {"meta-dmoe": ["joint", "experts", "aggregator", "meta"], "metareg": ["penalty", "joint"]}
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
    assert results["sees_test_batch"] == method.startswith(("arm", *ONLINE))
    for row, scores in results["test"].items():
        assert scores["accuracy"] == pytest.approx(results["details"]["test"]["by_domain"][row]["sketch"])
    usual = ["joint", "meta"] if "joint" in ROWS[method] else ["joint"]
    assert list(results["history"]) == STAGES.get(method, usual)
    assert settings_of(run)["method"] == method
    assert all(tensor.isfinite().all() for tensor in weights_of(run).values())
    assert not list(run.glob("checkpoint*"))


@pytest.mark.parametrize("flags", [*METHODS, *VARIANTS])
def test_replayed_and_resumed_steps_equal_eager_ones(images, trained, tmp_path, tmp_path_factory, flags):
    """Each method is stopped after the first step of each stage, whose rest is replayed from a new graph."""
    eager, show = trained(f"--method {flags}"), Bar.show
    if flags.startswith(("arm-ll", "mabn")):  # a recorder steers them to kernels that round differently
        with Dispatched():
            train_tiny(images, eager := tmp_path_factory.mktemp("eager"), f"--method {flags}")

    def stop(bar, record):
        show(bar, record)
        if record == {"step": 1} and stops:
            signal.raise_signal(signal.SIGINT)

    steps = [records[-1]["step"] for records in results_of(eager)["history"].values()]
    stops = len(steps) if flags in METHODS else 0
    command = words(shlex.join(tiny(images)), f"--method {flags} --resume --out", tmp_path)
    with cpu_graphs() as graphs, mock.patch.object(Bar, "show", stop):
        assert [main(command) for _ in range(stops + 1)] == [128 + signal.SIGINT] * stops + [0]
    assert_same_run(tmp_path, eager)
    replays = [part for count in steps for part in (1, count - 1) if part] if stops else steps
    assert not Counter(replays) - Counter(graph.replays for graph in graphs)
    assert (len(graphs) > len(replays)) == (METHODS[flags.split()[0]].overrides("adapt"))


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


@pytest.mark.parametrize(
    ("classes", "sources", "methods", "cause"),
    [
        ("", 3, "eata sar cotta masf mmld", "regression"),
        ("ab", 1, "pair meta-dmoe masf metareg epi-fcr d-sam", "only one"),
    ],
)
def test_a_method_that_does_not_suit_the_task_is_refused_by_name(classes, sources, methods, cause):
    for method in methods.split():
        blueprint = Blueprint(resolve({"method": method}), tuple(classes), sources, Preprocessing(16))
        with pytest.raises(UserError, match=f"--method {method}: .*{cause}"):
            blueprint.build(pretrained=False)
