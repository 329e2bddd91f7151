"""Which engines take a model's images, and the refusal of those that do not."""

from collections.abc import Mapping
from typing import Any

from baton.engines.adapters import AdapterLayout
from baton.errors import ConfigError
from baton.model.loading import ModelSource
from baton.records import Completion, Request
from baton.sampler.interface import InferenceEngine
from baton.support.callables import is_user_code, load_callable

# The model types whose inputs `vllm_images` can lay out.
_IN_VLLM = (
    *("gemma3", "glm4v", "idefics3", "smolvlm"),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
)


def image_refusal(
    name: str, source: ModelSource, kwargs: Mapping[str, Any], *, on_cpu: bool = False
) -> str | None:
    """The error for an image that is meant for this engine, or None if it takes images."""
    config, fix = source.config, "Set rollout.engine=native."
    if is_user_code(name):
        if getattr(load_callable(name, "rollout.engine"), "takes_images", False):
            return None
        cause = "it does not say that it reads `request.images`"
        fix = "If it does, give that function or class `takes_images = True`. If not, use native."
    elif name != "vllm":
        cause, fix = "baton gives it text only", "Set rollout.engine to native or vllm."
    elif config.model_type not in _IN_VLLM:
        cause = f"baton gives it the images of {', '.join(_IN_VLLM)} only, not {config.model_type}"
    elif kwargs.get("language_model_only"):
        cause, fix = "rollout.engine_kwargs.language_model_only is true", "Remove that."
    elif config.model_type == "gemma3" and config.mm_tokens_per_image > (
        1 if on_cpu else config.text_config.sliding_window
    ):
        where = "on a CPU" if on_cpu else "with so short a sliding window"
        cause = f"{where} it would not let the tokens of a Gemma 3 image see each other"
    else:
        return None
    return f"The run has images, but rollout.engine is {name}, and {cause}. {fix}"


def check_takes_images(name: str, source: ModelSource, kwargs: Mapping[str, Any]) -> None:
    """Before any worker starts, for a run that is known to have images."""
    if name != "native" and (refusal := image_refusal(name, source, kwargs)):
        raise ConfigError(refusal)


def guarded(
    engine: InferenceEngine, name: str, source: ModelSource, adapter: AdapterLayout | None
) -> Any:
    """A user's engine, which gets an image only if it can read it as the learner does."""
    refusal = image_refusal(name, source, {})
    if not refusal and adapter and adapter.frozen:
        refusal = (
            f"The run has images, but {name} would read the tower from the base's files, without "
            "the adapter at model.path. Name the merged model, or set model.train_tower=true."
        )
    return _TextOnly(engine, refusal) if refusal else engine


class _TextOnly:
    def __init__(self, engine: InferenceEngine, refusal: str) -> None:
        self._engine, self._refusal = engine, refusal

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    async def generate(self, request: Request) -> Completion:
        if request.images:
            raise ConfigError(self._refusal)
        return await self._engine.generate(request)
