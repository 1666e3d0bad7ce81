"""MABN against its paper's equations, written one domain at a time on stock modules."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from literal import (
    CLASSES,
    affines,
    assert_close,
    changed,
    descend,
    draw,
    method_and_stock,
    norms,
    risk,
    roughened,
    snapshot,
    stepper,
    table_of,
    trained_by,
)
from torch import nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from torchvision.models import ResNet, VisionTransformer
from torchvision.models.resnet import BasicBlock

from mabn_fast import revert
from mabn_fast.kernels import native
from mabn_fast.kernels.packed import Packing

HIDDEN, OUTPUT, SUPPORT, ALPHA, LAMBDA = 8, 4, 2, 0.05, 0.3


class Paper(nn.Module):
    """`forward` gives the main and the self-supervised loss of a batch."""

    def __init__(self, method, network):
        super().__init__()
        self.network, self.options = network, method.options
        self.head = deepcopy(revert(method.auxiliary.head))
        self.target = [deepcopy(revert(getattr(method.auxiliary, "target", nn.Identity())))]  # never adapted

    def forward(self, batch):
        return getattr(self, self.options.auxiliary)(batch)

    def byol(self, batch):
        views = torch.cat([batch.augmented(), batch.distorted()])
        features = self.network.backbone(views)
        projections = self.head[0](features)
        own = self.options.byol_target == "own" and not self.training
        predicts = self.options.predictor or self.training
        q1, q2 = F.normalize(self.head[1](projections) if predicts else projections).chunk(2)
        z1, z2 = F.normalize(projections if own else self.target[0](views)).detach().chunk(2)
        distance = (q1 - z2).square().sum(1) + (q2 - z1).square().sum(1)
        return risk(self.network.classifier(features.chunk(2)[0]), batch.labels), distance.mean()

    def rotation(self, batch):
        x = batch.augmented()
        guesses = [self.head(self.network.backbone(x.rot90(k, (2, 3)))) for k in range(4)]
        losses = [F.cross_entropy(guess, torch.full((len(x),), k)) for k, guess in enumerate(guesses)]
        return risk(self.network(x), batch.labels), sum(losses) / 4

    def mae(self, batch):
        """One image at a time, with the decoder's tokens in the image's own order, as in He et al."""
        vit, head, losses = self.network.backbone, self.head, []
        for image, noise in zip(batch.augmented(), batch.uniform(16), strict=True):
            seen, hidden = noise.argsort().split([4, 12])
            tokens = torch.cat([vit.class_token[0], vit.conv_proj(image).flatten(1).T])
            tokens = (tokens + vit.encoder.pos_embedding[0])[[0, *(seen + 1).tolist()]]
            known = head.embed(vit.encoder.ln(vit.encoder.layers(tokens[None])))[0]
            grid = head.blank.repeat(16, 1).index_copy(0, seen, known[1:]) + head.position
            drawn = head.draw(torch.cat([known[:1], grid])[None])[0, 1:]
            patches = image.view(3, 4, 2, 4, 2).permute(1, 3, 0, 2, 4).reshape(16, 12)
            var, mean = torch.var_mean(patches, 1, correction=0, keepdim=True)
            losses.append(F.mse_loss(drawn[hidden], ((patches - mean) / (var + 1e-5).sqrt())[hidden]))
        return risk(self.network(batch.augmented()), batch.labels), sum(losses) / len(losses)

    def meta_parameters(self):
        named = dict(self.named_parameters())
        if self.options.scope == "last-norm":
            return {name: p for name, p in named.items() if p in set(affines(self.network)[-2:])}
        if self.options.scope == "last-block":
            return {name: p for name, p in named.items() if "encoder_layer_1." in name}
        return {
            name: p for name, p in named.items() if self.options.scope == "all" or p in set(affines(self))
        }

    def adapted(self, support):
        """Eq. 3. Returns the weights, and the layers' statistics where those adapt too."""
        weights, statistics = self.meta_parameters(), {}

        def with_own_statistics(layer, x, _):
            statistics[layer] = torch.var_mean(x[0].transpose(0, 1).flatten(1), 1, correction=0)
            return normalised(layer, x[0], *statistics[layer])

        for _ in range(self.options.inner_steps):
            loss = self.call(weights, with_own_statistics if self.options.scope == "bn" else None, support)[1]
            second_order = not self.options.first_order
            gradients = torch.autograd.grad(
                loss, [*weights.values()], None, True, second_order, materialize_grads=True
            )
            weights = {name: w - ALPHA * g for (name, w), g in zip(weights.items(), gradients, strict=True)}
        return weights, (
            lambda layer, x, _: normalised(layer, x[0], *statistics[layer])
        ) if statistics else None

    def meta_loss(self, episodes):
        """Lines 8 to 17 of Algorithm 1."""
        total = 0
        for episode in episodes.each_group():
            support, query = episode.split(SUPPORT)
            main, auxiliary = self.call(*self.adapted(support), query)
            total = total + main + LAMBDA * auxiliary
        return total

    def call(self, weights, norm, batch):
        hooks = [layer.register_forward_hook(norm) for layer in norms(self)] if norm else []
        with sdpa_kernel(SDPBackend.MATH):
            losses = functional_call(self, weights, (batch,))
        for hook in hooks:
            hook.remove()
        return losses


def normalised(layer, x, var, mean):
    return ((x.movedim(1, -1) - mean) / (var + layer.eps).sqrt() * layer.weight + layer.bias).movedim(-1, 1)


def tiny_vit():
    model = VisionTransformer(8, 2, 2, 2, 8, 8, num_classes=CLASSES)
    nn.init.normal_(model.heads.head.weight)  # torchvision starts it at zero
    return model


def build(model=None, **options):
    widths = {"head_hidden": HIDDEN, "head_output": OUTPUT}
    usual = {"support": SUPPORT, "inner_lr": ALPHA, "auxiliary_weight": LAMBDA}
    model = tiny_vit() if options.get("auxiliary") == "mae" else model
    method, network = method_and_stock("mabn", model, **widths | usual | options)
    roughened(method.auxiliary)  # also sets the target apart from the online network
    return method, Paper(method, network).eval()


def assert_same_meta_gradient(method, paper, episodes):
    (update,) = method.meta_updates()
    method.requires_grad_(False)
    for parameter in trained_by(update):
        parameter.requires_grad_()
    ours, theirs = update.loss(episodes), paper.meta_loss(episodes)
    assert_close(ours, theirs)
    expected = torch.autograd.grad(theirs, [*paper.meta_parameters().values()])
    for actual, wanted in zip(torch.autograd.grad(ours, trained_by(update)), expected, strict=True):
        assert wanted.norm() > 0 and (actual - wanted).norm() <= 1e-8 * wanted.norm()


def test_a_query_in_many_uneven_parts_gives_the_same_gradient(monkeypatch):
    monkeypatch.setattr("mabn_fast.methods.mabn._PASS_PIXELS", 2 * 3 * 8**2)
    (method, paper), episodes = build(support=SUPPORT), draw(size=SUPPORT + 7)
    assert [part.size for part in method.query_parts(episodes.split(SUPPORT)[1])] == [2, 2, 3]
    assert_same_meta_gradient(method, paper, episodes)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_resnets_meta_gradient_equals_a_loop_over_domains(monkeypatch, layout):
    method, paper = build(ResNet(BasicBlock, [1, 1, 1, 1], CLASSES), support=SUPPORT)
    method.to(memory_format=layout)
    packs, room_for = [], Packing.room_for
    monkeypatch.setattr(Packing, "room_for", lambda *call: packs.append(1) or room_for(*call))
    assert len(trained_by(method.meta_updates()[0])) == 2 * (12 + 2)  # the two heads' layers too
    for parameter in set(paper.parameters()) - set(affines(paper)):
        parameter.requires_grad_(False)
    assert_same_meta_gradient(method, paper, draw(size=3, pixels=16))
    assert len(packs) == 9 or layout != torch.channels_last or native.cpu().variant == "baseline"


VARIANTS = {
    "the paper's": {},
    "first order": {"first_order": True},
    "two steps": {"inner_steps": 2},
    "two steps, first order": {"inner_steps": 2, "first_order": True},
    "own target": {"byol_target": "own"},
    "whole norm": {"scope": "bn"},
    "whole norm, two steps": {"scope": "bn", "inner_steps": 2},
    "all weights": {"scope": "all"},
    "last norm, no predictor": {"scope": "last-norm", "predictor": False},
    "rotation": {"auxiliary": "rotation"},
    "rotation, all weights": {"auxiliary": "rotation", "scope": "all"},
    "mae": {"auxiliary": "mae", "scope": "last-block"},
    "regression": {"classes": 0},
}
each_variant = pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)


@each_variant
def test_meta_gradient(options):
    assert_same_meta_gradient(*build(**options), draw(size=5, classes=options.get("classes", CLASSES)))


@pytest.mark.parametrize("query", [1, 4])
def test_a_learned_head_gets_its_gradient_through_the_step_alone(query):
    (method, paper), episodes = build(scope="last-norm", learned_head=True), draw(size=SUPPORT + query)
    (update,), fixed, loss = method.meta_updates(), deepcopy(paper), 0
    for episode in episodes.each_group():
        support, rest = episode.split(SUPPORT)
        main, auxiliary = fixed.call(*paper.adapted(support), rest)
        loss = loss + main + LAMBDA * auxiliary
    assert_close(
        torch.autograd.grad(update.loss(episodes), trained_by(update)),
        torch.autograd.grad(loss, [*paper.meta_parameters().values(), *paper.head.parameters()]),
    )


def test_the_second_order_term_is_large_enough_for_these_tests_to_see():
    episodes, gradients = draw(), []
    for first_order in True, False:
        torch.manual_seed(0)
        method, _ = build(first_order=first_order)
        gradients.append(torch.autograd.grad(method.meta_loss(episodes), affines(method.network)[0])[0])
    assert (gradients[0] - gradients[1]).norm() > 1e-4 * gradients[1].norm()


@pytest.mark.parametrize("options", [*VARIANTS.values(), {"scope": "bn", "predictor": False}], ids=str)
def test_each_domain_adapts_as_if_alone_and_nothing_changes(options):
    method, paper = build(**options)
    classes, before = method.task.classes, snapshot(method)
    support, query = draw(size=SUPPORT, classes=classes), draw([1], classes=classes)
    with torch.no_grad():
        sites = method.requires_grad_(False).adapt(support)
    for group, own in enumerate(support.each_group()):
        outputs = []
        with paper.network.classifier.register_forward_hook(lambda *call, to=outputs: to.append(call[2])):
            paper.call(*paper.adapted(own), query)
        site = {name: values[group] for name, values in sites.items()}
        assert_close(method.predict(query.augmented(), site), outputs[-1])
        assert not torch.allclose(method.predict(query.augmented()), outputs[-1], rtol=1e-6)
    assert not changed(method, before)


def test_a_site_for_batch_statistics_has_none_folded_in():
    method, paper = build(scope="bn")
    support = draw([1], SUPPORT)
    paper.load_state_dict(paper.adapted(support)[0], strict=False)
    assert_close(method.before_batch_statistics().function(support)["table"][0], table_of(paper.network))


@pytest.mark.parametrize("micro_batch", [None, 1, 2])
def test_the_meta_stage_is_adam_on_gamma_and_beta_alone(micro_batch):
    method, paper = build(meta_lr=0.01)
    step, before = stepper(method, method.meta_updates(), micro_batch), snapshot(method)
    adam = torch.optim.Adam(affines(paper), 0.01)
    for episodes in draw(), draw():
        assert_close(step(episodes), descend(adam, paper.meta_loss(episodes)))
    assert_close(affines(method.network) + affines(method.auxiliary.head), affines(paper))
    adapted = set(affines(method.network) + affines(method.auxiliary.head))
    assert changed(method, before) == {name for name, p in method.named_parameters() if p in adapted}


@pytest.mark.parametrize("byol_target", ["ema", "own"])
def test_the_joint_stage_follows_eq_2_and_averages_the_target(byol_target):
    method, paper = build(ema=0.9, byol_target=byol_target)
    step, adam = stepper(method, method.joint_updates()), torch.optim.Adam(paper.parameters(), 0.05)
    target, online = paper.train().target[0].train(), nn.Sequential(paper.network.backbone, paper.head[0])
    for batch in draw([0], 8), draw([1], 8):
        main, auxiliary = paper(batch)
        assert_close(step(batch), descend(adam, main + LAMBDA * auxiliary))
        for average, parameter in zip(target.parameters(), online.parameters(), strict=True):
            average.data = 0.9 * average.data + 0.1 * parameter.data
    assert_close(method.network.state_dict(), paper.network.state_dict())
    assert_close(method.auxiliary.target.state_dict(), target.state_dict())


def test_heads_for_a_network_trained_elsewhere_start_from_its_copy_and_leave_it_alone():
    method, paper = build()
    (stage,) = (stage for stage in method.stages() if stage.name == "heads")
    stage.prepare()
    step = stepper(method, stage.updates)
    assert_close(method.auxiliary.target[0].state_dict(), paper.network.backbone.state_dict())
    before = snapshot(method)
    step(draw([0], 8))
    assert {name.split(".")[1] for name in changed(method, before)} == {"head", "target"}
