"""Turn what a tool returns or raises into text that is the same in every run."""

import dataclasses
import json
import logging
import re
from enum import Enum
from functools import cache
from typing import Any

from pydantic import BaseModel

logger = logging.getLogger(__name__)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]{6,}(?=[>;,])")


def as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="replace")
    if not isinstance(value, dict | list | tuple):
        value = _plain(value)
    if isinstance(value, dict | list | tuple):
        try:
            return json.dumps(value, ensure_ascii=False, default=_plain)
        except (TypeError, ValueError):  # a key that is no string, or a cycle
            pass
    return _ADDRESS.sub("", str(value))


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, set | frozenset):  # their order differs between processes
        return sorted(value, key=lambda v: (0, v) if isinstance(v, int | float) else (1, str(v)))
    if isinstance(value, Enum):
        return value.value
    if hasattr(value, "tolist"):  # numpy's and torch's numbers and arrays
        return value.tolist()
    return _ADDRESS.sub("", str(value))


def describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    try:
        text = str(error)
    except Exception:
        text = ""
    return _ADDRESS.sub("", f"{type(error).__name__}: {text}".removesuffix(": "))


@cache  # so that it warns once
def left_out(kind: str, origin: str) -> str:
    """What stands in a result for a part that is not text."""
    logger.warning(
        "%s returns %s content. The model sees only text, and a mark for it.", origin, kind
    )
    return f"[{kind} left out]"


def printable(text: str) -> str:
    """Replace lone surrogates, which a tokenizer refuses."""
    return text.encode(errors="replace").decode()


def shortened(text: str, limit: int, lost: str) -> str:
    """Keep `limit` characters. The marks are verl's, which a model trained there has learnt."""
    if len(text) <= limit:
        return text
    if lost == "left":
        return f"(truncated)...{text[-limit:]}"
    if lost == "right":
        return f"{text[:limit]}...(truncated)"
    return f"{text[: limit // 2]}...(truncated)...{text[limit // 2 - limit :]}"
