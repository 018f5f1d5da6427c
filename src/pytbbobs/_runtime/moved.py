"""Keeps pickles of release 0.1.0 loading. They name the modules that then held the code."""

import importlib
import sys
import types

_NOW_IN = {
    "_arena": "_arenas.arena",
    "_constraints": "_arenas.constraints",
    "_control": "_arenas.control",
    "_diagnostics": "_arenas.diagnostics",
    "_executor": "_tasks.executor",
    "_group": "_tasks.group",
    "_observer": "_arenas.observer",
}


class _Alias(types.ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # tools that look through sys.modules ask for these
            raise AttributeError(name)
        if name in (package := sys.modules["pytbbobs"]).__all__:
            return getattr(package, name)
        new = _NOW_IN[self.__name__.removeprefix("pytbbobs.")]
        return getattr(importlib.import_module(f"pytbbobs.{new}"), name)


def alias_moved_modules() -> None:
    for old in _NOW_IN:
        sys.modules[f"pytbbobs.{old}"] = _Alias(f"pytbbobs.{old}")
