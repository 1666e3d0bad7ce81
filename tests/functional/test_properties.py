"""Random shapes, strides and domain assignments against stock ops, to second order, in float64."""

import itertools

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from stock_norm import ACTIVATIONS, gradients, stock_batch, stock_frozen
from torch.testing import assert_close

from mabn_fast.functional import domain_batch_norm, frozen_batch_norm

quickly = settings(max_examples=50, phases=[Phase.generate])  # shrinking a failure takes minutes

LAYOUTS = {
    "dense": lambda t: t,
    "channels_last": lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1),
    "batch_last": lambda t: t.movedim(0, -1).contiguous().movedim(-1, 0),
    "offset": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    "sliced": lambda t: torch.cat([t, t], dim=1)[:, 1 : t.shape[1] + 1],
    "stepped": lambda t: t.repeat_interleave(2, dim=-1)[..., ::2],
    "expanded": lambda t: t[:1].expand_as(t),
}


class Draw:
    def __init__(self, data, device):
        self.draw, self.device = data.draw, device
        torch.manual_seed(self.draw(st.integers(0, 2**16)))
        self.domains = self.draw(st.integers(1, 4))
        indices = self.draw(st.lists(st.integers(0, self.domains - 1), min_size=1, max_size=6))
        self.domain = torch.tensor(indices, device=device)
        space = self.draw(st.lists(st.sampled_from([1, 2, 3, 7]), max_size=3))
        self.shape = len(indices), self.draw(st.sampled_from([1, 2, 3, 8, 17, 33])), *space
        self.activation = self.draw(st.sampled_from(list(ACTIVATIONS)))

    def values(self, shape):
        values = torch.randn(shape, dtype=torch.float64, device=self.device)
        return LAYOUTS[self.draw(st.sampled_from(list(LAYOUTS)))](values) if len(shape) > 1 else values

    def table(self):
        return self.values((self.domains, self.shape[1]) if self.draw(st.booleans()) else self.shape[1:2])

    def leaves(self):
        residual = self.values(self.shape) if self.draw(st.booleans()) else None
        tensors = self.values(self.shape), self.table(), self.table(), residual
        return [t if t is None else t.requires_grad_() for t in tensors]

    def compare(self, ours, stock, leaves):
        leaves = [leaf for leaf in leaves if leaf is not None]
        dys = [self.values(y.shape).requires_grad_() for y in stock]
        seconds = [self.values(leaf.shape) for leaf in leaves]

        def derivatives(outputs):
            fused_first = gradients(outputs, leaves, dys, retain_graph=True)
            first = gradients(outputs, leaves, dys, create_graph=True)
            return outputs, fused_first, first, gradients(first, leaves + dys, seconds)

        assert_close(derivatives(ours), derivatives(stock), rtol=1e-9, atol=1e-9)


@quickly
@given(st.data())
def test_frozen_statistics(device, data):
    case = Draw(data, device)
    leaves = x, weight, bias, residual = case.leaves()
    arguments = (
        x,
        case.table(),
        case.table().abs(),
        weight,
        bias,
        case.domain,
        residual,
        case.activation,
        0.01,
    )
    case.compare([frozen_batch_norm(*arguments)], [stock_frozen(*arguments)], leaves)


@quickly
@given(st.data())
def test_batch_statistics(device, data):
    case = Draw(data, device)
    leaves = x, weight, bias, residual = case.leaves()
    arguments = x, weight, bias, case.domain, case.domains, residual, case.activation, 0.01
    case.compare(domain_batch_norm(*arguments), stock_batch(*arguments), leaves)


@pytest.mark.parametrize("activation", list(ACTIVATIONS)[2:], ids=str)
def test_each_activation_with_any_two_inputs_that_need_gradients(device, activation):
    """What is saved, and which results are computed, depend on both."""
    domain, layouts = torch.tensor([1, 0, 1], device=device), itertools.cycle(LAYOUTS.values())
    mean, var = torch.rand(2, 9, dtype=torch.float64, device=device) + 0.5
    for index, chosen in enumerate(itertools.combinations_with_replacement(range(4), 2)):
        shapes = (3, 9, 3), (2, 9), (2, 9), (3, 9, 3)
        inputs = [next(layouts)(2 * torch.randn(s, dtype=torch.float64, device=device)) for s in shapes]
        leaves = [inputs[i].requires_grad_() for i in set(chosen)]
        x, weight, bias, residual = inputs
        results = []
        for frozen, batch in (frozen_batch_norm, domain_batch_norm), (stock_frozen, stock_batch):
            y = frozen(x, mean, var, weight, bias, domain, residual, activation)
            if index % 3 == 1:
                y = y + batch(x, weight, bias, domain, 2, residual, activation)[0]
            first = gradients([y], leaves, [y.cos()], create_graph=True)
            results.append((y, first, gradients(first, leaves, [t.detach().cos() for t in leaves])))
        assert_close(*results, rtol=1e-9, atol=1e-9)
