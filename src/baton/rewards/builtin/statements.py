"""Find the result that a reply states last. The reference has no part in that."""

import re

from baton.rewards.builtin.decimals import AS_ASCII
from baton.rewards.builtin.formulas import formulas

Result = tuple[str, ...]  # LaTeX or plain text; several where the reply joins them; () is none

_LEAD = r"(?:(?:so|thus|hence|therefore|the|my|our|correct|right|exact|short|is),? )*"
LABEL = (
    rf"(?:(?:^|(?<=[^\w\s]))[ \t]*{_LEAD}answers?|final (?:answer|result)s?|(?-i:A(?:nswer|NSWER)))"
    r"(?: \([^()\n]{0,40}\))?[ \t]*[:=\uff1a]|^[# \t]*(?:final )?answer[ \t]*$"
    r"|答案[是为]?[:\uff1a]?"
)
PHRASE = (
    r"\b(?:answers?|final result)(?: (?:to|for) (?:the|this|your) (?:question|problem)| here)?"
    r" (?:is|are|(?:would|should|must|will) be)\b(?! not\b)"
    r"(?:,? (?:therefore|thus|then|indeed|simply|just|about|approximately|exactly|equal to)\b,?)*"
)
BOX = r"\\(?:boxed|fbox)\b\s*"
_MARK = re.compile(
    rf"(?P<box>{BOX})|(?P<label>{LABEL})|(?P<phrase>{PHRASE}):?|(?P<hashes>#{{4,}})",
    re.IGNORECASE | re.MULTILINE,
)
_HEADING = re.compile(
    r"""^[ \t]*(?:
        # The number of a title. "#### 72 Clips" is one only above more text.
        \#+[ \t*]* \d+(?:\.\d+)* (?: (?:[.):]|\s[-\u2013\u2014]|st|nd|rd|th) (?=[ \t*]+[^\W\d])
                                   | (?=[ \t*]+[A-Z][a-z].*\n\s*\w) )
      | [\#* \t]* (?i:step|part|case)[ ]\d+\b
      | (?:\*\*)?\d+[.)] (?=[ \t*]+[^\W\d])  # of an item in a list
      | [-*•][ \t]+(?![\\$])
    )""",
    re.MULTILINE | re.VERBOSE,
)
_MARKUP = re.compile(r"(?<![\w)}])\*\*|\*\*(?![\d(])|__|`|</?[A-Za-z_]{2,}>|<\|\w+\|>")
_BOLD = re.compile(r"\*\*([^*\n]{1,200})\*\*")
_RETRACTION = re.compile(
    r"\b(?:(?:That|This|[Nn]o, that|[Ww]ait, that|I)(?: is| was|['\u2019]s) (?:wrong|incorrect"
    r"|not right|a mistake)|I made an? (?:mistake|error)|Correction:)"
)
_AFTERWORD = re.compile(r"^[#\s]*(?:Check|Verification|Explanation|Note)\b", re.MULTILINE)
_SENTENCE_END = re.compile(r"\n|[.!?]\s")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[()\[\],; ]|\\q?quad|\\text\{|\}|\band\b|\bor\b|\w ?=)+")
_WORDS = re.compile(r"(?:[^\W\d_]+[ -]?){1,3}(?=\.?[ \t]*(?:\n|\Z))")
_VERDICTS = ("correct", "right", "wrong", "incorrect", "valid", "unique", "reasonable", "the same")
_LONGEST = 2000  # characters of one statement


def stated_result(reply: str, is_whole: bool = True) -> Result:
    """The last marked result: in a box, or after `####`, `Answer:` or "the answer is".

    A whole reply may also end on a result in bold, or else counts with its last formula. One that
    was cut off needs a mark, and must have finished what follows it.
    """
    text = _HEADING.sub("", reply.translate(AS_ASCII))
    if retractions := list(_RETRACTION.finditer(text)):
        text = text[retractions[-1].end() :]
    text = _MARKUP.sub("", _with_bold_marked(text) if is_whole else text)
    if (marked := marked_result(text, is_whole)) is not None or not is_whole:
        return marked or ()
    return _last_formula(text) or (() if " " in text.strip() else _words(text.strip()))


def marked_result(text: str, is_whole: bool = True) -> Result | None:
    """None where no mark has a result, and () where the last was cut off in its own."""
    word: Result | None = None
    has_tail = True  # whether formulas may follow the marks seen so far
    for mark in reversed(list(_MARK.finditer(text))):
        if mark["box"]:
            found, end = _boxes(text, mark.start())
            if found != ("",) and not _is_question(text, end):
                return found
            continue
        rest = text[mark.end() : mark.end() + _LONGEST].lstrip(" \t\n:}*")
        first = next(formulas(rest), None)
        if first and not rest[: first.start].strip(' =≈~"\u201c'):
            if _is_question(rest, first.end):
                continue
            is_finished = is_whole or re.search(r"\n|[\s.]\s|\s\w", rest[first.end :])
            return first.parts if is_finished else ()
        if mark["label"] and is_whole and has_tail:
            if found := _last_formula(text[mark.end() :]) or _words(rest):
                return found
            has_tail = False
        elif mark["phrase"] and is_whole and not word and not first:
            word = _words(rest) or None
    return word


def last_box(text: str) -> Result:
    boxes = list(re.finditer(BOX, text))
    return _boxes(text, boxes[-1].start())[0] if boxes else ()


def box_at(text: str, start: int) -> tuple[str | None, int]:
    """What the box at `start` holds, or None if it is not closed, and where it ends."""
    opening = re.compile(BOX, re.IGNORECASE).match(text, start)
    assert opening
    if not text.startswith("{", opening.end()):
        bare = re.compile(r"[^\s$]*").match(text, opening.end())
        assert bare
        return bare[0].rstrip(".,") if re.search(r"\d", bare[0]) else "", bare.end()
    depth = 0
    for brace in re.compile(r"\\.|[{}]").finditer(text, opening.end()):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if not depth:
            return text[opening.end() + 1 : brace.start()].strip(), brace.end()
    return None, len(text)


def _boxes(text: str, start: int) -> tuple[Result, int]:
    """The box at `start`, with those that stand in a row with it."""
    content, end = box_at(text, start)
    if content is None:
        return (), end
    found = [content]
    while (earlier := text.rfind("\\boxed", max(start - _LONGEST, 0), start)) >= 0:
        if not re.compile(BOX).match(text, earlier):
            break
        content, stop = box_at(text, earlier)
        between = text[stop:start]
        if not (content and _BETWEEN_BOXES.fullmatch(between) and re.search(",|and|or", between)):
            break
        found.insert(0, content)
        start = earlier
    return tuple(found), end


def _is_question(text: str, end: int) -> bool:
    return re.compile(r"(?:\$|\\\))?\?").match(text, end) is not None


def _with_bold_marked(text: str) -> str:
    """Put a mark before a result in bold, if it is in the last sentence that has a number."""
    text = re.sub(r"\*\*(,? (?:and|or) |, )\*\*", r"\1", text)
    if not (spans := [bold for bold in _BOLD.finditer(text) if re.search(r"[\d\\]", bold[1])]):
        return text
    bold = spans[-1]
    end = _SENTENCE_END.search(text, bold.end() - 3)
    start = max((each.end() for each in _SENTENCE_END.finditer(text, 0, bold.start())), default=0)
    first = next(formulas(bold[1]), None)
    is_last = not (end and re.search(r"\d", text[max(end.end(), bold.end()) :]))
    is_marked = _MARK.search(_MARKUP.sub("", text[start : bold.end()]))
    if not (first and first.start == 0 and is_last) or is_marked:
        return text
    return f"{text[: bold.start()]}\n#### {bold[1]}\n{text[bold.end() :]}"


def _last_formula(text: str) -> Result:
    """A lone variable, a number that is denied, and what follows as a check come last."""
    for part in (_AFTERWORD.split(text)[0], text):
        found = [f for f in formulas(part) if not part.endswith("not ", 0, f.start)]
        values = [f for f in found if not re.fullmatch(r"(?:\$|\\\()\s*[A-Za-z]\W*", f.parts[-1])]
        if found:
            last = (values or found)[-1]  # in a sentence, "72!" is no factorial
            return tuple(each.rstrip("!" if last.start else "") for each in last.parts)
    return ()


def _words(text: str) -> Result:
    """A result such as "even", or a name."""
    found = _WORDS.match(text)
    return (found[0].strip(),) if found and found[0].strip().lower() not in _VERDICTS else ()
