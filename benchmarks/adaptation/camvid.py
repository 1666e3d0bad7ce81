"""CamVid (Brostow et al., 2008) as SEQUENCE/images and SEQUENCE/labels, a segmenter trained by day,
and a detector."""

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torchvision.ops import box_convert

TRAINING, DAY, DUSK = ("0006R0", "0016E5"), "Seq05VD", "0001TP"
CLASSES = VOID = 11
SURE, COVERED = 0.7, 0.25  # a detection's probability, and the share of its box that its class must cover
OBJECTS = {1: (9, 10), 2: (10,), 3: (8,), 6: (8,), 8: (8,)}  # COCO's people and vehicles, as CamVid's classes


def read(folder, sequence):
    """Frames [N, 3, H, W] from 0 to 1 and labels [N, H, W], in the order of filming."""

    def stack(kind):
        paths = sorted((folder / sequence / kind).iterdir())
        return torch.from_numpy(np.stack([np.array(Image.open(path)) for path in paths]))

    return stack("images").permute(0, 3, 1, 2) / 255, stack("labels").long()


def block(inputs, outputs, stride=1, dilation=1):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class Segmenter(nn.Module):
    """A small U-Net that predicts at a quarter of the frame's size."""

    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(block(3, 16, 2), block(16, 32, 2), block(32, 32))
        self.coarse = nn.Sequential(
            block(32, 64, 2), block(64, 64), block(64, 64, dilation=2), block(64, 32, dilation=4)
        )
        self.head = nn.Sequential(block(64, 32), nn.Conv2d(32, CLASSES, 1))

    def forward(self, frames):
        fine = self.fine(frames * 4 - 2)
        coarse = functional.interpolate(self.coarse(fine), fine.shape[2:])
        logits = self.head(torch.cat([fine, coarse], dim=1))
        return functional.interpolate(logits, frames.shape[2:], mode="bilinear")


def trained(folder, path, steps=500):
    """The segmenter in `path`, which is trained first if it isn't there. Flips are the only augmentation."""
    torch.manual_seed(0)
    model = Segmenter().to(memory_format=torch.channels_last)
    if not path.exists():
        frames, labels = map(torch.cat, zip(*(read(folder, name) for name in TRAINING), strict=True))
        rarity = labels.flatten().bincount()[:CLASSES].float().rsqrt()
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
        for step in range(steps):
            chosen, flipped = torch.randint(len(frames), (8,)), [-1] * (step % 2)
            x, y = frames[chosen].flip(flipped), labels[chosen].flip(flipped)
            optimizer.zero_grad()
            functional.cross_entropy(model(x), y, rarity, ignore_index=VOID).backward()
            optimizer.step()
            schedule.step()
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path))
    return model.eval()


def overlaps(labels, logits):
    """Mean IoU, and the accuracy of pixels."""
    pairs = (labels * CLASSES + logits.argmax(1)).flatten()
    confusion = pairs.bincount(minlength=CLASSES * (VOID + 1)).view(-1, CLASSES)[:CLASSES]
    hits = confusion.diagonal()
    iou = hits / (confusion.sum(0) + confusion.sum(1) - hits)
    return 100 * iou.nanmean().item(), 100 * (hits.sum() / confusion.sum()).item()


def detector():
    from transformers import DetrForObjectDetection

    return DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()


def objects(labels, outputs):
    """The sure detections of people and vehicles that the labels bear out, and all the sure detections."""
    scores, classes = outputs.logits.softmax(2)[..., :-1].max(2)
    sure, found = (scores > SURE).nonzero().tolist(), 0
    for frame, query in sure:
        box = box_convert(outputs.pred_boxes[frame, query], "cxcywh", "xyxy").clamp(0, 1)
        left, top, right, bottom = (box * torch.tensor(labels.shape[:0:-1]).repeat(2)).round().int()
        own = torch.tensor(OBJECTS.get(int(classes[frame, query]), ()))
        found += bool(torch.isin(labels[frame, top:bottom, left:right], own).float().mean() >= COVERED)
    return found, len(sure)
