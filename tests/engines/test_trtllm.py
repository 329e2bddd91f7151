"""TensorRT-LLM needs CUDA. These are the calls that its 1.3 line has, as its source shows them."""

import asyncio
import enum
import sys
from contextlib import ExitStack
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from engine_rig import settings

from baton.engines.backend import EngineLaunch
from baton.errors import ConfigError

MODULES = [
    "",
    "._torch.utils",
    ".llmapi",
    ".llmapi.llm_args",
    ".llmapi.rlhf_utils",
    ".sampling_params",
]


class ExecutorMemoryType(enum.StrEnum):
    INIT_KV_CACHE = "_no_capture_init_kv_cache"
    KV_CACHE = "kv_cache"
    MODEL_WEIGHTS_MAIN = "model_weights"


@pytest.fixture
def adapter(monkeypatch):
    library = MagicMock(ExecutorMemoryType=ExecutorMemoryType, WorkerExtension=object)
    for name in MODULES:
        monkeypatch.setitem(sys.modules, f"tensorrt_llm{name}", library)
    adapter = import_module("baton.engines.trtllm")
    del sys.modules[adapter.__name__]
    return adapter


def test_it_sleeps_and_wakes_through_calls_that_the_stated_version_has(adapter):
    calls = []
    llm = SimpleNamespace(_collective_rpc=lambda method, args=(): calls.append((method, *args)))
    engine = adapter.Trtllm(llm, ExitStack())
    for call in (engine.release, engine.release, engine.begin, engine.resume):
        asyncio.run(call())
    tags = ["kv_cache", "model_weights"]
    assert calls == [("sleep", tags), ("wakeup", tags), ("reset_prefix_cache",)]


@pytest.mark.parametrize(
    ("given", "sized"),
    [
        ({}, {"max_tokens": 8192}),
        ({"tokens_per_block": 64}, {"max_tokens": 8192}),
        ({"free_gpu_memory_fraction": 0.5}, {}),
    ],
)
def test_cache_keeps_its_size_unless_the_user_gives_another(adapter, given, sized, tmp_path):
    adapter.open_runtime, adapter.KvCacheConfig = MagicMock(), dict
    own = settings(tmp_path, kwargs={"kv_cache_config": given})
    adapter.start(EngineLaunch("trtllm", own, token_bytes=1024))
    cache = adapter.LLM.call_args.kwargs["kv_cache_config"]
    assert cache == {"enable_block_reuse": True, **given, **sized}


def test_model_that_it_loads_only_whole_is_refused(adapter):
    fault = AssertionError("allow_partial_loading is not supported for this model")
    engine = adapter.Trtllm(MagicMock(**{"_collective_rpc.side_effect": fault}), ExitStack())
    with pytest.raises(ConfigError, match="a part at a time"):
        asyncio.run(engine.load(None))
