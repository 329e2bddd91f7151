"""Data as it lies in the page, and the room that it takes."""

import json
import math
from typing import Any


def encoded(value: Any) -> bytes:
    """JSON without any `<`, so that no text can end the element that holds it."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    # A lone surrogate gets the same escape as JSON would give it.
    return text.replace("<", "\\u003c").encode(errors="backslashreplace")


def size_of(value: Any) -> int:
    return len(encoded(value))


def short(value: float | None) -> float | None:
    """To twelve digits, which loses only the noise of arithmetic, and as JSON can hold it."""
    if value is None or not math.isfinite(value):
        return None
    return int(value) if value == int(value) and abs(value) < 1e15 else float(f"{value:.12g}")


def fair_share(sizes: list[int], total: int) -> int:
    """The largest limit under which the sizes sum to `total` at most, but at least 2."""
    for done, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - done) > total:
            return max(total // (len(sizes) - done), 2)
        total -= size
    return max(sizes, default=0)
