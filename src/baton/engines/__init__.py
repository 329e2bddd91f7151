"""Inference engines behind `InferenceEngine`: vLLM, SGLang, TensorRT-LLM or a user's own."""

import inspect
from importlib.util import find_spec

from baton.engines.adapters import AdapterLayout
from baton.engines.images import check_takes_images as check_takes_images
from baton.errors import ConfigError, suggestion
from baton.sampler.interface import EngineSettings, InferenceEngine
from baton.support.callables import is_user_code, load_callable
from baton.support.plugins import extra_command, install_command

_KEY = "rollout.engine"
_PACKAGES = {"vllm": "vllm", "sglang": "sglang", "trtllm": "tensorrt_llm"}
# It has no extra, since it pins an older transformers than baton can use.
_TRTLLM = (("tensorrt-llm==1.3.0rc29", "ray"), ("transformers>=5.17,<6",))
_UNTRIED = {
    "sglang": "baton has run it on a CPU only, without its compiled kernels",
    "trtllm": "baton has never run it",
}
_METHODS = ("generate", "abort", "sleep", "begin", "load", "wake", "close")


def check_engine(name: str, *, runs_here: bool = True) -> None:
    """Raise `ConfigError` unless the engine is there. A built-in one is not imported."""
    if is_user_code(name):
        load_callable(name, _KEY)
    elif name not in _PACKAGES:
        known = ["native", *_PACKAGES]
        raise ConfigError(
            f"{_KEY} is {name}, which is no engine.{suggestion(name, known)} Set it to "
            f"{', '.join(known)}, or your own as file.py:name."
        )
    elif runs_here and find_spec(_PACKAGES[name]) is None:
        steps = (install_command(*packages) for packages in _TRTLLM)
        command = " && ".join(steps) if name == "trtllm" else extra_command(name)
        raise ConfigError(
            f"{_KEY} is {name}, but {_PACKAGES[name]} is not installed. Set {_KEY}=native, or "
            f"run: {command}"
        )


def experimental_notice(name: str) -> str | None:
    if name not in _UNTRIED:
        return None
    return f"{_KEY}={name} is experimental: {_UNTRIED[name]}. Watch logprob_gap/mean."


async def open_engine(
    name: str, settings: EngineSettings, adapter: AdapterLayout | None = None
) -> InferenceEngine:
    """Start the engine. It is asleep, and has no weights yet. A built-in one may take `adapter`."""
    check_engine(name)
    if not is_user_code(name):
        from baton.engines.hosted import HostedEngine

        return await HostedEngine.start(name, settings, adapter)
    engine = load_callable(name, _KEY)(settings)
    if inspect.isawaitable(engine):
        engine = await engine
    if missing := [method for method in _METHODS if not hasattr(engine, method)]:
        raise ConfigError(
            f"{_KEY} is {name}, but the {type(engine).__name__} that it returned has no "
            f"{', '.join(missing)}. Return an object with the methods {', '.join(_METHODS)}."
        )
    return engine
