"""`baton train` on two nodes, of which only the head has the reward file and the run folder."""

import json
import shutil

import pytest
from cluster.harness import can_isolate
from cluster.results import assert_same_run, weights

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def assert_is_the_local_run(cluster, project, train_command):
    command, local = train_command()
    assert cluster.run(*command, cwd=project)[0] == 0
    return lambda out: assert_same_run(out, local, cluster.shared / "model")


@pytest.mark.parametrize(
    ("trainers", "layout"),
    [(4, "2 copies of the model, sharded over 2"), (3, "one copy of the model, sharded over 3")],
    ids=["2+2", "2+1"],
)
def test_two_nodes_give_the_local_run(
    cluster, project, train_command, assert_is_the_local_run, trainers, layout
):
    command, out = train_command(
        "cluster.runtime=ray", f"cluster.trainers={trainers}", f"cluster.address={cluster.address}"
    )
    status, output = cluster.run(*command, cwd=project)
    assert status == 0
    assert "on 2 nodes" in output and layout in output
    assert_is_the_local_run(out)
    assert cluster.ask("leftovers") == []


def test_a_submitted_job_gives_the_local_run(
    cluster, project, train_command, assert_is_the_local_run
):
    command, out = train_command("cluster.runtime=ray", "cluster.trainers=4")
    submit = ["ray", "job", "submit", f"--address={cluster.dashboard}", f"--working-dir={project}"]
    status, output = cluster.run(*submit, "--", *command)
    assert status == 0 and "on 2 nodes" in output
    assert_is_the_local_run(out)


def test_a_model_missing_on_a_node_names_rank_and_node(cluster, project, train_command):
    if not can_isolate():
        pytest.skip("needs mount namespaces")
    model = shutil.copytree(cluster.shared / "model", cluster.private / "model")
    command, _ = train_command("cluster.runtime=ray", "cluster.trainers=3", f"model.path={model}")
    status, output = cluster.run(
        *command, cwd=project, environment={"RAY_ADDRESS": cluster.address}
    )
    error = output.partition("error: ")[2]
    assert status != 0 and "Traceback" not in output
    assert "rank" in error.lower() and cluster.second.ip in error and str(model) in error
    assert cluster.ask("leftovers") == []


def test_checkpoints_that_a_node_cannot_see_fail_at_the_start(cluster, project, train_command):
    if not can_isolate():
        pytest.skip("needs mount namespaces")
    command, out = train_command("cluster.runtime=ray", "cluster.trainers=3", "checkpoint.dir=null")
    status, output = cluster.run(
        *command, cwd=project, environment={"RAY_ADDRESS": cluster.address}
    )
    assert status == 2 and cluster.second.ip in output and "that all nodes share" in output
    assert not (out / "rollouts").exists()


def test_trainers_on_two_nodes_share_the_sending_of_deltas(cluster, project, train_command):
    command, out = train_command(
        *("cluster.runtime=ray", "cluster.trainers=3", f"cluster.address={cluster.address}"),
        *(
            "cluster.colocate=false",
            "model.dtype=bfloat16",
            "optim.lr=1e-5",
            "sync.bucket_mb=0.004",
        ),
    )
    status, output = cluster.run(*command, cwd=project)
    assert status == 0 and "on 2 nodes" in output
    whole = 2 * sum(tensor.numel() for tensor in weights(cluster.shared / "model").values())
    for line in (out / "metrics.jsonl").read_text().splitlines():
        assert 0 < json.loads(line)["samplers/sync_bytes"] < whole / 2
