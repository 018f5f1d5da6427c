"""Bounded pipelines of Python functions, on a flow graph."""
