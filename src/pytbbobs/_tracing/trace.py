"""The public class."""

import contextlib
import os
from typing import Self

from pytbbobs import _checks, _text
from pytbbobs._files import StrPath, atomic_file
from pytbbobs._tracing import chrome_format, findings, recording
from pytbbobs._tracing.findings import Finding
from pytbbobs._tracing.timeline import Timeline


class Trace:
    """A record of which thread ran what, and where. Made by `trace()` or `Trace.load()`."""

    def __init__(self, path: StrPath | None = None, *, max_events: int = 1_000_000) -> None:
        self._path = None if path is None else os.fspath(path)
        self._max_events = _checks.within("max_events", max_events, 1)
        self._recorded: Timeline | None = None

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Reads a stored trace. Raises ValueError for a truncated or foreign file."""
        loaded = cls(path)
        loaded._recorded = chrome_format.read(path)
        return loaded

    def __enter__(self) -> Self:
        if self._recorded:
            raise RuntimeError("this trace has already been recorded: make a new one")
        with contextlib.ExitStack() as stack:
            self._file = (
                None if self._path is None else stack.enter_context(atomic_file(self._path))
            )
            recording.start(self._max_events)
            self._process, self._open_file = os.getpid(), stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        if os.getpid() != self._process:
            return
        with self._open_file:
            self._recorded = recording.stop()
            if self._file:
                chrome_format.write(self._recorded, self._file)

    @property
    def _timeline(self) -> Timeline:
        if self._recorded is None:
            raise RuntimeError("a trace can be read once its `with` block has ended")
        return self._recorded

    @property
    def missing_events(self) -> int:
        """How many events came after the buffer had filled."""
        return self._timeline.missing_events

    def findings(self) -> list[Finding]:
        """The faults that the run shows; none if it was healthy."""
        return findings.find(self._timeline)

    def summary(self) -> str:
        """The findings, each with its evidence and a remedy, and the time in each node."""
        parts = ["\n".join(findings.overview(self._timeline))]
        parts += list(map(str, self.findings())) or ["No findings."]
        if rows := findings.table_rows(self._timeline, 20):
            parts.append(_text.table(findings.TABLE_HEADER, rows))
        return "\n\n".join(parts)

    def save_html(self, path: StrPath) -> None:
        """Writes one offline page with the findings, timeline, graphs and table. Needs plotly."""
        from pytbbobs._tracing import page

        text = page.render(self._timeline)
        with atomic_file(path) as file:
            file.write(text.encode())

    def __repr__(self) -> str:
        calls = f"{len(self._recorded.calls):,} calls" if self._recorded else "unfinished"
        return f"<pytbbobs.Trace {self._path!r} {calls}>"


def trace(path: StrPath | None = None, *, max_events: int = 1_000_000) -> Trace:
    """Records the whole process during a `with` block, and then writes Chrome Trace Event JSON.

    The file is written whole, also if the block raises. Events past `max_events` are counted.
    """
    return Trace(path, max_events=max_events)
