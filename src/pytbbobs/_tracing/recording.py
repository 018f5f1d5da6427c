"""Turns the native recorder's events into a Timeline."""

import struct
import threading
import weakref

from pytbbobs import _core
from pytbbobs._runtime import registry
from pytbbobs._tracing.timeline import ArenaSpan, Call, GilWait, Mark, Timeline

_EVENT = struct.Struct("qqiIIiii")
_CALL, _GIL_WAIT, _ENTRY, _EXIT, _DEPTH, _DROP = range(6)

_lock = threading.RLock()  # guards _owner
_owner: "weakref.ref[object] | None" = None


def start(owner: object, max_events: int) -> None:
    """The recording ends with its owner at the latest, since an interrupt can skip any call."""
    global _owner
    _core.require_running()
    with _lock:
        if _owner and _owner():
            raise RuntimeError(
                "a trace is already being recorded, and there can be only one at a time"
            )
        _owner = weakref.ref(owner, lambda _: discard(None))
        registry.start_remembering()
        _core.start_recording(max_events)


def is_owned_by(owner: object) -> bool:
    current = _owner
    return current is not None and current() is owner


def discard(owner: object) -> None:
    global _owner
    with _lock:
        if is_owned_by(owner) and not _core.stopped_by_fork():
            _core.stop_recording()
            registry.stop_remembering()
            _owner = None


def stop() -> Timeline:
    """Its owner then calls discard()."""
    chunks, missing, origin, end, seconds_per_tick = _core.stop_recording()
    described = registry.stop_remembering()
    scale = seconds_per_tick * 1e9
    timeline = Timeline(
        duration=round((end - origin) * scale),
        missing_events=missing,
        cpus=_core.process_cpus(),
        graphs=[],
        arenas={entry["id"]: entry for entry in described if entry["type"] == "arena"},
    )
    packed: dict[int, list[bytes]] = {}
    for thread, events in chunks:
        packed.setdefault(thread, []).append(events)
    for thread, parts in packed.items():
        _add_thread(timeline, thread, b"".join(parts), origin, scale)

    used = {call.node for call in timeline.calls}
    used |= {mark.node for mark in timeline.depths + timeline.drops}
    timeline.graphs = [
        entry
        for entry in described
        if entry["type"] == "graph" and any(used & set(node["ids"]) for node in entry["nodes"])
    ]
    visited = {span.arena for span in timeline.arena_spans}
    timeline.arenas = {key: arena for key, arena in timeline.arenas.items() if key in visited}
    workers = {span.thread for span in timeline.arena_spans if span.is_worker}
    names = {thread.native_id: thread.name for thread in threading.enumerate()}
    for thread in packed:
        default = f"thread {thread}"
        timeline.threads[thread] = (
            f"worker {thread}" if thread in workers else names.get(thread, default)
        )
    return timeline


def _add_thread(timeline: Timeline, thread: int, events: bytes, origin: int, scale: float) -> None:
    inside: list[ArenaSpan] = []
    known: set[int] = set()
    for first, last, kind, node, arena, value, slot, cpu in _EVENT.iter_unpack(events):
        start = max(0, round((first - origin) * scale))
        end = max(start, round((last - origin) * scale))
        if kind == _CALL:
            timeline.calls.append(Call(thread, start, end, node, arena, slot, cpu, value))
            if arena and arena not in known:  # the thread was inside before the trace began
                known.add(arena)
                inside.insert(0, ArenaSpan(thread, 0, timeline.duration, arena, slot, cpu, False))
        elif kind == _GIL_WAIT:
            timeline.gil_waits.append(GilWait(thread, start, end))
        elif kind == _ENTRY:
            known.add(arena)
            inside.append(
                ArenaSpan(thread, start, timeline.duration, arena, slot, cpu, bool(value))
            )
        elif kind == _EXIT:
            entered = bool(inside) and inside[-1].arena == arena
            span = inside.pop() if entered else ArenaSpan(thread, 0, 0, arena, slot, cpu, False)
            timeline.arena_spans.append(span._replace(end=end, is_worker=bool(value)))
        else:
            marks = timeline.depths if kind == _DEPTH else timeline.drops
            marks.append(Mark(thread, start, node, value))
    timeline.arena_spans += inside
