"""TensorRT-LLM's `LLM`. It updates weights only on Ray, so it gets a cluster of its own."""

from contextlib import ExitStack
from typing import Any

import torch
from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm._torch.utils import get_device_uuid
from tensorrt_llm.llmapi import KvCacheConfig, SleepConfig
from tensorrt_llm.llmapi.llm_args import ExecutorMemoryType
from tensorrt_llm.llmapi.rlhf_utils import WorkerExtension
from tensorrt_llm.sampling_params import LogprobMode

from baton.controller.runtime import open_runtime
from baton.device import get_device_name
from baton.engines.backend import Abilities, EngineLaunch, Sampled
from baton.engines.sharing import SharedTensors
from baton.errors import ConfigError
from baton.records import Request

# The others are for allocations during start-up, which sleep does not manage.
_MEMORY_TAGS = [tag.value for tag in ExecutorMemoryType if not tag.name.startswith("INIT_")]


def start(launch: EngineLaunch) -> "Trtllm":
    settings = launch.settings
    fixed = {
        "model": settings.model.path,
        "trust_remote_code": settings.model.trust_remote_code,
        "dtype": launch.dtype,
        "tensor_parallel_size": launch.ranks,
        "pipeline_parallel_size": 1,
        "load_format": "dummy",
        "orchestrator_type": "ray",
        "ray_worker_extension_cls": f"{__name__}.Updates",
        "sleep_config": SleepConfig() if settings.colocated else None,
        "generation_config": "trtllm",  # and not the penalties in the model's files
        "speculative_config": None,  # no update would bring a drafter's weights
    }
    defaults = {
        "max_seq_len": settings.max_tokens,
        "enable_chunked_prefill": True,
        "allreduce_strategy": "NCCL",  # NVIDIA has seen its own spoil runs with several replicas
    }
    arguments = launch.arguments(fixed, defaults)
    # Without a size, the cache would take most of the free memory, also beside a trainer.
    cache = dict(arguments.get("kv_cache_config") or {})
    if "free_gpu_memory_fraction" not in cache:
        cache.setdefault("max_tokens", launch.cache_tokens)
    arguments["kv_cache_config"] = KvCacheConfig(**{"enable_block_reuse": True} | cache)
    with ExitStack() as cleanup:
        # TensorRT-LLM would join any cluster that it finds, and take other devices there.
        cleanup.enter_context(open_runtime("ray", address="local"))
        llm = LLM(**arguments)
        cleanup.callback(llm.shutdown)
        return Trtllm(llm, cleanup.pop_all())


class Trtllm:
    """The `EngineBackend` for TensorRT-LLM."""

    abilities = Abilities()

    def __init__(self, llm: LLM, cleanup: ExitStack) -> None:
        self._llm, self._cleanup = llm, cleanup
        self._running: dict[str, Any] = {}
        self._released = False

    async def generate(self, key: str, request: Request) -> Sampled:
        params = SamplingParams(
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k or 0,
            seed=hash((request.seed, request.sampled)) % 2**63,
            logprobs=0,
            logprobs_mode=_logprobs_mode(request),
            end_id=-1,  # the model's own would be left out of the response
            pad_id=0,
            stop_token_ids=list(request.stop_ids),
            include_stop_str_in_output=True,
            detokenize=False,
        )
        result = self._running[key] = self._llm.generate_async(list(request.prompt_ids), params)
        try:
            output = (await result).outputs[0]
        finally:
            del self._running[key]
        # The two may differ in length after an abort.
        pairs = list(zip(output.token_ids, output.logprobs or [], strict=False))
        return Sampled([token for token, _ in pairs], [row[token].logprob for token, row in pairs])

    async def abort(self, keys: list[str]) -> None:
        for key in self._running.keys() & keys:
            self._running[key].abort()

    async def release(self) -> None:
        if not self._released:  # before 1.4, only AsyncLLM wraps this call and the next
            self._llm._collective_rpc("sleep", args=(_MEMORY_TAGS,))
            self._released = True

    async def begin(self) -> None:
        if self._released:
            self._llm._collective_rpc("wakeup", args=(_MEMORY_TAGS,))
            self._released = False

    async def load(self, tensors: SharedTensors) -> None:
        try:
            self._llm._collective_rpc("baton_load", args=(tensors,))
        except Exception as error:  # Ray wraps the worker's
            if "allow_partial_loading is not supported" not in str(error):
                raise
            raise ConfigError(
                "TensorRT-LLM cannot load this model's weights a part at a time, as a hand-over "
                "brings them. Use another rollout.engine."
            ) from None

    async def finish(self) -> None:
        self._llm._collective_rpc("update_weights", args=(None,))

    async def resume(self) -> None:
        await self.begin()
        self._llm._collective_rpc("reset_prefix_cache")

    def close(self) -> None:
        self._cleanup.close()


def _logprobs_mode(request: Request) -> LogprobMode:
    if request.temperature in (0, 1):
        return LogprobMode.RAW
    if request.top_p == 1 and not request.top_k:
        return LogprobMode.PROCESSED
    raise ConfigError(
        f"rollout.temperature is {request.temperature} with a top_p or top_k cut, but TensorRT-LLM "
        "gives log-probabilities only before both or after both. Set rollout.temperature=1, leave "
        "out the cut, or use another rollout.engine."
    )


class Updates(WorkerExtension):
    """The worker extension that loads weights. TensorRT-LLM mixes it into its worker class."""

    def baton_load(self, tensors: SharedTensors) -> None:
        device = torch.device(get_device_name(), self.device_id)
        # A handle is a function with its arguments, of which the seventh is set to the device.
        handles = [
            (name, (lambda tensor, *_: tensor.to(device), (tensor, *[None] * 6)))
            for name, tensor in tensors.open()
        ]
        self.update_weights({get_device_uuid(self.device_id): handles})
