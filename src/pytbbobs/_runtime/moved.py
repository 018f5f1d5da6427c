"""Keeps pickles of release 0.1.0 loading. They name the modules that then held the code."""

import sys

_NOW_IN = {
    "_arena": "_arenas.arena",
    "_constraints": "_arenas.constraints",
    "_control": "_arenas.control",
    "_diagnostics": "_arenas.diagnostics",
    "_executor": "_tasks.executor",
    "_group": "_tasks.group",
    "_observer": "_arenas.observer",
}


def alias_moved_modules() -> None:
    for old, new in _NOW_IN.items():
        sys.modules[f"pytbbobs.{old}"] = sys.modules[f"pytbbobs.{new}"]
