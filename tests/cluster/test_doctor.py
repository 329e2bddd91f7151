import shutil

import pytest
from cluster.harness import can_isolate

pytestmark = pytest.mark.cluster


def test_doctor_reaches_both_nodes(cluster):
    status, output = cluster.run("baton", "doctor", "--address", cluster.address)
    assert status == 0
    for machine in (cluster.head, cluster.second):
        assert f"{machine.ip}: 2 of 2 CPUs free" in output and f" on {machine.ip}: " in output
    assert "rank 0 on" in output and "rank 1 on" in output and "correct on 2 ranks" in output


def test_doctor_names_a_node_with_another_version_and_a_file_that_it_cannot_see(cluster):
    record = cluster.second.site / "transformers-4.0.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: transformers\nVersion: 4.0.0\n")
    environment = {
        "RAY_ADDRESS": cluster.address,
        "DIST_INIT_METHOD": f"file://{cluster.private}/meeting",
    }
    try:
        status, output = cluster.run("baton", "doctor", environment=environment)
    finally:
        shutil.rmtree(record)
    assert status == 1 and "Traceback" not in output
    assert f"Node {cluster.second.ip} has transformers 4.0.0, but the driver has 5." in output
    assert ("file system that all nodes share" in output) == can_isolate()
    assert cluster.ask("leftovers") == []
