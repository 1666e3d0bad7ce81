"""InvarNorm, AlignNorm and BN + IN against the paper's equations, on stock convolutions."""

from itertools import combinations

import pytest
import torch
import torch.nn.functional as F
from literal import (
    SOURCES,
    assert_close,
    changed,
    descend,
    draw,
    method_and_stock,
    norms,
    risk,
    snapshot,
    stepper,
    table_of,
)
from torch import nn


class Norm(nn.Module):
    """Eq. 1 for each domain's chunk. `how` is "own", "specific" (omega_d), "averaged" or "stored"."""

    def __init__(self, layer, instance_norm, tracked):
        super().__init__()
        self.layer, self.tracked = layer, tracked
        self.offsets = nn.Parameter(torch.zeros(SOURCES, 2, layer.num_features, dtype=torch.float64))
        self.scores = nn.Parameter(torch.zeros(2, 2, dtype=torch.float64)) if instance_norm else None

    def forward(self, x):
        layer, chunks, outputs = self.layer, x.chunk(len(self.domains)), []
        self.seen = [torch.stack([c.mean((0, 2, 3)), c.var((0, 2, 3), correction=0)]) for c in chunks]
        average, stored = sum(self.seen) / len(chunks), (layer.running_mean, layer.running_var)
        if self.how == self.tracked:
            layer.running_mean, layer.running_var = 0.9 * torch.stack(stored) + 0.1 * average.detach()
        for domain, chunk, own in zip(self.domains, chunks, self.seen, strict=True):
            mean, var = {"averaged": average, "stored": stored}.get(self.how, own)
            if self.scores is not None:
                of_mean, of_var = self.scores.softmax(1)
                mean = of_mean[0] * mean + of_mean[1] * chunk.mean((2, 3))
                var = of_var[0] * var + of_var[1] * chunk.var((2, 3), correction=0)
            gamma, beta = layer.weight, layer.bias
            if self.how == "specific":
                gamma, beta = gamma + self.offsets[domain, 0], beta + self.offsets[domain, 1]
            standard = (chunk - mean[..., None, None]) / (var[..., None, None] + layer.eps).sqrt()
            outputs.append(gamma[:, None, None] * standard + beta[:, None, None])
        return torch.cat(outputs)


class Paper:
    def __init__(self, network, instance_norm, tracked="own"):
        for path, layer in list(network.named_modules()):
            if isinstance(layer, nn.BatchNorm2d):
                network.set_submodule(path, Norm(layer, instance_norm, tracked))
        self.network, self.norms = network, [m for m in network.modules() if isinstance(m, Norm)]
        self.specific = [norm.offsets for norm in self.norms]
        self.shared = [p for p in network.parameters() if p not in set(self.specific)]
        self.encoder = [m.weight for m in network.modules() if isinstance(m, nn.Conv2d)]

    def outputs(self, batch, how):
        for norm in self.norms:
            norm.how, norm.domains = how, batch.domains[:: batch.size]
        return self.network(batch.augmented())

    def risk(self, batch, how):
        return risk(self.outputs(batch, how), batch.labels)

    def optimizer(self, kind):
        groups = [{"params": self.shared, "weight_decay": 0.01}, {"params": self.specific}]
        return torch.optim.Adam(groups, 0.05) if kind == "adam" else torch.optim.SGD(groups, 0.05, 0.9)

    def assert_same(self, method):
        for names in ("weight", "bias"), ("running_mean", "running_var"):
            assert_close(table_of(method.network, names), table_of(self.network, names))
        assert_close([m.weight for m in method.modules() if isinstance(m, nn.Conv2d)], self.encoder)
        batch = draw()
        assert_close(method.eval().predict(batch.augmented()), self.outputs(batch, "stored"))


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd"},
        {"optimizer": "adam", "penalty": 0.3},
        {"optimizer": "sgd", "penalty": 0.3, "tuning_steps": 2},
        {"optimizer": "sgd", "instance_norm": True},
    ],
    ids=str,
)
def test_invarnorm_follows_algorithm_1_with_one_optimiser(options):
    method, stock = method_and_stock("invarnorm", weight_decay=0.01, **options)
    paper = Paper(stock, method.options.instance_norm, tracked="averaged")
    step = stepper(method, method.joint_updates())
    optimizer = paper.optimizer(options["optimizer"])
    for domains in (3, 0, 2), (2, 1, 3):
        first, *tuning, last = batches = [draw(domains) for _ in range(2 + method.options.tuning_steps)]
        optimizer.param_groups[0]["weight_decay"] = 0.01
        total = descend(optimizer, paper.risk(first, "own"), paper.shared)
        optimizer.param_groups[0]["weight_decay"] = 0
        for batch in tuning:
            total = total + descend(optimizer, paper.risk(batch, "specific"), paper.specific)
        gap = paper.risk(last, "averaged") - paper.risk(last, "specific")
        total = total + descend(optimizer, options.get("penalty", 1) * gap, paper.encoder)
        assert_close(step(*batches), total)
    assert_close(method.offsets, torch.cat(paper.specific, dim=2))
    paper.assert_same(method)


@pytest.mark.parametrize("instance_norm", [False, True])
def test_what_each_phase_changes_and_its_passes(instance_norm):
    method, _ = method_and_stock("invarnorm", instance_norm=instance_norm)
    shared = {name for name in method.state_dict() if not name.endswith(("offsets", "num_batches_tracked"))}
    encoder = {f"{name}.weight" for name, m in method.named_modules() if isinstance(m, nn.Conv2d)}
    stored, passes = {name for name in shared if "running_" in name}, []
    norms(method)[0].register_forward_pre_hook(lambda _, x: passes.append(len(x[0])))
    # One pass over all domains for each risk. The penalty is the difference of two.
    expected = (shared - stored, [12]), ({"offsets"}, [12]), (encoder | stored, [12, 12])
    for update, wanted in zip(method.joint_updates(), expected, strict=True):
        before = snapshot(method)
        passes.clear()
        stepper(method, [update])(draw())
        assert (changed(method, before), passes) == wanted
    assert method.offsets.flatten(1).any(1).tolist() == [True, False, True, True]


@pytest.mark.parametrize("instance_norm", [False, True])
def test_statistics_measured_on_a_batch_make_prediction_the_shared_branch(instance_norm):
    method, stock = method_and_stock("invarnorm", instance_norm=instance_norm)
    for layer in norms(method):
        layer.momentum = 1.0
    method.train().observe(batch := draw())
    expected = Paper(stock, instance_norm).outputs(batch, "averaged")
    assert_close(method.eval().predict(batch.augmented()), expected)


def test_the_penalty_weight_counts_under_adam():
    weights = []
    for penalty in 0.01, 1.0:
        torch.manual_seed(0)
        method, _ = method_and_stock("invarnorm", penalty=penalty)
        stepper(method, method.joint_updates())(draw(), draw(), draw())
        weights.append(method.network.backbone[0].weight)
    assert (weights[0] - weights[1]).abs().mean() > 0.05 * method.options.joint_lr


def alignment(paper):
    """Over all channels and pairs of domains, in units of the channel's average deviation."""
    mean, var = torch.cat([torch.stack(norm.seen) for norm in paper.norms], dim=2).unbind(1)
    moments = torch.stack([mean, (var + 1e-5).sqrt()], dim=1) / (var.mean(0) + 1e-5).sqrt()
    gaps = [F.mse_loss(a, b) for a, b in combinations(moments, 2)]
    return sum(gaps) / len(gaps)


@pytest.mark.parametrize(
    ("name", "instance_norm"), [("alignnorm", False), ("alignnorm", True), ("erm", True)]
)
def test_alignnorm_and_batch_plus_instance_norm(name, instance_norm):
    method, stock = method_and_stock(name, optimizer="sgd", weight_decay=0.01, instance_norm=instance_norm)
    paper, step = Paper(stock, instance_norm), stepper(method, method.joint_updates())
    optimizer = paper.optimizer("sgd")
    for _ in range(2):
        batch = draw([0], 12) if name == "erm" else draw()
        loss = paper.risk(batch, "own") + (0 if name == "erm" else alignment(paper))
        assert_close(step(batch), descend(optimizer, loss))
    paper.assert_same(method)
