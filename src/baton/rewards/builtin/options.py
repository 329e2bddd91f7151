"""Find the options that a reply to a multiple-choice question names."""

import re
from string import ascii_uppercase

from baton.choices import Options, plain
from baton.rewards.builtin.statements import BOX, LABEL, PHRASE, box_at

_MARK = re.compile(
    rf"(?P<box>{BOX})|{LABEL}|{PHRASE}|#{{4,}}(?=[ \t(]*\w\)?\.?[ \t]*$)"
    r"|\b(?:correct|right|best) (?:option|choice|one|letter)(?: is\b|:)"
    r"|\bI(?:'ll| will| would|'d)? (?:choose|pick|select|go with)\b"
    r"|(?<![\w,] )(?<!\w)(?=(?:option )?\(?\w\)? is (?:the )?(?:correct|right|best|answer)\b)"
    r"|\b(?:so|thus|therefore|hence),? (?:it(?: is|'s| must be) )?(?=(?:option )?\(?(?-i:[A-Z])\b)",
    re.IGNORECASE | re.MULTILINE,
)
_MARKUP = re.compile(r"\\(?:text\w*|math\w+)\s*\{([^{}]*)\}|\*\*|__|`|\\[()\[\]]|(?<!\\)\$")
_BOLD = re.compile(r"\*\*([^*\n]{1,200})\*\*")
_REASON = re.compile(
    r"\n|(?<!\b\w)[.!](?:\s|$)|\b(?:because|since|while|whereas|but|not|rather than|unlike)\b"
)
# The article and the pronoun, where a sentence goes on after them.
_WORD = re.compile(r"\b[AI](?:'|(?= (?!(?:is|and|or|because|since)\b)[a-z\d]))")
_LONGEST = 1000  # characters of one statement


def named_options(reply: str, options: Options, is_whole: bool = True) -> set[str]:
    """The labels in the last statement of an answer, or else in the reply as a whole."""
    options = options or dict.fromkeys(ascii_uppercase[:10], "")
    options = {label: _unmarked(text) for label, text in options.items()}
    text = _unmarked(reply)
    for mark in reversed(list(_MARK.finditer(text))):
        if mark["box"]:
            # With the boxes before it in its sentence, as in "\boxed{A} or \boxed{B}".
            row = re.compile(rf"(?:{BOX}\{{[^{{}}]*\}}\s*(?:,|and|or)\s*)*\Z")
            before = row.search(text, max(mark.start() - _LONGEST, 0), mark.start())
            content, _ = box_at(text, mark.start())
            if content is None:
                return set()
            named = _named(f"{before[0] if before else ''}{content}", options)
        else:
            rest = text[mark.end() : mark.end() + _LONGEST].lstrip(" \t:")
            named = _in_statement(rest, options)
            if named and not (is_whole or re.search(r"\S(?:[.)]|\s*\n|.*[.!]\s)", rest)):
                return set()
        if named:
            return named
    if not is_whole:
        return set()
    if _leading_label(text, options):
        return _in_statement(f"\n{text}", options)
    bold = {label for span in _BOLD.findall(reply) for label in _named(_unmarked(span), options)}
    return bold or _named(re.sub(r"\bnot \(?\w+", "", text), options)


def _in_statement(rest: str, options: Options) -> set[str]:
    """Up to its end or its reason. A list of options below a mark is one statement."""
    text = _without_texts(rest.strip(), options)
    first = _REASON.split(re.sub(r"(?<=\b\w)\. (?!\s*\0|(?i:or|and)\b)", "\n", text))[0]
    named = _labels(first, options)
    for line in text.splitlines()[1:] if named and rest.startswith("\n") else ():
        if not (label := _leading_label(line, options)):
            break
        named.add(label)
    return named


def _named(text: str, options: Options) -> set[str]:
    return _labels(_without_texts(text.strip(), options), options)


def _without_texts(text: str, options: Options) -> str:
    """Each option's text as its label between NULs, so that "Vitamin A" does not name A."""
    labels: dict[str, str] = {}
    for label, own in options.items():
        if plain(own) and own.upper() not in options:
            labels.setdefault(plain(own), label)
    exact = {own: label for label, own in reversed(options.items())}
    texts = [r"\s+".join(map(re.escape, own.split())) for own in sorted(labels, key=len)[::-1]]
    pattern = rf"(?<![\w.-])(?:{'|'.join(texts) or '(?!)'})(?!\w|[.,/]\d)"

    def marked(found: re.Match[str]) -> str:
        label = exact.get(found[0]) or labels.get(plain(found[0]))
        # Options may share a text, and the label before it says which is meant.
        before = re.search(r"\b(\w)\W{1,3}\Z", text[max(found.start() - 5, 0) : found.start()])
        if before and plain(options.get(before[1].upper(), "")) == plain(found[0]):
            label = before[1].upper()
        return f"\0{label}\0"

    return re.sub(pattern, marked, text, flags=re.IGNORECASE)


def _labels(text: str, options: Options) -> set[str]:
    """Labels win over texts, except for a text that stands as a label's own or as another."""
    by_text = set(re.findall(r"\0(\w+)\0", text))
    beside = set(re.findall(r"(?:\b\w[.):]? ?[-:(]? ?|\b(?:or|and) )\0(\w+)\0", text))
    bare = _WORD.sub("", re.sub(r"\0\w+\0", "~", text))
    if alone := re.fullmatch(r"\W*([a-z])(?:\W*|[.):] ~.*)", bare, re.DOTALL):
        bare = alone[1].upper()
    bare = re.sub(r"\(([a-z])\)|\b(?i:option|choice) ([a-z])\b", lambda m: m[0].upper(), bare)
    words = re.findall(r"(?<![\w.])(?:[A-Z]+|\d+)(?!\w|\.\d)", bare)
    if len(words) == 1 and bare.strip(" .()") == words[0] and set(words[0]) <= set(options):
        words = words if words[0] in options else list(words[0])  # "AC" names two
    by_label = set(words) & set(options)
    return by_label | beside if by_label else by_text


def _leading_label(text: str, options: Options) -> str | None:
    found = re.match(r"[\s*-]*[(\[]?(\w\d?)(?:[)\]:]|\.(?!\d)|[ \t]*(?:\n|\Z))", text)
    return found[1].upper() if found and found[1].upper() in options else None


def _unmarked(text: str) -> str:
    return _MARKUP.sub(lambda found: found[1] or "", text.replace("\0", ""))
