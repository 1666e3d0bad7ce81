"""One second-order meta-step for one domain, on stock PyTorch and on ours.

ResNet-50 at 224 px: a BYOL-style loss on 12 support images in two views, against fixed targets; one step
on gamma and beta; cross-entropy on 16 query images. Both return the gradient of the flattened table.

Run as a script, it measures one side in a fresh process, with the allocator as Python starts it.
"""

import json
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from common import affine_names, images, resnet

import mabn_fast

COUNTS = 12, 16  # support and query
INNER_LR = 0.1  # large, so that a wrong second-order term would show in the comparison


def episode(device, layout, quick, counts=COUNTS):
    size, support, query = (32, 2, 2) if quick else (224, *counts)
    targets = torch.randn(2 * support, 100, generator=torch.Generator().manual_seed(2)).to(device)
    labels = torch.arange(query, device=device)
    return images(2 * support, size, device, layout), targets, images(query, size, device, layout, 1), labels


def self_supervised(outputs, targets):
    return (2 - 2 * F.cosine_similarity(outputs, targets)).mean()


def stock_step(device, layout, quick, counts=COUNTS):
    model = resnet("resnet50", device, layout)
    support, targets, query, labels = episode(device, layout, quick, counts)
    affine = {name: model.get_parameter(name).requires_grad_() for name in affine_names(model)}

    def step():
        inner = torch.autograd.grad(
            self_supervised(model(support), targets), list(affine.values()), create_graph=True
        )
        adapted = {name: value - INNER_LR * g for (name, value), g in zip(affine.items(), inner, strict=True)}
        loss = F.cross_entropy(torch.func.functional_call(model, adapted, query), labels)
        return torch.cat(torch.autograd.grad(loss, list(affine.values())))

    return step


def our_step(device, layout, quick):
    model = mabn_fast.convert(resnet("resnet50", device, layout))
    support, targets, query, labels = episode(device, layout, quick)
    tables = mabn_fast.affine_table(model)[None].requires_grad_()

    def run(tables, x):
        return mabn_fast.affine_call(model, tables, labels.new_zeros(len(x)), x)

    def step():
        (inner,) = torch.autograd.grad(
            self_supervised(run(tables, support), targets), tables, create_graph=True
        )
        adapted = tables - INNER_LR * inner
        passes = 2 if device.type == "cpu" else 1  # over the query, as in methods/mabn.py
        outer = sum(
            torch.autograd.grad(F.cross_entropy(run(adapted, x), y) / passes, adapted)[0]
            for x, y in zip(query.chunk(passes), labels.chunk(passes), strict=True)
        )
        return torch.autograd.grad(adapted, tables, outer)[0].flatten()

    return step


def memory(field):
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024


if __name__ == "__main__":
    side, layout, size = sys.argv[1:]
    step = {"stock": stock_step, "ours": our_step}[side](torch.device("cpu"), layout, size == "quick")
    resident = memory("VmRSS")
    step()
    start = time.perf_counter()
    step()
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "bytes": memory("VmHWM") - resident}))
