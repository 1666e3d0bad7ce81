"""The same without torch, on an earlier export: python predict_openvino.py ONNX FOLDER OUT.csv"""

import csv
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openvino
from PIL import Image, ImageOps

SIDE, CROP = 235, 224  # as timm has them for resnet18.a1_in1k
MEAN, STD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])

path, folder, out = sys.argv[1:]
settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "THROUGHPUT"}
model, files = openvino.Core().compile_model(path, "CPU", settings), sorted(Path(folder).iterdir())


def read(file):
    (image := Image.open(file)).draft("RGB", (SIDE, SIDE))
    image = ImageOps.cover(ImageOps.exif_transpose(image).convert("RGB"), (SIDE, SIDE))
    left, top = (round((size - CROP) / 2) for size in image.size)
    pixels = (np.asarray(image.crop((left, top, left + CROP, top + CROP)), np.float32) / 255 - MEAN) / STD
    return pixels.transpose(2, 0, 1)[None]


queue, classes = openvino.AsyncInferQueue(model), {}
queue.set_callback(lambda request, file: classes.update({file: request.get_output_tensor().data.argmax()}))
with ThreadPoolExecutor(len(queue)) as pool, open(out, "w") as table:
    for file, pixels in zip(files, pool.map(read, files), strict=True):
        queue.start_async([pixels], file)
    queue.wait_all()
    csv.writer(table).writerows(sorted(classes.items()))
