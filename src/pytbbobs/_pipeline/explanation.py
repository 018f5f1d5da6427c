"""Says what a running pipeline is waiting for."""

from collections.abc import Iterator, Sequence
from types import FrameType

from pytbbobs._pipeline.async_stage import AsyncStage
from pytbbobs._pipeline.segment import Segment


class Explanation:
    is_open = False

    def __init__(
        self,
        segments: Sequence[Segment],
        async_stages: Sequence[AsyncStage],
        max_in_flight: int,
        is_served: bool,
    ) -> None:
        self._segments, self._async_stages = segments, async_stages
        self.max_in_flight, self._is_served = max_in_flight, is_served

    def waits_for(self) -> str:
        last = self._segments[-1].output
        parts = []
        if any(segment.output.is_full() for segment in self._segments):
            parts.append(f"max_in_flight ({self.max_in_flight}) holds back its input.")
        if self._is_served:
            parts.append("It is serving, and takes requests when it has room.")
        elif last.given_at():
            parts.append("Its consumer has not asked for the next result: see that loop's thread.")
        else:
            parts.append("Its consumer is waiting for the next result.")
        return " ".join(parts)

    def awaiting_frames(self) -> Iterator[tuple[str, list[FrameType]]]:
        return (found for stage in self._async_stages for found in stage.awaiting_frames())
