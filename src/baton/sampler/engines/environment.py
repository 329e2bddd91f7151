"""The environment of an engine's processes: its own devices, no trainer's rank, and no network."""

import os
import sys
from collections.abc import Sequence

import torch

from baton.device import get_visible_devices_keyword

_TRAINERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# All ranks are on one node. Without an address, engines find theirs by a socket to 8.8.8.8.
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_FIXED = {
    "vllm": {
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the host is the engine's own process already
        "VLLM_USE_V2_MODEL_RUNNER": "0",  # the other runner has other logits processors
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_ZENTORCH_WEIGHT_PREPACK": "0",  # a tied head's packed copy would go stale
    },
    "sglang": {"SGLANG_HOST_IP": "127.0.0.1", "SGLANG_RETURN_ORIGINAL_LOGPROB": "0"},
    "trtllm": {},
}
_DEFAULTS = {
    "vllm": {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",  # the learner's model takes such lengths too
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # every replica would take the same cores
    },
    "sglang": {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"},
    "trtllm": {"TRTLLM_NO_USAGE_STATS": "1"},
}


def environment(name: str, devices: Sequence[str]) -> dict[str, str]:
    inherited = {
        key: value
        for key, value in os.environ.items()
        if key not in _TRAINERS and not key.startswith(("TORCHELASTIC_", "RAY_"))
    }
    defaults = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", **_DEFAULTS[name]}
    fixed = {**_LOOPBACK, **_FIXED[name], "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    fixed["OMP_NUM_THREADS"] = str(max(torch.get_num_threads() // len(devices), 1))
    if any(devices):
        fixed[get_visible_devices_keyword()] = ",".join(devices)
    return defaults | inherited | fixed
