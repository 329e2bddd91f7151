"""Workers, and the groups through which one process drives them.

Importing it loads neither Ray nor torch, so that workers which need no torch start quickly.
"""

from importlib import import_module
from typing import Any

from baton.controller.batches import (
    DataProtoConfig,
    DataProtoFuture,
    make_nd_compute_dataproto_dispatch_fn,
)
from baton.controller.dispatch import Dispatch, Execute, register, register_dispatch_mode
from baton.controller.group import LocalWorkerGroup, WorkerGroup
from baton.controller.worker import Worker
from baton.errors import ClusterError, WorkerError

__all__ = [
    "ClusterError",
    "DataProto",
    "DataProtoConfig",
    "DataProtoFuture",
    "DataProtoItem",
    "Dispatch",
    "Execute",
    "LocalWorkerGroup",
    "Worker",
    "WorkerError",
    "WorkerGroup",
    "all_gather_data_proto",
    "collate_fn",
    "fold_batch_dim",
    "make_nd_compute_dataproto_dispatch_fn",
    "pad_dataproto_to_divisor",
    "register",
    "register_dispatch_mode",
    "unfold_batch_dim",
    "union_numpy_dict",
    "union_tensor_dict",
    "unpad_dataproto",
]


def __getattr__(name: str) -> Any:
    """`DataProto` and its functions, which need torch and tensordict."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.proto"), name)
