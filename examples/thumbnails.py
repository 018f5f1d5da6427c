"""Makes a thumbnail of each image in a folder: python thumbnails.py FOLDER OUT"""

import argparse
import sys
from pathlib import Path

from PIL import Image, ImageOps

import pytbbobs as tbb

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("out", type=Path)
options = parser.parse_args()
if not options.folder.is_dir():
    parser.error(f"{options.folder} is not a folder")
options.out.mkdir(parents=True, exist_ok=True)


def shrink(path: Path) -> tuple[Path, Image.Image]:
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image)
    upright.thumbnail((128, 128))
    return path, upright.convert("RGB")


def save(job: tuple[Path, Image.Image]) -> None:
    path, image = job
    image.save(options.out / f"{path.name}.jpg")


def skip(failure: tbb.flow.Failure) -> None:
    print(f"skipped {failure.message.name}: {failure.exception}", file=sys.stderr)


kinds = Image.registered_extensions()
paths = sorted(path for path in options.folder.iterdir() if path.suffix.lower() in kinds)
pipeline = tbb.Pipeline(paths, progress=True).map(shrink, on_error=skip).map(save)
pipeline.run()
print(pipeline.stats()["save"].calls, "thumbnails")
