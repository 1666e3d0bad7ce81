"""Second-order MAML on gamma and beta, with all tasks in one pass. The tasks are simulated sine waves."""

import torch
from torch import nn

import mabn_fast

TASKS, SHOTS, INNER_RATE = 8, 20, 0.3

torch.manual_seed(0)
network = nn.Sequential(nn.Linear(1, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 1))
model = mabn_fast.convert(network).eval()
optimiser = torch.optim.Adam(model.parameters(), lr=0.03)
task = torch.arange(TASKS).repeat_interleave(SHOTS)


def loss_on_new_points(tables: torch.Tensor, amplitudes: torch.Tensor) -> torch.Tensor:
    """Summed over the tasks, so that each table's gradient is that of its own task's mean."""
    x = torch.rand(TASKS * SHOTS, 1) * 4 - 2
    errors = mabn_fast.affine_call(model, tables, task, x) - amplitudes[task] * x.sin()
    return errors.square().sum() / SHOTS


losses = []
for step in range(200):
    amplitudes = torch.rand(TASKS, 1) * 4
    tables = mabn_fast.affine_table(model).expand(TASKS, -1, -1)
    (gradient,) = torch.autograd.grad(loss_on_new_points(tables, amplitudes), tables, create_graph=True)
    loss = loss_on_new_points(tables - INNER_RATE * gradient, amplitudes) / TASKS
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    losses.append(loss.item())
    if step % 50 == 49:
        print(f"step {step}: mean loss after one inner step {sum(losses[-50:]) / 50:.3f}")
