"""Every use of Ray's private modules. Check this file first when Ray's version changes."""

import json
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants, services, state, worker
from ray._private.accelerators import get_accelerator_manager_for_resource
from ray.experimental import internal_kv

MULTI_NODE_VARIABLE = ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR
GCS, RAYLET = ray_constants.PROCESS_TYPE_GCS_SERVER, ray_constants.PROCESS_TYPE_RAYLET


def free_resources_by_node() -> dict[str, dict[str, float]]:
    return state.available_resources_per_node()


def visible_accelerators(resource: str) -> list[str]:
    """The ids that this process can see. ROCm has variables of its own for them."""
    manager = get_accelerator_manager_for_resource(resource)
    return manager.get_current_process_visible_accelerator_ids() or []


def session_folder() -> str:
    return worker.global_worker.node.get_session_dir_path()


def node_processes() -> dict[str, subprocess.Popen[bytes]]:
    """The processes of the node that this process has started, by kind."""
    return {kind: found[0].process for kind, found in worker._global_node.all_processes.items()}


def has_autoscaler() -> bool:
    # Every cluster runs one, but on a fixed cluster it only watches, and knows no node types.
    client = internal_kv.internal_kv_get_gcs_client()
    key = ray._raylet.GCS_AUTOSCALER_V2_ENABLED_KEY.encode()
    namespace = ray._raylet.GCS_AUTOSCALER_STATE_NAMESPACE.encode()
    if client.internal_kv_get(key, namespace=namespace) == b"1":
        return any(node.node_type_name for node in client.get_all_node_info().values())
    status = internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS)
    types = json.loads(status or "{}").get("autoscaler_report", {}).get("active_nodes", {})
    return any(not re.fullmatch(r"node_[0-9a-f]+", name) for name in types)


def reload_token() -> None:
    """Drop the token of an earlier cluster, but only where there is another to load.

    That cluster's gRPC threads may still be draining, and abort the process if they find none.
    """
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    if os.environ.get("RAY_AUTH_TOKEN") or path.is_file():
        loader = ray._raylet.AuthenticationTokenLoader.instance()
        loader.reset_cache()
        loader.has_token(ignore_auth_mode=True)


@contextmanager
def embedding(print_logs: Callable[..., None]) -> Iterator[None]:
    """Patch Ray for an embedded cluster. `print_logs` gets Ray's own printer, then its logs."""
    with (
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # its variable was read on import
        patch.object(worker, "print_to_stdstream", partial(print_logs, worker.print_to_stdstream)),
    ):
        yield


def init_in_own_sessions(**options: Any) -> None:
    """`ray.init`, with each process of the new node in a session of its own.

    A signal to the driver's process group must leave it time to save. They still die with it.
    """
    apart = partial(services.ConsolePopen, start_new_session=True)
    with patch.object(services, "ConsolePopen", apart):
        reload_token()
        ray.init(**options)
