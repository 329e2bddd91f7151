"""Read and check what a user gives a session, before any worker sees it."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, cast

import torch
from pydantic import ValidationError

from baton.algorithms.calls import names
from baton.chat.renderer import load_jinja
from baton.checkpoint.format import state_folders
from baton.checkpoint.paths import StoragePath
from baton.checkpoint.reader import Checkpoint
from baton.checkpoint.storage import storage_path
from baton.config import Config, RolloutConfig
from baton.config.idle import idle_settings
from baton.data import load_conversations, load_prompts
from baton.errors import CheckpointError, ConfigError, SessionError
from baton.learner import Objective
from baton.model import ModelSource
from baton.model.configs import context_tokens
from baton.model.files import fingerprint
from baton.plan import (
    Generation,
    Plan,
    Workload,
    check_embedded,
    open_policy,
    with_response_limit,
    with_steps,
)
from baton.plan.algorithm import CROSS_ENTROPY, Algorithm, make_objective
from baton.records import Message, Prompt, Rollout, keyed
from baton.rewards.scorer import Scorer
from baton.session.spans import span_fault
from baton.support import secrets

logger = logging.getLogger(__name__)

DEFAULT_PROMPT_TOKENS = 4096
_MODEL = "fingerprint.model"
_FIXED = ("optim.name", "model.lora_rank", "model.lora_alpha", "model.lora_targets")
_TOWER = "model.train_tower"
# These are fixed too, and an earlier baton did not store them.
_WHERE_ABSENT = {_TOWER: False, "model.freeze_routers": False, "model.config": {}}
_WHERE_ABSENT |= {"model.lora_exclude": None}


def session_plan(config: Config, stack: ExitStack) -> Plan:
    """A plan without data, for prompts of up to `data.max_prompt_tokens`."""
    secrets.remember(config.model_dump())
    optim, steps = config.optim, config.train.steps
    if not steps and (optim.schedule != "constant" or optim.warmup_ratio):
        raise ConfigError(
            "A falling optim.schedule and optim.warmup_ratio need the number of steps. Set "
            "train.steps, or give each optim_step its lr."
        )
    generation = Generation.open(config, stack, Scorer.of, needs_reward=False)
    if config.reward.runs_code and generation.scorer.functions:
        generation.scorer.functions.wait_until_loaded()  # which refuses if no sandbox can start
    config, source = open_policy(with_steps(config, steps) if steps else config)
    if template := config.data.chat_template:  # now, as the workers keep it for the export
        source.tokenizer.chat_template = load_jinja(template, "data.chat_template")
    elif not source.tokenizer.chat_template:  # whether images will come is not known
        source.use_processor_template()
    config, room = with_response_limit(config, source)
    wanted = config.data.max_prompt_tokens or DEFAULT_PROMPT_TOKENS
    room = min(wanted, room or wanted)
    for sentence in idle_settings(config):
        logger.warning(sentence)
    has_turns = config.has_agent or bool(config.tools.use)
    has_images = not source.processor.refusal
    workload = Workload(
        longest_prompt=room, prompt_room=room, has_turns=has_turns, has_images=has_images
    )
    algorithm = Algorithm(make_objective(config))
    return Plan.of(config, source, workload, algorithm, generation, 0)


def rollout_config(
    config: Config, n: int | None, max_tokens: int | None, temperature: float | None
) -> RolloutConfig:
    given = {"n": n, "max_tokens": max_tokens, "temperature": temperature}
    keys = dict(zip(("group_size", "max_response_tokens", "temperature"), given, strict=True))
    changes = {key: given[name] for key, name in keys.items() if given[name] is not None}
    try:
        return RolloutConfig.model_validate(dict(config.rollout) | changes)
    except ValidationError as error:
        problem = error.errors()[0]
        name, cause = keys[str(problem["loc"][0])], problem["msg"].removeprefix("Input ")
        raise SessionError(f"{name} is {given[name]!r}, but {cause}.") from None


def read_prompts(prompts: Any, plan: Plan, rollout: RolloutConfig) -> list[Prompt]:
    """As a run reads `data.train`, except that a long prompt is refused and not dropped."""
    each = _listed(prompts, "prompts", "[prompt] for one")
    if any(isinstance(prompt, Mapping) and {"role", "content"} <= prompt.keys() for prompt in each):
        raise SessionError("prompts is one list of messages. Give a list of prompts: [messages].")
    if not each:
        return []
    assert plan.generation and rollout.max_response_tokens
    data, source, agents = plan.config.data, plan.source, plan.generation.agents
    column = data.prompt_key or "prompt"
    rows = [dict(prompt) if isinstance(prompt, Mapping) else {column: prompt} for prompt in each]
    read = load_prompts(
        rows,
        data,
        source.tokenizer,
        None,
        "prompts",
        agents.tools_for,
        source.processor,
        plan.config.reward.runs_code,
    ).prompts
    most = plan.workload.prompt_room + plan.max_response_tokens
    for prompt in read:
        if len(prompt.token_ids) + rollout.max_response_tokens > most:
            is_context = most == context_tokens(source.config)
            fix = "Open it with a higher data.max_prompt_tokens or rollout.max_response_tokens"
            raise SessionError(
                f"{prompt.origin} has {len(prompt.token_ids)} tokens, which with max_tokens "
                f"({rollout.max_response_tokens}) exceeds the {most} that the session has room "
                f"for. {'That is the whole context, so shorten one' if is_context else fix}."
            )
    check_embedded(((p.origin, keyed(p.token_ids, p.images)) for p in read), source)
    plan.generation.scorer.check(read)
    agents.prepare(source, read, plan.workload.prompt_room)
    return read


def read_conversation(messages: list[Message], plan: Plan) -> Rollout:
    source, rows = plan.source, [{"messages": _listed(messages, "messages", "a list of them")}]
    data = plan.config.data.model_copy(
        update=dict.fromkeys(("prompt_key", "answer_key", "prompt_template"))
    )
    [row], _ = load_conversations(
        rows, data, source.tokenizer, source.stop_ids, None, "messages", source.processor
    )
    [rollout] = row.rollouts()
    return replace(rollout, response=source.decode_following(rollout.response_ids))


def checked_rollouts(rollouts: Any, source: ModelSource) -> list[Rollout]:
    each = _listed(rollouts, "rollouts", "[rollout] for one")
    context = context_tokens(source.config)
    vocab_size = source.config.get_text_config(decoder=True).vocab_size
    for place, rollout in enumerate(each):
        if not isinstance(rollout, Rollout):
            raise SessionError(
                f"rollouts[{place}] is a {type(rollout).__name__}. Give a flat list of Rollout: "
                "one group, or [r for group in groups for r in group]."
            )
        fields = {
            n: tuple(getattr(rollout, n)) for n in ("response_ids", "response_mask", "logprobs")
        }
        rollout = each[place] = replace(rollout, **cast(Any, fields))  # a user may have put lists
        ids, tokens = rollout.prompt_ids + rollout.response_ids, len(rollout.response_ids)
        fault = None
        if not rollout.prompt_ids:
            fault = "no prompt, which its first token would have to follow"
        elif len(rollout.response_mask) != tokens or len(rollout.logprobs) not in (0, tokens):
            fault = (
                f"{tokens} response_ids, but {len(rollout.response_mask)} in response_mask and "
                f"{len(rollout.logprobs)} logprobs"
            )
        elif not {0, 1}.issuperset(rollout.response_mask):
            fault = "other values than 0 and 1 in response_mask"
        elif not 0 <= (rollout.temperature or 0) < math.inf:
            fault = f"the temperature {rollout.temperature}"
        elif misfit := span_fault(rollout, source.processor):
            fault = misfit
        elif min(ids) < 0 or max(_keys(rollout)) >= vocab_size:  # an image's token needs no row
            fault = f"a token outside the model's {vocab_size}"
        elif context and len(ids) > context and not rollout.restarts:
            fault = f"{len(ids)} tokens, but the model's context is {context}"
        if fault:
            raise SessionError(f"rollouts[{place}] has {fault}. Mend it, or leave it out.")
    return each


def _keys(rollout: Rollout) -> tuple[int, ...]:
    prompt = keyed(rollout.prompt_ids, rollout.prompt.images)
    return prompt + keyed(rollout.response_ids, rollout.images)


def check_together(together: Any, rollouts: list[Rollout]) -> None:
    if not (isinstance(together, int) and together > 0) or len(rollouts) % together:
        raise SessionError(
            f"together is {together!r}. Give a number that divides the {len(rollouts)} rollouts."
        )
    for start in range(0, len(rollouts), together) if together > 1 else ():
        run = rollouts[start : start + together]
        if len({r.temperature or 1 for r in run}) > 1 or not all(any(r.response_mask) for r in run):
            raise SessionError(
                f"rollouts[{start}:{start + together}] cannot go together. Give rollouts of one "
                "temperature, each with a token whose mask is 1."
            )


def checked_loss(loss: Any) -> str | Callable[..., Any] | None:
    if not (loss is None or isinstance(loss, str) or callable(loss)):
        raise SessionError(f"loss is {loss!r:.80}. Give a built-in loss's name, or a function.")
    return partial(loss) if callable(loss) and type(loss).__hash__ is None else loss


def checked_advantages(
    advantages: Any, rollouts: list[Rollout], objective: Objective, loss: object
) -> list[float | tuple[float, ...]]:
    """For each rollout a number, or one for each of its tokens with mask 1."""
    if advantages is None:
        if loss != CROSS_ENTROPY and "advantages" in names(objective.loss):
            raise SessionError(
                f"The loss needs advantages. Give one for each rollout, or loss={CROSS_ENTROPY!r}."
            )
        return [1.0] * len(rollouts)
    each = _listed(advantages, "advantages", "one for each rollout")
    if len(each) != len(rollouts):
        raise SessionError(
            f"There are {len(each)} advantages for {len(rollouts)} rollouts. Give one for each: a "
            "number, or a list with one for each of its tokens."
        )
    return list(map(_advantage, each, rollouts, range(len(each))))


def _advantage(given: Any, rollout: Rollout, place: int) -> float | tuple[float, ...]:
    mask = rollout.response_mask
    try:
        values = torch.as_tensor(given, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError):
        raise SessionError(f"advantages[{place}] is {given!r:.80}. Give numbers.") from None
    if not values.isfinite().all():
        raise SessionError(
            f"advantages[{place}] has NaN or infinity. Check how you treat a group whose rewards "
            "are all the same, or a group of one."
        )
    if not values.ndim:
        return values.item()
    if values.shape not in ((len(mask),), (sum(mask),)):
        raise SessionError(
            f"advantages[{place}] has the shape {list(values.shape)}, but its rollout has "
            f"{len(mask)} tokens, {sum(mask)} of them with mask 1. Give a number, or one for each."
        )
    return tuple(values.tolist() if len(values) == sum(mask) else compress(values.tolist(), mask))


def check_same_aggregation(before: Objective | None, now: Objective) -> None:
    """One update has one denominator."""
    kinds = [cast(partial, each.weights).keywords["aggregation"] for each in (before or now, now)]
    if kinds[0] != kinds[1]:
        raise SessionError(
            f"This loss is aggregated by {kinds[1]}, but those since the last optim_step by "
            f"{kinds[0]}. Step in between, or set algorithm.aggregation to another for both."
        )


def checked_path(path: str | os.PathLike[str]) -> StoragePath:
    """Workers have their own working folders."""
    if not isinstance(path, str | os.PathLike) or not str(path):
        raise SessionError(f"path is {path!r:.80}. Name a folder or a URL.")
    return storage_path(path if "://" in str(path) else Path(path).expanduser().absolute())


def checked_folder(path: str | os.PathLike[str]) -> Path:
    if "://" in (place := str(checked_path(path))):
        raise SessionError("An export goes to a folder, and not to a URL. Name one.")
    return Path(place)


def check_is_no_runs(place: StoragePath) -> None:
    """A run could not continue from what a session puts in its checkpoint's place."""
    with suppress(OSError, CheckpointError):  # there is none, or saving will say what is wrong
        checkpoint = Checkpoint(place)
        if "run" in checkpoint.parts and "id" in checkpoint.part("run"):
            raise SessionError(f"{place} is a run's checkpoint. Save to another folder.")


def stored_settings(plan: Plan) -> dict[str, Any]:
    """What `load` and `baton export` need to know of the session that saved a checkpoint."""
    config = plan.config
    keys: tuple[str, ...] = ("model.path", "model.trust_remote_code", "model.processor_kwargs")
    keys += (*_FIXED, *_WHERE_ABSENT)
    own = {"command": config.command, _MODEL: fingerprint(config.model.path)}
    return {key: config.get(key) for key in keys} | own


def open_checkpoint(path: str | os.PathLike[str], plan: Plan) -> Checkpoint:
    """Refuses one that would load, but not give the model that was saved."""
    place = checked_path(path)
    try:
        checkpoint = Checkpoint(place) if state_folders(place) else None
        if checkpoint is None or "run" not in checkpoint.parts:
            raise CheckpointError(
                f"{place} holds no checkpoint of a session or a run. Name what save wrote, or a "
                "run's checkpoints/global_step_N."
            )
        before, now = checkpoint.part("run")["settings"], stored_settings(plan)
    except OSError as error:
        raise CheckpointError(f"Cannot load {place}: {error}.") from error
    before, keys = _WHERE_ABSENT | before, (*_FIXED, *_WHERE_ABSENT)
    faults = [
        f"{k} was {before.get(k)} and is now {now[k]}" for k in keys if before.get(k) != now[k]
    ]
    if plan.config.model.lora_rank and before[_MODEL] != now[_MODEL]:
        faults.append(f"its adapter is for the model that was at {before['model.path']}")
    if faults:
        raise CheckpointError(
            f"{place} does not fit this session: {'; '.join(faults)}. Open one with those settings."
        )
    if before[_MODEL] != now[_MODEL] and plan.workload.has_images and not now[_TOWER]:
        text = "%s is of %s, but samplers and exports take the frozen tower of model.path."
        logger.warning(text, place, before["model.path"])
    return checkpoint


def _listed(values: Any, name: str, wanted: str) -> list[Any]:
    if hasattr(values, "columns"):
        raise SessionError(f'{name} is a table. Give a column, or its rows: .to_dict("records").')
    is_single = isinstance(values, str | Mapping) or getattr(values, "ndim", 1) == 0
    if is_single or not isinstance(values, Iterable):
        raise SessionError(f"{name} is a {type(values).__name__}, and not a list. Give {wanted}.")
    return list(values)
