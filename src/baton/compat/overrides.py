"""Hydra's syntax for one argument: `key=value`, `+key=value`, `++key=value` or `~key`."""

import re
from typing import Any, NamedTuple

from baton.errors import ConfigError

_OVERRIDE = re.compile(r"(~|\+\+?)?([\w$./-]+)(?:@([\w$.-]*))?(?:=(.*))?", re.DOTALL)
_DIGITS = r"\d(?:_?\d)*"
_INT = re.compile(r"[-+]?(?:0|[1-9](?:_?\d)*)")
_FLOAT = re.compile(
    rf"[-+]?(?:(?:(?:0|[1-9](?:_?\d)*)\.?|(?:0|[1-9](?:_?\d)*)?\.{_DIGITS})(?:e[-+]?{_DIGITS})?"
    r"|inf|nan)",
    re.IGNORECASE,
)
_WORDS = {"null": None, "true": True, "false": False}
_SWEEP = re.compile(r"(?:choice|range|interval|glob|sort|shuffle|tag)\(.*\)")


class Override(NamedTuple):
    key: str
    value: Any
    is_removal: bool
    package: str | None  # of `group@package=option`


def parse_override(argument: str) -> Override:
    """Hydra wants `+` before exactly the keys that its config lacks, which depends on verl's
    version. Here it is optional."""
    found = _OVERRIDE.fullmatch(argument)
    if not found or (found[4] is None and found[1] != "~"):
        raise ConfigError(
            f"The argument {argument!r:.200} is not key=value. If it is part of a list or a text "
            "with spaces, put quotes around that."
        )
    mark, key, package, text = found.groups()
    try:
        return Override(key, parse_value(text or ""), mark == "~", package)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"Cannot read the value in {argument!r:.200}: {error}.") from None


def parse_value(text: str) -> Any:
    """Raises ValueError. Interpolations stay as text."""
    reader = _Reader(text)
    value = reader.value(",")
    if reader.takes(",") or _SWEEP.match(text):
        raise ValueError(
            "Hydra takes that for a sweep, and baton makes one run. Write a list as [a,b], and "
            "put quotes around a text that has a comma"
        )
    if reader.rest:
        raise ValueError(f"{reader.rest!r:.40} follows its end")
    return value


class _Reader:
    def __init__(self, text: str) -> None:
        self.rest = text

    def takes(self, mark: str) -> bool:
        self.rest = self.rest.lstrip()
        is_next = self.rest.startswith(mark)
        self.rest = self.rest.removeprefix(mark)
        return is_next

    def value(self, ends: str) -> Any:
        if self.takes("["):
            return [self.value(",]") for _ in self._items("]")]
        if self.takes("{"):
            return dict(self._pair() for _ in self._items("}"))
        for quote in "'\"":
            if self.takes(quote):
                return self._quoted(quote)
        return self._bare(ends)

    def _items(self, close: str) -> Any:
        """Yields wherever an item stands next."""
        while not self.takes(close):
            if not self.rest:
                raise ValueError(f"a {close} is missing. The shell may have split it at a space")
            if self.rest.startswith(","):
                raise ValueError("an item is empty")
            yield
            if not self.takes(",") and self.rest and not self.rest.startswith(close):
                raise ValueError(f"a comma or {close} should come before {self.rest!r:.40}")

    def _pair(self) -> tuple[str, Any]:
        key = str(self.value(":,}"))
        if not self.takes(":"):
            raise ValueError(f"{key} has no value. Write a mapping as {{key:value}}")
        return key, self.value(",}")

    def _quoted(self, quote: str) -> str:
        """Backslashes are special only before a quote, where two stand for one."""
        for found in re.finditer(rf"(\\*){quote}", self.rest):
            if len(found[1]) % 2 == 0:
                text, self.rest = self.rest[: found.end()], self.rest[found.end() :]
                return re.sub(rf"(\\+){quote}", lambda m: m[1][: len(m[1]) // 2] + quote, text)[:-1]
        raise ValueError(f"a {quote} is not closed")

    def _bare(self, ends: str) -> Any:
        text, depth, place = "", 0, len(self.rest)
        for found in re.finditer(r"\\[\\()\[\]{}:=, \t]|\$\{|.", self.rest, re.DOTALL):
            piece = found[0]
            if not depth and piece in ends:
                place = found.start()
                break
            depth += (piece == "${") - (piece == "}" and depth > 0)
            text += piece if depth or piece == "${" else piece[-1]
        text, self.rest = text.strip(), self.rest[place:]
        if _INT.fullmatch(text):
            return int(text)
        return float(text) if _FLOAT.fullmatch(text) else _WORDS.get(text.lower(), text)
