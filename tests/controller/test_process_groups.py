import os
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from baton.controller import distributed
from baton.controller.ray import actor as environment
from baton.errors import ClusterError
from controller.workers import Faulty


def set_init_method(group, url):
    group.execute_all_sync("evaluate", lambda _: os.environ.update(DIST_INIT_METHOD=url))


def test_two_groups_share_a_file_setting_and_a_stale_file(make_group, tmp_path, monkeypatch):
    stale = tmp_path / "store"
    stale.write_bytes(b"left by a run that was killed")
    monkeypatch.setenv("DIST_INIT_METHOD", f"file://{stale}")
    ours, theirs = make_group(2, Faulty), make_group(2, Faulty)
    theirs.execute_all_sync("evaluate", lambda worker: setattr(worker, "base", 10))
    with ThreadPoolExecutor() as threads:
        for started in (
            threads.submit(ours.init_process_group),
            threads.submit(theirs.start_by_hand),
        ):
            started.result()
    assert (ours.reduce(), theirs.reduce()) == ([3, 3], [23, 23])
    assert len(list(tmp_path.iterdir())) == 3
    assert 0o600 in {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert ours.master_port != theirs.master_port
    ours.close()
    theirs.close()
    assert list(tmp_path.iterdir()) == [stale]


@pytest.mark.cluster
def test_a_meeting_point_that_cannot_work_is_reported(make_group, tmp_path):
    # The path leads to each rank's own folder, as one on a node's own disk would.
    group = make_group(2, Faulty, worker_env={"DIST_INIT_METHOD": "file:///proc/self/cwd/store"})
    group.execute_all_sync("evaluate", lambda w: os.chdir(tmp_path if w.rank else tmp_path.parent))
    with pytest.raises(ClusterError, match=r"Rank 1 .* cannot see .* all nodes share"):
        group.init_process_group()

    group = make_group(1, Faulty)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        set_init_method(group, f"tcp://127.0.0.1:{taken.getsockname()[1]}")
        with pytest.raises(ClusterError, match=r"cannot open DIST_INIT_METHOD.*already in use"):
            group.init_process_group()
    set_init_method(group, "/no/scheme")
    with pytest.raises(ClusterError, match="none of env://"):
        group.init_process_group()


def test_a_relative_file_is_refused():
    with pytest.raises(ClusterError, match="three slashes"):
        distributed.for_group("file://tmp/store", "id")


def test_the_master_port_is_held_and_an_occupied_one_passed_over(make_group):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        ports = [make_group(1, Faulty, master_port_range=[port, port + 99]) for _ in range(2)]
        assert port < int(ports[0].master_port) < int(ports[1].master_port)
        with pytest.raises(ClusterError, match="Widen master_port_range"):
            make_group(1, Faulty, master_port_range=[port, port + 1])


def test_gloo_gets_the_interface_that_has_the_nodes_address():
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family == socket.AF_INET:
                assert environment.interface_of(entry.address) == name
    assert environment.interface_of("127.0.0.2") == socket.if_nameindex()[0][1]
