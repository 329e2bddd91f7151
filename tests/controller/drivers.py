"""Programs that start clusters of their own: `python -m controller.drivers NAME`."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import ray
from liveness import is_running

from baton.controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from baton.controller.runtime import open_runtime
from baton.errors import ClusterError
from controller.workers import Faulty


def survivors(processes, timeout_s=30):
    for _ in range(10 * timeout_s):
        if not any(map(is_running, processes)):
            break
        time.sleep(0.1)
    return [process for process in processes if is_running(process)]


def end_in_every_way():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for ending in ("none", "raise", "sleep"):
        with suppress(ValueError, KeyboardInterrupt), open_runtime("ray") as runtime:
            group = runtime.group(runtime.pool(2), Faulty)
            started = psutil.Process().children(recursive=True)
            folder = Path(ray._private.worker.global_worker.node.get_session_dir_path())
            if ending == "sleep":
                threading.Timer(0.5, os.killpg, (0, signal.SIGINT)).start()
            group.execute_all_sync("strike", ending)
        assert not survivors(started, 10) and not folder.parent.exists()
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        with suppress(ClusterError):
            group.pid()
        assert not ray.is_initialized()
        print("clean after", ending)


def hang():
    """It never calls `connect`."""
    group = RayWorkerGroup(RayResourcePool([2], use_gpu=False), RayClassWithInitArgs(Faulty))
    print("ready", ray._private.worker.global_worker.node.get_temp_dir_path(), flush=True)
    group.execute_all_sync("strike", "sleep")


def reduce_and_list_listeners():
    with open_runtime("ray") as runtime:
        group = runtime.group(runtime.pool(2), Faulty)
        group.init_process_group()
        assert group.reduce() == [3, 3]
        for connection in psutil.net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN:
                print("listening", connection.laddr.ip)


def meet_over_tcp():
    with open_runtime("ray") as runtime, ThreadPoolExecutor() as threads:
        pool = runtime.pool(2)
        ours = runtime.group(pool, Faulty, env={"DIST_INIT_METHOD": "tcp://127.0.0.1:0"})
        theirs = runtime.group(pool, Faulty)
        for started in (
            threads.submit(ours.init_process_group),
            threads.submit(theirs.start_by_hand),
        ):
            started.result()
        print("sums", ours.reduce(), theirs.reduce())


if __name__ == "__main__":
    globals()[sys.argv[1]]()
