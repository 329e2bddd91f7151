"""The base class of workers, the environment that a group gives them, and their errors."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from baton.device import ACCELERATORS
from baton.errors import WorkerError
from baton.support.retry import report_progress

GROUP_VARIABLES = (
    "WORLD_SIZE",
    "RANK",
    "MASTER_ADDR",
    "MASTER_PORT",
    "RAY_LOCAL_WORLD_SIZE",
    "WG_PREFIX",
    "WG_BACKEND",
)


class MismatchError(ValueError, AssertionError):
    """Values that do not fit together. verl asserts there, so its users catch that."""


class Worker:
    """One rank of a group. It does not start `torch.distributed`; see `init_process_group`."""

    def __init__(self, cuda_visible_devices: str | None = None) -> None:
        self._rank = int(os.environ.get("RANK", 0))
        self._world_size = int(os.environ.get("WORLD_SIZE", 1))
        self._master_addr = os.environ.get("MASTER_ADDR")
        self._master_port = os.environ.get("MASTER_PORT")
        self._meshes: dict[str, tuple[int, bool]] = {}
        self.fused_worker_dict: dict[str, Worker] = {}
        if cuda_visible_devices is not None:
            os.environ[_visible_devices_variable()] = cuda_visible_devices

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def world_size(self) -> int:
        return self._world_size

    @staticmethod
    def report_progress() -> None:
        """Restart the driver's stall deadline. Any thread may call it, as often as it likes."""
        report_progress()

    def get_master_addr_port(self) -> tuple[str | None, str | None]:
        return self._master_addr, self._master_port

    def get_cuda_visible_devices(self) -> str:
        return os.environ.get(_visible_devices_variable(), "not set")

    def get_fused_worker_by_name(self, worker_name: str) -> "Worker | None":
        """Another role in this process, once all of them have been constructed."""
        return self.fused_worker_dict.get(worker_name)

    def get_dispatch_collect(self) -> dict[str, dict[str, Any]]:
        """Its meshes, as keyword arguments for `set_dispatch_collect` of a worker that holds it."""
        return {
            "dispatch_dp_rank": {name: part for name, (part, _) in self._meshes.items()},
            "collect_dp_rank": {name: collects for name, (_, collects) in self._meshes.items()},
        }

    def set_dispatch_collect(
        self,
        mesh_name: str,
        dispatch_dp_rank: Mapping[str, int],
        collect_dp_rank: Mapping[str, bool],
    ) -> None:
        """Take an inner worker's place in its mesh as this one's in the mesh `mesh_name`."""
        places = {(part, collect_dp_rank[name]) for name, part in dispatch_dp_rank.items()}
        if len(places) != 1:
            raise MismatchError(
                f"The mesh {mesh_name!r} needs one place, but got {len(places)}, from the meshes "
                f"{list(dispatch_dp_rank)}. Pass the entries of one registered mesh."
            )
        self._register_dispatch_collect_info(mesh_name, *places.pop())

    def _query_dispatch_info(self, mesh_name: str) -> int:
        return self._query_dispatch_collect_info(mesh_name)[0]

    def _query_collect_info(self, mesh_name: str) -> bool:
        return self._query_dispatch_collect_info(mesh_name)[1]

    def _register_dispatch_collect_info(
        self, mesh_name: str, dp_rank: int, is_collect: bool
    ) -> None:
        """Say which share of a batch this rank takes in a mesh, and whether its result counts."""
        if mesh_name in self._meshes:
            raise MismatchError(f"The mesh {mesh_name!r} is registered already. Use another name.")
        self._meshes[mesh_name] = (dp_rank, is_collect)

    def _query_dispatch_collect_info(self, mesh_name: str) -> tuple[int, bool]:
        if mesh_name not in self._meshes:
            raise ValueError(
                f"Rank {self.rank} knows no mesh {mesh_name!r}. Call "
                f"self._register_dispatch_collect_info({mesh_name!r}, dp_rank, is_collect) in "
                "the worker first."
            )
        return self._meshes[mesh_name]


def checked_environment(env: Mapping[str, str] | None) -> dict[str, str]:
    """A user's `worker_env` as strings, unless it has a variable that the group sets."""
    if taken := sorted(set(env or {}) & set(GROUP_VARIABLES)):
        raise ValueError(f"The group sets {', '.join(taken)} itself. Leave it out of worker_env.")
    return {name: str(value) for name, value in (env or {}).items()}


def worker_error(message: str, rank: int, cause: BaseException | None = None) -> WorkerError:
    """A `WorkerError` that the `except` clauses written for `cause` also catch."""
    error: Any = WorkerError(message)
    if isinstance(cause, Exception) and not isinstance(cause, StopIteration | StopAsyncIteration):
        members = {
            "__module__": WorkerError.__module__,
            "__str__": lambda _: message,
            "__reduce__": lambda _: (worker_error, (message, rank, cause)),
        }
        with suppress(TypeError):  # not every type can be a base
            both: Any = type("WorkerError", (WorkerError, type(cause)), members)
            error = both.__new__(both)
            error.args = (message,)
            vars(error).update(vars(cause))
    vars(error).update(rank=rank, cause=cause)
    return error


def _visible_devices_variable() -> str:
    # Asking `baton.device` would import torch.
    names = [kind.visible_devices for kind in ACCELERATORS]
    return next((name for name in names if os.environ.get(name)), names[0])
