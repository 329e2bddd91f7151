"""What the connected cluster has, and whether it can grow."""

import json
import os
import re

import ray
from ray._private import ray_constants, state
from ray.experimental import internal_kv

from baton.controller.ray import vitals
from baton.controller.runtime import ClusterLostError, Node
from baton.device.kinds import ACCELERATORS
from baton.errors import ClusterError

AUTOSCALE_VARIABLE = "BATON_AUTOSCALE_TIMEOUT_S"
_AUTOSCALE_TIMEOUT_S = 900.0
_BOOKKEEPING = re.compile(r"^node:|_group_")  # Ray's own, for nodes and placement groups


def nodes() -> list[Node]:
    """The living nodes, in the order of their addresses."""
    vitals.check()
    free = state.available_resources_per_node()
    found = []
    for node in ray.nodes():
        if node["Alive"]:
            total = {k: v for k, v in node["Resources"].items() if not _BOOKKEEPING.search(k)}
            left = {name: free.get(node["NodeID"], {}).get(name, 0.0) for name in total}
            found.append(
                Node(id=node["NodeID"], address=node["NodeManagerAddress"], total=total, free=left)
            )
    if not found:
        raise ClusterLostError("The Ray cluster has no living node. Start Ray on its nodes again.")
    return sorted(found, key=lambda node: (node.address, node.id))


def accelerator() -> str | None:
    """Ray's name for the cluster's accelerators. The driver's own machine may have none."""
    resources = ray.cluster_resources()
    return next((kind.resource for kind in ACCELERATORS if resources.get(kind.resource)), None)


def autoscale_timeout_s() -> float:
    """How long to wait for new nodes: 0 on a cluster that will get none."""
    text = os.environ.get(AUTOSCALE_VARIABLE)
    if not text:
        return _AUTOSCALE_TIMEOUT_S if _has_autoscaler() else 0.0
    if not re.fullmatch(r"\d+(\.\d*)?", text):
        raise ClusterError(f"{AUTOSCALE_VARIABLE} is {text!r}. Give a number of seconds.")
    return float(text)


def _has_autoscaler() -> bool:
    # Every cluster runs one, but on a fixed cluster it only watches, and knows no node types.
    client = internal_kv.internal_kv_get_gcs_client()
    if (
        client.internal_kv_get(
            ray._raylet.GCS_AUTOSCALER_V2_ENABLED_KEY.encode(),
            namespace=ray._raylet.GCS_AUTOSCALER_STATE_NAMESPACE.encode(),
        )
        == b"1"
    ):
        return any(node.node_type_name for node in client.get_all_node_info().values())
    status = json.loads(
        internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}"
    )
    types = status.get("autoscaler_report", {}).get("active_nodes", {})
    return any(not re.fullmatch(r"node_[0-9a-f]+", name) for name in types)
