"""Says what a running pipeline is waiting for."""

from collections.abc import Iterator, Sequence
from types import FrameType

from pytbbobs._pipeline.async_stage import AsyncStage
from pytbbobs._pipeline.segment import Segment


class Explanation:
    is_open = False
    consumer_thread = 0  # the ident of the one that started the run

    def __init__(
        self,
        segments: Sequence[Segment],
        async_stages: Sequence[AsyncStage],
        max_in_flight: int,
        is_served: bool,
    ) -> None:
        self._segments, self._async_stages = segments, async_stages
        self.max_in_flight, self._is_served = max_in_flight, is_served

    def consumer_busy_since(self) -> int:
        """In ticks. Zero while it waits, and negative if it got its result outside a trace."""
        return self._segments[-1].output.given_at() if self.is_open and not self._is_served else 0

    def waits_for(self) -> str:
        parts = []
        if any(segment.output.is_full() for segment in self._segments):
            parts.append(f"max_in_flight ({self.max_in_flight}) holds back its input.")
        if self._is_served:
            parts.append("It is serving, and takes requests when it has room.")
        elif self.consumer_busy_since():
            parts.append("Its consumer has not asked for the next result: its stack is below.")
        else:
            parts.append("Its consumer is waiting for the next result.")
        return " ".join(parts)

    def awaiting_frames(self) -> Iterator[tuple[str, list[FrameType]]]:
        return (found for stage in self._async_stages for found in stage.awaiting_frames())
