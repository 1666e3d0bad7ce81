"""The same cases on every back end: each CPU instruction set, GPU code run on the host, and real GPUs."""

import math
from functools import cache

import numpy as np
import pytest
import torch
from kernel_cases import (
    ACTIVATION_CASES,
    CASES,
    CPU,
    DTYPES,
    GPU,
    LARGE_CASES,
    ON_HOST,
    Case,
    Inputs,
    assert_rounded,
    only_on,
)
from remote_backend import OPERATORS
from simulated_gpu.launches import own_launches

from mabn_fast.kernels.activations import GATED, KINDS, Activation
from mabn_fast.kernels.interface import Derivative, Normaliser, Problem

pytestmark = pytest.mark.usefixtures("new_tensors_hold_nan")
SMALL = [Case((2, 3, 3, 4)), Case((2, 12, 2, 2), True), Case((5, 3), True)]
everywhere = only_on(CPU + ON_HOST + GPU)


@pytest.mark.parametrize("case", CASES, ids=str)
@everywhere
def test_matches_the_reference(target, case):
    inputs = Inputs(case)
    for primitive in OPERATORS:
        inputs.check(*target, primitive)


@pytest.mark.parametrize("case", ACTIVATION_CASES, ids=str)
@everywhere
def test_other_activations_match_the_reference(target, case):
    inputs = Inputs(case).train()
    for primitive in OPERATORS[:3]:
        inputs.check(*target, primitive)


@everywhere
def test_a_gated_activation_with_absent_inputs_and_unwanted_results(target):
    for primitive, absent, want in (
        ("forward", "residual", (1, 0)),
        ("backward", "residual p q", (1, 0, 0)),
        ("backward", "p q", (0, 0, 1)),
        ("double_backward", "residual u v", (0, 0, 1)),
        ("double_backward", "p q", (0, 1, 0)),
    ):
        inputs = Inputs(Case((2, 12, 2, 2), True, kind="silu"))
        inputs.values |= dict.fromkeys(absent.split())
        inputs.check(*target, primitive, tuple(map(bool, want)))


@pytest.mark.parametrize("kind", KINDS)
@everywhere
def test_activations_are_torchs_to_rounding_and_at_kinks_nan_and_infinity(target, kind):
    (backend, device), activation = target, Activation(kind, 0.3)
    special = torch.tensor([math.nan, math.inf, -math.inf, 0, -0.0, 3, -3, 6, 100, -100, 1e4, -1e4])
    # First, since torch's loop over a tensor's last few elements differs from its vectors' at NaN.
    z = torch.cat([special, torch.linspace(-9, 9, 500)])[None, None].double().requires_grad_()
    y = activation(z)
    (first,) = torch.autograd.grad(y, z, torch.ones_like(y), retain_graph=True)
    (again,) = torch.autograd.grad(y, z, torch.ones_like(y).requires_grad_(), create_graph=True)
    (second,) = torch.autograd.grad(again.sum(), z)
    if kind in ("relu6", "hardswish"):  # so that this holds on a CPU where torch has no vectors
        first[..., 0] = 0 if kind == "relu6" else math.nan

    x, zero, one = z.detach().float().to(device), torch.zeros(1).to(device), torch.ones(1).to(device)
    problem, norm, ones = Problem(None, 1, False), Normaliser(zero, one, one, 0.0), torch.ones_like(x)
    value, mask = backend.forward(problem, norm, x, zero, None, activation, kind not in GATED)
    shared = problem, norm, ones, x, Derivative(activation, mask, zero)
    slope = backend.backward(*shared, (True, False, False))[0]
    curvature = backend.double_backward(*shared, (None, ones, None, None), (False, False, True, False))[2]
    assert_rounded(value.cpu(), y, 2**-22 * z.abs(), "value")
    assert_rounded(slope.cpu(), first, 2**-21, "first derivative")
    if kind in GATED:
        assert_rounded(curvature.cpu()[..., 3:], second[..., 3:], 2**-21, "second derivative")


@pytest.fixture(scope="module", params=LARGE_CASES, ids=str)
def large_inputs(request):
    inputs = Inputs(request.param)
    inputs.expect = cache(inputs.expect)  # the reference takes most of the time
    yield inputs
    inputs.expect.cache_clear()


@only_on(CPU + GPU)
def test_large_problems_match_the_reference(target, large_inputs):
    for primitive in OPERATORS:
        large_inputs.check(*target, primitive)


# What is absent, and what is wanted: (ReLU, mask) for forward, and the three results for the others.
SUBSETS = {
    "forward": [("residual", (1, 1)), ("", (1, 0)), ("", (0, 0)), ("residual", (0, 0))],
    "backward": [
        *[(absent, (1, 1, 1)) for absent in ("mask", "x", "p", "q", "p q", "x mask p q")],
        *[("p q", want) for want in ((0, 0, 1), (1, 0, 0), (0, 1, 0), (1, 0, 1))],
        ("", (1, 1, 0)),
    ],
    "double_backward": [
        *[
            (absent, (1, 1, 1))
            for absent in ("mask", "x", "u", "v", "p", "q", "u v", "p q", "x mask u v p q")
        ],
        *[("", want) for want in ((1, 0, 0), (0, 1, 0), (0, 0, 1))],
    ],
}


@pytest.mark.parametrize("primitive", SUBSETS)
@pytest.mark.parametrize("case", SMALL[:2], ids=str)
@everywhere
def test_absent_inputs_and_unwanted_results(target, case, primitive):
    for absent, want in SUBSETS[primitive]:
        inputs = Inputs(case)
        inputs.values |= dict.fromkeys(absent.split())
        inputs.check(*target, primitive, tuple(map(bool, want)))


# With a gather and without, and with several blocks that each finish some channels.
TRAINING = [
    Case((3, 5, 7, 7), domains="none"),
    Case((2, 3, 4), dtype="fp64", domains="none"),
    Case((2, 16, 3, 3), True, "bf16", "none"),
    Case((3, 600), True, domains="none"),
    Case((3, 64, 14, 14), True, "fp16", "none"),
]


@pytest.mark.parametrize("case", [*TRAINING, *SMALL], ids=str)
@everywhere
def test_backward_makes_the_statistics_terms_from_the_sums(target, case):
    Inputs(case).train().check(*target, "backward", (True, True, False))


@pytest.mark.parametrize("case", TRAINING, ids=str)
@everywhere
def test_running_statistics_move_as_in_torch(target, case):
    inputs = Inputs(case).train()
    x, mean, var = (inputs.values[name].double() for name in ("x", "mean", "var"))
    inputs.check(*target, "statistics")
    torch.nn.functional.batch_norm(x, mean, var, training=True, momentum=inputs.running.momentum)
    for result, exact in (inputs.running.mean, mean), (inputs.running.var, var):
        assert_rounded(result.cpu(), exact, 4 * inputs.unit * (1 + exact.abs()), "running statistics")
    assert inputs.running.batches == 2**40 + 1


@pytest.mark.parametrize("case", [*SMALL[:2], TRAINING[-1]], ids=str)
@only_on(["emulated"])
def test_the_simulated_gpu_counts_the_launches_that_cuda_makes(target, case, monkeypatch):
    backend, inputs, call = target[0], Inputs(case), target[0].call

    def counted(operator, arguments):
        before = backend.launches
        call(operator, arguments)
        assert backend.launches - before == own_launches(operator, arguments)

    monkeypatch.setattr(backend, "call", counted)
    for primitive, want in [*((name, None) for name in OPERATORS), ("backward", (True, True, False))]:
        inputs.run(*target, primitive, want)


@pytest.mark.parametrize("case", SMALL, ids=str)
@everywhere
def test_nan_and_infinity_go_where_they_do_in_torch(target, case):
    inputs = Inputs(case)
    inputs.values["x"].view(-1)[[1, 6, 11]] = torch.tensor([math.nan, math.inf, -math.inf])
    inputs.values["dy"][~inputs.values["mask"]] = math.nan
    inputs.check(*target, "forward")
    inputs.values["p"] = None  # x then has no part in dx or d_dy
    inputs.check(*target, "backward", (True, True, False))
    inputs.check(*target, "double_backward")


@everywhere
def test_the_mask_is_off_at_exactly_zero(target):
    inputs = Inputs(SMALL[0])
    for name in ("weight", "bias", "residual"):
        inputs.values[name].zero_()
    assert not inputs.run(*target, "forward")[1].any()


@pytest.mark.parametrize("dtype", ["fp16", "fp64"])
@everywhere
def test_tiny_variances(target, dtype):
    for var, eps in ((0, 1e-5), (1e-8, 0)):
        inputs = Inputs(Case((2, 8, 2), True, dtype), eps)
        inputs.values["var"].fill_(var)
        inputs.values["weight"] *= 1e-2
        inputs.check(*target, "forward")


@pytest.mark.parametrize(
    "case",
    [
        Case((2, 1, 64, 80), domains="identical", as_if_large=True),
        Case((2, 8, 24, 24), True, domains="none"),
        Case((600, 4), True, domains="skewed"),
        Case((3, 2, 7, 7), dtype="fp64"),
    ],
    ids=str,
)
@pytest.mark.parametrize("hazard", ["large mean", "outlier first", "one wild domain", "constant"])
@everywhere
def test_statistics_keep_their_digits(target, case, hazard):
    inputs = Inputs(case)
    x = inputs.values["x"]
    if hazard == "large mean":
        x.mul_(0.1).add_(1e4 if case.dtype == "fp32" else 1e6)
    elif hazard == "outlier first":
        x[(0, slice(None), *[0] * (x.dim() - 2))] = 1e4
    elif hazard == "one wild domain":
        x[len(x) // 2] += 1e6
    else:
        x.fill_(5.3)
    (mean, var, _), (exact_mean, exact_var, _) = (
        inputs.run(*target, "statistics"),
        inputs.expect("statistics"),
    )
    eps, relative = inputs.unit, 1e-5 if case.dtype == "fp32" else 1e-8
    assert ((mean - exact_mean).abs() <= eps * (exact_mean.abs() + 4 * exact_var.sqrt())).all()
    assert ((var - exact_var).abs() <= relative * exact_var + (eps * exact_mean) ** 2 / 100).all()


@everywhere
def test_half_precision_sums_pass_the_largest_half(target):
    inputs = Inputs(Case((1, 1, 40, 40), dtype="fp16", domains="none"))
    inputs.values["dy"].fill_(1000)
    inputs.values["mask"] = None
    assert inputs.run(*target, "backward")[3].item() == 1.6e6


@pytest.mark.parametrize(
    "case", [Case((6, 40, 28, 28)), Case((6, 40, 28, 28), True), Case((3000, 64), True)], ids=str
)
@only_on(CPU + GPU)
def test_results_repeat_bit_for_bit_on_any_number_of_threads(target, case):
    inputs, threads, runs = Inputs(case), torch.get_num_threads(), []
    try:
        for count in (1, 1, 2, 3):
            torch.set_num_threads(count)
            runs.append(
                [t for primitive in OPERATORS for t in inputs.run(*target, primitive) if t is not None]
            )
    finally:
        torch.set_num_threads(threads)
    for run in runs[1:]:
        assert all(map(torch.equal, run, runs[0]))


@pytest.mark.parametrize("index", [-1, 3, 2**32])
@pytest.mark.parametrize("case", SMALL, ids=str)
@only_on(CPU + ON_HOST)  # on a GPU this ends the process's use of it: see test_gpu_runtime.py
def test_a_bad_domain_index_is_an_error_and_no_stray_read(target, case, index):
    inputs = Inputs(case)
    inputs.domain[-1] = index
    for primitive in OPERATORS:
        with pytest.raises((IndexError, RuntimeError), match=r"domain index .*is out of range"):
            inputs.run(*target, primitive)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(DTYPES[dtype])


def identity(dtype, channels):
    inputs = Inputs(Case((1, channels), True, dtype, "none"), eps=0)
    inputs.values |= {
        "mean": torch.zeros(channels),
        "var": torch.ones(channels),
        "weight": torch.ones(channels),
    }
    inputs.values |= dict.fromkeys(["residual", "mask", "p", "q", "u", "v"])
    return inputs


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@only_on([*CPU, "emulated", *GPU])  # the interpreter's conversions are not the GPU's
def test_every_16_bit_value_widens_exactly(target, dtype):
    inputs = identity(dtype, 2**16)
    inputs.values["dy"] = every_value(dtype)[None]
    widened = inputs.run(*target, "backward", (False, False, True))[3]
    np.testing.assert_array_equal(widened, every_value(dtype).float())


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@only_on([*CPU, "emulated", *GPU])
def test_narrowing_rounds_to_nearest_even_around_every_16_bit_value(target, dtype):
    values = every_value(dtype).double()
    overflow = 2.0 ** (16 if dtype == "fp16" else 128)  # where infinity stands among the finite values
    after = values.roll(-1).clamp(-overflow, overflow)
    ties = ((values + after) / 2).float()
    wide = torch.cat([values.float(), ties, ties.nextafter(ties * 0), ties.nextafter(ties * math.inf)])
    inputs = identity(dtype, len(wide))
    inputs.values |= {"x": torch.zeros_like(inputs.values["x"]), "bias": wide}
    narrowed = inputs.run(*target, "forward", (False, False))[0]
    np.testing.assert_array_equal(narrowed[0].float(), wide.to(DTYPES[dtype]).float())
