"""Keep passwords, keys and tokens out of all that a run writes or sends."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

from baton.errors import BatonError

REDACTED = "<redacted>"  # stands for a secret, in a message or a copy of a config

_SURELY = re.compile(
    r"(^|_)(authorization|cookie|credentials?|passphrase|secret|connection_string"
    r"|(api|access|account|app|auth|license|private|secret|subscription)_?key"
    r"|(access|api|auth|bearer|hf|refresh|sas|session)_?token)s?$|passw(or)?d$"
)
# These are as often a word of the vocabulary or a column, so the value decides.
_TOKEN = re.compile(r"(^|_)token$")
_OF_VOCABULARY = re.compile(r"(^|_)(answer|[be]os|cls|end|mask|pad|sep|start|stop|think|unk)_token")
_PERHAPS = re.compile(r"(^|_)(auth|key|pass|pat|sig|signature)s?$")
_ONE_WORD = re.compile(r"[\w.+/=~%:@!$*-]+")
_RANDOM = re.compile(r"(?=.{12})(.*(\d[A-Za-z]+\d|[A-Za-z0-9]{16}))")
_REFERENCE = re.compile(r"(\w+ )?\$\{(env:)?\w+\}")  # to a variable, as in "Bearer ${KEY}"

_IN_TEXT = [  # the one group is the secret
    re.compile(r"://[^\s/:@]*:([^\s/]+)@"),
    re.compile(r"https?://([^\s/:@]{16,})@"),
    re.compile(r"\b(?:Bearer|Basic) ((?=[\w.+/~-]*[\d=])[\w.+/=~-]{12,})"),
    re.compile(r"(?<![\w/.-])((?:sk-(?=[\w-]*\d)[\w-]{20,}|(?:hf|gh[pousr])_[A-Za-z0-9]{30,}))"),
]
# name=value, "name": "value" and a header's X-Name: value. A plain "name: value" is often prose.
_OPTION = re.compile(
    r"""(?<![\w/-])(?:(?P<name>[\w-]+)(?:=|['"]: ?)|(?P<header>\w+-[\w-]+): )['"]?"""
    r"""(?=(?P<value>[^\s'"&,;]{1,2000}))"""
)
_LEAST_CHARS = 6  # a shorter secret would match other text by chance

_known: set[str] = set()


def is_secret(name: object, value: object) -> bool:
    """Whether a setting, header, option or variable of this name and value is one."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+", "_", str(name)).lower().strip("_")
    if not isinstance(value, str):
        return type(value) is int and words.endswith(("password", "passwd"))
    if not value or REDACTED in value or _REFERENCE.fullmatch(value):
        return False
    is_token = _TOKEN.search(words) and not _OF_VOCABULARY.search(words)
    is_key = _PERHAPS.search(words) and _RANDOM.match(value)
    if not (_SURELY.search(words) or ((is_token or is_key) and _ONE_WORD.fullmatch(value))):
        return False
    return not (value.startswith("/") and os.path.isfile(value))  # noqa: PTH113 (it never raises)


def redact(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of nested or dotted settings, with a mark in place of each secret."""
    return dict(_redact(mapping, "", set()))


def remember(settings: Mapping[str, Any]) -> None:
    """From now on `hide` knows the secrets of these settings and of the environment."""
    found: set[str] = set()
    _redact([settings, os.environ], "", found)
    forms = {form for text in found for form in (text, unquote(text), text.rpartition(" ")[2])}
    _known.update(form for form in forms if len(form) >= _LEAST_CHARS)


def hide(text: str) -> str:
    """A message without the remembered secrets, or anything else that looks like one."""
    return _in_text(hide_known(text), set())


def hide_known(text: str, *others: str) -> str:
    """`text` without the remembered secrets and `others`, also where JSON escapes their slashes."""
    secrets = _known.union(each for each in others if len(each) >= _LEAST_CHARS)
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, REDACTED).replace(secret.replace("/", "\\/"), REDACTED)
    return text


@contextmanager
def hidden_from_errors() -> Iterator[None]:
    """Hide the secrets in the message of any `BatonError` that leaves the block."""
    try:
        yield
    except BatonError as error:
        error.args = tuple(hide(each) if isinstance(each, str) else each for each in error.args)
        raise


def _redact(value: Any, name: str, found: set[str]) -> Any:
    if is_secret(name, value):
        found.add(str(value))
        return REDACTED
    if isinstance(value, str):
        return _in_text(value, found)
    if isinstance(value, Mapping):
        is_all_secret = name.lower().endswith(("credentials", "secrets", "api_keys", "cookies"))
        return {k: _redact(v, name if is_all_secret else str(k), found) for k, v in value.items()}
    if isinstance(value, list | tuple):
        if name.lower().endswith("auth") and len(value) == 2:  # a user and a password
            return [value[0], _redact(value[1], "password", found)]
        if len(value) == 2 and name.lower().endswith("headers") and is_secret(*value):
            return [value[0], _redact(value[1], value[0], found)]
        flags = [item if str(item).startswith("--") else name for item in ["", *value]]
        return [_redact(item, flag, found) for item, flag in zip(value, flags, strict=False)]
    return value


def _in_text(text: str, found: set[str]) -> str:
    spans = [match.span(1) for pattern in _IN_TEXT for match in pattern.finditer(text)]
    for match in _OPTION.finditer(text):
        if is_secret(match["name"] or match["header"], match["value"]):
            spans.append(match.span("value"))
    parts, end = [], 0
    for start, stop in sorted(spans):
        if start >= end and not _REFERENCE.fullmatch(secret := text[start:stop]):
            found.add(secret)
            parts += [text[end:start], REDACTED]
            end = stop
    return "".join([*parts, text[end:]])
