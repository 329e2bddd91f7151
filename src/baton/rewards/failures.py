"""What a response gets when it makes its reward fail. That must never beat a wrong answer."""

from collections.abc import Sequence
from dataclasses import replace

from baton.records import Score


def floored(scores: Sequence[Score]) -> list[Score]:
    """Give each failure the lowest of 0 and of `scores`, in its value and in each further number.

    baton cannot know what a user's reward gives to a wrong answer, but a batch shows it.
    """
    if not any(score.is_failure for score in scores):
        return list(scores)
    least, extras, pred = 0.0, dict[str, float](), None
    for score in scores:
        least = min(least, score.value or 0.0)
        extras |= {name: min(value, extras.get(name, 0.0)) for name, value in score.extras.items()}
        pred = pred if score.pred is None else ""
    return [
        replace(score, value=least, extras=extras | dict(score.extras), pred=pred)
        if score.is_failure
        else score
        for score in scores
    ]
