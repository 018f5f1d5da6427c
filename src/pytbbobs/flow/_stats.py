"""A snapshot of a graph's counters."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping

from pytbbobs import _text


@dataclasses.dataclass(frozen=True)
class NodeStats:
    """One node's counts.

    Attributes:
        name: The node's name, with ` #2` and so on added to repeats.
        calls: Bodies finished, or messages handled by a node without a body.
        failures: Exceptions raised.
        dropped: Messages that it sent and a successor refused, and duplicate keys.
        queued: Messages that it holds now.
        max_queued: The most that it has held.
        busy_seconds: Time in its body, summed over threads.
    """

    name: str
    calls: int
    failures: int
    dropped: int
    queued: int
    max_queued: int
    busy_seconds: float

    def _caption(self) -> str:
        parts = [f"{self.calls:,} calls"]
        parts += [_text.duration(self.busy_seconds)] if self.busy_seconds else []
        counts = {"failed": self.failures, "dropped": self.dropped, "queued": self.queued}
        return ", ".join(parts + [f"{count:,} {word}" for word, count in counts.items() if count])


class Stats(Mapping[str, NodeStats]):
    """Each node's `NodeStats` by name. Prints as a table."""

    def __init__(self, rows: Iterable[NodeStats]) -> None:
        self._rows = {row.name: row for row in rows}

    def __getitem__(self, name: str) -> NodeStats:
        if name not in self._rows:
            raise KeyError(f"no node is named {name!r}; the names are {list(self._rows)}")
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        header = ["node", "calls", "failures", "dropped", "queued", "max queued", "busy"]
        rows = [
            [name, *(f"{count:,}" for count in counts), _text.duration(busy)]
            for name, *counts, busy in map(dataclasses.astuple, self._rows.values())
        ]
        return _text.table(header, rows)
