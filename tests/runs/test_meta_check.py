"""mabn-plus keeps the default rule unless its meta stage beats that in validation."""

from unittest import mock

import pytest
import torch
from tiny_runs import train, train_tiny
from trained_models import classifier, faded, labelled

import mabn_fast
from mabn_fast.adaptation import meta
from mabn_fast.runs import meta_check
from mabn_fast.serve.learning import untrained


@pytest.mark.parametrize("wins", [False, True])
def test_the_choice_is_stored_with_the_run(images, tmp_path, capsys, wins):
    with mock.patch.object(meta_check, "beats_default", return_value=wins):
        train_tiny(images, tmp_path / "run", "--method mabn-plus")
    assert ("keeps that rule" in capsys.readouterr().out) != wins
    train(tmp_path / "again", "--reuse", tmp_path / "run")
    for run in "run", "again":
        adapter = mabn_fast.load(tmp_path / run)
        own, blend = (
            adapter.adapt(images / "sketch", 12, name).change.table for name in ("mabn-plus", "blend")
        )
        assert torch.allclose(own, blend, atol=1e-5) != wins
        assert adapter.served.subject.own.trained == wins and adapter.served.subject.own.referenced


@pytest.mark.parametrize(("flags", "shifts"), [("", [1.5, 0, 1.5]), ("--val-domains art", [0, 0, 0])])
def test_a_domain_that_training_never_saw_is_tried_as_it_is(images, tmp_path, flags, shifts):
    with mock.patch.object(meta_check, "episodes", wraps=meta_check.episodes) as spy:
        train_tiny(images, tmp_path, f"--method mabn-plus {flags}")
    assert [call.args[3] for call in spy.call_args_list] == shifts


@pytest.mark.parametrize(
    ("figures", "wins"), [((0.9, 3), True), ((1.0, 3), False), ((0.9, 4), False), ((1.1, 2), False)]
)
def test_it_needs_a_lower_loss_and_no_more_errors(figures, wins):
    served, scores = mabn_fast.Adapter(classifier()).served, iter([(1.0, 3), figures])
    trials = [(faded(labelled(16)[0]), lambda _: next(scores))]
    with served.borrowed() as subject:
        assert meta.beats_default(untrained(served, None, None), subject, None, trials) == wins
