"""Workers for the tests. They import torch only when a method needs it."""

import asyncio
import os
import signal
import sys
import threading
import time

from baton import device
from baton.controller import Dispatch, Execute, Worker, register, register_dispatch_mode
from baton.controller.dispatch import Deferred, fetch


def _deal(group, items):
    return [[items[rank :: group.world_size] for rank in range(group.world_size)]], {}


def _deal_and_count(group, items):
    return *_deal(group, items), lambda group, outputs: (len(items), outputs)


register_dispatch_mode("deal_for_tests", _deal, lambda group, outputs: sum(outputs))


class Total(Deferred):
    def __init__(self, refs):
        self.refs = refs

    def get(self):
        return sum(fetch(self.refs))


class Plain(Worker):
    def __init__(self, base=0):
        super().__init__()
        self.base = base
        self.seen = []
        self.environment = dict(os.environ)

    def unregistered(self, *args, **kwargs):
        return self.rank, list(args), kwargs

    def evaluate(self, function, *args):
        return function(self, *args)

    @register(Dispatch.ONE_TO_ALL)
    def to_all(self, value=None):
        return self.rank, value

    @register()
    def as_given(self, value):
        return value

    @register(Dispatch.DP_COMPUTE)
    def add(self, x, y):
        return self.base + x + y

    @register(Dispatch.ONE_TO_ALL, Execute.RANK_ZERO)
    def first(self, value):
        return self.rank, value

    @register(execute_mode=Execute.RANK_ZERO)
    def first_as_given(self, value):
        return value

    @register(Dispatch.DEAL_FOR_TESTS)
    def total(self, items):
        return sum(items)

    @register({"dispatch_fn": _deal_and_count, "collect_fn": None})
    def dealt(self, items):
        return items

    @register(Dispatch.ONE_TO_ALL, blocking=False)
    def later(self, value):
        return value + self.rank

    @register(Dispatch.ONE_TO_ALL, materialize_futures=False)
    def type_name(self, value):
        return type(value).__name__

    @register(Dispatch.ONE_TO_ALL)
    def note(self, label, ballast=None):
        self.seen.append(label)
        return self.seen[:]

    @register(Dispatch.ONE_TO_ALL)
    def pid(self):
        return os.getpid()

    @register(Dispatch.ONE_TO_ALL)
    def modules(self):
        return [name for name in ("torch", "tensordict") if name in sys.modules]


class Mixed(Plain):
    def __init__(self, base=0):
        super().__init__(base)
        self.gate = asyncio.Event()

    @register(Dispatch.ONE_TO_ALL)
    async def note_async(self, label, ballast=None):
        self.seen.append(label)
        await asyncio.sleep(0)
        return self.rank

    @register(Dispatch.ONE_TO_ALL)
    async def wait_at_gate(self):
        await self.gate.wait()
        self.gate.clear()
        return self.rank

    @register(Dispatch.ONE_TO_ALL)
    def open_gate(self):
        self.gate.set()


class Placed(Worker):
    def __init__(self):
        super().__init__()
        self.at_start = device.get_device_id()

    def devices(self):
        return [int(os.environ["LOCAL_RANK"]), self.at_start, device.get_device_id()]


class AsyncPlaced(Placed):
    @register(Dispatch.ONE_TO_ALL)
    async def devices(self):
        return super().devices()


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()


class Unloadable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def sleep_for_ever():
    time.sleep(3600)


def work_slowly(seconds=3):
    for _ in range(10 * seconds):
        time.sleep(0.1)
        Worker.report_progress()


def fail(error):
    raise error


def hang_up_and_fail():
    import torch.distributed as dist

    dist.destroy_process_group()
    time.sleep(0.3)
    raise ValueError("bad batch")


def hang_up_and_freeze():
    """As a lost node looks: its connections break before Ray knows anything."""
    import torch.distributed as dist

    dist.destroy_process_group()
    os.kill(os.getpid(), signal.SIGSTOP)


FAULTS = {
    "none": lambda: None,
    "raise": lambda: fail(ValueError("bad batch")),
    "unpicklable": lambda: fail(Unpicklable()),
    "unloadable": lambda: fail(Unloadable("this", "that")),
    "huge": lambda: fail(ValueError("bad batch\n" + "x" * 300_000)),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda: sys.exit(3),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "sleep": sleep_for_ever,
    "slow": work_slowly,
    "hang up and fail": hang_up_and_fail,
    "hang up and freeze": hang_up_and_freeze,
}


class Faulty(Plain):
    def __init__(self, fault="none"):
        super().__init__()
        self.strike(fault)

    def strike(self, fault):
        if self.rank == 1:
            FAULTS[fault]()

    @register(Dispatch.ONE_TO_ALL)
    def reduce(self, fault="none"):
        import torch
        import torch.distributed as dist

        if fault == "skip" and self.rank == 1:
            return None
        self.strike(fault.replace("skip", "none"))
        total = torch.tensor(self.base + self.rank + 1)
        dist.all_reduce(total)
        return total.item()

    @register(Dispatch.ONE_TO_ALL, blocking=False)
    def fail_in_turn(self):
        time.sleep(0 if self.rank == 1 else 1)
        raise KeyError(self.rank)

    @register(Dispatch.ONE_TO_ALL)
    def start_by_hand(self):
        import torch.distributed as dist

        dist.init_process_group(
            "gloo",
            init_method=os.environ.get("DIST_INIT_METHOD", "env://"),
            rank=self.rank,
            world_size=self.world_size,
        )

    @register(Dispatch.ONE_TO_ALL)
    def stop_by_hand(self):
        import torch.distributed as dist

        if dist.is_initialized():
            dist.destroy_process_group()


class AsyncFaulty(Faulty):
    @register(Dispatch.ONE_TO_ALL)
    async def dream(self):
        await asyncio.sleep(3600 * self.rank)
