"""The blend's kernel and its hand-written backward pass, against the plain formula under autograd."""

from unittest import mock

import pytest
import torch
from blend_cases import inputs
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import CPU, GPU, ON_HOST, only_on

from mabn_fast.functional import plan
from mabn_fast.functional.blend import blended
from mabn_fast.kernels import blend
from mabn_fast.kernels.blend import Site

pytestmark = pytest.mark.usefixtures("new_tensors_hold_nan")
with_the_kernel = only_on([*CPU, *ON_HOST, *GPU])
CASES = st.fixed_dictionaries(
    {
        "channels": st.sampled_from([1, 5, 40, 300]),
        "images": st.sampled_from([1, 2, 7]),
        "domains": st.sampled_from([None, 1, 3]),
        "rank": st.sampled_from([None, 1, 16]),
        "depth": st.sampled_from([0.0, 0.4, 1.0]),
        "shift": st.sampled_from([0, 0.3, 3]),
        **dict.fromkeys(["is_norm", "between", "last"], st.booleans()),
    }
)


def results(x, site, rule, run):
    """Those of two batches in turn, and the gradients of both."""
    first = run(x, site, rule)
    second = run(x.flip(2) * 1.2, site._replace(before=first.moments, seen=2 * site.seen), rule)
    loss = sum(
        (each * torch.arange(each.shape[-1]).to(each).cos()).sum() for each in (*first[2:], *second[2:])
    )
    with torch.no_grad():
        third = run(x * 0.8, site._replace(before=first.moments, seen=2 * site.seen), rule)
    return *first, *third, *torch.autograd.grad(loss, [x, *(rule.learned or ())[:4]])


def plainly(x, site, rule):
    var, mean = torch.var_mean(x, (2, 3), correction=0)
    return blend.in_plain_ops(mean, var, site, rule)


@with_the_kernel
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 1e-4)])
def test_it_matches_the_formula(target, dtype, tolerance):
    backend, device = target

    @settings(max_examples=8 if backend.name in ON_HOST else 60)
    @given(CASES)
    def check(case):
        expected = results(*inputs(**case, device="cpu", dtype=torch.float64), plainly)
        with (
            mock.patch.object(plan, "backend_for", lambda _: backend),
            mock.patch.object(backend, "blend", wraps=backend.blend) as kernel,
        ):
            found = results(*inputs(**case, device=device, dtype=dtype), blended)
        assert [len(call.args) > 25 for call in kernel.call_args_list] == [False, False, True]
        for ours, exact in zip(found, expected, strict=True):
            assert (ours.cpu() - exact).norm() <= tolerance * (exact.norm() + 1e-2)

    check()


@with_the_kernel
@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize("rank", [None, 2])
@torch.no_grad()
def test_domains_of_different_sizes_are_blended_as_if_alone(target, has_kernel, rank):
    (backend, device), sizes = target, [5, 1, 9, 2]
    x, site, rule = inputs(37, sum(sizes), None, rank, 0.4, 0.3, True, True, True, device, torch.float64)
    with (
        mock.patch.object(plan, "backend_for", lambda _: backend),
        mock.patch.object(backend, "blend", mock.Mock(wraps=backend.blend) if has_kernel else None) as kernel,
    ):
        found = blended(x, site._replace(ends=torch.tensor(sizes, device=device).cumsum(0)), rule)
    assert not has_kernel or kernel.call_count == 1
    for domain, own in enumerate(x.split(sizes)):
        ours = found.moments[:, domain], *(each[domain] for each in found[1:])
        torch.testing.assert_close(ours, tuple(plainly(own, site._replace(seen=len(own)), rule)))


@with_the_kernel
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_overflow_shows_in_the_gap(target, bad):
    backend, device = target
    x, site, rule = inputs(5, 4, None, None, 0.4, 0.3, True, False, True, device, torch.float32)
    with torch.no_grad(), mock.patch.object(plan, "backend_for", lambda _: backend):
        x[1, 2, 0, 0] = bad
        result = blended(x, site, rule)
    assert not result.summary[0].isfinite() and not result.gamma.isfinite().all()


@with_the_kernel
def test_thousands_of_rows_that_are_all_but_alike(target):
    (backend, device), mean = target, torch.full((6000, 3), 0.37)
    mean[0] = 41.3

    def given(to):
        site = Site(torch.zeros(3).to(to), torch.ones(3).to(to), None, None, None, 6000, 1e-5)
        return mean.to(to), torch.zeros_like(mean).to(to), site, None

    found, exact = blend.run(backend.blend, *given(device)), blend.in_plain_ops(*given(torch.float64))
    torch.testing.assert_close(found.moments.cpu(), exact.moments.float())


@only_on([*CPU, "interpreted", *GPU])
def test_a_table_of_other_channels_is_refused(target):
    backend, device = target
    mean, narrow = torch.ones(4, 8, device=device), torch.ones(7, device=device)
    with pytest.raises(RuntimeError, match=r"wrong dtype or size|tables of 8 channels"):
        blend.run(backend.blend, mean, mean, Site(narrow, narrow, None, None, None, 4, 1e-5), None)
