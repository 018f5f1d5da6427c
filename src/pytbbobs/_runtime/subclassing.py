"""Keeps our internals out of the way of users' subclasses.

A public class has one private name, `_pytbbobs`, which holds its state. All its other attributes
and helpers belong to that object, so a subclass may use any name that the manual does not.
"""

from typing import TYPE_CHECKING


class _Uninitialised:
    """What a lookup finds until `__init__` has set the instance's own attribute."""

    def __get__(self, instance: object, owner: type) -> object:
        if instance is None:
            return self
        raise missing_super_init(owner)


def missing_super_init(subclass: type) -> TypeError:
    public = next(base for base in subclass.__mro__ if base.__module__.startswith("pytbbobs"))
    return TypeError(
        f"{subclass.__name__}.__init__() must call super().__init__() first, to set up its "
        f"{public.__name__}"
    )


class HasState:
    if not TYPE_CHECKING:  # each class declares its own type of state
        _pytbbobs = _Uninitialised()
