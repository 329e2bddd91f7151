"""A running inference engine beside the transformers model that it must agree with."""

import asyncio
from importlib.util import find_spec
from typing import NamedTuple

import psutil
import pytest
import tiny
import torch
from liveness import is_running

from baton.config import ModelConfig
from baton.device.hardware import get_device
from baton.engines import check_engine, hosted, open_engine, sharing
from baton.model.handover import expected_in, handed_over
from baton.records import Request
from baton.sampler.interface import EngineSettings

ON_CPU = get_device().type == "cpu"
DTYPE, TOLERANCE = (torch.float32, 2e-4) if ON_CPU else (torch.bfloat16, 0.1)
MAX_TOKENS = 2048
ENGINES = [
    pytest.param("vllm", marks=pytest.mark.vllm),
    pytest.param("sglang", marks=pytest.mark.sglang),
    pytest.param("trtllm", marks=pytest.mark.gpu),
]
# For tests that `make test-sglang` has no time for.
SLOW_ON_SGLANG = [
    pytest.param("sglang", marks=[pytest.mark.sglang, pytest.mark.slow])
    if each.values == ("sglang",)
    else each
    for each in ENGINES
]
# Kernels need wider heads than those of other tests.
SIZES = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 128, "initializer_range": 0.06}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
MODELS = {
    "tied": {"kind": "llama", "tie_word_embeddings": True},
    "untied": {"kind": "qwen2", "tie_word_embeddings": False},
    "experts": {"kind": "qwen3_moe", **EXPERTS},
}
AS_ON_A_GPU = """
import os, sys, types

if "baton.engines.host" in sys.orig_argv:
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.backends import backends

    backends["cpu"] = types.SimpleNamespace(driver=None)  # vLLM wants one on a CPU
    from vllm.platforms.cpu import CpuPlatform
    import vllm.triton_utils

    del backends["cpu"]
    from vllm.v1.sample.ops import topk_topp_sampler

    topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run that kernel
    update = CpuPlatform.check_and_update_config

    def keep_async_scheduling(config):
        update(config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = staticmethod(keep_async_scheduling)
"""


# vLLM imports the image processors of a model with a tower, though text never calls them.
# PyPI's torchvision needs CUDA.
HOLLOW_TORCHVISION = """
import enum, sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

class Finder:
    def find_spec(name, *_):
        if name.startswith("torchvision."):
            return ModuleSpec(name, Finder, is_package=True)

    def create_module(spec):
        modes = enum.Enum("Mode", "NEAREST NEAREST_EXACT BILINEAR BICUBIC BOX HAMMING LANCZOS")
        return MagicMock(__path__=[], __spec__=spec, InterpolationMode=modes)

    def exec_module(module):
        pass

sys.meta_path.append(Finder)
__version__ = "0.28.0"
"""


def with_torchvision(patch, folder):
    """Let an engine's processes import it."""
    if not find_spec("torchvision"):
        (package := folder / "hollow/torchvision").mkdir(parents=True)
        (package / "__init__.py").write_text(HOLLOW_TORCHVISION)
        (record := package.with_name("torchvision-0.28.0.dist-info")).mkdir()
        (record / "METADATA").write_text("Name: torchvision\nVersion: 0.28.0\n")
        own = hosted.environment

        def environment(*args):
            found = own(*args)
            return found | {"PYTHONPATH": f"{found['PYTHONPATH']}:{package.parent}"}

        patch.setattr(hosted, "environment", environment)


def as_on_a_gpu(patch, folder):
    """Have a one-rank vLLM use the V2 runner and async scheduling, in Triton's interpreter."""
    if ON_CPU:
        (folder / "sitecustomize.py").write_text(AS_ON_A_GPU)
        patch.syspath_prepend(folder)


def model(shape, seed):
    net = tiny.model(seed=seed, **SIZES, **MODELS[shape])
    return net.to(DTYPE).float()


def settings(folder, shape="tied", ranks=1, **changes):
    net = model(shape, seed=99)
    # None of this may reach a request.
    net.generation_config.update(do_sample=True, top_k=1, temperature=0.01, repetition_penalty=2.0)
    net.generation_config.eos_token_id = list(range(2, 100))
    values = {
        "model": ModelConfig(path=tiny.save(folder, net)),
        "dtype": DTYPE,
        "max_tokens": MAX_TOKENS,
        "cache_bytes": 2**23,
        "colocated": True,
        "devices": ["" if ON_CPU else str(rank) for rank in range(ranks)],
    }
    return EngineSettings(**values | changes)


def request(prompt=range(10, 30), **changes):
    values = {"max_tokens": 12, "temperature": 1.0, "top_p": 1.0, "top_k": None, "seed": 2**64 - 5}
    return Request(tuple(prompt), **{"stop_ids": frozenset(), **values, **changes})


def skip_unless_installed(name):
    from baton.errors import ConfigError

    try:
        check_engine(name)
    except ConfigError:
        if name == "trtllm":  # the others' make targets must not pass by skipping
            pytest.skip(f"needs {name}")
        raise


def running(processes):
    return list(filter(is_running, processes))


class FileHandle(NamedTuple):
    """In the place of an `IpcHandle`, on a CPU. As there, each bucket has the last one's memory."""

    path: str
    size: int
    fault: str | None

    def open(self, device):
        if self.fault == "unopened":
            raise RuntimeError("invalid device context")
        data = torch.from_file(self.path, shared=True, size=self.size, dtype=torch.uint8)
        return data.roll(1) if self.fault == "garbled" else data


def pretend_ipc(patch, folder, fault=None):
    """Have a CPU go a GPU's way. Returns the list of the handles that are made."""
    made, path = [], folder / "device-memory"

    def of(tensor):
        if fault == "unmade":
            raise RuntimeError("operation not supported")
        torch.from_file(str(path), shared=True, size=len(tensor), dtype=torch.uint8).copy_(tensor)
        made.append(FileHandle(str(path), len(tensor), fault))
        return made[-1]

    patch.setattr(hosted, "has_ipc", lambda device: True)
    patch.setattr(sharing.IpcHandle, "of", of)
    return made


class Rig:
    def __init__(self, name, folder, shape="tied", ranks=1, adapter=None, **changes):
        skip_unless_installed(name)
        if not ON_CPU and torch.accelerator.device_count() < ranks:
            pytest.skip(f"needs {ranks} accelerators")
        self.name, self.shape, self.version = name, shape, 0
        self.dtype = changes.get("dtype", DTYPE)
        before = set(psutil.Process().children(recursive=True))
        given = settings(folder, shape, ranks, **changes)
        self.engine = asyncio.run(open_engine(name, given, adapter))
        self.processes = set(psutil.Process().children(recursive=True)) - before
        (self.host,) = self.processes.intersection(psutil.Process().children())

    async def send(self, keep=lambda name: True, net=None):
        """An update without its wake, in parts that split layers, from memory that is reused."""
        self.version += 1
        self.net = net or model(self.shape, self.version)
        await self.engine.abort()
        await self.engine.sleep(update_follows=True)
        await self.engine.begin()
        named = [(name, weight) for name, weight in handed_over(self.net).items() if keep(name)]
        expected = expected_in(self.net, self.dtype)
        for start in range(0, len(named), 2):
            part = [
                (name, weight.detach().to(get_device(), expected[name].dtype, copy=True))
                for name, weight in named[start : start + 2]
            ]
            await self.engine.load(part)
            for _, weight in part:
                weight.fill_(torch.nan)

    async def update(self, net=None):
        await self.send(net=net)
        await self.engine.wake(self.version)

    @torch.no_grad()
    def logits(self, asked, completion):
        ids = torch.tensor([asked.prompt_ids + completion.token_ids])
        return self.net(ids).logits[0, len(asked.prompt_ids) - 1 : -1]

    def check(self, asked, completion):
        logprobs = (self.logits(asked, completion) / (asked.temperature or 1)).log_softmax(-1)
        expected = logprobs[range(len(logprobs)), list(completion.token_ids)].tolist()
        assert list(completion.logprobs) == pytest.approx(expected, abs=TOLERANCE)
        assert completion.policy_versions == (self.version,) * len(expected)

    async def checked(self, asked):
        completion = await self.engine.generate(asked)
        self.check(asked, completion)
        return completion
