"""Runs a function once a package has been imported, without importing that package."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import ModuleType
from typing import Any, cast


def after_import(name: str, callback: Callable[[], object]) -> None:
    if sys.modules.get(name):
        callback()
    else:
        sys.meta_path.insert(0, _Finder(name, callback))


def after_each_extension(callback: Callable[[], object]) -> None:
    sys.meta_path.insert(0, _Finder(None, callback))


class _Finder:
    """Leaves the search to the finders behind it. With no name, it is for extension modules."""

    def __init__(self, name: str | None, callback: Callable[[], object]) -> None:
        self._name, self._callback = name, callback

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if self._name not in (name, None):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                is_wanted = self._name or isinstance(spec.loader, ExtensionFileLoader)
                if is_wanted and hasattr(spec.loader, "exec_module"):
                    spec.loader = cast(Any, _Loader(spec.loader, self._callback))
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, callback: Callable[[], object]) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback()
