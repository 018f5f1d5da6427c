"""The context variables that a node or stage keeps from the code that built it."""

import contextvars
import sys

# ipykernel keeps the current cell in these. Where they are unset, it uses the latest cell.
_NOTEBOOK_CELL = ("parent_header", "shell_parent", "shell_parent_ident")


def copy_for_later_calls() -> contextvars.Context:
    """The caller's variables without its notebook cell, which may be over before the calls."""
    variables = contextvars.copy_context()
    if "ipykernel" not in sys.modules:
        return variables
    kept = contextvars.Context()
    for variable, value in variables.items():
        if variable.name not in _NOTEBOOK_CELL:
            kept.run(variable.set, value)
    return kept
