"""Guess a response's next tokens from what followed its last ones elsewhere.

A pass over few rows takes as long as reading the weights does, so further rows are nearly free.
"""

from collections.abc import Collection, Iterable

from baton.records import TokenIds
from baton.sampler.engine import Job

_MATCHES = (6, 4, 3, 2)  # lengths of the ending that is looked for, in this order


class Drafter:
    """Looks in a response's prompt, in itself and in its siblings, ended ones too."""

    def __init__(self) -> None:
        self._ended: dict[TokenIds, list[str]] = {}

    def end(self, job: Job, running: Iterable[Job]) -> None:
        stem = _stem(job)
        if any(other.stem == job.stem and _stem(other) == stem for other in running):
            self._ended.setdefault(stem, []).append(_text(job)[job.stem :])
        else:
            self._ended.pop(stem, None)

    def propose(self, jobs: Collection[Job], rows: int) -> None:
        """Give jobs drafts, so that the pass has at most so many `rows`."""
        if (spare := rows - len(jobs)) <= 0:
            return
        texts, stems = {job: _text(job) for job in jobs}, {job: _stem(job) for job in jobs}
        found = {}
        for job, text in texts.items():
            siblings = [texts[other] for other in jobs if other is not job]
            siblings += self._ended.get(stems[job], [])
            found[job] = _continuation(text, [text, *siblings])
        # Each further token of a draft is less likely to count, so the rows go round.
        for ahead in range(spare):
            for job, guess in found.items():
                room = job.request.max_tokens - len(job.tokens) - 1
                if spare and ahead < min(len(guess), room):
                    job.draft.append(ord(guess[ahead]))
                    spare -= 1


def _continuation(text: str, sources: list[str]) -> str:
    """A longer match earns a longer draft."""
    for length in _MATCHES:
        ending = text[-length:]
        for source in sources:
            if (at := source.rfind(ending, 0, -1)) >= 0:
                return source[at + len(ending) :][:length]
    return ""


def _stem(job: Job) -> TokenIds:
    return job.request.prompt_ids[: job.stem]


def _text(job: Job) -> str:
    """A character for each token, since searching a string is fast."""
    return "".join(map(chr, (*job.request.prompt_ids, *job.tokens)))
