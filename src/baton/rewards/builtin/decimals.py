"""Read a stated result as one plain number."""

import re
from decimal import Decimal

# The minus sign, and full-width digits with their point.
AS_ASCII = str.maketrans(
    {"\u2212": "-", "\uff0e": ".", **{chr(0xFF10 + digit): str(digit) for digit in range(10)}}
)
_NUMBER = r"[-+]?\$?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)"
_WITH_UNIT = re.compile(
    rf"[A-Za-z ]*?\s*({_NUMBER}(?:[eE][-+]?\d{{1,3}})?)(?![eE]-?\d)"
    r"\.?(?:\s*[A-Za-z%°/!][A-Za-z%°/!.,\s-]*(?:\^\{?[23]\}?|[²³])?)?(?:\s+\(.*)?\s*",
    re.DOTALL,
)
_STYLE = re.compile(r"\\(?:text\w*|math(?:rm|bf|it|sf)|mbox|boldsymbol|boxed)\s*\{([^{}]*)\}")
_DELIMITER = re.compile(r"\\?\$|\\[()\[\]]|[€£¥₹]|\\!|\\displaystyle")
_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|\\[,; ]|[ \u00a0\u2009\u202f])(?=\d{3}(?!\d))")


def is_number(text: str) -> bool:
    return re.fullmatch(rf"{_NUMBER}\.?", text) is not None


def without_marks(text: str) -> str:
    """Without math delimiters and signs of money, and with commas as the thousands' marks."""
    return _THOUSANDS.sub(",", _DELIMITER.sub("", text.translate(AS_ASCII))).strip()


def number_in(result: str) -> Decimal | None:
    """The value of a number with any unit, or of what an equation ends in."""
    text = _STYLE.sub(r" \1", _STYLE.sub(r" \1", without_marks(result)))
    text = re.sub(r"\\[,; ]|~|\^\{?\\circ\}?", " ", text).replace("\\%", "%")
    last = re.split(r"=|≈|\\approx", re.sub(r"(?<=\d) \([^()]*\)$", "", text))[-1]
    found = _WITH_UNIT.fullmatch(last.strip())
    return Decimal(found[1].replace(",", "")) if found else None
