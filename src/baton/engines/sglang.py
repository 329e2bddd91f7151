"""SGLang's `Engine`, through its tokenizer manager, whose calls can be awaited."""

import os
from base64 import b64decode
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import psutil
from sglang.srt.constants import GPU_MEMORY_ALL_TYPES, GPU_MEMORY_TYPE_WEIGHTS
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers import io_struct
from sglang.srt.utils import MultiprocessingSerializer
from sglang.srt.utils.device import cpu_has_amx_support, is_cpu
from torch import Tensor

from baton.engines.backend import Abilities, EngineLaunch, Sampled
from baton.engines.routes import routes_of
from baton.engines.sharing import SharedTensors
from baton.engines.weights import LatentPairs
from baton.errors import ConfigError, SyncError
from baton.records import Request

_RESERVED_TOKENS = 8  # SGLang lets no request use the last few of its context
_IDLE_TIMEOUT_S = 60.0


def start(launch: EngineLaunch) -> "Sglang":
    settings = launch.settings
    sleeps = settings.colocated and not is_cpu()
    fixed = {
        "model_path": settings.model.path,
        "trust_remote_code": settings.model.trust_remote_code,
        "dtype": launch.dtype,
        "tp_size": launch.ranks,
        "pp_size": 1,
        "dp_size": 1,
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "sampling_defaults": "openai",
        "enable_memory_saver": sleeps,
        "enable_weights_cpu_backup": sleeps,
        "speculative_algorithm": None,  # it would ignore the seeds
    }
    if launch.routed_layers:
        fixed["enable_return_routed_experts"] = True
    defaults: dict[str, int | str] = {
        "context_length": settings.max_tokens + _RESERVED_TOKENS,
        "max_total_tokens": launch.cache_tokens,
        "disable_multimodal": True,  # it would load a processor, and set memory aside for images
        "sleep_on_idle": True,  # it would spin on a core while the trainer works
    }
    if is_cpu() and not cpu_has_amx_support():
        defaults["attention_backend"] = "torch_native"
    # Its ranks would meet at a port that is open on every interface, and has no password.
    store = f"file:///proc/{os.getpid()}/fd/{os.memfd_create('baton-store')}"
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = store
    engine = Engine(**launch.arguments(fixed, defaults))
    _unlink_shared_memory()
    return Sglang(engine, launch)


def _unlink_shared_memory() -> None:
    """SGLang kills its ranks, which would leave these files. By now all have mapped them."""
    for process in psutil.Process().children(recursive=True):
        for mapped in process.memory_maps():
            if mapped.path.startswith(("/dev/shm/sgl_shm_", "/dev/shm/sglang_loads_")):
                Path(mapped.path).unlink(missing_ok=True)


class Sglang:
    """The `EngineBackend` for SGLang."""

    abilities = Abilities()

    def __init__(self, engine: Engine, launch: EngineLaunch) -> None:
        self._engine, self._manager = engine, engine.tokenizer_manager
        self._ranks, self._routed_layers = launch.ranks, launch.routed_layers
        self._running: set[str] = set()
        self._released: list[str] = []
        self._updating = False
        self._pairs = LatentPairs()

    async def generate(self, key: str, request: Request) -> Sampled:
        if request.temperature and request.top_k and request.top_p < 1:
            raise ConfigError(
                "rollout.top_k and rollout.top_p are both set, but SGLang takes top_p of all "
                "tokens and not of the top k. Set only one, or use another rollout.engine."
            )
        params = {
            "max_new_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": request.top_k or -1,
            "stop_token_ids": list(request.stop_ids),
            "sampling_seed": request.seed % 2**63,  # SGLang mixes in each token's position
        }
        wants_routes = request.wants_routes and bool(self._routed_layers)
        self._running.add(key)
        try:
            output = await self._engine.async_generate(
                input_ids=list(request.prompt_ids),
                sampling_params=params,
                return_logprob=True,
                return_routed_experts=wants_routes,
                rid=_id(key),
            )
        finally:
            self._running.remove(key)
        told, routes = output["meta_info"], b""
        rows = told.get("output_token_logprobs", [])[: len(output["output_ids"])]
        if rows and wants_routes:
            passed = len(request.prompt_ids) + len(rows) - 1
            routes = routes_of(
                self._choices(told.get("routed_experts")), passed, self._routed_layers
            )
        return Sampled([row[1] for row in rows], [row[0] for row in rows], routes)

    def _choices(self, encoded: str | None) -> np.ndarray:
        text = self._manager.model_config.hf_text_config
        flat = np.frombuffer(b64decode(encoded or ""), np.int32)
        return flat.reshape(-1, text.num_hidden_layers, text.num_experts_per_tok)

    async def abort(self, keys: list[str]) -> None:
        if self._running <= set(keys):
            self._manager.abort_request(abort_all=True)
        else:
            for key in keys:
                self._manager.abort_request(_id(key))

    async def release(self) -> None:
        if not self._released:
            await self._flush()  # waits for aborted requests to leave, as releasing does not
            tags = list(GPU_MEMORY_ALL_TYPES)
            await self._manager.release_memory_occupation(
                io_struct.ReleaseMemoryOccupationReqInput(tags=tags)
            )
            self._released = tags

    async def begin(self) -> None:
        self._pairs = LatentPairs()
        await self._take_back(GPU_MEMORY_TYPE_WEIGHTS)
        if not self._updating:
            _check(*await self._manager.begin_weight_update(io_struct.BeginWeightUpdateReqInput()))
            self._updating = True

    async def load(self, tensors: SharedTensors) -> None:
        await self._load(self._pairs.whole(tensors.open()))

    async def _load(self, given: Iterable[tuple[str, Tensor]]) -> None:
        # Serializing moves the copies into torch's shared memory, and sends only handles.
        weights = [(name, tensor.clone()) for name, tensor in given]
        if not weights:
            return
        handles = [MultiprocessingSerializer.serialize(weights) for _ in range(self._ranks)]
        update = io_struct.UpdateWeightsFromTensorReqInput(
            serialized_named_tensors=handles, flush_cache=False
        )
        _check(*await self._manager.update_weights_from_tensor(update))

    async def finish(self) -> None:
        await self._load(self._pairs.rest())
        self._updating = False
        _check(*await self._manager.end_weight_update(io_struct.EndWeightUpdateReqInput()))

    async def resume(self) -> None:
        await self._take_back(*GPU_MEMORY_ALL_TYPES)
        await self._flush()

    def close(self) -> None:
        self._engine.shutdown()

    async def _take_back(self, *wanted: str) -> None:
        if tags := [tag for tag in wanted if tag in self._released]:
            await self._manager.resume_memory_occupation(
                io_struct.ResumeMemoryOccupationReqInput(tags=tags)
            )
            self._released = [tag for tag in self._released if tag not in tags]

    async def _flush(self) -> None:
        result = await self._manager.flush_cache(timeout_s=_IDLE_TIMEOUT_S)
        _check(result.success, f"Its prefix cache was not dropped. {result.message}")


def _id(key: str) -> str:
    return f"{key}."  # an abort ends every request whose id begins with the one given


def _check(success: bool, message: str) -> None:
    if not success:
        raise SyncError(f"SGLang refused an update: {message}")
