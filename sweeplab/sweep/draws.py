"""Sampled axes. A draw depends only on the seed, the parameter's name and its own number.

So raising the count, or adding another axis, leaves the earlier draws as they were, on any machine.
"""

import hashlib
import math
from collections.abc import Callable
from typing import Any

from sweeplab.sweep.errors import BadInput

DISTRIBUTIONS = ("uniform", "loguniform", "choice")


def fraction(seed: int, name: str, index: int) -> float:
    """Uniform on [0, 1)."""
    return int.from_bytes(hashlib.sha256(f"{seed}\n{name}\n{index}".encode()).digest()[:6]) / 2**48


def distribution(kind: str, values: Any, integers: bool) -> Callable[[float], Any]:
    """The function that turns a uniform fraction into a draw."""
    if kind == "choice":
        if not isinstance(values, list) or not values:
            raise BadInput("write { choice = [a, b, c] }, with at least one value.")
        return lambda share: values[int(share * len(values))]
    floor, types = 0 if kind == "loguniform" else -math.inf, (int,) if integers else (int, float)
    is_pair = isinstance(values, list) and len(values) == 2 and all(type(value) in types for value in values)
    if not is_pair or not floor < values[0] < values[1] < math.inf:
        what = "positive " * (floor == 0) + ("integers" if integers else "numbers")
        raise BadInput(f"write {{ {kind} = [low, high] }}, with two {what} of which the first is the smaller.")
    low, high = values[0], values[1] + integers

    def draw(share: float) -> float:
        value = float(low + share * (high - low) if kind == "uniform" else low * (high / low) ** share)
        # Rounded, because the last bits of a power differ between machines, and ids must not.
        rounded = (
            math.floor(value)
            if integers
            else round(value, 5 - math.floor(math.log10(min(high - low, abs(value) or 1))))
        )
        return rounded if low <= rounded <= values[1] else value

    return draw
