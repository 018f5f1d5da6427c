"""A stage with `setup=`: each of its own threads opens a resource, and closes it at its end."""

import contextlib
import contextvars
import functools
import inspect
import threading
import time
from typing import Any, cast

from pytbbobs._pipeline.stage import Stage
from pytbbobs._pipeline.stage_node import StageBroken, StageNode
from pytbbobs._runtime import process
from pytbbobs._runtime.failures import Failures, add_note
from pytbbobs._runtime.threads import ArenaThread

_SECONDS_AT_EXIT = 2.0
_holding: set[ArenaThread] = set()


class Ending:
    """How a run ended, for its resources' `__exit__`, and what closing them raised."""

    def __init__(self) -> None:
        self.exception: BaseException | None = None
        self.failures = Failures("closing what a stage's setup had made")


class SetupStage:
    def __init__(self, stage: Stage, node: StageNode, ending: Ending) -> None:
        self._stage, self._label, self._ending = stage, node.state.label, ending
        self._function = stage.function
        self._this_thread = threading.local()

    def __call__(self, item: object) -> object:
        made = self._this_thread.__dict__
        if "resource" not in made:
            self._open(made)
        return self._function(made["resource"], item)

    def _open(self, made: dict[str, Any]) -> None:
        if "failure" not in made:
            # One context for both ends, so that `__exit__` can reset what `__enter__` set.
            stack, variables = contextlib.ExitStack(), self._stage.variables.copy()
            thread = cast(ArenaThread, threading.current_thread())
            thread.call_at_end(
                functools.partial(_close, thread, stack, variables, self._ending, self._label)
            )
            _holding.add(thread)
            try:
                made["resource"] = variables.run(self._enter, stack)
                return
            except Exception as exception:
                made["failure"] = exception
        raise StageBroken(made["failure"], "setup")

    def _enter(self, stack: contextlib.ExitStack) -> object:
        assert self._stage.setup
        resource = self._stage.setup()
        is_async = isinstance(resource, contextlib.AbstractAsyncContextManager)
        if inspect.isgenerator(resource) or (is_async and not hasattr(resource, "__enter__")):
            raise TypeError(
                f"setup returned {resource!r}, which nothing would run: return the resource, or a "
                "plain context manager such as contextlib.contextmanager makes"
            )
        if callable(close := getattr(resource, "close", None)):
            stack.callback(close)
        if isinstance(resource, contextlib.AbstractContextManager):
            return stack.enter_context(resource)
        return resource


def _close(
    thread: ArenaThread,
    stack: contextlib.ExitStack,
    variables: contextvars.Context,
    ending: Ending,
    label: str,
) -> None:
    cause = ending.exception
    details = (None, None, None) if cause is None else (type(cause), cause, cause.__traceback__)
    try:
        variables.run(stack.__exit__, *details)
    except BaseException as exception:
        if exception is not cause:
            add_note(exception, f"in closing what the setup of stage {label!r} made")
            ending.failures.add(exception)
    finally:
        _holding.discard(thread)


def _await_closing() -> None:
    deadline = time.monotonic() + _SECONDS_AT_EXIT
    for thread in _holding.copy():
        thread.join(deadline - time.monotonic())


process.before_exit.append(_await_closing)
