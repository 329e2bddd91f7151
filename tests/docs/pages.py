"""The README and the pages of docs/, as a Markdown reader sees them."""

import re
import shlex
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [
    "CHANGELOG.md",
    "README.md",
    *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md")),
]
_SHELL = ("", "sh", "bash", "console", "text")
# At a line's start, after a prompt, or handed to a launcher.
_COMMAND = re.compile(r"(?:^|^\$ |&& | -- +)(baton .*)", re.MULTILINE)


@dataclass(frozen=True)
class Example:
    """A block of code, or one `baton` command of a block for the shell."""

    page: str
    line: int
    kind: str  # `command`, or the block's language
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def arguments(self):
        return shlex.split(self.text, comments=True)[1:]

    @property
    def file(self):
        """The name that a block gives itself in its first line."""
        match = re.match(r"# ([\w.]+\.(?:py|yaml))\n", self.text)
        return match and match[1]


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def spans(page, *kinds):
    return [s for token in tokens(page) for s in token.children or () if s.type in kinds]


def fences(page):
    return [token for token in tokens(page) if token.type == "fence"]


def examples(page):
    found = []
    for fence in fences(page):
        line = fence.map[0] + 1
        if fence.info in _SHELL:
            commands = _COMMAND.findall(fence.content.replace("\\\n", ""))
            found += [Example(page, line, "command", " ".join(text.split())) for text in commands]
        else:
            found.append(Example(page, line, fence.info, fence.content))
    return found


def anchors(page):
    """As GitHub makes them from the headings."""
    found = []
    for opening, heading in pairwise(tokens(page)):
        if opening.type == "heading_open":
            text = "".join(span.content for span in heading.children)
            found.append(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-"))
    return {*found, *(f"{name}-{n}" for name in found for n in range(1, found.count(name)))}
