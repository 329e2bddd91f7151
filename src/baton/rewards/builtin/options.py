"""Find the options that a reply to a multiple-choice question names."""

import re
from itertools import pairwise
from string import ascii_uppercase

from baton.choices import Options, plain
from baton.rewards.builtin.formulas import BOX, HASHES, LABEL, LONGEST, MOST_MARKS, PHRASE, boxes_at

_PICK = r"(?:correct|right|best|my) (?:answer )?(?:option|choice|one|letter)"
_VERDICT = re.compile(r"\b(\w)\)? is (?:the )?(?:correct|right|best|answer|most \w+)\b")
_MARK = re.compile(
    rf"(?P<box>{BOX})|{LABEL}|{PHRASE}|{HASHES}(?=[ \t(]*\w\)?\.?[ \t]*$)|故?选(?!项)"
    rf"|\b{_PICK} is\b(?! not)|(?:^|(?<=[^\w\s]))[ \t]*(?:the )?{_PICK}:"
    r"|\bI(?:'ll| will| would|'d)? (?:choose|pick|select|go with)\b"
    r"|(?P<verdict>(?:^|(?<=[.!] ))(?:(?:so|thus|therefore|hence),? |only )?)"
    rf"(?=(?:option )?\(?{_VERDICT.pattern})",
    re.IGNORECASE | re.MULTILINE,
)
# A reply without a mark may still end on its choice.
_CLOSING = re.compile(
    r"(?i:\b(?:is|(?<!not )(?<!n't )be|it's|so|thus|therefore|hence|leaves),?:?(?: option)? "
    r"|\n\n(?=\w\W*\Z))"
    r"(\(?[A-Z](?:\)|\.|[.)] [^\n.]{1,200}\.?)?)\s*\Z"
)
_MARKUP = re.compile(r"\\(?:text\w*|math\w+)\s*\{([^{}]*)\}|\*\*|\b_+|_+\b|`|\\[()\[\]]|(?<!\\)\$")
_BOLD = re.compile(r"\*\*([^*\n]{1,200})\*\*")
_NAME = r"\(?(?:\0\w+\0|\b[A-Z]\b)\)?"
_DENIED = re.compile(
    rf"(?:not|n't|rule out)(?: be)?(?: option)? {_NAME}"
    rf"|{_NAME} (?:is|are)(?: not|n't| wrong| incorrect)"
)
_HEDGE = re.compile(
    r"\b(?:or|maybe|possibly|perhaps|(?:could|might|may)(?: also)? be)"
    r"(?: option)? \(?([A-Z])\b(?! [a-z])"
    r"|\b([A-Z])\)? is also (?:correct|right)|, ([A-Z])[.)] \w"
)
_REASON = re.compile(r"\n|[.!](?!\S)|\b(?:because|since|while|whereas|where|but|unlike|with)\b")
# The article and the pronoun, where a sentence goes on after them.
_WORD = re.compile(r"\b[AI](?:'|(?= (?!(?:is|and|or|because|since)\b)[a-z\d]))", re.ASCII)
# A label, or an option's text as `_without_texts` leaves it. A letter after a number is a unit.
_ITEM = re.compile(r"\0(\w+)\0|(?<![\w.°])(?<!\d )([A-Z]+|\d+)(?!\w|\.\d| ?=)", re.ASCII)
_JOINER = re.compile(r"(?:[\s,;/&()\[\]]|\b(?:and|options?)\b)*|.*\bor\b.{0,20}", re.IGNORECASE)


def named_options(reply: str, options: Options, is_whole: bool = True) -> set[str]:
    """The labels in the last statement of an answer, or else in the reply as a whole."""
    options = options or dict.fromkeys(ascii_uppercase[:10], "")
    options = {label: _unmarked(text) for label, text in options.items()}
    text = _unmarked(reply)
    for mark in list(_MARK.finditer(text))[: -MOST_MARKS - 1 : -1]:
        rest = text[mark.end() : mark.end() + LONGEST].lstrip(' \t:"')
        if mark["box"]:
            if not (boxes := boxes_at(text, mark.start())[0]):
                return set()
            named = _in_statement(", ".join(boxes), options)
        elif mark["verdict"] is not None:  # each that the reply calls correct
            named = {label.upper() for label in _VERDICT.findall(text)} & set(options)
        elif is_whole or re.search(r"\S(?:[.)]|\s*\n|.*[.!]\s)", rest):
            named = _in_statement(rest, options)
        else:
            return set()
        if named:
            return named | _hedged(rest.strip().partition("\n\n")[0], options)
    if not is_whole:
        return set()
    if (closing := _CLOSING.search(text[-LONGEST:])) and " or " not in text.splitlines()[-1]:
        return _in_statement(closing[1], options)
    if _leading_label(text, options):  # with any other line that begins so
        listed = {_leading_label(line, options) for line in text.splitlines()}
        return _in_statement(text, options) | _hedged(text, options) | set(filter(None, listed))
    rest = _DENIED.sub("", _without_texts(text, options))
    bold = [_in_statement(_unmarked(span), options) for span in _BOLD.findall(reply)[-MOST_MARKS:]]
    items = _items(rest, options)
    named = {item[2] for item in items if item[2]} or {item[1] for item in items}
    return named & set().union(*bold) or named


def _hedged(text: str, options: Options) -> set[str]:
    """The labels that `text` offers beside a stated one."""
    return {"".join(labels) for labels in _HEDGE.findall(text)} & set(options)


def _in_statement(statement: str, options: Options) -> set[str]:
    """Its first option with those that are joined to it, or that are listed below it."""
    text = _without_texts(statement.strip(), options)
    if re.fullmatch(r"[A-Z]{2,}\.?", text) and set(text.rstrip(".")) <= set(options):
        return set(text.rstrip("."))  # "AC" names two
    # The full stop of a label ends no sentence, where the option's text follows.
    text = re.sub(
        r"(?<=\b\w)\. (?=\0\w+\0(?! (?!or |and )[a-z+=]| ?[-+*/=^])|(?i:or) )", ") ", text
    )
    first = _DENIED.sub("", _REASON.split(text.partition("\n")[0])[0])
    items = _items(first, options)
    if has_label := any(item[2] for item in items):  # texts before a label are only its reason
        items = items[next(place for place, item in enumerate(items) if item[2]) :]
    named = {item[1] or item[2] for item in items[:1]}
    for before, item in pairwise(items):
        if _JOINER.fullmatch(first, before.end(), item.start()) or not has_label:
            named.add(item[1] or item[2])
    if items and items[-1][1] and re.match(r",? or \S", first[items[-1].end() :]):
        named.add("")  # with something that is no option
    for line in filter(str.strip, text.splitlines()[1:]) if named else ():
        # An option alone, and no sentence about it.
        label = _leading_label(line, options)
        if not (label and re.fullmatch(r"\W*?\w\d?[^\w\0]*(?:\0\w+\0\W*)?", line)):
            break
        named.add(label)
    return named


def _items(text: str, options: Options) -> list[re.Match[str]]:
    if re.fullmatch(r"\W*[a-z](?:\W*|[.):] \0.*|(?:,? (?:or |and )?[a-z])+\W*)", text, re.DOTALL):
        text = re.sub(r"\b[a-z]\b", lambda letter: letter[0].upper(), text)
    text = re.sub(r"\([a-z]\)|\b(?i:option|choice) [a-z]\b", lambda m: m[0].upper(), text)
    text = _WORD.sub(lambda word: word[0].lower(), text)
    return [item for item in _ITEM.finditer(text) if (item[1] or item[2]) in options]


def _without_texts(text: str, options: Options) -> str:
    """Each option's text as its label between NULs, so that "Vitamin A" does not name A."""
    labels: dict[str, str] = {}
    for label, own in options.items():
        if plain(own) and own.upper() not in options:
            labels.setdefault(plain(own), label)
    exact = {own: label for label, own in reversed(options.items())}
    texts = [
        # "no" is an option only where no sentence goes on after it.
        r"\s+".join(map(re.escape, own.split())) + r"(?! (?!or )[a-z])" * (own in ("no", "none"))
        for own in sorted(labels, key=len, reverse=True)
    ]
    pattern = rf"(?<![\w.{{^/-])(?:{'|'.join(texts) or '(?!)'})(?![\w\\^]|[.,/]\d)"

    def marked(found: re.Match[str]) -> str:
        label = exact.get(found[0]) or labels.get(plain(found[0]))
        # Options may share a text, and the label before it says which is meant.
        before = re.search(r"\b(\w)\W{1,3}\Z", text[max(found.start() - 5, 0) : found.start()])
        if before and plain(options.get(before[1].upper(), "")) == plain(found[0]):
            label = before[1].upper()
        return f"\0{label}\0"

    return re.sub(pattern, marked, text, flags=re.IGNORECASE)


def _leading_label(text: str, options: Options) -> str | None:
    found = re.match(r"[\s*-]*+[(\[]?(\w\d?)(?:[)\]:]|\.(?!\d)|[ \t]*(?:\n|\Z))", text)
    return found[1].upper() if found and found[1].upper() in options else None


def _unmarked(text: str) -> str:
    text = re.sub(r"\\[dt]frac", r"\\frac", re.sub(r"\0|\\q?quad|\\ ", " ", text))
    return _MARKUP.sub(lambda found: found[1] or "", text)
