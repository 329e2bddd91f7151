"""The processes behind a group, which the groups of colocated roles share."""

import secrets
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import psutil
import ray

from baton.controller import distributed
from baton.controller.group import Calls
from baton.controller.ray import vitals
from baton.controller.ray.environment import Identity
from baton.controller.ray.pool import Slot
from baton.controller.ray.watch import Watch
from baton.errors import ClusterError

_MIN_START_TIMEOUT_S = 120.0  # importing torch on a busy node is slow, but is no stall
_EXIT_TIMEOUT_S = 20.0
_REMEMBERED_CALLS = 8192


class Ranks:
    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self.actors: list[Any] = []
        self.actor_names: list[str] = []
        self.titles: list[str] = []  # as errors name them
        self.identities: list[Identity] = []
        self.variables: Mapping[str, str | None] = {}  # those that all ranks share
        self._closed = False
        self._begin_calling()

    def _begin_calling(self) -> None:
        self._caller = secrets.token_hex(8)
        self._sent: dict[int, int] = {}
        self._sending = threading.Lock()
        self._origins: OrderedDict[bytes, tuple[int, str]] = OrderedDict()
        self._vacate: Callable[[], object] = tuple

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if not k.startswith("_") or k == "_closed"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._begin_calling()  # a copy counts its own calls

    @property
    def start_timeout_s(self) -> float:
        return max(self.timeout_s, _MIN_START_TIMEOUT_S)

    def occupy(self, slots: Sequence[Slot], limit: int) -> None:
        """Count as a group on `slots`, until closed or dropped."""
        if (present := max(slot.workers for slot in slots)) >= limit:
            raise ClusterError(
                f"The pool has {present} groups, and its max_colocate_count of {limit} leaves no "
                f"room for {present + 1}. Close a group, or create the pool with a higher count."
            )
        _count(slots, 1)
        self._vacate = weakref.finalize(self, _count, slots, -1)

    def submit(self, method: str, calls: Calls) -> list[Any]:
        self.check_open(method)
        refs = []
        with self._sending:
            for rank, arguments in calls.items():
                number = self._sent.get(rank, 0)
                request = (self._caller, number, method, arguments)
                refs.append(self.actors[rank]._baton_call.remote(request))
                self._sent[rank] = number + 1  # only now: a rank would wait for a call never sent
        return refs

    def remember(self, method: str, calls: Calls, refs: Sequence[Any]) -> None:
        """Keep what `resolve` needs to name a rank, without keeping the results alive."""
        for rank, ref in zip(calls, refs, strict=True):
            self._origins[ref.binary()] = (rank, method)
        while len(self._origins) > _REMEMBERED_CALLS:
            self._origins.popitem(last=False)

    def resolve(self, refs: Sequence[Any]) -> list[Any]:
        self.check_open("resolve")
        known = {ref: self._origins[ref.binary()] for ref in refs if ref.binary() in self._origins}
        methods = " or ".join(dict.fromkeys(method for _, method in known.values()))
        ranks = {ref: rank for ref, (rank, _) in known.items()}
        values = dict(zip(ranks, self.watch(methods, ranks).wait(), strict=True))
        if others := [ref for ref in refs if ref not in known]:
            try:
                values.update(zip(others, ray.get(others, timeout=self.timeout_s), strict=True))
            except ray.exceptions.GetTimeoutError:
                raise ClusterError(
                    f"Results that another group owes have not come in {self.timeout_s:g} s. "
                    "Resolve them through that group, which can name the rank."
                ) from None
        return [values[ref] for ref in refs]

    def watch(self, method: str, ranks: Mapping[Any, int], timeout_s: float | None = None) -> Watch:
        return Watch(self.actors, self.titles, method, ranks, timeout_s or self.timeout_s)

    def start_step(self, phase: str, refs: Sequence[Any]) -> list[Any]:
        """Wait for one step of starting up, whose `refs` are by rank."""
        ranks = {ref: rank for rank, ref in enumerate(refs)}
        return self.watch(phase, ranks, self.start_timeout_s).wait()

    def check_open(self, method: str) -> None:
        vitals.check()
        # Without a connection, Ray would start a new cluster to make the call.
        if self._closed or not ray.is_initialized():
            state = "the group is closed" if self._closed else "Ray has been shut down"
            raise ClusterError(f"Cannot call {method}: {state}. Create a new group.")

    def close(self) -> None:
        was_open, self._closed = not self._closed, True
        self._vacate()
        if not was_open or not self.actors or not vitals.is_up():
            return
        init_method = self.variables.get(distributed.VARIABLE) or ""
        if init_method.startswith("file:"):
            ray.wait(
                [self.actors[0]._baton_aside.remote(distributed.remove_file, init_method)],
                timeout=2,
            )
        for actor in self.actors:
            ray.kill(actor)
        deadline = time.monotonic() + _EXIT_TIMEOUT_S
        for actor in self.actors:
            with suppress(ray.exceptions.RayError):  # which is the sign that it has gone
                while (left_s := deadline - time.monotonic()) > 0:
                    ray.get(actor._baton_status.remote(""), timeout=left_s)
        # Ray gives an actor up a moment before its process, and so its device memory, has gone.
        while any(map(_runs_here, self.identities)) and time.monotonic() < deadline:
            time.sleep(0.01)
        distributed.remove_file(init_method)  # in case that rank 0 could not


def _count(slots: Sequence[Slot], change: int) -> None:
    for slot in slots:
        slot.workers += change


def _runs_here(identity: Identity) -> bool:
    try:
        process = psutil.Process(identity.pid)
        same = abs(process.create_time() - identity.started_at) < 0.01
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
