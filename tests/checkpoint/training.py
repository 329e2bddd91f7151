"""A small training script, for tests to save and load."""

import copy
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn

from baton.checkpoint import CheckpointManager, find_latest_ckpt_path


class Net(nn.Module):
    """Its sizes divide by neither 2 nor 3, and the gate has fewer rows than there are ranks."""

    def __init__(self, width=7):
        super().__init__()
        self.embed = nn.Embedding(11, width)
        self.up, self.down = nn.Linear(width, 12), nn.Linear(12, width)
        self.gate = nn.Linear(width, 1)
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, ids):
        self.calls += 1
        hidden = self.embed(ids)
        hidden = hidden + self.down(self.up(hidden).tanh())
        return self.head(hidden * self.gate(hidden).sigmoid())


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01)


def decay(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


class Script:
    def __init__(self, seed=0, *, net=Net, wrap=None, optimizer=adamw, scheduler=decay, **config):
        torch.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        self.model = wrap(net()) if wrap else net()
        self.optimizer = optimizer(self.model)
        self.scheduler = scheduler(self.optimizer)
        self.manager = CheckpointManager(self.model, self.optimizer, self.scheduler, None, config)

    def train(self, steps=1, ids=None):
        """Without `ids`, the data come from all three global generators."""
        for _ in range(steps):
            drawn = (torch.randint(11, (6,)) + np.random.randint(11) + random.randrange(11)) % 11
            batch = drawn if ids is None else ids

            def loss(batch=batch):
                self.optimizer.zero_grad()
                value = nn.functional.cross_entropy(self.model(batch), batch.roll(1))
                value.backward()
                return value

            self.optimizer.step(loss)
            self.optimizer.zero_grad()
            self.scheduler.step()
        return self

    def save(self, root, step, keep=None, **options):
        self.manager.save_checkpoint(f"{root}/global_step_{step}", None, step, keep, **options)
        return f"{root}/global_step_{step}"

    def resume(self, root):
        return self.manager.load_checkpoint(find_latest_ckpt_path(root))

    def state(self):
        optimizer = self.optimizer.state_dict()
        rates = [group["lr"] for group in optimizer["param_groups"]]
        state = {"model": self.model.state_dict(), "moments": optimizer["state"], "rates": rates}
        return copy.deepcopy(state)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def steps_in(root):
    return sorted(int(path.name.rpartition("_")[2]) for path in Path(root).glob("global_step_*"))


def file_of(checkpoint, name):
    (path,) = Path(checkpoint).glob(f"state-*/{name}")
    return path


def flip(path, position, bit=0):
    data = bytearray(path.read_bytes())
    data[position] ^= 1 << bit
    path.write_bytes(data)
