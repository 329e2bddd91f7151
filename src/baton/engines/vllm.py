"""vLLM's `LLMEngine`, stepped on the host's event loop."""

import asyncio
import os
from dataclasses import dataclass, field, replace

import torch
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind

from baton.engines.backend import EngineLaunch, Sampled
from baton.engines.weights import SharedTensors, refuse_missing
from baton.errors import SyncError
from baton.records import Request

_WORKER = "baton.engines.vllm_worker"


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
        "worker_extension_cls": f"{_WORKER}.Updates",
        "logits_processors": [f"{_WORKER}:KeyedDraws"],
        "logprobs_mode": "processed_logits",
    }
    defaults = {
        "max_model_len": settings.max_tokens,
        "enable_prefix_caching": True,
        "enforce_eager": on_cpu,
        "disable_log_stats": True,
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
    return Vllm(LLMEngine.from_engine_args(EngineArgs(**arguments)))


@dataclass(slots=True)
class _Generation:
    result: asyncio.Future[Sampled]
    sampled: Sampled = field(default_factory=lambda: Sampled([], []))


class Vllm:
    """The `EngineBackend` for vLLM."""

    def __init__(self, engine: LLMEngine) -> None:
        self._engine = engine
        self._jobs: dict[str, _Generation] = {}
        self._stepper: asyncio.Task[None] | None = None
        self._released: list[str] = []
        self._failure: Exception | None = None

    async def generate(self, key: str, request: Request) -> Sampled:
        if self._failure:
            raise self._failure
        params = SamplingParams(
            temperature=0,  # of the one token that `KeyedDraws` leaves
            logprobs=0,
            max_tokens=request.max_tokens,
            stop_token_ids=list(request.stop_ids),
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            extra_args={"request": replace(request, prompt_ids=())},
        )
        prompt = {"type": "token", "prompt_token_ids": list(request.prompt_ids)}
        self._engine.add_request(key, prompt, params)
        job = self._jobs[key] = _Generation(asyncio.get_running_loop().create_future())
        if self._stepper is None or self._stepper.done():
            self._stepper = asyncio.create_task(self._step_all())
        return await job.result

    async def abort(self, keys: list[str]) -> None:
        keys = [key for key in keys if key in self._jobs]
        self._engine.abort_request(keys)
        for key in keys:
            self._end(key)

    async def release(self) -> None:
        if not self._released:
            # Level 2 would discard the weights, which a wake without an update needs.
            self._engine.sleep(level=1)
            self._released = ["weights", "kv_cache"]

    async def begin(self) -> None:
        self._take_back("weights")
        self._engine.collective_rpc("baton_begin")

    async def load(self, tensors: SharedTensors) -> None:
        self._engine.collective_rpc("baton_load", args=(tensors,))

    async def finish(self) -> None:
        for missing in self._engine.collective_rpc("baton_finish"):
            refuse_missing(missing)

    async def resume(self) -> None:
        self._take_back("weights")
        self._take_back("kv_cache")
        if not self._engine.reset_prefix_cache():
            raise SyncError(
                "vLLM refused to drop its prefix cache, which older weights have filled. Set "
                "rollout.engine_kwargs.enable_prefix_caching=false."
            )

    def close(self) -> None:
        self._engine.engine_core.shutdown()

    def _take_back(self, tag: str) -> None:
        if tag in self._released:
            self._engine.wake_up([tag])
            self._released.remove(tag)

    async def _step_all(self) -> None:
        try:
            while self._jobs:
                for output in self._engine.step():
                    new, sampled = output.outputs[0], self._jobs[output.request_id].sampled
                    for token, logprobs in zip(new.token_ids, new.logprobs or [], strict=True):
                        sampled.token_ids.append(token)
                        sampled.logprobs.append(logprobs[token].logprob)
                    if output.finished:
                        self._end(output.request_id)
                await asyncio.sleep(0)
        except Exception as error:
            self._failure = error  # its scheduler is left in the middle of a step
            while self._jobs:
                self._jobs.popitem()[1].result.set_exception(error)

    def _end(self, key: str) -> None:
        job = self._jobs.pop(key)
        job.result.set_result(job.sampled)
