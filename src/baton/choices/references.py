"""Which option a row's reference names."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from baton.choices.options import Options, cell_text, plain, unpacked
from baton.errors import DataError


class References:
    """Reads references as labels. One row cannot tell an index from a text, but its set can."""

    def __init__(self, rows: Iterable[tuple[Hashable, Any, Options]]) -> None:
        """Each row is its set's key, its reference and its options."""
        fitting: dict[Hashable, list[set[str]]] = defaultdict(list)
        for key, answer, options in rows:
            if readings := _readings(answer, options):
                fitting[key].append(set(readings))
        self._fitting = {key: set.intersection(*sets) for key, sets in fitting.items()}

    def label(self, key: Hashable, answer: Any, options: Options) -> str:
        own = _readings(answer, options)
        fitting = self._fitting.get(key) or {"label", "from 0", "text"}
        readings = {name: label for name, label in own.items() if name in fitting}
        if not readings:
            known = f"options are {', '.join(options)}" if options else "row lists no options"
            raise DataError(
                f"The reference is {answer!r:.80}, but the {known}. It should be one option's "
                "letter, its index from 0 or its text. Correct the row, or set data.answer_key to "
                "the column that holds the reference."
            )
        first, label = next(iter(readings.items()))
        if first == "from 0" and isinstance(answer, str) and readings.get("text", label) != label:
            raise DataError(
                f"The reference is {answer!r}, which is option {label} as an index, but option "
                f"{readings['text']} as a text. Give the references as letters."
            )
        return label


def _readings(answer: Any, options: Options) -> dict[str, str]:
    """The label that each way of reading a reference gives, with the likeliest first."""
    if isinstance(answer := unpacked(answer) if _is_list(answer) else answer, list | tuple):
        answer = answer[0] if len(answer) == 1 else None
    text, labels = cell_text(answer), list(options)
    found: dict[str, str | None] = dict.fromkeys(("label", "from 0", "text", "from 1"))
    named = re.fullmatch(r"[(\[]?(\w\d?)(?:[.):\]]\s*(.*))?", text, re.DOTALL)
    if named and isinstance(answer, str) and (label := named[1].upper()):
        fits = label in options and plain(named[2] or options[label]) == plain(options[label])
        found["label"] = label if fits or (not options and label.isalpha()) else None
    if re.fullmatch(r"\d\d?", text):
        found["from 0"] = dict(enumerate(labels)).get(int(text))
        found["from 1"] = dict(enumerate(labels, 1)).get(int(text))
    same = [label for label in labels if options[label] == text]
    same += [label for label in labels if plain(options[label]) == plain(text)]
    found["text"] = same[0] if same and text else None
    return {name: label for name, label in found.items() if label}


def _is_list(answer: Any) -> bool:
    return not isinstance(answer, str) or re.fullmatch(r"""\[["']\w["']\]""", answer) is not None
