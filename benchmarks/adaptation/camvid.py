"""CamVid (Brostow et al., 2008) as SEQUENCE/images and SEQUENCE/labels, and a segmenter trained by day."""

import matplotlib
import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

TRAINING, VALIDATION, DUSK = ("0006R0", "0016E5"), "Seq05VD", "0001TP"
CLASSES = VOID = 11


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


def confusions(predictions, labels):
    """[N, true class, predicted class]: each frame's pixel counts."""
    counts = [
        pairs.flatten().bincount(minlength=CLASSES * (VOID + 1)) for pairs in labels * CLASSES + predictions
    ]
    return torch.stack(counts).unflatten(1, (VOID + 1, CLASSES))[:, :CLASSES]


def mean_iou(confusion):
    hits = confusion.diagonal()
    return 100 * (hits / (confusion.sum(0) + confusion.sum(1) - hits)).nanmean().item()


def picture(frame, masks):
    """The frame, then each mask in colours, side by side."""
    palette = torch.tensor([*matplotlib.colormaps["Paired"].colors[:CLASSES], (0, 0, 0)])
    panels = torch.cat([frame.permute(1, 2, 0), *(palette[mask] for mask in masks)], dim=1)
    return Image.fromarray((255 * panels).byte().numpy())
