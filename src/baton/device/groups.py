"""A process group on the accelerator that torch.distributed's own registry knows nothing of."""

import os
from datetime import timedelta
from importlib import import_module
from typing import Any

from baton.device import get_device_name

_CLEAN_UP_ONLY = "2"


def accelerator_group(store: Any, rank: int, world_size: int, timeout: timedelta) -> Any:
    if get_device_name() == "npu":
        cls = import_module("torch_npu._C._distributed_c10d").ProcessGroupHCCL
        variable, value = "HCCL_ASYNC_ERROR_HANDLING", "0"
    else:
        cls = import_module("torch.distributed").ProcessGroupNCCL
        variable, value = "TORCH_NCCL_ASYNC_ERROR_HANDLING", _CLEAN_UP_ONLY
    options = cls.Options()
    options._timeout = timeout
    # By default the group's watchdog ends this process when another member dies.
    before = os.environ.get(variable)
    os.environ[variable] = value
    try:
        return cls(store, rank, world_size, options)
    finally:
        if before is None:
            del os.environ[variable]
        else:
            os.environ[variable] = before
