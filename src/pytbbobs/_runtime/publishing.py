"""Makes public classes and functions print and pickle under their package's name."""

from collections.abc import Mapping
from types import FunctionType
from typing import Any, TypeVar

T = TypeVar("T")


def public(definition: T) -> T:
    """For a name of `pytbbobs` itself, which imports its module only when it is asked for."""
    definition.__module__ = "pytbbobs"
    return definition


def publish(module: Mapping[str, Any]) -> None:
    for name in module["__all__"]:
        if isinstance(module[name], type | FunctionType):
            module[name].__module__ = module["__name__"]
