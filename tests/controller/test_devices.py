"""Which device a worker uses where Ray hides none. The devices are Ray's logical ones."""

import os

import pytest

from controller.workers import AsyncPlaced, Placed

# As much of torch as it takes. Like CUDA's, its current device is each thread's own.
TORCH = """
import threading

class cuda:
    state = threading.local()
    is_available = lambda: True
    set_device = lambda index: setattr(cuda.state, "index", index)
    current_device = lambda: getattr(cuda.state, "index", 0)
"""


@pytest.mark.parametrize("cls", [pytest.param(Placed, marks=pytest.mark.cluster), AsyncPlaced])
def test_each_worker_starts_on_its_own_device_without_a_process_group(
    make_pool, make_group, tmp_path, cls
):
    (tmp_path / "torch.py").write_text(TORCH)
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    env = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "PYTHONPATH": paths}
    group = make_group(make_pool([2]), cls, worker_env=env)
    first, second = group.execute_all_sync("devices")
    assert first == [first[0]] * 3 and second == [second[0]] * 3
    assert first[0] != second[0]
