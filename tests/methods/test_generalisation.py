"""The further systems of the two papers' tables, each against its algorithm on stock modules."""

import math
from collections import OrderedDict
from copy import deepcopy
from itertools import combinations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from literal import (
    CLASSES,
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
)
from scipy.optimize import linprog
from torch import nn
from torch.func import functional_call
from torchvision.models.resnet import BasicBlock

from mabn_fast.data import Draw
from mabn_fast.data.sampling import Sampler
from mabn_fast.errors import UserError
from mabn_fast.methods.pair import pareto_weights
from mabn_fast.models.blocks import outputs_of, stages_of
from mabn_fast.models.network import build_model

SGD = {"optimizer": "sgd", "weight_decay": 0.01, "joint_steps": 4}  # Adam would hide a wrong scale


def sgd(parameters, rate=0.05, decay=0.01):
    return torch.optim.SGD(parameters, rate, momentum=0.9, weight_decay=decay)


def side_by_side(method, updates, literal_step, domains=((3, 0, 2), (2, 1, 3), (1, 3, 0)), **shape):
    """Both sides draw the same dropout masks."""
    step = stepper(method, updates)
    for number, own in enumerate(domains):
        batches = [draw(own, **shape) for _ in updates]
        torch.manual_seed(number)
        ours = step(*batches)
        torch.manual_seed(number)
        assert_close(ours, literal_step(*batches))
    method.eval()


def assert_same_parameters(ours, theirs):
    assert_close(dict(ours.named_parameters()), dict(theirs.named_parameters()))


def staged_resnet():
    """Stages of two, one, one and one block."""

    def halving(width):
        shortcut = nn.Sequential(nn.Conv2d(width - 1, width, 1, 2), nn.BatchNorm2d(width))
        return nn.Sequential(BasicBlock(width - 1, width, 2, shortcut))

    stages = {"layer1": nn.Sequential(BasicBlock(3, 3), BasicBlock(3, 3))}
    stages |= {f"layer{number}": halving(number + 2) for number in (2, 3, 4)}
    return nn.Sequential(
        OrderedDict(stages, pool=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten(), fc=nn.Linear(6, 3))
    )


def block_outputs(backbone, x):
    return [(x := block(x)) for stage in list(backbone)[:4] for block in stage]


@pytest.mark.parametrize("name", ["small", "resnet18"])
def test_the_stages_of_a_backbone(name):
    model = build_model(name, 2, 3, 32).eval()
    stages = stages_of(model)
    with outputs_of(block for stage in stages for block in stage) as maps:
        model(torch.zeros(1, 3, 32, 32))
    sides = {"small": [16, 8, 8, 4, 4], "resnet18": [8, 8, 4, 4, 2, 2, 1, 1]}[name]
    assert [each.shape[2] for each in maps] == sides
    assert [len(stage) for stage in stages] == [sides.count(side) for side in dict.fromkeys(sides)]
    assert [block.width for stage in stages for block in stage] == [each.shape[1] for each in maps]
    with pytest.raises(UserError, match="stages"):
        stages_of(nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)))


def test_an_expert_draws_only_from_its_own_domains():
    method, _ = method_and_stock("d-sam", staged_resnet(), experts=3)
    (update,) = method.joint_updates()
    domains = torch.arange(10 * SOURCES).split(10)
    sampler = Sampler(domains, torch.zeros(1), Draw(update.groups, 20, pools=update.pools), "")
    assert [set(rows.tolist()) for rows in sampler.rows(np.random.default_rng(0)) // 10] == [{0, 3}, {1}, {2}]


@pytest.mark.parametrize("classes", [CLASSES, 0])
def test_meta_dmoe(classes):
    options = {"experts": 3, "support": 3, "query": 2, "inner_lr": 0.1, "meta_lr": 0.03}
    method, student = method_and_stock("meta-dmoe", classes=classes, **SGD, **options)
    experts = nn.ModuleList(deepcopy(student) for _ in range(3))
    aggregator, head = deepcopy(method.aggregator), deepcopy(method.head)
    stages = {plan.name: plan.objectives for plan in method.stages()}
    assert [update.pools for update in stages["experts"]] == [((0, 3),), ((1,),), ((2,),)]

    def supervised(model, optimizer, batch):
        return descend(optimizer, risk(model(batch.augmented()), batch.labels))

    def knowledge(x, without=None):
        features = [expert.eval().backbone(x) for e, expert in enumerate(experts) if e != without]
        return aggregator(torch.stack(features, 1).detach()).mean(1)

    def distilled(x, without=None):
        weights = dict(student.backbone.named_parameters("backbone"))
        gap = (student.backbone(x) - knowledge(x, without)).square().mean()
        slopes = torch.autograd.grad(gap, list(weights.values()), create_graph=True)
        return {name: w - 0.1 * slope for (name, w), slope in zip(weights.items(), slopes, strict=True)}

    def episode_loss(episode):
        support, query = episode.split(3)
        adapted = distilled(support.augmented(), without=int(episode.domains[0]) % 3)
        return risk(functional_call(student, adapted, query.augmented()), query.labels)

    models = student.train(), *experts.train()
    first, *own = (sgd(model.parameters()) for model in models)
    side_by_side(method, stages["joint"], lambda b: supervised(student, first, b), classes=classes)
    side_by_side(method, stages["experts"], lambda *b: sum(map(supervised, experts, own, b)), classes=classes)
    both = sgd([*aggregator.train().parameters(), *head.parameters()])
    side_by_side(
        method,
        stages["aggregator"],
        lambda b: supervised(lambda x: head(knowledge(x)), both, b),
        classes=classes,
    )
    groups = [
        {"params": student.eval().parameters()},
        {"params": aggregator.eval().parameters(), "lr": 0.001},
    ]
    adam = torch.optim.Adam(groups, 0.03)
    side_by_side(
        method,
        stages["meta"],
        lambda episodes: descend(adam, sum(map(episode_loss, episodes.each_group()))),
        size=5,
        classes=classes,
    )
    assert_close(method.network.state_dict(), student.state_dict())
    assert_close(method.experts.state_dict(), experts.state_dict())

    support, images, before = draw(), draw().plain(), snapshot(method)
    with torch.no_grad():
        sites = method.adapt(support)
    for group, one in enumerate(support.each_group()):
        site = {name: values[group] for name, values in sites.items()}
        assert_close(method.predict(images, site), functional_call(student, distilled(one.plain()), images))
    assert not changed(method, before)


def solved(values, products, preference):
    """EPO's two programmes, by a solver. Returns the weights, and which programme it was."""
    shares = preference * values / (preference @ values)
    non_uniformity = shares @ np.log(3 * shares)
    balancing = products @ (preference * (np.log(3 * shares) - non_uniformity))
    if non_uniformity > 1e-4:
        kind, gain = "balance", balancing
        bounds = [(products[j], balancing[j]) for j in range(3) if balancing[j] <= 0 and j != shares.argmax()]
        bounds.append((products[shares.argmax()], 0))
    else:
        kind, gain = "descent", products.sum(1)
        bounds = [(balancing, min(balancing.max(), 0)), *((row, 0) for row in products)]
    rows, limits = zip(
        *((-row / abs(row).max(), -least / abs(row).max()) for row, least in bounds), strict=True
    )
    result = linprog(-gain / abs(gain).max(), rows, limits, np.ones((1, 3)), [1])
    return (result.x, kind) if result.success else (preference, "infeasible")


def test_pairs_weights_are_those_of_a_linear_programme():
    rng, kinds, mixed = np.random.default_rng(0), set(), 0
    for case in range(60):
        slopes, preference = rng.normal(size=(3, 4)) * rng.lognormal(size=(3, 1)), rng.dirichlet([1, 1, 1])
        values = (1 + rng.normal(size=3) * 1e-3) / preference if case % 3 == 0 else rng.lognormal(size=3)
        expected, kind = solved(values, slopes @ slopes.T, preference)
        found = pareto_weights(*map(torch.tensor, (values, slopes @ slopes.T, preference)))
        assert_close(found, torch.tensor(expected))
        kinds, mixed = kinds | {kind}, mixed + (expected.max() < 0.99)
    assert kinds >= {"balance", "descent"} and mixed > 10


@pytest.mark.parametrize(("classes", "preference"), [(CLASSES, (1e-12, 1e-2, 0.99)), (0, (0.1, 0.5, 0.4))])
def test_pair(classes, preference):
    method, stock = method_and_stock("pair", classes=classes, meta_lr=0.05, preference=preference)
    weights = list(stock.train().parameters())
    optimizer, scale = sgd(weights, decay=0), torch.ones((), dtype=torch.float64, requires_grad=True)

    def step(batch):
        risks, irm = [], 0
        for own, outputs in zip(batch.each_group(), stock(batch.augmented()).chunk(3), strict=True):
            halves = [risk(outputs[start::2] * scale, own.labels[start::2]) for start in (0, 1)]
            irm += math.prod(torch.autograd.grad(half, scale, create_graph=True)[0] for half in halves) / 3
            risks.append(risk(outputs, own.labels))
        losses = torch.stack([sum(risks) / 3, irm if irm > 0 else -0.01 * irm, torch.stack(risks).var()])
        slopes = [torch.autograd.grad(loss, weights, retain_graph=True) for loss in losses]
        slopes = np.stack([torch.cat([each.flatten() for each in own]) for own in slopes])
        shares, _ = solved(losses.detach().numpy(), slopes @ slopes.T, np.array(preference) / sum(preference))
        return descend(optimizer, losses @ torch.tensor(shares))

    side_by_side(method, method.meta_updates(), step, classes=classes)
    assert_close(method.network.state_dict(), stock.state_dict())


def test_jigen():
    method, stock = method_and_stock("jigen", **SGD, whole_images=0.5)
    head, orders = deepcopy(method.head), method.orders.tolist()
    assert orders[0] == list(range(9)) and all(sorted(order) == orders[0] for order in orders)
    assert len(orders) == 31 and min(np.not_equal(a, b).sum() for a, b in combinations(orders, 2)) >= 7
    optimizer = sgd([*stock.train().parameters(), *head.parameters()])

    def tile(image, place):
        row, column = (2 * each for each in divmod(place, 3))
        return image[:, row : row + 2, column : column + 2]

    def step(batch):
        puzzles = torch.tensor([0 if u < 0.5 else 1 + int(30 * v) for u, v in batch.uniform(2)])
        images = batch.augmented().clone()
        for image, original, puzzle in zip(images, batch.augmented(), puzzles, strict=True):
            for place, source in enumerate(orders[puzzle]):
                tile(image, place).copy_(tile(original, source))
        features, whole = stock.backbone(images), puzzles == 0
        main = risk(stock.classifier(features[whole]), batch.labels[whole])
        return descend(optimizer, main + 0.7 * F.cross_entropy(head(features), puzzles))

    side_by_side(method, method.joint_updates(), step)
    assert_close(method.network.state_dict(), stock.state_dict())


@pytest.mark.parametrize("kind", ["sgd", "adam"])
def test_masf(kind):
    method, stock = method_and_stock("masf", **SGD | {"optimizer": kind})
    for network in method.network, stock:
        network.classifier.weight.data *= 30  # so that some gradients are clipped
    metric, clipped = deepcopy(method.metric), set()
    optimizer = sgd([*stock.train().parameters(), *metric.parameters()])
    if kind == "adam":
        groups = [{"params": stock.parameters()}, {"params": metric.parameters(), "lr": 1e-5}]
        optimizer = torch.optim.Adam(groups, 0.05, weight_decay=0.01)

    def step(batch):
        groups, first = batch.each_group(), int(3 * batch.uniform(1)[0, 0])
        groups = groups[first:] + groups[:first]
        images, labels = torch.cat([g.augmented() for g in groups]), torch.cat([g.labels for g in groups])
        task, weights = risk(stock(images[:8]), labels[:8]), dict(stock.named_parameters())
        slopes = torch.autograd.grad(task, list(weights.values()), retain_graph=True)
        clipped.update(bool(slope.norm() > 2) for slope in slopes)
        stepped = {
            n: w - 0.05 * g * min(1, 2 / g.norm()) for (n, w), g in zip(weights.items(), slopes, strict=True)
        }
        seen = []
        with stock.classifier.register_forward_pre_hook(lambda _, x: seen.append(x[0])):
            logits = functional_call(stock, stepped, images).view(3, 4, -1)

        alignment = 0
        for group, label in np.ndindex(2, CLASSES):
            ours, theirs = (logits[g][groups[g].labels == label] for g in (group, 2))
            if len(ours) and len(theirs):
                p, q = (ours.mean(0) / 2).softmax(0), (theirs.mean(0) / 2).softmax(0)
                alignment += (p @ (p / q).log() + q @ (q / p).log()) / 2 / (2 * CLASSES)
        embeddings, triplets = metric(seen[0]), []
        for anchor, label in enumerate(labels):
            distances = (embeddings - embeddings[anchor]).square().sum(1)
            negatives = distances[labels != label]
            for positive in distances[(labels == label) & (torch.arange(12) != anchor)]:
                beyond = negatives[negatives > positive]
                triplets.append(F.relu(10 + positive - (beyond.min() if len(beyond) else negatives.max())))
        return descend(optimizer, task + alignment + 0.005 * torch.stack(triplets).mean())

    side_by_side(method, method.joint_updates(), step)
    assert clipped == {False, True}
    assert_close(
        nn.Sequential(method.network, method.metric).state_dict(), nn.Sequential(stock, metric).state_dict()
    )


@pytest.mark.parametrize("classes", [CLASSES, 0])
def test_metareg(classes):
    method, stock = method_and_stock("metareg", classes=classes, **SGD, penalty=50.0)
    features = deepcopy(stock.backbone).train()
    heads = nn.ModuleList(deepcopy(stock.classifier) for _ in range(SOURCES))
    phi = [torch.zeros_like(each, requires_grad=True) for each in stock.classifier.parameters()]
    supervised, meta = sgd([*features.parameters(), *heads.parameters()]), sgd(phi, 0.01, decay=0)

    def regulariser(weights):
        return sum((each * weight.abs()).sum() for each, weight in zip(phi, weights, strict=True))

    def step(batch, second):
        parts = zip(features(batch.augmented()).chunk(3), batch.each_group(), strict=True)
        loss = sum(risk(heads[own.domains[0]](x), own.labels) for x, own in parts) / 3
        # The heads are rows of one table, so one that wasn't drawn still has its decay and momentum.
        first = descend(supervised, loss + 0 * sum(each.sum() for each in heads.parameters()))
        x, groups, loss = features(second.augmented()).detach().chunk(3), second.each_group(), 0
        for a, own in enumerate(groups):
            beta = list(heads[own.domains[0]].parameters())
            for _ in range(3):
                inner = risk(F.linear(x[a], *beta), own.labels) + regulariser(beta)
                slopes = torch.autograd.grad(inner, beta, create_graph=True)
                beta = [weight - 0.01 * slope for weight, slope in zip(beta, slopes, strict=True)]
            b = (a + 1 + int(2 * second.uniform(1)[0, 0])) % 3
            loss += risk(F.linear(x[b], *beta), groups[b].labels) / 3
        loss = descend(meta, loss, phi)
        for each in phi:
            each.data.clamp_(min=0)
        return first + loss

    learning, training = (plan.objectives for plan in method.stages())
    side_by_side(method, learning, step, classes=classes)
    assert_close(method.penalties, torch.cat([phi[0], phi[1][:, None]], 1))
    assert method.penalties.max() > 1e-5
    optimizer = sgd(stock.train().parameters())

    def afresh(batch):
        penalty = regulariser(stock.classifier.parameters())
        return descend(optimizer, risk(stock(batch.augmented()), batch.labels) + 50 * penalty)

    side_by_side(method, training, afresh, classes=classes)
    assert_close(method.network.state_dict(), stock.state_dict())


def test_mmld():
    method, stock = method_and_stock("mmld", staged_resnet(), **SGD)
    adversary = deepcopy(method.adversary).train()
    optimizer = sgd([*stock.train().parameters(), *adversary.parameters()])
    history, used = [], set()  # of each step: the styles given to each cluster

    def cluster(k):
        """Its size and its centre, where each step counts 0.9 times as much as the next."""
        given = [(0.9**age, style) for age, step in enumerate(reversed(history)) for style in step[k]]
        size = sum(weight for weight, _ in given)
        return size, sum(weight * style for weight, style in given) / (size or 1)

    def step(batch):
        strength = 2 / (1 + math.exp(-10 * len(history) / 4)) - 1
        maps = block_outputs(stock.backbone, batch.augmented())
        early = [(m.mean((2, 3)), (m.var((2, 3), correction=0) + 1e-5).sqrt()) for m in maps[1:3]]
        styles = torch.cat([*early[0], *early[1]], 1).detach()
        sizes, centres = zip(*map(cluster, range(3)), strict=True)
        domains = torch.tensor([np.argmin([(style - c).norm() for c in centres]) for style in styles])
        seeded = [size <= 0.1 * np.mean(sizes) for size in sizes]
        history.append(
            [[s for n, s in enumerate(styles) if domains[n] == k or (seeded[k] and n == k)] for k in range(3)]
        )
        used.update(domains.tolist())

        features = maps[-1].mean((2, 3))
        logits, opposed = stock.classifier(features), features.clone()
        opposed.register_hook(lambda slope: -strength * slope)
        weights = 1 / torch.tensor([cluster(k)[0] for k in range(3)], dtype=torch.float64)
        loss = risk(logits, batch.labels) + F.cross_entropy(adversary(opposed), domains, weights)
        return descend(
            optimizer, loss + strength * torch.distributions.Categorical(logits=logits).entropy().mean()
        )

    side_by_side(method, method.joint_updates(), step)
    assert len(used) > 1
    assert_close(method.network.state_dict(), stock.state_dict())
    assert_same_parameters(method.adversary, adversary)


@pytest.mark.parametrize("classes", [CLASSES, 0])
def test_epi_fcr(classes):
    method, stock = method_and_stock("epi-fcr", classes=classes, **SGD, experts=3)
    experts, random = nn.ModuleList(deepcopy(stock) for _ in range(3)).train(), deepcopy(method.random)
    own, shared, steps = sgd(experts.parameters()), sgd(stock.train().parameters()), []

    def step(first, batch):
        pairs = zip(experts, first.each_group(), strict=True)
        total = descend(own, sum(risk(expert(g.augmented()), g.labels) for expert, g in pairs) / 3)
        groups, features = batch.each_group(), stock.backbone(batch.augmented()).chunk(3)
        loss = sum(risk(stock.classifier(x), g.labels) for x, g in zip(features, groups, strict=True))
        episodes = sum(0.1 * risk(random(x), g.labels) for x, g in zip(features, groups, strict=True))
        for j, expert in enumerate(experts):
            i = (j + 1 + int(2 * batch.uniform(1)[0, 0])) % 3
            episodes += 2 * risk(expert.classifier(features[i]), groups[i].labels) / 3
            episodes += (
                0.05 * risk(stock.classifier(expert.backbone(groups[i].augmented())), groups[i].labels) / 3
            )
        steps.append(loss + episodes if steps else loss)  # of four steps, the first is the warm-up
        return total + descend(shared, steps[-1] / 3)

    side_by_side(method, method.joint_updates(), step, classes=classes)
    assert_close(method.network.state_dict(), stock.state_dict())
    assert_close(method.experts.state_dict(), experts.state_dict())
    assert_same_parameters(method.random, random)


def test_d_sam():
    method, stock = method_and_stock("d-sam", staged_resnet(), **SGD, experts=3)
    modules = deepcopy(method.experts)
    optimizer = sgd([*stock.train().backbone.parameters(), *modules.parameters()])
    shapes = [tuple(node[1].weight.shape[:2]) for node in modules[0].nodes]
    assert shapes == [(6, 3 + 3), (8, 6 + 4), (10, 8 + 5), (12, 10 + 6)]

    def aggregate(module, maps, training):
        low = maps[0]
        for same, reduction, node in zip(maps[1:], module.reductions, module.nodes, strict=True):
            if same.shape[2] < low.shape[2]:
                low = F.conv2d(low, *reduction.parameters(), stride=2).relu()
            low = F.conv2d(F.dropout2d(torch.cat([low, same], 1), 0.5, training), *node.parameters()).relu()
        return F.linear(F.dropout(low.mean((2, 3)), 0.5, training), *module.classifier.parameters())

    def step(batch):
        maps = block_outputs(stock.backbone, batch.augmented())
        outputs = [aggregate(modules[d], [each.chunk(3)[d] for each in maps], True) for d in range(3)]
        return descend(optimizer, risk(torch.cat(outputs), batch.labels))

    side_by_side(method, method.joint_updates(), step)
    images = draw().plain()
    maps = block_outputs(stock.eval().backbone, images)
    assert_close(method.predict(images), sum(aggregate(module, maps, False) for module in modules) / 3)


class Mixed(nn.Module):
    """IBN's layer or switchable norm's."""

    def __init__(self, layer, switchable):
        super().__init__()
        self.layer = layer
        self.scores = nn.Parameter(torch.ones(2, 3, dtype=torch.float64)) if switchable else None

    def forward(self, x):
        layer, half = self.layer, x.shape[1] // 2
        batch = layer.running_var[:, None, None], layer.running_mean[:, None, None]
        if self.training:
            batch = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
            layer.running_var = 0.9 * layer.running_var + 0.1 * batch[0].detach().flatten()
            layer.running_mean = 0.9 * layer.running_mean + 0.1 * batch[1].detach().flatten()
        if self.scores is None:
            y = (x - batch[1]) / (batch[0] + layer.eps).sqrt()
            y = torch.cat([F.instance_norm(x[:, :half]), y[:, half:]], 1)
        else:
            kinds = [torch.var_mean(x, dims, correction=0, keepdim=True) for dims in [(2, 3), (1, 2, 3)]] + [
                batch
            ]
            of_mean, of_var = self.scores.softmax(1)
            mean = sum(share * kind[1] for share, kind in zip(of_mean, kinds, strict=True))
            var = sum(share * kind[0] for share, kind in zip(of_var, kinds, strict=True))
            y = (x - mean) / (var + layer.eps).sqrt()
        return y * layer.weight[:, None, None] + layer.bias[:, None, None]


@pytest.mark.parametrize("name", ["ibn", "switchable-norm"])
def test_norms_that_mix_in_an_images_own_statistics(name):
    method, stock = method_and_stock(name, staged_resnet(), **SGD)
    for path, layer in list(stock.named_modules()):
        if layer in norms(stock) and (name != "ibn" or (path.endswith("bn1") and "layer4" not in path)):
            stock.set_submodule(path, Mixed(layer, name != "ibn"))
    optimizer = sgd(stock.train().parameters())
    side_by_side(
        method, method.joint_updates(), lambda b: descend(optimizer, risk(stock(b.augmented()), b.labels))
    )
    images = draw().plain()
    assert_close(method.predict(images), stock.eval()(images))
