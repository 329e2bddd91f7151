import re
import time

import pytest
from cluster.harness import can_isolate, wait_for

pytestmark = pytest.mark.cluster


# Killed processes close their sockets. A machine that loses power does not, and is found only by
# Ray's health checks.
@pytest.mark.parametrize(("unplugged", "limit_s"), [(False, 45), (True, 150)])
def test_a_lost_node_ends_the_run_and_is_named(
    cluster, project, train_command, second, unplugged, limit_s
):
    if unplugged and not can_isolate():
        pytest.skip("needs network namespaces")
    command, out = train_command(
        "cluster.runtime=ray",
        "cluster.trainers=3",
        f"cluster.address={cluster.address}",
        "train.steps=100000",
        "cluster.max_restarts=0",
    )
    with cluster.start(*command, cwd=project) as run:
        first_step = out / "rollouts/step_1.jsonl"
        wait_for(lambda: first_step.exists() or run.poll() is not None, "the first step", 240)
        assert run.poll() is None
        lost = cluster.ask("ranks_off_the_head")
        if unplugged:
            second.configure("ip", "link", "set", "eth0", "down")
        second.kill()
        start = time.monotonic()
        status = run.wait(limit_s)
        output = run.output.read_text()
    print(f"The run ended {time.monotonic() - start:.0f} s after the node.")
    named = re.search(r"error: Rank (\d+) .*?on (\S+) (?:died|is lost) in (\w+)", output)
    assert status == 1 and named and "Traceback" not in output
    assert int(named[1]) in lost and named[2] == second.ip
    assert cluster.ask("leftovers") == []


def test_restart_without_room_names_the_loss_and_the_lack(cluster, project, train_command, second):
    settings = ["cluster.runtime=ray", "cluster.trainers=3", f"cluster.address={cluster.address}"]
    command, out = train_command(*settings, "train.steps=100000", "checkpoint.every=2")
    with cluster.start(*command, cwd=project) as run:
        reached = out / "rollouts/step_5.jsonl"
        wait_for(lambda: reached.exists() or run.poll() is not None, "the fifth step", 240)
        second.kill()
        status = run.wait(240)
        error = run.output.read_text().partition("error: ")[2]
    assert status == 1 and second.ip in error and "The trainers cannot start again" in error
    assert cluster.ask("leftovers") == []
