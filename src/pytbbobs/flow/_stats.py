"""A snapshot of a graph's counters."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pytbbobs._runtime import formatting
from pytbbobs._runtime.subclassing import HasState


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


def caption(row: NodeStats) -> str:
    parts = [f"{row.calls:,} calls"]
    parts += [formatting.duration(row.busy_seconds)] if row.busy_seconds else []
    counts = {"failed": row.failures, "dropped": row.dropped, "queued": row.queued}
    return ", ".join(parts + [f"{count:,} {word}" for word, count in counts.items() if count])


class Stats(HasState, Mapping[str, NodeStats]):
    """Each node's `NodeStats` by name. Prints as a table."""

    def __init__(self, rows: Iterable[NodeStats]) -> None:
        self._pytbbobs = {row.name: row for row in rows}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        if "_pytbbobs" not in fields:  # pickled by release 0.1.0
            fields["_pytbbobs"] = fields.pop("_rows")
        self.__dict__.update(fields)

    def __getitem__(self, name: str) -> NodeStats:
        if name not in self._pytbbobs:
            raise KeyError(f"no node is named {name!r}; the names are {list(self._pytbbobs)}")
        return self._pytbbobs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._pytbbobs)

    def __len__(self) -> int:
        return len(self._pytbbobs)

    def __repr__(self) -> str:
        header = ["node", "calls", "failures", "dropped", "queued", "max queued", "busy"]
        rows = [
            [name, *(f"{count:,}" for count in counts), formatting.duration(busy)]
            for name, *counts, busy in map(dataclasses.astuple, self._pytbbobs.values())
        ]
        return formatting.table(header, rows)
