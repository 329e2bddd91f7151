"""Check that a run which an earlier baton began still has the same prompts and scores.

Its settings have no `reading` version. The fingerprint of its prompts covers their contents, and
this covers the rest: how they are rendered, decoded and scored.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from baton.chat.messages import Content, Notes
from baton.chat.renderer import Renderer
from baton.errors import ConfigError
from baton.loops.loop import Loop
from baton.plan import Plan
from baton.reasoning import opened_by
from baton.records import LastTurn, Prompt, Rollout, StopReason
from baton.rewards.builtin import BUILTIN_REWARDS
from baton.rewards.scorer import Scorer
from baton.run.resume import Start
from baton.run.settings import UPGRADE_ADVICE, has_usual_answer, is_earlier
from baton.support.aio import run_sync
from baton.support.template_date import at_date

Line = Mapping[str, Any]  # of a file in rollouts/

_RESCORED = 2048  # of the newest responses
_OUTAGE = re.compile(r"ConnectionError|ConnectError|ConnectTimeout|judge\.retries=\d+ used up")


def checked(start: Start, loop: Loop[Any], folder: Path) -> Start:
    """`start`, with a note on what was found. Raises ConfigError rather than join two runs."""
    if start.is_finished or not start.checkpoint or not is_earlier(start.settings):
        return start
    plan = loop.plan
    # A branch finds the responses in the folder of the run that it leaves.
    home = folder if (folder / "rollouts").is_dir() else Path(start.settings["output_dir"])
    newest = (line for step in range(start.step, 0, -1) for line in _stored(home, step))
    lines = list(islice(newest, _RESCORED))
    before, now = start.settings.get("reward.function"), plan.config.reward.functions
    before = before if isinstance(before, list) else [before]
    builtins = [name for name in BUILTIN_REWARDS if name in now and name in before]
    found = [*_of_prompts(loop), *_of_texts(plan, lines), *_of_failures(start, home)]
    for name in builtins:
        found += _of_builtin(name, loop, lines, start.settings)
    if found and not plan.config.checkpoint.allow_changes:
        raise ConfigError(
            f"{start.checkpoint} is of a run that an earlier baton began, and its prompts or "
            f"scores would now differ: {'; '.join(found)}. {UPGRADE_ADVICE}"
        )
    notes = [f"  From here on the run differs: {each}" for each in found]
    if builtins and not found:
        notes.append(
            f"  The reward {' and '.join(builtins)} has changed since the run began, and may score "
            f"new responses differently. The {len(lines)} newest stored ones keep their scores."
        )
    return replace(start, notes=[*start.notes, *notes])


def _stored(folder: Path, step: int) -> Iterator[Line]:
    with suppress(OSError, ValueError), (folder / f"rollouts/step_{step}.jsonl").open("rb") as file:
        yield from map(json.loads, file)


def _of_prompts(loop: Loop[Any]) -> Iterator[str]:
    plan = loop.plan
    config, tokenizer = plan.config.data, plan.source.tokenizer
    encoder = Renderer(config, tokenizer, Notes(), is_checked=True)

    def is_as_before(prompt: Prompt) -> bool:
        """It was the prompt's column alone, handed to the template as it stood."""
        if prompt.images:  # which it refused, or took for other text
            return False
        if prompt.is_joined or prompt.system or prompt.read & {"functions", "function"}:
            return False
        if plan.config.judge.url and not has_usual_answer(prompt, config.answer_key):
            return False  # the judge is shown a reference that it was not
        if config.system_prompt and not encoder.shows_system:  # it was left out
            return False
        if encoder.is_raw or (
            prompt.columns and isinstance(prompt.content, str) and not prompt.template_kwargs
        ):
            return True
        chat = encoder.chat(Content(prompt.origin, prompt.content, None))
        is_prefill = chat[-1]["role"] == "assistant"
        with suppress(Exception):  # a template is a program, and may raise anything
            text = tokenizer.apply_chat_template(
                chat,
                add_generation_prompt=not is_prefill,
                continue_final_message=is_prefill,
                tokenize=False,
                chat_template=at_date(tokenizer.get_chat_template(tools=prompt.tools or None)),
                **config.template_kwargs | ({"tools": prompt.tools} if prompt.tools else {}),
            )
            return encoder.tokenize([text]) == [prompt.token_ids]
        return False

    prompts = [row for row in (*loop.train, *loop.val) if isinstance(row, Prompt)]
    if encoder.variables({}) != config.template_kwargs:
        [(ids, _)] = encoder.encode([Content("data.template_kwargs", "Hello", None)])
        prompts.append(Prompt(0, "data.template_kwargs", "Hello", ids))
    held_out = (row for row in loop.val if row.is_joined)
    if other := next((p for p in prompts if not is_as_before(p)), None) or next(held_out, None):
        yield f"the model gets another prompt from {other.origin}"


def _of_texts(plan: Plan, lines: Sequence[Line]) -> Iterator[str]:
    for line in (line for line in lines if "messages" not in line):
        ids = line["response_ids"][: -1 if line["stop_reason"] == StopReason.STOP else None]
        if plan.source.decode_following(ids) != line["response"]:
            yield "responses keep their first space, which the reward did not get"
            return


def _of_failures(start: Start, folder: Path) -> Iterator[str]:
    """An outage is still left out."""
    failed = 0
    for step in (s for s in map(json.loads, start.metrics.splitlines()) if s.get("reward/failed")):
        errors = (line["reward_error"] or "" for line in _stored(folder, int(step["step"])))
        failed += step["reward/failed"] - sum(bool(_OUTAGE.search(error)) for error in errors)
    if failed:
        yield f"a response that makes its reward fail, as {failed:g} did, is no longer left out"


def _of_builtin(name: str, loop: Loop[Any], lines: Sequence[Line], before: Line) -> Iterator[str]:
    plan, prompts = loop.plan, {str(prompt.index): prompt for prompt in loop.train}
    weight = (before.get("reward.weights") or [1])[0] or 1
    pairs = [
        (_rollout(plan, prompt, line), line["reward_extras"].get(name, line["reward"] / weight))
        for line in lines
        if line["reward"] is not None and (prompt := prompts.get(line["group"].partition("-")[2]))
    ]
    if not pairs:
        yield f"the reward {name} has changed, and no stored response is left to try it on"
        return
    reward = plan.config.reward
    with Scorer(reward.model_copy(update={"function": name, "weights": None})) as scorer:

        async def count() -> int:
            return sum([(await scorer.score([each]))[0].value != then for each, then in pairs])

        if differing := run_sync(count()):
            yield f"{name} scores {differing} of its {len(pairs)} newest responses differently"


def _rollout(plan: Plan, prompt: Prompt, line: Line) -> Rollout:
    said = [m["content"] for m in line.get("messages", ()) if m["role"] == "assistant"]
    is_ended = line["stop_reason"] != StopReason.LENGTH
    opened = opened_by(plan.source.decode(line["prompt_ids"]))
    return Rollout(
        id=line["id"],
        group=line["group"],
        prompt=prompt,
        response=line["response"],
        response_ids=(),
        response_mask=(),
        logprobs=(),
        policy_versions=(),
        stop_reason=StopReason(line["stop_reason"]),
        episode_end=LastTurn(opened + (said[-1] if said else line["response"]), is_ended),
    )
