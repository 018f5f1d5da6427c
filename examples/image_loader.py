"""Shuffled batches of images as NumPy arrays, epoch after epoch: python image_loader.py FOLDER

Each folder inside FOLDER is a class.
"""

import argparse
import random
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import pytbbobs as tbb

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--batch", type=int, default=32)
options = parser.parse_args()
kinds = Image.registered_extensions()
paths = sorted(path for path in options.folder.glob("*/*") if path.suffix.lower() in kinds)
if not paths:
    parser.error(f"no folder inside {options.folder} has an image")
labels = {name: label for label, name in enumerate(sorted({path.parent.name for path in paths}))}


def shuffle(items: Iterator[Path]) -> list[Path]:
    return random.sample(list(items), len(paths))


def decode(path: Path) -> tuple[np.ndarray, int]:
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    return np.asarray(ImageOps.fit(upright, (224, 224))), labels[path.parent.name]


def stack(samples: list[tuple[np.ndarray, int]]) -> tuple[np.ndarray, np.ndarray]:
    images, classes = zip(*samples, strict=True)
    return np.stack(images), np.array(classes)


def skip(failure: tbb.flow.Failure) -> None:
    print(f"skipped {failure.message.name}: {failure.exception}", file=sys.stderr)


loader = tbb.Pipeline(paths).apply(shuffle).map(decode, on_error=skip)
batches = loader.batch(options.batch).map(stack)
for epoch in range(options.epochs):
    for images, classes in batches:
        print(f"epoch {epoch}: {images.shape} {images.dtype}, classes {classes.tolist()}")
