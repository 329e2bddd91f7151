"""The built-in rewards. Each raises RewardError for a reference that it cannot read."""

import logging
import re
import reprlib
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

from baton.errors import RewardError

_NUMBER = r"[-+]?\$?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)"
# The look-ahead keeps "72/5", "72,5" and "72e3" from being read as 72.
_MARKED_NUMBER = re.compile(rf"####\s*(\$?{_NUMBER})(?!\d|[.,/:^eE]-?\d)")
# Math delimiters and a closing full stop.
_WRAPPING = re.compile(r"(?<!\\)\$|^\\[(\[]|\\[)\]]\.?$|(?<!\\right)\.$")
_PROSE = re.compile(r"(?:\b[A-Za-z]{2,}[,.]?\s+){3}")
_LATEX_TEXT = re.compile(r"\\(?:text\w*|mbox|mathrm)\s*\{[^{}]*\}|\\[A-Za-z]+")


def gsm8k(response: str, answer: Any) -> float:
    """1 when the response's last "#### number" equals the reference."""
    reference = _text(answer).rpartition("####")[2].strip()
    if not is_number(reference):
        raise _unreadable(answer, 'a number, or text that ends in "#### number"')
    given = _MARKED_NUMBER.findall(response)
    return float(bool(given) and _decimal(given[-1]) == _decimal(reference))


def math(response: str, answer: Any) -> float:
    """1 when math-verify finds the response's final answer equal to the reference."""
    from math_verify import verify

    reference = _math_reference(_text(answer))
    # math-verify reports its own time-outs as wrong answers, so reward.timeout_s stands in.
    return float(verify(reference, _math_answer(response), timeout_seconds=None))


def exact(response: str, answer: Any) -> float:
    """1 when the response is the reference, apart from white space at either end."""
    return float(response.strip() in (_text(answer), str(answer)))


BUILTINS: dict[str, Callable[[str, Any], float]] = {"gsm8k": gsm8k, "math": math, "exact": exact}


def load_builtin(name: str) -> Callable[[str, Any], dict[str, Any]]:
    if name == "math":
        logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns of having no time-out
        math(r"$\frac{2}{2}$", "1")  # the imports take seconds, which no call should pay for
    return lambda response, answer: {
        "score": BUILTINS[name](response, answer),
        "pred": _given_answer(name, response),
    }


def _given_answer(name: str, response: str) -> str:
    """The response's answer as the reward reads it, for votes. The reference has no part in it."""
    if name == "gsm8k":
        given = _MARKED_NUMBER.findall(response)
        return f"{_decimal(given[-1]).normalize():f}" if given else ""
    if name == "math":
        with suppress(Exception):  # sympy cannot print all that it parses, which fails no reward
            return str(_math_answer(response)[0])
        return ""
    return response


@lru_cache(maxsize=1)
def _math_answer(response: str) -> list[Any]:
    from math_verify import parse

    return parse(response, parsing_timeout=None)


def is_number(text: str) -> bool:
    return re.fullmatch(rf"{_NUMBER}\.?", text) is not None


def _decimal(number: str) -> Decimal:
    return Decimal(number.replace(",", "").replace("$", "").rstrip("."))


def _text(answer: Any) -> str:
    if isinstance(answer, float) and Decimal(answer).is_finite():
        # A column of floats holds 7 as 7.0, and str() would write 0.00001 as 1e-05.
        return f"{Decimal(str(answer)).normalize():f}"
    if isinstance(answer, str | int | Decimal) and str(answer).strip():
        return str(answer).strip()
    raise _unreadable(answer, "text or a number")


@lru_cache(maxsize=256)  # a group shares its reference
def _math_reference(text: str) -> list[Any]:
    from math_verify import parse

    latex = text
    if r"\boxed" not in text:
        latex = text.rpartition("####")[2].strip()
        if _PROSE.search(_LATEX_TEXT.sub("", latex)):
            raise _unreadable(text, r"the final answer alone, or a solution with it in \boxed{}")
        # Outside a box, math-verify reads "2\sqrt{3}" as 2.
        latex = r"\boxed{" + _WRAPPING.sub("", latex) + "}"
    parsed = parse(latex, parsing_timeout=None)
    # What sympy cannot read stays a string, which math-verify compares letter by letter.
    unclosed = text.replace(r"\{", "").count("{") > text.count("}")
    if unclosed or all(isinstance(part, str) and not re.search(r"\w", part) for part in parsed):
        raise _unreadable(text, "a number or a LaTeX expression")
    return parsed


def _unreadable(answer: Any, wanted: str) -> RewardError:
    return RewardError(
        f"The reference is {reprlib.repr(answer)}, but it should be {wanted}. Correct the row, "
        "or set data.answer_key to the column that holds the reference."
    )
