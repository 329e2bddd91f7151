"""Find the result that a reply states last. The reference has no part in that."""

import re
from decimal import Decimal

from baton.rewards.builtin.expressions import AS_ASCII, number_in
from baton.rewards.builtin.formulas import (
    BOX,
    HASHES,
    LABEL,
    LONGEST,
    MOST_MARKS,
    PHRASE,
    Formula,
    boxes_at,
    formulas,
)

Result = tuple[str, ...]  # LaTeX or plain text; several where the reply joins them; () is none

_CLOSING_CHARS = 4000  # in which a conclusion is looked for
_MARK = re.compile(
    rf"(?P<box>{BOX})|(?P<label>{LABEL})|(?P<phrase>{PHRASE}):?|{HASHES}",
    re.IGNORECASE | re.MULTILINE,
)
_NUMBERING = re.compile(
    r"""^[ \t]*+(?:
        # Of a title, which has no full stop. "#### 72 Clips" is one only above more text.
        \#++[ \t*]*+ \(?\d+(?:\.\d+)*+ (?:
            (?: [.):] | \ufe0f?\u20e3 | st|nd|rd|th | [ ][-\u2013\u2014](?=[ *]+[A-Z]) )
            (?=[ \t*]+[^\s*]) (?!.*\.\s*\Z)
          | (?=[ \t*]+[A-Z][a-z].*\n\s*\w) )
      | \#++ (?=[ ](?:\$|\\\().*:[ ]*$)
      | [\#* \t]*+ (?i:step|part|case)[ ]\d+\b
      | (?:\*\*)?1?\d[.)] (?=[ \t*]+[^\s*])  # of an item in a list
      | [-*•][ \t]+(?![\\$])
    )""",
    re.MULTILINE | re.VERBOSE,
)
_ALIGNED = re.compile(
    r"\\begin\{((?:align|eqnarray|equation|gather)\w*\*?)\}(.{0,2000}?)\\end\{\1\}", re.DOTALL
)
# The first is how GSM8K's own solutions call a calculator.
_TAGS = re.compile(
    r"<<[^<>]*>>|__|`|</?(?:[A-Za-z_]{2,}|s)>|<[|\uff5c][^<>\s]+>|(?<!\S)[*_](?=[\d$])"
    r"|(?<=\d)[*_](?!\S)|(?<=\s)\([A-E]\) (?=[\d$])"
)
_SCALES = {"thousand": 3, "million": 6, "billion": 9}
_SCALED = re.compile(r"(?<![\d.,])(\d{1,9}(?:\.\d{1,9})?)(?: (\w+)| ?\\text\{ (\w+)\})")
# Another value that is offered beside a marked one.
_HEDGE = re.compile(
    r"\$?(?:\.? [Oo]r|;| to|,? but it (?:might|could|may) be) \$?(-?\d+)(?![\d.,]* ?[a-z])"
)
_STARS = re.compile(r"(?<![\w)}])\*\*|\*\*(?![\d(])")
_BOLD = re.compile(r"\*\*([^*\n]{1,200})\*\*")
_RETRACTION = re.compile(
    r"\b(?:(?:That|This|[Nn]o, that|[Ww]ait, that|I)(?: is| was|['\u2019]s) (?:wrong|incorrect"
    r"|not right|a mistake)(?! if)|(?<!if )I made an? (?:mistake|error)|Correction:)"
)
_NEXT_TASK = re.compile(r"\b(?:Question|Problem|Q|Human|User):")  # which a base model makes up
# A check or a remark, up to the end or to a line that concludes.
_ASIDE = re.compile(
    r"^\([^()\n]*[a-z]{4}[^()\n]*\)\.?$|\b(?:Let me know|Feel free|I hope|Please)\b.*"
    r"|^[# \t]*+(?:Check|Verif\w+|Explanation|Note)\b[A-Za-z ]{0,20}(?::|$)"
    r"(?s:.*?)(?=\n(?:So|Therefore|Thus|Hence|In total|Finally)\b|\Z)",
    re.MULTILINE,
)
_SENTENCE_END = re.compile(r"\n|[.!?]\s")
# What sets the scene, as in "She earns $72 in 3 days".
_QUALIFIER = re.compile(
    r"(?i:\b(?:in|for|over|after|during|within|per|every|when))(?: the| all)? \Z"
)
_WORDS = re.compile(r"(?:[^\W\d_]++[ -]?){1,3}(?=\.?[ \t]*(?:\n|\Z))")
_VERDICTS = ("correct", "right", "wrong", "incorrect", "valid", "unique", "reasonable", "see above")
_OPTION = re.compile(r"(?:\\[a-z]+|[^\w])*[A-E]\W*")


def stated_result(reply: str, is_whole: bool = True) -> Result:
    """The last marked result: in a box, or after `####`, `Answer:` or "the answer is".

    A whole reply without one counts with its conclusion. One that was cut off needs a mark, and
    must have finished what follows it.
    """
    bold = _tidied(reply)
    if retractions := list(_RETRACTION.finditer(bold)):
        rest = bold[retractions[-1].end() :]
        bold = rest if not is_whole or next(formulas(rest[:LONGEST]), None) else bold
    for task in list(_NEXT_TASK.finditer(bold))[:MOST_MARKS]:
        if _MARK.search(bold, 0, task.start()) and (
            found := _result_in(bold[: task.start()], True)
        ):
            return found
    return _result_in(bold, is_whole)


def marked_result(text: str) -> Result:
    """The last marked result of a worked solution, with no guess where it has none."""
    return _last_marked(text, is_whole=True)[0] or ()


def _result_in(bold: str, is_whole: bool) -> Result:
    """The result of a tidied reply. `bold` still has Markdown's stars."""
    text = _STARS.sub("", bold)
    found, end, is_sure = _last_marked(text, is_whole)
    if not is_whole:
        return found or ()
    spans, rest = [span[1].strip() for span in _BOLD.finditer(bold)], text[end:][-_CLOSING_CHARS:]
    if found and is_sure:
        return _bold_result(rest, spans) or found
    # A sentence that repeats the marked result has others beside it.
    if found and any(_is_same(found, each.parts) for each in formulas(rest[:LONGEST])):
        return found
    if conclusion := _conclusion(rest, spans):
        return conclusion
    return found or (() if " " in text.strip() else _words(text.strip()))


def _last_marked(text: str, is_whole: bool) -> tuple[Result | None, int, bool]:
    """The result, where the rest of the text starts, and whether that has no later statement.

    The result is () where the last was cut off. A label before a sentence or a calculation is such
    a later statement, whose result is its conclusion.
    """
    weak: Result | None = None  # counts only where no other mark has a result
    opened: int | None = None
    for mark in list(_MARK.finditer(text))[: -MOST_MARKS - 1 : -1]:
        found, end = (boxes_at(text, mark.start())) if mark["box"] else _after(text, mark, is_whole)
        sentence = _SENTENCE_END.split(text[max(mark.start() - 200, 0) : mark.start()])[-1]
        is_supposed = mark["phrase"] and re.search(r"\b[Ii]f\b", sentence) and "would" in mark[0]
        if found == ("",) or is_supposed or re.match(r"(?:\$|\\\))?\?", text[end : end + 3]):
            continue
        if found is None and mark["label"] and opened is None:
            if next(formulas(text[mark.end() :][:LONGEST]), None):
                opened = mark.end()
            elif is_whole:
                found = _words(text[mark.end() :].lstrip(" \t\n:")) or None
        elif found is None and mark["phrase"] and is_whole and "if" not in sentence.split():
            rest = text[mark.end() : mark.end() + LONGEST]
            is_last = len(rest.split()) == 1 and len(sentence.split()) < 3
            weak = weak or (is_last and _words(rest.strip())) or None
        if found and _OPTION.fullmatch(found[0]) and not mark["box"]:  # its letter, after its value
            weak = weak or found
        elif found is not None:
            found += (hedge[1],) if found and (hedge := _HEDGE.match(text, end)) else ()
            return found, end if opened is None else opened, opened is None
    return (weak, len(text), True) if weak and opened is None else (None, opened or 0, False)


def _after(text: str, mark: re.Match[str], is_whole: bool) -> tuple[Result | None, int]:
    """The formula that follows a mark at once, and where it ends."""
    window = text[mark.end() : mark.end() + LONGEST]
    rest = window.lstrip(" \t\n:}*")
    first = next(formulas(rest), None)
    if not first or rest[: first.start].strip(' =≈~"\u201c'):
        return None, mark.end()
    tail, end = rest[first.end :], mark.end() + len(window) - len(rest) + first.end
    remark, *later = _SENTENCE_END.split(_without_asides(tail), maxsplit=1)
    has_reason = re.match(r",? (?:because|since|as) ", tail)
    if not (is_whole or has_reason or _SENTENCE_END.search(tail)):
        return (), end
    is_sum = re.search(r"\d\s*[-+*/x\u00d7]\s*\W?\d.*=", first.parts[0])
    is_working = mark["label"] and (is_sum or (len(remark.split()) > 3 and not has_reason))
    if is_working and later and (not is_whole or next(formulas(later[0]), None)):
        return None, mark.end()
    return first.parts, end


def _bold_result(text: str, spans: list[str]) -> Result:
    """After a mark, bold states a new result only as the one number of the closing sentence."""
    found = _closing(text := _without_asides(text))
    if len(found) != 1 or not _is_bold(found[0], text, spans):
        return ()
    sentence = _SENTENCE_END.split(text[: found[0].start])[-1]
    is_remark = re.search(r"approx|about|≈|round", sentence) or _is_qualifier(found[0], text)
    return () if is_remark or re.search("=|, ", found[0].parts[0]) else found[0].parts


def _conclusion(text: str, spans: list[str]) -> Result:
    """The closing sentence's first formula in bold, or else its last."""
    found = _closing(_without_asides(text)) or _closing(text)
    found = [each for each in found if not _is_qualifier(each, text)] or found
    if not found:
        return ()
    last = next((each for each in found if _is_bold(each, text, spans)), found[-1])
    # In a sentence, "72!" is no factorial.
    return tuple(each.rstrip("!" if last.start else "") for each in last.parts)


def _without_asides(text: str) -> str:
    """Blank out checks and remarks, so that all else keeps its place."""
    return _ASIDE.sub(lambda aside: "\n" * len(aside[0]), text)


def _closing(text: str) -> list[Formula]:
    """The formulas of the last sentence that has any, but for denied ones and lone variables."""
    found = [
        f for f in formulas(text) if not text.endswith(("not ", "n't ", "not be "), 0, f.start)
    ]
    is_variable = re.compile(r"(?:\$|\\\()\s*[A-Za-z]\W*").fullmatch
    found = [each for each in found if not is_variable(each.parts[-1])] or found
    first = len(found) - 1
    while first > 0 and not _SENTENCE_END.search(text, found[first - 1].end, found[first].start):
        first -= 1
    return found[max(first, 0) :]


def _is_qualifier(formula: Formula, text: str) -> bool:
    is_money = re.fullmatch(r"\\?[$€£][\d.,]+", formula.parts[0])
    is_sum = re.search(r"[-+*/].*=", formula.parts[0])
    before = text[max(formula.start - 20, 0) : formula.start]
    is_place = before.endswith(" at ") and "=" in formula.parts[0]
    return not (is_money or is_sum) and bool(is_place or _QUALIFIER.search(before))


def _is_bold(formula: Formula, text: str, spans: list[str]) -> bool:
    """A span must begin with it, so that a sentence in bold singles nothing out."""
    own = [span for span in spans[-8:] if span.startswith(formula.parts[0])]
    return any(text.startswith(span, formula.start) for span in own) and not any(
        re.match(r"[.,]?\d", span[len(formula.parts[0]) :]) for span in own
    )


def _is_same(result: Result, other: Result) -> bool:
    numbers = [list(map(number_in, each)) for each in (result, other)]
    return result == other or (numbers[0] == numbers[1] and None not in numbers[0])


def _tidied(reply: str) -> str:
    def last_line(block: re.Match[str]) -> str:
        lines = [line for line in block[2].split("\\\\") if line.strip()] or [""]
        boxed = [line for line in lines if "\\boxed" in line]
        return " ".join((boxed or lines)[-1].replace("&", "").split())

    def in_digits(number: re.Match[str]) -> str:
        power = _SCALES.get(number[2] or number[3])
        return f"{Decimal(number[1]).scaleb(power):f}" if power else number[0]

    text = _TAGS.sub("", _ALIGNED.sub(last_line, reply.translate(AS_ASCII)))
    text = _SCALED.sub(in_digits, _NUMBERING.sub("", text))
    return re.sub(r"(?:\bnegative |(?<![^\s*])\u2013)(?=\d)", "-", text)


def _words(text: str) -> Result:
    """A result such as "even", or a name."""
    found = _WORDS.match(text)
    return (found[0].strip(),) if found and found[0].strip().lower() not in _VERDICTS else ()
