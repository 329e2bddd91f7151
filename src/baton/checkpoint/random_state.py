"""The global random generators of one process."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from baton.device import get_device_name, get_torch_device


def get_rng_state() -> dict[str, Any]:
    state = {
        "cpu": torch.get_rng_state(),
        "numpy": np.random.get_state(),
        "random": random.getstate(),
    }
    if (name := get_device_name()) != "cpu":
        state[name] = get_torch_device().get_rng_state()
    return state


def load_rng_state(rng_state: Mapping[str, Any]) -> None:
    torch.set_rng_state(rng_state["cpu"])
    np.random.set_state(rng_state["numpy"])
    random.setstate(rng_state["random"])
    if (name := get_device_name()) != "cpu" and name in rng_state:
        get_torch_device().set_rng_state(rng_state[name])
