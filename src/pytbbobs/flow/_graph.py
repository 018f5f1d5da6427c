"""The graph: where it runs, and waiting for it."""

import collections
import contextlib
import contextvars
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from pytbbobs import _checks, _core, _live_arena, _registry
from pytbbobs._arena import TaskArena, check_arena, live_or_current, public_arena
from pytbbobs._failures import Failures
from pytbbobs._live_arena import LiveArena
from pytbbobs.flow import _drawing
from pytbbobs.flow._errors import GraphStateError, PlacementWarning
from pytbbobs.flow._stats import Stats

if TYPE_CHECKING:
    from pytbbobs.flow._node import InputPort, Node, OutputPort


class Graph:
    """Nodes joined by edges, whose bodies run in one arena whoever sends the messages.

    With no arena, that is the one that the constructing thread is in. `with` waits at the end,
    and cancels first if the block raises.
    """

    def __init__(self, arena: TaskArena | None = None, name: str | None = None) -> None:
        check_arena(arena)
        _checks.text_or_none("name", name)
        self.name = name
        self._live = live_or_current(arena)
        self._awaiters = 0
        self._lock = threading.RLock()
        self._nodes: dict[str, Node[Any, Any]] = {}
        self._name_counts: dict[str, int] = {}
        self._edges: dict[tuple[OutputPort[Any], InputPort[Any]], None] = {}
        self._conclusions: list[Callable[[], None]] = []
        self._failures = self._new_failures()
        self._variables = contextvars.copy_context()
        self._idle_callbacks: collections.deque[Callable[[], object]] = collections.deque()
        self._warned_of_placement = False
        self._reservations = self._voided_reservations = self._async_reservations = 0
        self._core = _core.Graph.create(self._live)
        # Through this, a busy core keeps everything here alive.
        self._idle_hook = self._announce_idle
        self._core.keep(self._idle_hook)
        _registry.add(self)

    def _new_failures(self) -> Failures:
        return Failures(f"graph {self.name!r}" if self.name else "a graph that nobody waited for")

    @property
    def arena(self) -> TaskArena:
        """The arena in which the bodies run."""
        return public_arena(self._live)

    @property
    def errors(self) -> list[BaseException]:
        """Every exception that has cancelled the graph since the last reset, earliest first."""
        self._failures.first()
        return list(self._failures.exceptions)

    def wait_for_all(self, timeout: float | None = None) -> None:
        """Waits until nothing is left to run, and raises the first exception of any body.

        Without a timeout the caller runs bodies too. TimeoutError leaves the graph running.
        """
        timeout = _checks.seconds_or_none("timeout", timeout)
        self._warn_if_misplaced()
        if not self._core.wait(timeout, self._live, False):
            raise TimeoutError(f"the graph was still running after {timeout} seconds")
        self._conclude()

    async def wait_async(self) -> None:
        """As `wait_for_all`, without blocking the loop. Cancelling it cancels the graph."""
        import asyncio

        self._warn_if_misplaced()
        if self._core.is_running_here():
            self._core.wait(0, None, False)  # raises, and says why
        _core.require_running()
        loop, idle = asyncio.get_running_loop(), asyncio.Event()
        if not self._core.idle():
            self._live.require_spare_slot()
        self._count_awaiters(+1)

        def wake() -> None:
            self._count_awaiters(-1)
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(idle.set)

        self._when_idle(wake)
        try:
            await idle.wait()
        except asyncio.CancelledError:
            self.cancel()
            raise
        self._conclude()

    def cancel(self) -> None:
        """Skips the bodies that have not started, and voids reservations, until `reset()`."""
        self._core.cancel()

    def is_cancelled(self) -> bool:
        """Whether `cancel()`, a failure or Ctrl-C has stopped the graph. Bodies may ask too."""
        return self._core.cancelled()

    def exception_thrown(self) -> bool:
        """Whether a failure has cancelled the graph."""
        return bool(self._failures.exceptions)

    def reset(self, arena: TaskArena | None = None, clear_edges: bool = False) -> None:
        """Empties the nodes, and makes a cancelled graph usable again.

        The graph moves to `arena`, or else to the explicit arena that the caller is in, or else
        stays. Raises GraphStateError if it is running; a cancelled graph is waited for.
        """
        check_arena(arena)
        if self._core.is_running_here():
            raise GraphStateError(
                "a graph cannot be reset from one of its own bodies: call cancel() here, and "
                "reset() after the wait"
            )
        _core.require_running()
        live = _live_arena.current_explicit() if arena is None else arena._activate()
        was_cancelled = self.is_cancelled()
        if not was_cancelled and (self._core.has_bodies_to_run() or self._async_reservations):
            raise GraphStateError(
                "the graph is still running: call wait_for_all() or cancel() before reset()"
            )
        while not self._try_reset(live or self._live, bool(clear_edges), was_cancelled):
            self.cancel()
            self._core.wait(None, self._live, True)

    def _try_reset(self, live: LiveArena, clear_edges: bool, was_cancelled: bool) -> bool:
        with self._lock:
            if self._core.busy() or not self._core.try_reset(live, clear_edges):
                return False
            self._live = live
            self._failures = self._new_failures()
            if clear_edges:
                self._edges.clear()
            for node in list(self._nodes.values()):
                node._reset(clear_edges)
            if was_cancelled:
                self._voided_reservations += self._reservations
                self._reservations = 0
            self._async_reservations = 0
            self._update_reservations()
            return True

    def reserve_wait(self) -> None:
        """Keeps waits from returning until a matching `release_wait()`, or a cancellation."""
        _core.require_running()
        with self._lock:
            self._reservations += 1
            self._update_reservations()

    def release_wait(self) -> None:
        """Undoes one `reserve_wait()`."""
        if _core.stopped():
            return
        with self._lock:
            if self._reservations:
                self._reservations -= 1
                self._update_reservations()
            elif self._voided_reservations:
                self._voided_reservations -= 1
            else:
                raise GraphStateError(
                    "release_wait() has no reserve_wait() to match: call it first"
                )

    def _update_reservations(self) -> None:
        self._core.set_reserved(self._reservations + self._async_reservations > 0)

    def stats(self) -> Stats:
        """Each node's counts since it was made. May be read while the graph runs."""
        return Stats(node._stats() for node in list(self._nodes.values()) if node._cores)

    def to_dot(self, stats: bool = False) -> str:
        """The graph in Graphviz's DOT language, optionally with the statistics on its nodes."""
        captions = {row.name: row._caption() for row in self.stats().values()} if stats else {}
        return _drawing.to_dot(self._describe(), captions)

    def _repr_svg_(self) -> str | None:
        return _drawing.to_svg(self.to_dot(stats=True))

    def _repr_html_(self) -> str:
        return self._repr_svg_() or _drawing.to_html_list(self._describe())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        if exception is None:
            self.wait_for_all()
        elif not _core.stopped():
            self.cancel()
            self._core.wait(None, self._live, False)
            if isinstance(exception, GraphStateError) and exception.__cause__ in self.errors:
                exception.__cause__ = None
                self._failures.raise_first()

    def __repr__(self) -> str:
        name = "" if self.name is None else f" {self.name!r}"
        state = "cancelled" if self.is_cancelled() else "idle" if self._core.idle() else "running"
        return f"<pytbbobs.flow.Graph{name} nodes={len(self._nodes)} {state}>"

    def __del__(self) -> None:
        if hasattr(self, "_idle_hook") and _core and not _core.stopped():
            _registry.depart(self)
            self._warn_of_drops()

    # For nodes.

    def _add(self, node: "Node[Any, Any]", name: str) -> str:
        """Returns a label that no other node has."""
        label = name
        while label in self._nodes:
            count = self._name_counts[name] = self._name_counts.get(name, 1) + 1
            label = f"{name} #{count}"
        self._nodes[label] = node
        return label

    def _share(self, variables: contextvars.Context) -> contextvars.Context:
        """Nodes with the same context object can be run in turn without switching contexts."""
        known = self._variables
        if len(known) != len(variables) or any(
            variable not in known or known[variable] is not value
            for variable, value in variables.items()
        ):
            self._variables = known = variables
        return known

    def _fail(self, exception: BaseException) -> None:
        self._failures.add(exception)
        self.cancel()

    def _put_result(self, status: int) -> bool:
        """What try_put gives for anything but a plain acceptance."""
        if status & (_core.WARNING_DUE | _core.CANCELLED) and not self._core.is_running_here():
            if status & _core.CANCELLED:
                raise GraphStateError(
                    "the graph has been cancelled: call reset() before sending it messages"
                ) from self._failures.first()
            self._warn_if_misplaced()
            self._warn_of_drops()
        return bool(status & _core.ACCEPTED)

    def _warn_if_misplaced(self) -> None:
        if not self._warned_of_placement and self._core.is_misplaced():
            self._warned_of_placement = True
            _checks.warn(
                PlacementWarning(
                    "this graph was built outside the constrained arena that is using it, so its "
                    "bodies do not run there: build it with Graph(arena), or move it with "
                    "reset(arena=arena)"
                )
            )

    def _warn_of_drops(self) -> None:
        if self._core.take_new_drop():
            for node in list(self._nodes.values()):
                node._warn_of_drops()

    def _conclude(self) -> None:
        self._failures.raise_first()
        self._warn_of_drops()
        if not self.is_cancelled():
            for conclusion in self._conclusions:
                conclusion()

    def _count_awaiters(self, change: int) -> None:
        with self._lock:
            self._awaiters += change
            self._core.attend_while_busy(_core.Attend["always" if self._awaiters else "never"])

    def _when_idle(self, callback: Callable[[], object]) -> None:
        self._idle_callbacks.append(callback)
        self._announce_idle()

    def _announce_idle(self) -> None:
        # Asking before looking means that either the core or this call sees the graph idle.
        self._core.call_when_idle(self._idle_hook)
        while self._idle_callbacks and self._core.idle():
            try:
                callback = self._idle_callbacks.popleft()
            except IndexError:
                break
            callback()

    def _describe(self) -> dict[str, Any]:
        return {
            "type": "graph",
            "name": self.name or "graph",
            "nodes": [node._describe() for node in list(self._nodes.values()) if node._cores],
            "edges": [
                [source.node._label, source._name, target.node._label, target._name]
                for source, target in list(self._edges)
            ],
        }
