"""The context variables of an executor's task: the submitter's, and then the initializer's."""

import contextvars
import decimal
from collections.abc import Callable
from typing import Any

Variables = dict[contextvars.ContextVar[Any], Any]


def _find_decimal_variable() -> contextvars.ContextVar[Any]:
    empty = contextvars.Context()
    empty.run(decimal.getcontext)
    # A Python built to keep decimal's context on the thread has none.
    return next(iter(empty), contextvars.ContextVar("unused"))


# Its value is mutable, so a copy of the context variables would still share it.
_DECIMAL = _find_decimal_variable()


def copy_for_task() -> contextvars.Context:
    variables = contextvars.copy_context()
    if _DECIMAL in variables:
        variables.run(_DECIMAL.set, variables[_DECIMAL].copy())
    return variables


def run_initializer(initialize: Callable[[], object], creators: contextvars.Context) -> Variables:
    """Runs it with the variables of the executor's creator, and returns those that it has set."""
    own = contextvars.Context()
    for variable, value in creators.items():
        if variable is not _DECIMAL:
            own.run(variable.set, value)
    own.run(initialize)
    return {key: value for key, value in own.items() if creators.get(key, own) is not value}


def fill_in(variables: contextvars.Context, initializers: Variables) -> None:
    for variable, value in initializers.items():
        if variable is _DECIMAL or variable not in variables:
            variables.run(variable.set, value)
