"""The marks with which a reply announces its answer."""

import re

_LEAD = r"(?:(?:so|thus|hence|therefore|the|my|our|correct|right|exact|short|is),? )*"
LABEL = (
    rf"(?:(?:^|(?<=[^\w\s]))[ \t]*{_LEAD}answers?|final[ _](?:answer|result)s?"
    r"|(?<!the )(?-i:A(?:nswer|NSWER)))(?: \([^()\n]{0,40}\))?\"?[ \t]*[:=\uff1a\u2013]"
    r"|^[# \t]*+(?:final )?answer[ \t]*$|答案[是为]?[:\uff1a]?"
)
PHRASE = (
    r"\b(?:answers?|final result)(?: (?:to|for) (?:the|this|your) (?:question|problem)| here)?"
    r" (?:is|are|(?:would|should|must|will) be)\b(?! not\b)"
    r"(?:,? (?:therefore|thus|then|indeed|simply|just|about|approximately|exactly|equal to)\b,?)*"
)
HASHES = r"(?<!#)#{4,}+"
BOX = r"\\(?:boxed|fbox|framebox)\b\s*"
LONGEST = 1000  # characters of one statement
MOST_MARKS = 30  # that are tried, from the end; a degenerate reply has thousands

_BOX = re.compile(BOX, re.IGNORECASE)
_BRACE = re.compile(r"\\.|[{}]")
_BARE = re.compile(r"[^\s$]*")
_BETWEEN_BOXES = re.compile(
    r"(?:[\s$,;()}]|\\[()\[\],; ]|\\q?quad|\\text\{|\b(?:and|or|maybe|perhaps)\b|\w ?=)*+"
)


def boxes_at(text: str, start: int) -> tuple[tuple[str, ...], int]:
    """What the box at `start` holds, after those in a row with it, and where it ends.

    A box that is not closed gives nothing.
    """
    content, end = _box_at(text, start)
    if content is None:
        return (), end
    found = [content]
    earlier = list(_BOX.finditer(text, max(start - LONGEST, 0), start))
    for box in reversed(earlier if content else []):
        content, stop = _box_at(text[:start], box.start())
        if not (content and _BETWEEN_BOXES.fullmatch(text, stop, start)):
            break
        found.insert(0, content)
        start = box.start()
    return tuple(dict.fromkeys(found)), end


def last_boxes(text: str) -> tuple[str, ...]:
    boxes = list(_BOX.finditer(text))
    return boxes_at(text, boxes[-1].start())[0] if boxes else ()


def _box_at(text: str, start: int) -> tuple[str | None, int]:
    opening = _BOX.match(text, start)
    assert opening
    if not text.startswith("{", opening.end()):
        bare = _BARE.match(text, opening.end())
        assert bare
        word = bare[0].rstrip(".,")
        return word if len(word) == 1 or re.search(r"[\d\\]", word) else "", bare.end()
    depth = 0
    for brace in _BRACE.finditer(text, opening.end()):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if not depth:
            return text[opening.end() + 1 : brace.start()].strip(), brace.end()
    return None, len(text)
