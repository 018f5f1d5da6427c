"""CPU lists such as "0-3,8", as `taskset -c` reads them and /sys writes them."""

import itertools
import re
from collections.abc import Iterable, Iterator

from pytbbobs._runtime import checks

_LAST_CPU = 2**16 - 1  # far beyond Linux's own limit
_PART = re.compile(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*(?::\s*(\d{1,9})\s*)?)?", re.ASCII)


def parse(name: str, value: object) -> list[int]:
    """A list in text, or any iterable of numbers. Keeps their order."""
    if isinstance(value, bytes | bytearray) or not isinstance(value, Iterable):
        raise TypeError(
            f'{name} must be a set of CPU numbers or a string such as "0-3,8", not {value!r}'
        )
    numbers = _numbers_in(name, value) if isinstance(value, str) else value
    return [checks.within(f"a CPU in {name}", cpu, 0, _LAST_CPU) for cpu in numbers]


def _numbers_in(name: str, text: str) -> Iterator[int]:
    for part in text.split(",") if text.strip() else ():
        found = _PART.fullmatch(part)
        first, last, step = found.groups() if found else ("1", "0", None)
        if int(last or first) < int(first) or int(step or 1) == 0:
            raise ValueError(
                f'{name} must be a list such as "0-3,8" or "0-14:2", but {text!r} has {part!r}'
            )
        yield from range(int(first), int(last or first) + 1, int(step or 1))


def text(cpus: Iterable[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0])
    parts = ([cpu for _, cpu in run] for _, run in runs)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in parts)
