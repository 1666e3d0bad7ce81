"""A verdict keeps its error rate however a user looks, and the intervals hold what they should."""

from itertools import product

import numpy as np
import pytest
from scipy.stats import binomtest

from mabn_fast.scoring import intervals
from mabn_fast.scoring.verdict import change_of, verdict_of


@pytest.mark.parametrize("neither", [0, 3, 9, 15])
def test_a_full_first_round_is_the_sign_test(neither):
    for gains in range(21 - neither):
        losses = 20 - neither - gains
        sides = {"helps": "greater", "harms": "less"}
        found = [w for w, side in sides.items() if binomtest(gains, gains + losses, 0.5, side).pvalue <= 0.04]
        assert [verdict_of([1] * gains + [-1] * losses + [0] * neither, 20)] == (found or ["undecided"])


@pytest.mark.parametrize("first_round", [5, 16, 20])
def test_looking_after_every_label_of_a_site_that_makes_no_difference(first_round):
    """Exactly: the chance of each number of gains that has never yet been told "helps"."""
    chances, wrong = {0: 1.0}, 0.0
    for labels in range(1, 81):
        chances = {n: (chances.get(n, 0) + chances.get(n - 1, 0)) / 2 for n in range(labels + 1)}
        for gains in chances:
            # Those of the first round are taken at their least favourable once it is over.
            outcomes = [-1] * (labels - gains) + [1] * gains + [None] * (first_round - labels)
            if verdict_of(outcomes, first_round if labels <= first_round else 0) == "helps":
                wrong, chances[gains] = wrong + chances[gains], 0
    assert 0.02 < wrong <= 0.05


@pytest.mark.parametrize(
    ("outcomes", "verdict"),
    [
        ([1] * 15 + [None] * 5, "helps"),
        ([-1] * 9 + [None] * 11, "harms"),
        ([1] * 15 + [-1] * 4 + [None], "helps"),
        ([1] * 5 + [None] * 15, "undecided"),
        ([None] * 20, "undecided"),
        ([], "undecided"),
        ([1, -1] * 10 + [1] * 24, "helps"),
        ([1] * 15 + [-1] * 25, "undecided"),
        ([1] * 15 + [-1] * 65, "harms"),
        ([1] * 500, "helps"),
    ],
)
def test_blanks_and_further_rounds(outcomes, verdict):
    assert verdict_of(outcomes, 20) == verdict


@pytest.mark.parametrize(("gain", "loss"), [(0.3, 0.02), (0.1, 0.1), (0, 0.08), (0.02, 0.01)])
def test_the_interval_of_a_sites_change(gain, loss):
    rng, held, estimates = np.random.default_rng(0), 0, []
    for _ in range(400):
        images = rng.choice([1, -1, 0, 9], 150, p=[gain, loss, 0.05, 0.95 - gain - loss])
        changed = images[images != 9].tolist()
        estimate, (low, high) = change_of(changed[:20], len(changed), 150)
        held += low <= gain - loss <= high
        estimates.append(estimate)
    assert 0.87 < held / 400 < 0.995 and np.mean(estimates) == pytest.approx(gain - loss, abs=0.01)


def test_the_interval_of_a_mean_of_recalls():
    rng = np.random.default_rng(0)
    for recalls, counts in product([(0.95, 0.6), (0.5, 0.5, 0.99)], [(4, 9, 5), (60, 8, 30)]):
        draws = (
            [(rng.random(n) < p).tolist() for p, n in zip(recalls, counts, strict=False)] for _ in range(400)
        )
        ends = np.array([intervals.of_means(groups, 0) for groups in draws])
        assert 0.92 < ((ends[:, 0] <= np.mean(recalls)) & (np.mean(recalls) <= ends[:, 1])).mean() < 0.999


def test_a_few_labels_that_never_changed_leave_room_for_a_large_loss():
    low, high = intervals.of_means([[0] * 15], -1)
    assert low < -0.13 and high == -low


def test_the_jackknife_of_a_mean_is_students_interval():
    from scipy.stats import ttest_1samp

    values = np.random.default_rng(0).normal(size=7)
    replicates = [values[part].mean() for part in intervals.jackknife_parts(7)]
    expected = ttest_1samp(values, 0).confidence_interval()
    assert intervals.of_jackknife(values.mean(), replicates) == pytest.approx(expected)
    assert intervals.of_jackknife(1, intervals.jackknife_parts(1)) is None
