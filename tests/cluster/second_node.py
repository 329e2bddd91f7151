"""Add a node to a cluster as `ray.cluster_utils` does, from a JSON object of `RayParams`.

`ray start --address` needs the mode in which Ray's processes find their own address by asking for
a route to a public server. A test's nodes must name no address but each other's.
"""

import json
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    node = Node(RayParams(**json.loads(sys.argv[1])), head=False)
    signal.pause()
