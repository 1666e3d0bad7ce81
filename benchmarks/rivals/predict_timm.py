"""A well-made script for `predict`'s job: python predict_timm.py MODEL FOLDER OUT.csv"""

import csv
import sys
from pathlib import Path

import timm
import torch
from PIL import Image, ImageOps
from torch.fx.experimental.optimization import fuse

name, folder, out = sys.argv[1:]
model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
config = timm.data.resolve_model_data_config(model)
transform, side = timm.data.create_transform(**config), round(config["input_size"][1] / config["crop_pct"])
model, files = fuse(model, inplace=True).to(memory_format=torch.channels_last), sorted(Path(folder).iterdir())


def read(paths):
    images = [Image.open(path) for path in paths]
    for image in images:
        image.draft("RGB", (side, side))
    return torch.stack([transform(ImageOps.exif_transpose(image).convert("RGB")) for image in images])


loader = torch.utils.data.DataLoader(files, 16, collate_fn=read, num_workers=torch.get_num_threads())
with torch.inference_mode(), open(out, "w") as file:
    classes = torch.cat([model(x.to(memory_format=torch.channels_last)).argmax(1) for x in loader])
    csv.writer(file).writerows(zip(files, classes.tolist(), strict=True))
