"""A user's own back end, between workers in one process, and stand-ins for others."""

import queue

import torch

from baton.sync import CheckpointEngine
from baton.sync.transports import CollectiveEngine


class Queues(CheckpointEngine):
    """`fault` is what happens to the second bucket."""

    def __init__(self, fault=None):
        self.fault, self.count, self.inbox = fault, 0, queue.SimpleQueue()

    def prepare(self, buffers):
        return self.inbox

    def connect(self, members):
        self.outboxes = members[1:]

    def send(self, bucket):
        for outbox in self.outboxes:
            outbox.put(bucket.to("cpu", copy=True))  # a clone may be unfinished on another stream

    def receive(self, bucket):
        data = self.inbox.get(timeout=self.timeout_s)
        self.count += 1
        if data is None:
            raise InterruptedError
        if self.count != 2 or self.rank != 1 or self.fault is None:
            bucket.copy_(data)
        elif self.fault == "flip":
            bucket.copy_(data)[5] ^= 1
        elif self.fault == "shift":
            bucket.copy_(data.roll(4))
        elif self.fault == "swap":
            bucket.copy_(torch.cat(data.chunk(2)[::-1]))
        elif self.fault == "raise":
            raise OSError("the cable is out")
        elif self.fault == "hang":
            self.inbox = queue.SimpleQueue()
            self.inbox.get()

    def interrupt(self):
        self.inbox.put(None)


class Broadcasts(CollectiveEngine):
    """gloo, with the calls that NCCL gets."""

    _relay = None


class RankZeroSends(CheckpointEngine):
    """A user's own back end between processes."""

    def prepare(self, buffers):
        self.inner = CollectiveEngine()
        vars(self.inner).update({k: v for k, v in vars(self).items() if k != "inner"})
        return self.inner.prepare(buffers)

    def connect(self, members):
        self.inner.connect(members)

    def send(self, bucket):
        assert self.rank == 0
        self.inner.send(bucket)

    def receive(self, bucket):
        assert self.rank > 0
        self.inner.receive(bucket)

    def close(self):
        self.inner.close()


class SecondSenderFails(CollectiveEngine):
    def _relay(self, parts):
        if self.rank == 1:
            raise OSError("the cable is out")
        super()._relay(parts)
