"""The two normal forms in which verl compares answers to MATH problems. Neither is symbolic."""

import re

# Each list is applied in its order, which decides some results.
_HENDRYCKS = (
    *(("\n", ""), (r"\!", ""), ("\\\\", "\\"), ("tfrac", "frac"), ("dfrac", "frac")),
    *((mark, "") for mark in (r"\left", r"\right", r"^{\circ}", r"^\circ", r"\$")),
)
_UNITS = (
    "square ways integers dollars mph inches hours km units \\ldots sue points feet minutes digits "
    "cents degrees cm gm pounds meters meals edges students childrentickets multiples"
)
_EMPTY_TEXTS = ("{s}", "{.}", "{\ns}", "{}^2", "{}^3", "{\n}", "{}")
_MARKS = (r"\mathrm{th}", r"^\circ", r"^{\circ}", r"\;", r",\!", "{,}", '"', r"\dots")
_MINERVA = (
    *(("an ", ""), ("a ", ""), (".$", "$"), (r"\$", ""), ("\\ ", ""), (" ", ""), ("mbox", "text")),
    *((r",\text{and}", ","), (r"\text{and}", ","), (r"\text{m}", r"\text{}")),
    *((mark, "") for mark in (*_UNITS.split(), *(rf"\text{t}" for t in _EMPTY_TEXTS), *_MARKS)),
)
_MINERVA_PATTERNS = (
    (r".*?\$(.*?)\$.*", r"$\1$"),
    *((rf"\\{command}\{{(.*?)\}}", r"\1") for command in ("text", "textbf", "overline")),
    (r"\\boxed\{(.*)\}", r"\1"),
    (r"frac([^{])(.)", r"frac{\1}{\2}"),
    (r"sqrt([^{])", r"sqrt{\1}"),
    (r"\$", ""),
)


def braced(text: str) -> str | None:
    """What the braces at the start of `text` hold."""
    depth = 0
    for place, letter in enumerate(text if text.startswith("{") else ""):
        depth += (letter == "{") - (letter == "}")
        if not depth:
            return text[1:place]
    return None


def hendrycks_form(text: str) -> str | None:
    """That of the MATH data set (Hendrycks et al., 2021). None for a text that has none."""
    for old, new in _HENDRYCKS:
        text = text.replace(old, new)
    text, *units = text.split(r"\text{ ")
    text = text.replace(r"\\%", "").replace(r"\%", "")
    text = re.sub(r"(^|[ {])\.", r"\g<1>0.", text)
    text = re.sub(r"\A[^=]{0,2}=(?=[^=]*\Z)", "", text)
    if len(units) > 1 or re.search(r"\\sqrt(\\sqrt|\Z)", text):
        return None
    head, *fractions = re.sub(r"\\sqrt([^{])", r"\\sqrt{\1}", text).replace(" ", "").split(r"\frac")
    # One that is cut short leaves all as they are, or has no form if nothing follows it.
    short = next((rest for rest in fractions if len(rest) < 2 and rest != "{"), None)
    if short == "":
        return None
    text = r"\frac".join([head, *(fractions if short else map(_with_braces, fractions))])
    ratio = re.fullmatch(r"(0|-?[1-9][0-9]*)/(0|-?[1-9][0-9]*)", "1/2" if text == "0.5" else text)
    return rf"\frac{{{ratio[1]}}}{{{ratio[2]}}}" if ratio else text


def _with_braces(rest: str) -> str:
    if rest[0] == "{":
        return rest
    return f"{{{rest[0]}}}{rest[1:]}" if rest[1] == "{" else f"{{{rest[0]}}}{{{rest[1]}}}{rest[2:]}"


def minerva_form(text: str) -> str:
    """That of Minerva (Lewkowycz et al., 2022, appendix D)."""
    text = text.rpartition("=")[2]
    for old, new in _MINERVA:
        text = text.replace(old, new)
    for pattern, replacement in _MINERVA_PATTERNS:
        text = re.sub(pattern, replacement, text)
    digits = text.replace(",", "")
    return digits if digits.isdigit() else text.strip()
