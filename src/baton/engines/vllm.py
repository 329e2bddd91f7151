"""vLLM's `LLMEngine`, stepped on the host's event loop."""

import asyncio
import os
from math import prod
from typing import Any, NamedTuple

import torch
from vllm import CompletionOutput, EngineArgs, LLMEngine, SamplingParams
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine import FinishReason

from baton.engines.backend import Abilities, EngineLaunch, Sampled
from baton.engines.routes import routes_of
from baton.engines.sharing import DeviceTensors, SharedTensors
from baton.engines.vllm_images import ARGUMENTS, item_of, prompt_of
from baton.engines.vllm_lora import VllmAdapter, lora_arguments, why_not
from baton.engines.vllm_sampling import processor_for
from baton.engines.weights import refuse_missing
from baton.errors import ConfigError, SyncError, TrainingError
from baton.records import Request

_USE = UsageContext.LLM_CLASS  # only for a known use does vLLM fit its batch limits to the device
_BLOCK_TOKENS = 256  # the most that a hybrid's block is rounded up by
_SPARE_STATES = 4  # a sequence holds two, its keys end in a part of a block, and vLLM keeps one


def start(launch: EngineLaunch) -> "Vllm":
    settings, on_cpu = launch.settings, current_platform.is_cpu()
    fixed = {
        "model": settings.model.path,
        "trust_remote_code": settings.model.trust_remote_code,
        "dtype": launch.dtype,
        "tensor_parallel_size": launch.ranks,
        "pipeline_parallel_size": 1,
        "data_parallel_size": 1,
        "distributed_executor_backend": "mp" if launch.ranks > 1 else "uni",
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "enable_sleep_mode": settings.colocated and not on_cpu,
        "worker_extension_cls": "baton.engines.vllm_worker.Updates",
        "logits_processors": None,  # until vLLM has chosen its model runner
        "logprobs_mode": "processed_logits",
    }
    if launch.routed_layers:
        fixed["enable_return_routed_experts"] = True
    if settings.has_images:
        fixed |= ARGUMENTS
    defaults = {
        "max_model_len": settings.max_tokens,
        "enable_prefix_caching": True,
        "enforce_eager": on_cpu,
        "disable_log_stats": True,
        "language_model_only": not settings.has_images,  # a tower then takes no memory
    }
    if on_cpu:
        defaults["block_size"] = 32  # with 128, short sequences would waste most of the cache
    if "gpu_memory_utilization" not in settings.kwargs:
        defaults["kv_cache_memory_bytes"] = launch.cache_tokens * launch.token_bytes // launch.ranks
        # With a cache of a given size, this is only the share that must be free at the start.
        defaults["gpu_memory_utilization"] = 0.01
    arguments = launch.arguments(fixed, defaults)
    if on_cpu and arguments["enforce_eager"]:
        # vLLM would still compile some helpers, which takes most of a minute.
        os.environ["TORCH_COMPILE_DISABLE"] = "1"
        torch.compiler.set_stance("force_eager")
    layout, fault = launch.adapter, None
    if layout and arguments.get("enable_lora") is False:
        fault = "rollout.engine_kwargs.enable_lora is false"
    elif layout and not (fault := why_not(layout, arguments)):
        arguments = lora_arguments(layout) | arguments
    config = _config(arguments)
    if config.model_config.is_hybrid and "kv_cache_memory_bytes" in defaults:
        config = _config(arguments | _room_for_states(launch, config) | dict(settings.kwargs))
    if config.speculative_config:
        raise ConfigError(
            "rollout.engine_kwargs turns on speculative decoding, with which vLLM's draws and "
            "log-probabilities are not those that baton needs. Remove it."
        )
    processor = processor_for(config)
    config.model_config.logits_processors = [f"{processor.__module__}:{processor.__name__}"]
    engine = LLMEngine.from_vllm_config(
        config, _USE, disable_log_stats=arguments["disable_log_stats"]
    )
    adapter = VllmAdapter(engine, layout) if layout and not fault else None
    fault = adapter.fault() if adapter else fault
    abilities = Abilities(
        on_device=True,
        # LoRA and quantized layers hold device memory that no update would fill again.
        discards=not (config.lora_config or config.model_config.quantization),
        takes_adapter=bool(layout and not fault),
        adapter_fault=fault,
    )
    adapter = adapter if abilities.takes_adapter else None
    return Vllm(engine, abilities, adapter, launch)


def _config(arguments: dict[str, Any]) -> VllmConfig:
    try:
        return EngineArgs(**arguments).create_engine_config(_USE)
    except ValueError as error:
        if "AuxOutput" not in str(error):
            raise
        raise ConfigError(
            "train.replay_routing is true, but vLLM tells its routing only with prefix caching and "
            "its V2 model runner, which is the default on a GPU. Remove the key, or set "
            f"rollout.engine=native.\n{error}"
        ) from None


def _room_for_states(launch: EngineLaunch, config: VllmConfig) -> dict[str, int]:
    """A hybrid's blocks are each as large as a layer's state, however short a sequence is.

    With CUDA graphs, vLLM also refuses to start with fewer blocks than `max_num_seqs`.
    """
    model = config.model_config
    kind, _ = model.registry.resolve_model_cls(model.architectures, model_config=model)
    shapes = kind.get_mamba_state_shape_from_config(config)
    dtypes = kind.get_mamba_state_dtype_from_config(config)
    layer = sum(prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True))
    token = launch.token_bytes // launch.ranks
    state = layer * model.get_total_num_hidden_layers() + _BLOCK_TOKENS * token
    least = launch.settings.max_tokens * token + _SPARE_STATES * state
    size = max(config.cache_config.kv_cache_memory_bytes, least)
    sequences = min(config.scheduler_config.max_num_seqs, size // state)
    return {"kv_cache_memory_bytes": size, "max_num_seqs": sequences}


class _Generation(NamedTuple):
    result: asyncio.Future[Sampled]
    inner_id: str  # vLLM's own for the request
    request: Request


class Vllm:
    """The `EngineBackend` for vLLM."""

    def __init__(
        self,
        engine: LLMEngine,
        abilities: Abilities,
        adapter: VllmAdapter | None,
        launch: EngineLaunch,
    ) -> None:
        self._routed_layers, self._has_tower = launch.routed_layers, launch.settings.has_images
        self._lacks_tower = self._has_tower  # so the next update must bring all of that too
        self._images: dict[str, Any] = {}  # by digest
        self.abilities, self._engine, self._adapter = abilities, engine, adapter
        self._options = processor_for(engine.vllm_config).options
        self._jobs: dict[str, _Generation] = {}
        self._stepper: asyncio.Task[None] | None = None
        self._released: list[str] = []
        self._is_loading = False  # whether this update has brought any of the model's own weights
        self._failure: Exception | None = None

    async def generate(self, key: str, request: Request) -> Sampled:
        if self._failure:
            raise self._failure
        params = SamplingParams(
            **self._options(request),
            logprobs=0,
            flat_logprobs=True,
            max_tokens=request.max_tokens,
            stop_token_ids=list(request.stop_ids),
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,  # others cost host time at every token
        )
        prompt = prompt_of(request, self._images)
        lora = self._adapter and self._adapter.request
        inner_id = self._engine.add_request(key, prompt, params, lora_request=lora)
        result = asyncio.get_running_loop().create_future()
        self._jobs[key] = _Generation(result, inner_id, request)
        if self._stepper is None or self._stepper.done():
            self._stepper = asyncio.create_task(self._step_all())
        return await result

    async def abort(self, keys: list[str]) -> None:
        keys = [key for key in keys if key in self._jobs]
        for key in keys:  # `LLMEngine` gives no output for what it aborts
            state = self._engine.output_processor.request_states[self._jobs[key].inner_id]
            self._end(key, state.make_request_output([], None, FinishReason.ABORT, None).outputs[0])
        self._engine.abort_request(keys)

    async def add_image(self, digest: str, tensors: SharedTensors) -> None:
        self._images[digest] = item_of(tensors.open())

    async def drop_image(self, digest: str) -> None:
        self._images.pop(digest, None)

    async def release(self) -> None:
        self._sleep(level=1)

    async def discard(self) -> None:
        self._sleep(level=2)
        self._lacks_tower = self._has_tower

    async def begin(self) -> None:
        self._drain()
        self._take_back("weights")
        self._is_loading = False

    async def try_on_device(self, tensors: DeviceTensors) -> str | None:
        faults = self._engine.collective_rpc("baton_try_on_device", args=(tensors,))
        return next(filter(None, faults), None)

    async def load(self, tensors: SharedTensors | DeviceTensors) -> None:
        if not self._is_loading:
            self._engine.collective_rpc("baton_begin", args=(self._lacks_tower,))
            self._is_loading = True
        self._engine.collective_rpc("baton_load", args=(tensors,))

    async def load_adapter(self, tensors: SharedTensors) -> None:
        assert self._adapter
        self._adapter.load(tensors.open())

    async def finish(self) -> None:
        for missing in self._engine.collective_rpc("baton_finish"):
            refuse_missing(missing)
        self._lacks_tower = False

    async def resume(self) -> None:
        self._drain()
        self._take_back("weights")
        self._take_back("kv_cache")
        if self._has_tower:
            self._engine.reset_encoder_cache()
        if not self._engine.reset_prefix_cache():
            raise SyncError(
                "vLLM refused to drop its prefix cache, which older weights have filled. Set "
                "rollout.engine_kwargs.enable_prefix_caching=false."
            )

    def close(self) -> None:
        self._engine.engine_core.shutdown()

    def _drain(self) -> None:
        """With async scheduling, a batch may be queued still for requests that have ended."""
        if self._failure:
            raise self._failure
        while self._engine.engine_core.engine_core.batch_queue:
            self._engine.step()

    def _sleep(self, level: int) -> None:
        self._drain()
        if not self._released:
            self._engine.sleep(level=level)
            self._released = ["weights", "kv_cache"]

    def _take_back(self, tag: str) -> None:
        if tag in self._released:
            self._engine.wake_up([tag])
            self._released.remove(tag)

    async def _step_all(self) -> None:
        try:
            while self._jobs:
                for output in self._engine.step():
                    asked = self._jobs[output.request_id].request
                    if asked.images and tuple(output.prompt_token_ids) != asked.prompt_ids:
                        raise TrainingError("vLLM changed the tokens of a prompt with images.")
                    self._end(output.request_id, output.outputs[0])
                await asyncio.sleep(0)
        except Exception as error:
            self._failure = error  # its scheduler is left in the middle of a step
            while self._jobs:
                self._jobs.popitem()[1].result.set_exception(error)

    def _end(self, key: str, output: CompletionOutput) -> None:
        tokens, flat = list(output.token_ids), output.logprobs
        if flat.token_ids != tokens:
            raise TrainingError("vLLM gave log-probabilities of other tokens than it sampled.")
        request, routes = self._jobs[key].request, b""
        if tokens and request.wants_routes and self._routed_layers:
            passed = len(request.prompt_ids) + len(tokens) - 1
            routes = routes_of(output.routed_experts, passed, self._routed_layers)
        self._jobs.pop(key).result.set_result(Sampled(tokens, flat.logprobs, routes))
