"""What each built-in engine provides in its host process, and what it is started with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from transformers import PreTrainedModel

from baton.engines.adapters import AdapterLayout
from baton.engines.sharing import SharedTensors
from baton.errors import ConfigError
from baton.model.configs import first_setting
from baton.model.routing import is_experts
from baton.records import Request
from baton.sampler.interface import EngineSettings

_SPARE_TOKENS = 512  # engines round a sequence up to whole blocks, and keep one for themselves


class Sampled(NamedTuple):
    """The tokens that an engine has sampled for a request."""

    token_ids: list[int]
    logprobs: list[float]
    routes: bytes = b""  # as in a `Completion`


class Abilities(NamedTuple):
    """What an engine can do beyond `EngineBackend`, with the methods that it then has."""

    on_device: bool = False  # `load` takes `DeviceTensors`, and `try_on_device` tries some out
    discards: bool = False  # `discard` is a `release` that keeps no weights
    takes_adapter: bool = False  # `load_adapter` takes the factors of the launch's adapter
    adapter_fault: str | None = None  # why it does not, if it takes others


class EngineBackend(Protocol):
    """An adapter of one engine, which its module's `start(launch)` returns.

    `HostedEngine` keeps the order of calls, and has checked names and shapes. One that is launched
    with `has_images` also has `add_image` and `drop_image`, for a `PixelSender`.
    """

    abilities: Abilities

    async def generate(self, key: str, request: Request) -> Sampled: ...

    async def abort(self, keys: list[str]) -> None:
        """Have these calls of `generate` return what they have. Some may have ended already."""

    async def release(self) -> None:
        """Free device memory, and keep the weights on the host."""

    async def begin(self) -> None:
        """Also called after an update that was given up half-way."""

    async def load(self, tensors: SharedTensors) -> None: ...

    async def finish(self) -> None:
        """All weights have been loaded."""

    async def resume(self) -> None:
        """Take back what `release` freed, and drop the prefix cache."""

    def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class EngineLaunch:
    """All that an adapter needs to start its engine."""

    name: str
    settings: EngineSettings
    token_bytes: int  # of the KV cache, over all ranks
    adapter: AdapterLayout | None = None  # with the layers named as in the model's files
    routed_layers: tuple[int, ...] = ()  # the numbers of those with a router, if routes are wanted

    @classmethod
    def of(cls, name: str, settings: EngineSettings, skeleton: PreTrainedModel) -> "EngineLaunch":
        text = skeleton.config.get_text_config(decoder=True)
        heads, ranks = first_setting(text, "num_attention_heads") or 0, len(settings.devices)
        if heads % ranks:
            raise ConfigError(
                f"rollout.tensor_parallel is {ranks}, but the model has {heads} attention heads. "
                f"Set it to a divisor of {heads}."
            )
        width = first_setting(text, "global_head_dim", "head_dim") or text.hidden_size // (
            heads or 1
        )
        # With more ranks than key heads, each rank holds a copy of one.
        key_heads = max(first_setting(text, "num_key_value_heads") or heads, ranks)
        values = 2 * key_heads * width
        if latent := first_setting(text, "kv_lora_rank"):  # which each rank holds whole
            values = (latent + text.qk_rope_head_dim) * ranks
        token_bytes = text.num_hidden_layers * values * settings.dtype.itemsize
        routed = _routed_layers(skeleton) if settings.wants_routes else ()
        return cls(name, settings, token_bytes, routed_layers=routed)

    @property
    def dtype(self) -> str:
        return str(self.settings.dtype).removeprefix("torch.")

    @property
    def ranks(self) -> int:
        return len(self.settings.devices)

    @property
    def cache_tokens(self) -> int:
        asked = self.settings.cache_bytes // self.token_bytes
        return max(asked, self.settings.max_tokens + _SPARE_TOKENS)

    def arguments(self, fixed: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
        """The user's arguments for the engine, between those that they may and may not change."""
        given = self.settings.kwargs
        if taken := sorted(name for name in fixed.keys() & given if given[name] != fixed[name]):
            raise ConfigError(
                f"rollout.engine_kwargs has {', '.join(taken)}, which baton sets for {self.name} "
                "from its own settings or needs for exact log-probabilities. Remove it."
            )
        return {**defaults, **given, **fixed}


def _routed_layers(skeleton: PreTrainedModel) -> tuple[int, ...]:
    paths = (path for path, module in skeleton.named_modules() if is_experts(path, module))
    return tuple(int(next(filter(str.isdigit, path.split(".")))) for path in paths)
