"""A run's values as JSON."""

import json
from collections.abc import Mapping
from typing import Any

from baton.config.callables import callable_name
from baton.records import Rollout
from baton.support.secrets import hide


def rollout_line(rollout: Rollout) -> dict[str, Any]:
    return {
        "id": rollout.id,
        "group": rollout.group,
        "prompt": rollout.prompt.content,
        "response": rollout.response,
        "reward": rollout.score.value,
        "reward_extras": dict(rollout.score.extras),
        "reward_error": rollout.score.error and hide(rollout.score.error),
        "advantage": rollout.advantage,
        "stop_reason": rollout.stop_reason,
        "prompt_ids": rollout.prompt.token_ids,
        "response_ids": rollout.response_ids,
        "response_mask": rollout.response_mask,
        "logprobs": rollout.logprobs,
        "policy_versions": rollout.policy_versions,
    } | (_of_episode(rollout) if rollout.messages else {})


def _of_episode(rollout: Rollout) -> dict[str, Any]:
    return {
        "messages": rollout.messages,
        "message_spans": rollout.message_spans,
        "turns": rollout.turns,
        "restarts": rollout.restarts,
    }


def plain(value: Any) -> Any:
    """What JSON gives back for `value`."""
    return json.loads(json.dumps(value, default=describe, skipkeys=True))


def describe(value: Any) -> Any:
    """A stand-in for a value that JSON has no form for."""
    if callable(value):
        name = getattr(value, "__name__", type(value).__name__).strip("<>")
        return callable_name(value) or f"<{name}, passed from Python>"
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
