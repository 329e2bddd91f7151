import itertools
import json
import shutil
import sys

import pytest
import tiny
from cluster.harness import can_isolate, two_nodes

BATON = [sys.executable, "-m", "baton"]
REWARD = """import zlib


def score(response):
    return zlib.crc32(response.encode()) / 2**32
"""


@pytest.fixture(scope="session")
def cluster():
    with two_nodes() as nodes:
        yield nodes


@pytest.fixture
def second(cluster):
    """The second node, which the tests after this one get back."""
    yield cluster.second
    cluster.second.kill()
    for copies in cluster.second.folder.glob("baton-files-*"):  # what removes them died with it
        shutil.rmtree(copies)
    if can_isolate():
        cluster.second.configure("ip", "link", "set", "eth0", "up")
    assert cluster.ask("nodes", 1) == 1
    cluster.start_second()


@pytest.fixture(scope="session")
def project(cluster):
    """A user's folder on the head node alone. Only the model is where both nodes see it."""
    folder = cluster.private / "project"
    folder.mkdir()
    (folder / "reward.py").write_text(REWARD)
    # Unequal lengths, so that the ranks' shares are unequal too.
    rows = [{"prompt": f"Say {n}." * (n + 1), "answer": str(n)} for n in range(6)]
    (folder / "rows.json").write_text(json.dumps(rows))
    config = {
        "model": {"path": tiny.save(cluster.shared / "model"), "dtype": "float32"},
        "data": {"train": "rows.json"},
        "reward": {"function": "reward.py:score", "workers": 1},
        "rollout": {"group_size": 4, "max_response_tokens": 8},
        "optim": {"name": "sgd", "lr": 0.1},
        "train": {"prompts_per_step": 3, "steps": 2},
    }
    (folder / "run.yaml").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def train_command(cluster):
    """`baton train` with some settings, and the new folder on the head node that it writes.

    Its checkpoints go to a folder of the same name that both nodes see.
    """
    numbers = itertools.count()

    def command(*settings):
        out = cluster.private / f"out{next(numbers)}"
        places = [f"output_dir={out}", f"checkpoint.dir={cluster.shared / out.name}"]
        return [*BATON, "train", "run.yaml", *places, *settings], out

    return command
