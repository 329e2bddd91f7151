"""Evaluate a stated result: as one plain number, or as an expression with math-verify.

sympy is imported only when it is needed.
"""

import re
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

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
    """The text without math delimiters and signs of money, and with commas between thousands."""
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


Parsed = list[Any]  # as math-verify gives it: the expression if sympy has read it, and its text

_E_NOTATION = re.compile(r"(?<![\w.])(\d+\.?\d*|\.\d+)[eE]([-+]?\d+)(?![\w.])")
# 2e-2 is also 2e - 2, with Euler's number.
_MAY_BE_EULERS = re.compile(r"(?<![\w.])([2-9]|\d\d+)e([-+][1-9]\d?)(?![\w.])")
_SUPERSCRIPTS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")
_AS_LATEX: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^(?:\\\w+\{)?\([A-E]\) ?\}?(?:\\ | )+(?=\S)", ""),  # an option's letter
        (r"(?<!\\right)\.$|^(?:=|≈|\\approx)\s*", ""),
        (r"\\(?:text\w*|math(?:bf|rm))\s*\{\s*(-?[\d.,]*\d)([A-Za-z\s]*)\}", r"\1\2"),
        (r"^(-?[\d.,]*\d) (?:percent|per cent)$", r"\1\\%"),
        (r"^(-?[\d.,]*\d)(?: [A-Za-z]{4,}(?: [A-Za-z]{2,})*| ?°[CF]| L|/[a-z]{3,})$", r"\1"),
        (r"^(-?[\d.,]*\d) \(\d[\d. ]*[-+*/][-+*/\d. ]+\)$", r"\1"),
        (r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}"),
        (r"(?<=\d) ?x ?(?=10\^)", r" \\times "),
        (r"\*\*", "^"),
        (r"\^(?:(-\d+)|\((-?\d+)\))", r"^{\1\2}"),
        (r"√(?:\(([^()]*)\)|\{([^{}]*)\}|(\d+|\w))", r"\\sqrt{\1\2\3}"),
        (r"(?<![\\A-Za-z])pi\b", r"\\pi"),
        (r"∞", r"\\infty"),
        (r"~", " "),
        (r"°", r"^\\circ"),
        (r"[⁻⁰¹²³⁴-⁹]+", lambda found: f"^{{{found[0].translate(_SUPERSCRIPTS)}}}"),
    )
]
_LONGEST = 1000  # characters that are parsed; more are compared as text
_MOST_DIGITS = 100_000  # of a power or a factorial that is worked out
_SMALL, _CLOSE, _SAME = 0.1, 1e-5, 1e-14


@lru_cache(maxsize=512)  # a group shares its reference, and often its results
def parsed(result: str) -> Parsed:
    """Parse a result, in LaTeX or in plain text."""
    from math_verify import LatexExtractionConfig, parse

    if len(result) > _LONGEST:
        return [result]
    latex = _E_NOTATION.sub(r"\1 \\times 10^{\2}", without_marks(result))
    for pattern, replacement in _AS_LATEX:
        latex = pattern.sub(replacement, latex)
    # Outside a box, math-verify reads "2\sqrt{3}" as 2. It reports its own time-outs as wrong
    # answers, so reward.timeout_s stands in.
    boxed, config = f"\\boxed{{{latex}}}", [LatexExtractionConfig()]
    return parse(boxed, config, extraction_mode="first_match", parsing_timeout=None)


def is_equal(reference: str, result: str) -> bool:
    ours, theirs = ({text, _MAY_BE_EULERS.sub(r"\1 e \2", text)} for text in (reference, result))
    with suppress(RecursionError):  # sympy's, on hundreds of nested operators
        return any(_is_equal(parsed(a), parsed(b)) for a in ours for b in theirs)
    return False


def canonical_form(result: str) -> str:
    """The text by which equal results fall together in a majority vote."""
    found = parsed(result) if result else []
    with suppress(Exception):  # sympy cannot print all that it parses, which fails no reward
        return str(found[-1] if _is_huge(found[0]) else found[0])
    return ""


def _is_equal(reference: Parsed, given: Parsed) -> bool:
    from math_verify import verify

    if not (reference and given):
        return False
    if _is_huge(reference[0]) or _is_huge(given[0]):
        return bool(reference[0] == given[0])
    ours, theirs = _values(reference[0]), _values(given[0])
    if verify(reference, given, timeout_seconds=None):
        # It rounds to six decimals, after which all small numbers are equal.
        pairs = zip(sorted(ours, key=abs), sorted(theirs, key=abs), strict=False)
        small = [(a, b) for a, b in pairs if max(abs(a), abs(b)) < _SMALL]
        return len(ours) != len(theirs) or all(_is_near(a, b, _CLOSE) for a, b in small)
    # It also sees the rounding of a product with a decimal, such as 1.1 * 10^2.
    are_numbers = all(getattr(each[0], "is_number", False) for each in (reference, given))
    has_decimal = "." in reference[-1] + given[-1]
    if not (are_numbers and has_decimal and len(ours) == len(theirs) == 1):
        return False
    return _is_near(ours[0], theirs[0], _SAME)


def _is_near(a: Any, b: Any, tolerance: float) -> bool:
    return bool(abs(a - b) <= tolerance * max(abs(a), abs(b)))


def _values(expression: Any) -> list[Any]:
    """The finite numbers that a result consists of, with any variable set to one value."""
    import sympy

    if isinstance(expression, sympy.Eq):
        return _values(expression.rhs) if expression.lhs.is_Symbol else []
    if isinstance(expression, sympy.MatrixBase | sympy.Tuple | sympy.FiniteSet):
        return [value for part in expression for value in _values(part)]
    if isinstance(expression, sympy.Interval):
        return _values(expression.start) + _values(expression.end)
    with suppress(Exception):  # not all that parses has a value
        point = dict.fromkeys(expression.free_symbols, sympy.Rational(137, 100))
        value = expression.subs(point).doit().evalf(20)
        if value.is_number and value.is_finite:
            # A sum that cancels comes back as a tiny number without any valid digit.
            return [value if abs(value).is_comparable else sympy.S.Zero]
    return []


def _is_huge(expression: Any) -> bool:
    """Whether working it out would take for ever, as with a tower of powers."""
    import sympy

    for part in sympy.postorder_traversal(expression):  # so each part's own parts are not huge
        with suppress(TypeError):  # it has a variable
            if isinstance(part, sympy.Pow) and part.is_number:
                base, exponent = (abs(each.evalf()) for each in part.args)
                if base and exponent * abs(sympy.log(base, 10).evalf()) > _MOST_DIGITS:
                    return True
            elif isinstance(part, sympy.factorial) and part.args[0].evalf() > _MOST_DIGITS / 4:
                return True
    return False
