"""Turns a priority key into bytes that sort as the key does, so that oneTBB needs no Python."""

import decimal
import math
import numbers
from fractions import Fraction

_END, _NUMBER, _TEXT, _BYTES, _TUPLE = (bytes([tag]) for tag in range(1, 6))
_INVERT = bytes(range(255, -1, -1))
_BITS_OF_ENDLESS_FRACTION = 256


def rank(key: object) -> bytes:
    if isinstance(key, str):
        return _TEXT + _terminated(key.encode("utf-8", "surrogatepass"))
    if isinstance(key, bytes):
        return _BYTES + _terminated(key)
    if isinstance(key, tuple):
        return _TUPLE + b"".join(map(rank, key)) + _END
    if isinstance(key, numbers.Rational):
        return _NUMBER + _ratio(int(key.numerator), int(key.denominator))
    if isinstance(key, numbers.Real | decimal.Decimal):
        if math.isnan(key):
            raise ValueError("NaN cannot be a priority key, since it has no order")
        if math.isinf(key):
            return _NUMBER + (b"\4" if float(key) > 0 else b"\0")
        exact = Fraction(key if isinstance(key, decimal.Decimal) else float(key))
        return _NUMBER + _ratio(exact.numerator, exact.denominator)
    raise TypeError(
        f"a priority key must be a number, str, bytes or a tuple of those, not {key!r}: "
        "give the node a key= function"
    )


def _terminated(data: bytes) -> bytes:
    """No result is a prefix of another, so what follows in a tuple cannot change the order."""
    return data.replace(b"\0", b"\0\xff") + b"\0\0"


def _ratio(numerator: int, denominator: int) -> bytes:
    """The sign, the binary exponent, and then the significant bits."""
    if numerator == 0:
        return b"\2"
    if denominator & (denominator - 1):
        scale = denominator.bit_length() + _BITS_OF_ENDLESS_FRACTION
        bits = (abs(numerator) << scale) // denominator
    else:
        scale, bits = denominator.bit_length() - 1, abs(numerator)
    length = bits.bit_length()
    significant = (bits << -length % 8).to_bytes((length + 7) // 8).rstrip(b"\0")
    magnitude = (2**39 + length - scale).to_bytes(5) + _terminated(significant)
    return b"\3" + magnitude if numerator > 0 else b"\1" + magnitude.translate(_INVERT)
