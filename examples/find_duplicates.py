"""Lists the groups of files with the same content: python find_duplicates.py FOLDER"""

import argparse
import collections
import hashlib
import sys
from pathlib import Path

import pytbbobs as tbb


def digest(path: Path) -> tuple[bytes, Path]:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest(), path


def skip(failure: tbb.flow.Failure) -> None:
    print(f"skipped {failure.message}: {failure.exception}", file=sys.stderr)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
folder = parser.parse_args().folder
if not folder.is_dir():
    parser.error(f"{folder} is not a folder")

files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
groups = collections.defaultdict(list)
for content, path in tbb.Pipeline(files, ordered=False, progress=True).map(digest, on_error=skip):
    groups[content].append(str(path.relative_to(folder)))
for paths in sorted(map(sorted, groups.values())):
    if len(paths) > 1:
        print(paths)
