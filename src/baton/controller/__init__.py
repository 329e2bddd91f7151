"""Workers, and the groups through which one process drives them.

Importing it loads neither Ray nor torch, so that workers which need no torch start quickly.
"""

from importlib import import_module
from typing import Any

from baton.controller.dispatch import Dispatch, Execute, register, register_dispatch_mode
from baton.controller.group import WorkerGroup
from baton.controller.local import LocalWorkerGroup
from baton.controller.worker import Worker
from baton.errors import ClusterError, WorkerError

__all__ = [
    "ClusterError",
    "DataProto",
    "DataProtoConfig",
    "DataProtoFuture",
    "Dispatch",
    "Execute",
    "LocalWorkerGroup",
    "Worker",
    "WorkerError",
    "WorkerGroup",
    "make_nd_compute_dataproto_dispatch_fn",
    "pad_dataproto_to_divisor",
    "register",
    "register_dispatch_mode",
    "unpad_dataproto",
]
_LAZY = {
    "DataProto": "proto",
    "DataProtoConfig": "shares",
    "DataProtoFuture": "batches",
    "make_nd_compute_dataproto_dispatch_fn": "batches",
    "pad_dataproto_to_divisor": "proto",
    "unpad_dataproto": "proto",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
