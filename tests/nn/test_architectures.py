"""Real architectures, made narrow or shallow where they allow it, train as they did."""

from collections import Counter

import pytest
import timm
import torch
from side_by_side import assert_same, counting_kernels, flat, images, pair
from torch import nn
from torch.testing import assert_close
from torchvision import models
from torchvision.models import efficientnet, regnet, resnet
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.video import resnet as video
from torchvision.ops import FrozenBatchNorm2d
from transformers import ResNetConfig, ResNetModel

import mabn_fast

IMAGES = 4, 3, 32, 32


def shallow_resnet(block, **options):
    model = resnet.ResNet(block, [2, 1, 1, 1], **options)
    model.layer3 = model.layer4 = model.fc = nn.Identity()
    return model


def detection_backbone():
    body = shallow_resnet(resnet.BasicBlock, norm_layer=FrozenBatchNorm2d)
    return BackboneWithFPN(body, {"layer1": "0", "layer2": "1"}, [64, 128], 8)


def video_resnet():
    model = video.VideoResNet(video.BasicBlock, [video.Conv2Plus1D] * 4, [1] * 4, video.R2Plus1dStem)
    model.layer2 = model.layer3 = model.layer4 = model.fc = nn.Identity()
    return model


def small_efficientnet():
    blocks = [efficientnet.FusedMBConvConfig(2, 3, 1, 8, 8, 2), efficientnet.MBConvConfig(2, 3, 2, 8, 16, 2)]
    return models.EfficientNet(blocks, 0.2, num_classes=3)


class HubResNet(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.body = ResNetModel(
            ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2], **options)
        )

    def forward(self, x):
        return self.body(x).pooler_output


def audio_network():
    stem = nn.Conv1d(3, 8, 5, 2), nn.BatchNorm1d(8), nn.ReLU(), nn.MaxPool1d(2), nn.Flatten()
    return nn.Sequential(*stem, nn.Linear(24, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Linear(8, 2))


# Name: its constructor, the input's shape, and how many of its norms run with a sum, with an
# activation alone, and alone.
ARCHITECTURES = {
    "resnet": (lambda: shallow_resnet(resnet.BasicBlock), IMAGES, (3, 4, 1)),
    "resnext": (lambda: shallow_resnet(resnet.Bottleneck, groups=2, width_per_group=4), IMAGES, (3, 7, 2)),
    "densenet": (lambda: models.DenseNet(4, (2, 2), 8, num_classes=3), IMAGES, (0, 11, 0)),
    "checkpointed_densenet": (lambda: models.DenseNet(4, (2,), 8, memory_efficient=True), IMAGES, (0, 6, 0)),
    "vgg": (lambda: models.vgg.make_layers([8, "M", 8, 8, "M"], batch_norm=True), IMAGES, (0, 3, 0)),
    "mobilenet_v2": (lambda: models.MobileNetV2(3, 0.25, [[1, 16, 1, 2], [2, 24, 2, 2]]), IMAGES, (1, 7, 2)),
    "efficientnet": (small_efficientnet, IMAGES, (3, 8, 1)),
    "shufflenet": (lambda: models.ShuffleNetV2([2, 1, 1], [4, 8, 8, 8, 8], 3), IMAGES, (0, 13, 7)),
    "regnet": (
        lambda: regnet.RegNet(regnet.BlockParams([2], [16], [8], [1.0], [2], 0.25)),
        IMAGES,
        (2, 5, 1),
    ),
    "inception_block": (lambda: models.inception.InceptionA(3, 8), (2, 3, 5, 5), (0, 7, 0)),
    "detection_backbone": (detection_backbone, IMAGES, (3, 3, 2)),
    "video_resnet": (video_resnet, (2, 3, 2, 8, 8), (1, 5, 0)),
    "hub_resnet": (HubResNet, IMAGES, (3, 7, 1)),
    "hub_silu_resnet": (lambda: HubResNet(layer_type="basic", hidden_act="silu"), IMAGES, (3, 4, 1)),
    "audio": (audio_network, (4, 3, 16), (0, 2, 0)),
    "timm_resnet": (
        lambda: timm.create_model("resnet10t", channels=(8, 8, 16, 16), num_classes=3),
        IMAGES,
        (4, 7, 4),
    ),
    "timm_norm_act": (
        lambda: timm.create_model("mobilenetv3_small_050", num_classes=3),
        (12, 3, 32, 32),  # its planes end 1x1, and statistics of four values amplify rounding a thousandfold
        (7, 23, 4),
    ),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_outputs_gradients_and_optimiser_steps(name):
    make, shape, expected = ARCHITECTURES[name]
    stock, fused = pair(make())
    x = images(*shape)
    optimisers = [torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9) for model in (stock, fused)]
    for training in False, True, True:
        assert_same(stock, fused, x, modes=[training])
        for optimiser in optimisers:
            optimiser.step()
    assert_close(flat(fused.parameters()), flat(stock.parameters()), rtol=1e-8, atol=1e-10)

    with counting_kernels() as counts, torch.no_grad():
        fused.eval()(x)
    sums = sum(count for kernel, count in counts.items() if "+add" in kernel)
    assert (sums, counts.total() - sums - counts["bn"], counts["bn"]) == expected
    assert Counter(finding.kernel for finding in mabn_fast.explain(fused)) == counts
    assert [type(m) for m in mabn_fast.revert(fused).modules()] == [type(m) for m in stock.modules()]


def test_chains_that_cross_modules_compile():
    stock, fused = (model.eval() for model in pair(HubResNet(layer_type="basic", hidden_act="gelu")))
    x = images(1, 3, 8, 8)
    assert_close(torch.compile(fused, backend="eager", fullgraph=True)(x), stock(x))
    torch.compiler.reset()
