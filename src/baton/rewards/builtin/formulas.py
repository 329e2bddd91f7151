"""Find what may be an answer in a reply: the marks that announce one, boxes, and formulas."""

import re
from collections.abc import Iterator
from typing import NamedTuple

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


_TOKEN = re.compile(
    r"""
      (?P<math> \$\$.{1,2000}?\$\$ | \\\[.{1,2000}?\\\] | \\\(.{1,2000}?\\\)
        # A dollar sign before a number and a word is money.
        | (?<![\\\d]) \$ (?!\d[\d,.]*\s+[A-Za-z]{2}) (?:\\.|[^$\n\\]){1,2000} \$ (?!\d) )
    | (?P<command> \\right\. | \\[A-Za-z]+ | \\. )
    | (?P<word> i\.e\. | e\.g\. | w/o | [A-Z]-[a-z]{2,} | [A-Za-z]+(?:['\u2019][a-z]+)? )
    | (?P<end> \n | [.;?](?!\S) | (?<!\s):(?!\S) | (?<!\S)\|(?!\S)
        | [^\W\d_\u0370-\u03ff\u00b2-\u00be\u2070-\u209f]
        | [\u2014\u3002\uff0c"\u201c\u201d\u2705\u2714\U0001f300-\U0001faff] )
    | \d+ | .
    """,
    re.VERBOSE | re.DOTALL,
)
_FUNCTION = re.compile(r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|sqrt|log|ln|exp|pi|mod")
_AFTER_OPERATOR = re.compile(r"(?:[+*/=^_<>]|\S\s-|[^\sA-Za-z]-|\\[A-Za-z]+\s)\s*\Z|[\d})(]\Z")
_BEFORE_OPERATOR = re.compile(r"\s*(?:[+*/=^_<>]|-\s)|[(),]\S|, [a-z]\b")
_IS_FORMULA = re.compile(r"[\d\\$π∞√]|\w\s*[+/=^<>]\s*\w|\b\w ?- ?\w\b|^-\w\b|[(\[]\w,")
_JOINER = re.compile(r"[\s,(]*(?:and|(?:(\w+)[\s,(]+)?or(?: \w+){0,3})\s*", re.IGNORECASE)
_SHORT_WORDS = {"or", "and", "is", "the", "she", "he", "it", "we", "so", "OR", "w/o"}


class Formula(NamedTuple):
    """A number or a formula, and its place in the text."""

    parts: tuple[str, ...]  # several where the text joins them with "and" or "or"
    start: int
    end: int


def formulas(text: str) -> Iterator[Formula]:
    """The stretches of `text` that are not words, with or without math delimiters."""
    last: Formula | None = None
    for start, end in _stretches(text):
        found = _trimmed(text[start:end])
        if not (_IS_FORMULA.search(found) and re.search(r"[\w∞]", found)):
            continue
        start = text.index(found, start)
        if last and _is_joined(text, last.end, start, start + len(found)):
            last = Formula((*last.parts, found), last.start, start + len(found))
            continue
        if last:
            yield last
        last = Formula((found,), start, start + len(found))
    if last:
        yield last


def _is_joined(text: str, last_end: int, start: int, end: int) -> bool:
    """With a unit, "5 kg or 7 kg" are two results, and "72 minutes, or 1.2 hours" is one."""
    joiner = _JOINER.fullmatch(text, last_end, start)
    if text.startswith(", and ", last_end) and re.match(" [a-z]", text[end : end + 2]):
        return False  # a new clause
    return bool(joiner and (not joiner[1] or text.startswith(f" {joiner[1]}", end)))


def _stretches(text: str) -> Iterator[tuple[int, int]]:
    start = depth = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] == "{") - (token[0] == "}")
        is_prose = token["end"] or (token["word"] and _is_word(text, token))
        if depth < 0 or token[0] == "\n" or (is_prose and not depth):
            yield start, token.start()
            start, depth = token.end(), 0
    yield start, len(text)


def _is_word(text: str, token: re.Match[str]) -> bool:
    """Letters are a word unless they are a function's name, or stand as variables do."""
    letters, before = token[0], text[max(token.start() - 16, 0) : token.start()]
    if len(letters) == 1 and letters not in "aAI":
        return False
    if _FUNCTION.fullmatch(letters):  # or a log of wood
        return not re.match(r"\s*(?:[\d(\\{^_/]|[a-z]\b)", text[token.end() :][:8]) and (
            letters != "pi"
        )
    if re.search(r"\d $", before):  # a unit
        return True
    if len(letters) > 3 or letters in _SHORT_WORDS:
        return True
    return not (_AFTER_OPERATOR.search(before) or _BEFORE_OPERATOR.match(text, token.end()))


def _trimmed(stretch: str) -> str:
    """The stretch without what belongs to the sentence, such as half of a pair of brackets."""
    opened: list[int] = []
    start, end = 0, len(stretch)
    for bracket in re.finditer(r"(?<!\\)[(\[\])]", stretch):
        if bracket[0] in "([":
            opened.append(bracket.start())
        elif opened:
            opened.pop()
        elif _IS_FORMULA.search(stretch, start, bracket.start()):
            end = bracket.start()
            break
        else:
            start = bracket.end()
    if opened and "$" not in stretch[: opened[0]][-1:]:
        is_aside = _IS_FORMULA.search(stretch, start, opened[0])
        start, end = (start, opened[0]) if is_aside else (opened[0] + 1, end)
    return re.sub(r"^[\s,:=&#≈~>]+", "", stretch[start:end]).rstrip(" \t,:-=/#")
