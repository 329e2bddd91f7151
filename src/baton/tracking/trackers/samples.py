"""The few responses of a step that trackers show as a table."""

from collections.abc import Iterator, Sequence
from itertools import groupby, islice

from baton.records import Rollout
from baton.support.secrets import hide_known
from baton.tracking.trackers.interface import Sample

_TEXT_CHARS = 8000


def of_training(step: int, rollouts: Sequence[Rollout], count: int) -> list[Sample]:
    """The best and the worst response of each of the first groups."""

    def extremes() -> Iterator[Rollout]:
        for group in _groups(rollouts):
            ranked = sorted(group, key=lambda r: (r.score.value is None, -(r.score.value or 0)))
            yield from ranked[:1] + ranked[1:][-1:]

    return [_row(step, "train", rollout) for rollout in islice(extremes(), count)]


def of_validation(step: int, rollouts: Sequence[Rollout], count: int) -> list[Sample]:
    """They are of the same prompts at each step."""
    return [_row(step, "val", group[0]) for group in islice(_groups(rollouts), count)]


def of_texts(step: int, split: str, prompt: str, response: str) -> Sample:
    return {"step": step, "split": split, "prompt": _shown(prompt), "response": _shown(response)}


def _groups(rollouts: Sequence[Rollout]) -> Iterator[list[Rollout]]:
    return (list(group) for _, group in groupby(rollouts, lambda rollout: rollout.group))


def _row(step: int, split: str, rollout: Rollout) -> Sample:
    prompt = rollout.prompt.content
    if not isinstance(prompt, str):
        prompt = "\n".join(f"{each.get('role')}: {each.get('content')}" for each in prompt)
    return of_texts(step, split, prompt, rollout.response) | {
        "reward": None if rollout.score.value is None else float(rollout.score.value),
        "stop_reason": str(rollout.stop_reason),
    }


def _shown(text: str) -> str:
    text, half = hide_known(text).encode(errors="replace").decode(), _TEXT_CHARS // 2
    return text if len(text) <= _TEXT_CHARS else f"{text[:half]} ... {text[-half:]}"
