"""Read a stated result as one plain number."""

import re
from decimal import Decimal

# The minus sign, and full-width digits with their point.
AS_ASCII = str.maketrans(
    {"\u2212": "-", "\uff0e": ".", **{chr(0xFF10 + digit): str(digit) for digit in range(10)}}
)
_NUMBER = r"[-+]?\$?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)"
_WITH_UNIT = re.compile(
    # A letter that touches the number is a variable.
    rf"[A-Za-z :]*?({_NUMBER}(?:[eE][-+]?\d{{1,3}})?)(?![eE]-?\d)(?!(?![mgLs]\b)[A-Za-z]\b)\.?"
    r"(?:\s*(?:[^\W\d]|[%°/!])(?:[^\W\d]|[%°/!.,'\s-])*+(?:\^\{?[23]\}?)?)?(?:\s+\(.*)?\s*",
    re.DOTALL,
)
_OTHER_VALUE = re.compile(r"\b(?:not|than|or|pi)\b|π|\d[²³]")
_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d{1,20})\}\{([1-9]\d{0,20})\}")
_STYLE = re.compile(r"\\(?:text\w*|math(?:rm|bf|it|sf)|mbox|boldsymbol|boxed)\s*\{([^{}]*)\}")
_DELIMITER = re.compile(r"\\?\$|\\[()\[\]]|[€£¥₹]|\\!\s*|\\displaystyle")
_GAP = r"\{,\}|\\[,; ] ?|[ \u00a0\u2009\u202f]"
_THOUSANDS = re.compile(rf"(?<![\w^.])\d{{1,3}}(?:(?:{_GAP})\d{{3}})+(?!\d)")


def is_number(text: str) -> bool:
    return re.fullmatch(rf"{_NUMBER}\.?", text) is not None


def without_marks(text: str) -> str:
    """Without math delimiters and signs of money, and with commas as the thousands' marks."""
    bare = _DELIMITER.sub("", text.translate(AS_ASCII))
    return _THOUSANDS.sub(lambda number: re.sub(_GAP, ",", number[0]), bare).strip()


def number_in(result: str) -> Decimal | None:
    """The value of a number with any unit, or of what an equation ends in."""
    text = re.sub(r"\\color\{\w+\}", "", without_marks(result))
    text = _STYLE.sub(r" \1", _STYLE.sub(r" \1", text))
    text = re.sub(r"\\[,; ]|\\q?quad|~|\^\{?\\circ\}?", " ", text).replace("\\%", "%")
    if _OTHER_VALUE.search(text):
        return None
    last = re.split(r"=|≈|\\approx", re.sub(r"(?<=\d) \([^()]*\)$", "", text))[-1].strip()
    if fraction := _FRACTION.fullmatch(last):
        return Decimal(fraction[1]) / Decimal(fraction[2])
    found = _WITH_UNIT.fullmatch(re.sub(r"^[({\[<]([^(){}]*)[)}\]>]$", r"\1", last))
    return Decimal(found[1].replace(",", "")) if found else None
