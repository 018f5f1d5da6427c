"""Text for people."""

import unicodedata
from collections.abc import Sequence


def printable(text: str) -> str:
    """Spells out control characters and lone surrogates, which terminals and XML cannot carry."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in ("Cc", "Cs", "Cn", "Zl", "Zp")
        else character
        for character in text
    )


def duration(seconds: float) -> str:
    if seconds == 0:
        return "0"
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def _width(text: str) -> int:
    return sum(
        0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF")
        for c in text
    )


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned left, and the others right."""
    lines = [[printable(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]

    def align(cell: str, column: int) -> str:
        padding = " " * (widths[column] - _width(cell))
        return padding + cell if column else cell + padding

    return "\n".join("  ".join(map(align, line, range(len(line)))) for line in lines)
