"""One batch serves three sites, each with its own gamma and beta. Sites and images are simulated."""

import torch
import torchvision

import mabn_fast

torch.manual_seed(0)
model = mabn_fast.convert(torchvision.models.resnet18(num_classes=4)).eval()

with torch.inference_mode():
    table = mabn_fast.affine_table(model)
    tables = table + 0.1 * torch.randn(3, *table.shape)  # in real use, each site's adapted table
    images, site = torch.randn(5, 3, 32, 32), torch.tensor([2, 0, 1, 0, 2])

    together = mabn_fast.affine_call(model, tables, site, images)
    alone = torch.cat([mabn_fast.affine_call(model, tables, site[[n]], images[[n]]) for n in range(5)])

print(f"a site costs {table.nbytes} bytes")
print(f"largest difference from serving each image alone: {(together - alone).abs().max():.1e}")
