"""The blend's kernel and its hand-written backward pass, against the plain formula under autograd."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import CPU, only_on

from mabn_fast.functional import plan
from mabn_fast.functional.blend import blended
from mabn_fast.kernels import blend
from mabn_fast.kernels.blend import Affine, Learned, Rule, Site

pytestmark = pytest.mark.usefixtures("new_tensors_hold_nan")
with_the_kernel = only_on([*CPU, "emulated", "gpu_cuda"])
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


def inputs(channels, images, domains, rank, depth, shift, is_norm, between, last, device, dtype):
    """The same values in any dtype. The first of several channels is dead, and tables are strided."""
    draw = torch.Generator().manual_seed(0)

    def random(*shape, low=-1.0):
        return (low + (1 - low) * torch.rand(*shape, 2, generator=draw)).to(device, dtype)[..., 0]

    x = random(images * (domains or 1), channels, 3, 2) * (1.7 + shift * random(channels, 1, 1) / 2) + shift
    x, variance = x.contiguous(memory_format=torch.channels_last) if last else x, random(channels, low=0.7)
    variance[: channels > 1] = 0
    distinct = domains and random(domains, low=0.3)
    site = Site(
        random(channels) / 9,
        variance,
        random(channels, low=0) if between else None,
        distinct,
        None,
        images,
        1e-2,
    )
    affine = Affine(*(random(channels, low=0.5) for _ in range(4 * is_norm)))
    parts = rank and [
        random(*shape) / 4 for shape in ((2 * channels, rank), (rank, 2 * channels), (8, 2, 1), ())
    ]
    learned = rank and Learned(*(part.requires_grad_() for part in parts), 0.3 / channels**0.5, 0.7)
    return x.requires_grad_(), site, Rule(affine, depth, learned)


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

    @settings(max_examples=8 if backend.name == "emulated" else 60)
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


@only_on([*CPU, "emulated", "gpu_cuda"])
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


@only_on([*CPU, "gpu_cuda"])
def test_thousands_of_rows_that_are_all_but_alike(target):
    backend, device = target
    x, site = (
        torch.full((6000, 3, 1, 1), 0.37),
        Site(torch.zeros(3), torch.ones(3), None, None, None, 6000, 1e-5),
    )
    x[0] = 41.3
    with mock.patch.object(plan, "backend_for", lambda _: backend):
        found = blended(
            x.to(device),
            site._replace(origin=site.origin.to(device), variance=site.variance.to(device)),
            None,
        )
    torch.testing.assert_close(found.moments.cpu(), plainly(x.double(), site, None).moments.float())
