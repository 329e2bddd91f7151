"""The fleet's bookkeeping, over in-process samplers that die when told to."""

import asyncio
import math
import pickle
import random
from dataclasses import replace

import pytest

from baton.controller import LocalWorkerGroup
from baton.controller.worker import worker_error
from baton.errors import EngineLostError, TrainingError
from baton.images import ImageRef
from baton.loops.loop import Stop, StoppedError
from baton.records import Completion, ImageSpan, Request, StopReason
from baton.workers import sent_images
from baton.workers.restarter import Restarter
from baton.workers.sampler import EngineServer
from baton.workers.sampler_pool import SamplerPool


def request(seed):
    return Request((1,), 6, 1.0, 1.0, None, frozenset(), seed, group=str(seed // 2))


class Counting:
    """Each token is its position."""

    def __init__(self, dies):
        self._dies, self._is_dead, self._aborts = dies, False, 0
        self._desk, self.version = EngineServer(self.Engine(self), 10), None

    class Engine:
        def __init__(self, worker):
            self._worker = worker

        async def generate(self, asked):
            assert type(asked.prompt_ids) is tuple  # also where it goes on after a hand-over
            worker, tokens = self._worker, []
            aborts = worker._aborts
            while len(tokens) < asked.max_tokens and aborts == worker._aborts:
                tokens.append(asked.sampled + len(tokens))
                await asyncio.sleep(0)
            reason = StopReason.LENGTH if len(tokens) == asked.max_tokens else StopReason.ABORT
            size = len(tokens)
            return Completion(tuple(tokens), (0.0,) * size, (worker.version,) * size, reason)

        async def abort(self):
            self._worker._aborts += 1

    def check(self):
        self._is_dead |= self._dies()
        if self._is_dead:
            raise worker_error("Rank 0 died", 0)

    async def generate(self, name, requests, router):
        self.check()
        return await self._desk.generate(name, requests, router)

    async def abort(self):
        self.check()
        await self._desk.abort()


class Manager:
    """Stands in for weight sync, whose own tests need real processes."""

    def __init__(self, replicas):
        self.replicas, self.lost = replicas, {}

    def add_replicas(self, groups):
        self.replicas = self.replicas + groups

    def remove_replicas(self, groups):
        self.replicas = [group for group in self.replicas if group not in groups]

    async def update_weights(self, version):
        self.lost = {}
        for group in self.replicas:
            await asyncio.sleep(0)
            try:
                group.workers[0].check()
                group.workers[0].version = version
            except TrainingError as error:
                self.lost[group] = error
        self.remove_replicas(self.lost)
        return {"bytes": 0}


def fleet_of(size, dies, limit, start_s=lambda: 0):
    async def replace(_):
        await asyncio.sleep(start_s())
        return LocalWorkerGroup(Counting, dies)

    manager = Manager([LocalWorkerGroup(Counting, dies) for _ in range(size)])
    return SamplerPool(manager, 1, Restarter("sampler", replace, limit), None)


@pytest.mark.parametrize("seed", range(30))
def test_no_request_is_lost_whenever_samplers_die(seed):
    chance = random.Random(seed)

    async def main():
        fleet = fleet_of(
            1 + seed % 4, lambda: chance.random() < 0.1, 999, lambda: chance.random() / 300
        )
        await fleet.wake(0)
        replies = []
        for step in range(1, 6):
            replies += [
                asyncio.create_task(fleet.router.generate(request(9 * step + n))) for n in range(6)
            ]
            await chance.choice(replies)
            await fleet.sleep()
            await fleet.wake(step)
        return await asyncio.gather(*replies)

    for reply in asyncio.run(asyncio.wait_for(main(), 60)):
        assert reply.token_ids == tuple(range(6)) and reply.stop_reason is StopReason.LENGTH
        assert list(reply.policy_versions) == sorted(reply.policy_versions)


@pytest.mark.parametrize("size", [1, 2, 6])
def test_request_that_kills_every_sampler_ends_the_run(size, monkeypatch):
    async def deadly(self, *_):
        self._is_dead = True
        self.check()

    async def main():
        fleet = fleet_of(size, lambda: False, 3 * size, lambda: 0.001)
        await fleet.wake(0)
        await fleet.router.generate(request(0))

    monkeypatch.setattr(Counting, "generate", deadly)
    with pytest.raises(TrainingError, match=r"All samplers are lost.*Rank 0 died"):
        asyncio.run(asyncio.wait_for(main(), 60))


@pytest.mark.parametrize("is_full", [False, True])
def test_bytes_of_an_image_reach_a_sampler_once_while_it_has_room(is_full, monkeypatch, tmp_path):
    files = [bytes([number]) * 1000 for number in range(4)]
    wire, seen = [], []
    generate, sample = Counting.generate, Counting.Engine.generate

    def asking(seed, *numbers):
        images = (ImageRef(f"{n:032}", 1, 1, str(tmp_path / "gone"), files[n]) for n in numbers)
        spans = tuple(ImageSpan(image, ((0, 1),)) for image in images)
        return replace(request(seed), max_tokens=60, images=spans)

    async def pickled(self, name, requests, router):
        wire.append(pickle.dumps(requests))
        return await generate(self, name, pickle.loads(wire[-1]), router)

    async def reading(self, asked):
        seen.extend((int(image.digest), image.read()) for image, _ in asked.images)
        return await sample(self, asked)

    async def main():
        fleet = fleet_of(1, lambda: False, 0)
        await fleet.wake(0)
        replies = []
        for step in range(1, 4):  # each turn has one more image, and is cut by a hand-over
            turns = [fleet.router.submit(asking(seed, *range(step + 1))) for seed in range(4)]
            while len(seen) < 4 * (step + 1):
                await asyncio.sleep(0)
            await fleet.wake(step)
            replies += await asyncio.gather(*turns)
            assert all(data == files[number] for number, data in seen)
            seen.clear()
        return replies

    monkeypatch.setattr(Counting, "generate", pickled)
    monkeypatch.setattr(Counting.Engine, "generate", reading)
    monkeypatch.setattr(sent_images, "_STORE_BYTES", 1500 if is_full else 4000)
    replies = asyncio.run(asyncio.wait_for(main(), 60))
    assert {reply.token_ids for reply in replies} == {tuple(range(60))}
    assert all(len(set(reply.policy_versions)) == 2 for reply in replies)
    counts = [sum(each.count(data) for each in wire) for data in files]
    # A request that comes back is sent again with all its images, also the newest.
    assert counts == ([6, 6, 5, 3] if is_full else [1, 1, 1, 1])


def test_sampler_forgets_an_image_after_a_step_without_it():
    store, sent = sent_images.ImageStore(), sent_images.SentImages()
    image = ImageRef("0" * 32, 1, 1, data=b"pixels")
    asked = {0: replace(request(0), images=(ImageSpan(image, ((0, 1),)),))}
    assert store.unpack(sent.pack(asked, set())) == asked
    stripped = sent.pack(asked, set())
    store.age()
    assert b"pixels" not in pickle.dumps(stripped) and store.unpack(stripped) == asked
    for end in (store, store, sent, sent):
        end.age()
    assert store.unpack(stripped) == {0: None}
    assert sent.pack(asked, set()) == asked


def test_stop_cuts_the_wait_for_a_replacement_short():
    async def main():
        fleet, stop = fleet_of(1, lambda: True, 1, lambda: 999), Stop()
        asyncio.get_running_loop().call_later(0.01, stop.ask)
        await fleet.wake(0, stop.may_drop)

    with pytest.raises(StoppedError):
        asyncio.run(asyncio.wait_for(main(), 60))


def test_engine_gets_a_tuple_where_a_response_goes_on():
    async def main():
        worker, so_far = Counting(bool), Completion((0, 1), (0.0, 0.0), (0, 0), StopReason.ABORT)
        worker.version = 0
        return await worker.generate(0, {0: request(0).after(so_far)}, "")

    assert asyncio.run(main())[0].token_ids == (2, 3, 4, 5)


def test_lost_workers_requests_are_dropped_and_its_later_ones_refused(monkeypatch):
    monkeypatch.setattr("baton.workers.sampler._POLL_S", 0.01)

    async def main():
        worker, endless = Counting(bool), replace(request(0), max_tokens=10**9)
        worker.version = 0
        assert await worker.generate(0, {0: endless}, "lost") == {}
        await worker._desk.dismiss("lost")
        assert asyncio.all_tasks() == {asyncio.current_task()}
        with pytest.raises(TrainingError, match="given this rollout worker up"):
            await worker.generate(1, {1: request(1)}, "lost")
        assert len((await worker.generate(0, {0: request(0)}, "other"))[0].token_ids) == 6

    asyncio.run(main())


def test_engine_that_ends_nothing_is_given_up():
    class Stuck:
        async def generate(self, _):
            await asyncio.Event().wait()

    with pytest.raises(EngineLostError, match=r"no response for 0\.5 s"):
        asyncio.run(EngineServer(Stuck(), 0.5).generate(0, {0: request(0)}))


@pytest.mark.parametrize(
    ("tokens", "logprobs", "versions", "fault"),
    [
        (0, (), 0, "0 tokens for a request of 1 to 6"),
        (7, (-1.0,) * 7, 7, "7 tokens for a request of 1 to 6"),
        (2, (-1.0,), 2, "2 tokens with 1 log-probabilities"),
        (2, (-1.0, -1.0), 1, "and 1 versions"),
        (2, (-1.0, math.nan), 2, "not finite"),
        (2, (-1.0, -math.inf), 2, "not finite"),
    ],
)
def test_completion_that_cannot_be_trained_on_is_refused(tokens, logprobs, versions, fault):
    class Faulty:
        async def generate(self, _):
            return Completion((1,) * tokens, logprobs, (0,) * versions, StopReason.LENGTH)

    with pytest.raises(TrainingError, match=fault):
        asyncio.run(EngineServer(Faulty(), 10).generate(0, {0: request(0)}))
