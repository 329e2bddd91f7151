"""The plan and the loop of `baton sft`. The rest of its workflow is that of any run."""

from collections.abc import Sequence
from functools import partial

from baton import algorithms
from baton.config import Config
from baton.controller import WorkerGroup
from baton.data import Conversation, load_conversations
from baton.errors import ConfigError
from baton.learner import Objective
from baton.loops.sft import SftTrainer
from baton.loops.stop import Stop
from baton.model import ModelSource
from baton.model.architectures import attention_span, context_tokens
from baton.runner.companions import find_companions
from baton.runner.layouts import parallel_of
from baton.runner.method import Method
from baton.runner.plan import (
    Plan,
    check_embedded,
    check_places,
    filled_in,
    prompts_per_step,
    run_length,
    with_exact_dtype,
)
from baton.runner.resume import Start
from baton.runner.saver import Saver
from baton.sync.config import CheckpointEngineConfig
from baton.tracking import Observer
from baton.workers.group import GroupLearner

DEFAULT_ROWS_PER_STEP = 32

# With an advantage of 1 for every token, the policy gradient is that of the cross-entropy.
_MEAN = partial(algorithms.response_weights, aggregation="token-mean", max_length=1)
_METHOD = Method(lambda: 1.0, Objective(algorithms.reinforce, _MEAN, temperature=1.0))


def make_sft_plan(config: Config) -> Plan:
    check_places(config)
    source = ModelSource.open(config.model)
    config, context = with_exact_dtype(config, source), context_tokens(source.config)
    limit = config.data.max_row_tokens or context
    if context and limit and limit > context:
        raise ConfigError(
            f"data.max_row_tokens is {limit}, which exceeds the model's context of {context}. "
            "Lower it, or remove it."
        )
    train, dropped = _load(config, source, limit, "train")
    val, dropped_val = _load(config, source, limit, "val")
    per_step = prompts_per_step(config, len(train), dropped, DEFAULT_ROWS_PER_STEP)
    steps = run_length(config, len(train), per_step)
    config, skeleton = filled_in(config, steps, per_step), source.skeleton()
    return Plan(
        config=config,
        steps=steps,
        prompts_per_step=per_step,
        max_response_tokens=0,
        sync=CheckpointEngineConfig(),
        source=source,
        skeleton=skeleton,
        train=[],
        val=[],
        dropped=dropped + dropped_val,
        method=_METHOD,
        companions=find_companions(config, source, skeleton, has_critic=False, tokens=0),
        unread=list(dict.fromkeys(name for row in (*train, *val) for name in row.unread)),
        train_conversations=train,
        val_conversations=val,
    )


def make_sft_trainer(
    plan: Plan, start: Start, group: WorkerGroup, observe: Observer, saver: Saver, stop: Stop
) -> SftTrainer:
    return SftTrainer(
        config=plan.config,
        train=plan.train_conversations,
        val=plan.val_conversations,
        learner=GroupLearner(
            group,
            attention_span(plan.source.config),
            start.step,
            team=parallel_of(plan.config).team,
        ),
        observe=observe,
        save=saver.after,
        stop=stop,
        progress=start.progress,
    )


def tracked_rows(plan: Plan) -> list[tuple[str, str]]:
    """For the trackers' table: the text before the first loss token, and from there on."""
    rows = plan.train_conversations[: plan.config.tracking.samples]
    examples, source = [row.examples()[-1] for row in rows], plan.source
    return [
        (source.decode(e.prompt_ids), source.decode_following(e.response_ids)) for e in examples
    ]


def _load(
    config: Config, source: ModelSource, limit: int | None, name: str
) -> tuple[Sequence[Conversation], int]:
    if (files := getattr(config.data, name)) is None:
        return [], 0
    rows, dropped = load_conversations(
        files, config.data, source.tokenizer, source.stop_ids, limit, f"data.{name}"
    )
    check_embedded(((row.origin, ids) for row in rows for ids, _ in row.sequences), source)
    return rows, dropped
