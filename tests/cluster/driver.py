"""What the tests ask of a cluster, as a program: pytest is outside the nodes' network."""

import json
import os
import sys
import time

import ray

from baton.controller.ray import connect


def _settled(read, wanted, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while (value := read()) != wanted and time.monotonic() < deadline:
        time.sleep(0.2)
    return value


def nodes(wanted):
    return _settled(lambda: sum(node["Alive"] for node in ray.nodes()), wanted)


def leftovers():
    """The reservations and the actors that have not ended."""

    def read():
        groups = ray.util.placement_group_table().values()
        actors = ray._private.state.actors().values()
        return [group for group in groups if group["state"] != "REMOVED"] + [
            actor["ActorClassName"] for actor in actors if actor["State"] != "DEAD"
        ]

    return _settled(read, [], timeout_s=15)


def ranks_off_the_head():
    head = ray.get_runtime_context().get_node_id()
    return [
        int(actor["Name"].rpartition("_")[2])
        for actor in ray._private.state.actors().values()
        if actor["State"] == "ALIVE" and actor["Name"] and actor["Address"]["NodeID"] != head
    ]


def uneven_pool(process_on_nodes):
    from baton.controller import Dispatch, Worker, register
    from baton.controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup

    @ray.remote
    class Locator(Worker):
        @register(Dispatch.ONE_TO_ALL)
        def where(self):
            node = ray.get_runtime_context().get_node_id()
            return self.rank, self.world_size, int(os.environ["RAY_LOCAL_WORLD_SIZE"]), node

    pool = RayResourcePool(process_on_nodes, use_gpu=False, max_colocate_count=1)
    return RayWorkerGroup(pool, RayClassWithInitArgs(Locator)).where()


def refusal(process_on_nodes):
    from baton.controller.ray import RayResourcePool
    from baton.errors import ClusterError

    start = time.monotonic()
    try:
        RayResourcePool(
            process_on_nodes, use_gpu=False, max_colocate_count=1
        ).get_placement_groups()
    except ClusterError as error:
        return str(error), time.monotonic() - start


def train_on_the_head(arguments, tokens_for_a_worker=None):
    """Run while others hold the second node's CPUs. Gives where each batch of rollouts was stored.

    That is its tokens, whether its worker was on the head, and the same for each node that has it.
    """
    from baton.cli.launch import launch
    from baton.config import load_config
    from baton.workers import rollout_nodes
    from baton.workers.rollout_pool import RolloutPool

    head, stored, hear = ray.get_runtime_context().get_node_id(), [], RolloutPool._hear
    [second] = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != head]
    held = ray.util.placement_group(
        [{"CPU": second["Resources"]["CPU"]}],
        bundle_label_selector=[{"ray.io/node-id": second["NodeID"]}],
    )
    assert held.wait(30)

    def holders(ref):
        return ray.experimental.get_local_object_locations([ref])[ref]["node_ids"]

    def noting(pool, worker, news, ref):
        if tokens := sum(each.length for group in news.ended.values() for each in group.rollouts):
            # Its node reports it a moment later. Nothing reports a result that came with the reply.
            _settled(lambda: bool(holders(ref)), True, timeout_s=3)
            stored.append([tokens, worker.group.nodes == [head], [n == head for n in holders(ref)]])
            print("Stored on the", "head" if stored[-1][1] else "second node", flush=True)
        hear(pool, worker, news, ref)

    RolloutPool._hear = noting
    rollout_nodes._TOKENS = tokens_for_a_worker or rollout_nodes._TOKENS
    launch(load_config(arguments[0], arguments[1:]))
    return stored


if __name__ == "__main__":
    address, name, *arguments = json.loads(sys.argv[1])
    with connect(address):
        print("answer:", json.dumps(globals()[name](*arguments)))
