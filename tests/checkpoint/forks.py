"""Run functions in forks of one clean process, which has imported torch and done nothing else."""

import gc
import importlib
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

_TIMEOUT_S = 60


def prepare():
    torch.set_num_threads(1)
    for module in ("torch._dynamo", "checkpoint.faults", "checkpoint.ranks"):
        importlib.import_module(module)
    gc.freeze()  # or each fork's collector copies every page


def run(environment, size, function, arguments):
    """Each rank's result, or its exit code if it has none. A `size` of None makes no group."""
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as name:
        folder, context = Path(name), multiprocessing.get_context("fork")
        children = [
            context.Process(target=_child, args=(folder, rank, size, function, arguments))
            for rank in range(size or 1)
        ]
        deadline = time.monotonic() + _TIMEOUT_S
        for child in children:
            child.start()
        for child in children:
            child.join(max(deadline - time.monotonic(), 0))
        late = [child for child in children if child.is_alive()]
        for child in late:
            child.kill()
            child.join()
        errors = "\n".join(path.read_text() for path in sorted(folder.glob("*.error")))
        assert not errors and not late, errors or f"{function.__name__} hangs"
        results = [folder / str(rank) for rank in range(len(children))]
        return [
            path.read_bytes() if path.exists() else pickle.dumps(child.exitcode)
            for path, child in zip(results, children, strict=True)
        ]


def _child(folder, rank, size, function, arguments):
    try:
        if size:
            store, timeout = f"file://{folder}/store", timedelta(seconds=_TIMEOUT_S / 2)
            dist.init_process_group("gloo", store, timeout, size, rank)
        (folder / str(rank)).write_bytes(pickle.dumps(function(*arguments)))
    except BaseException:
        (folder / f"{rank}.error").write_text(f"Rank {rank}: {traceback.format_exc()}")
