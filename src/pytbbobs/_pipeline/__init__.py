"""Bounded pipelines of Python functions, on a flow graph."""

# Before any of its modules. Importing one of those locks it and then the package, which deadlocks
# with a thread that is importing the package.
import pytbbobs.flow  # noqa: F401
