"""What takes the place of the GPUs in scale.py: an engine and a learner. It works on both releases.

They tell the benchmark what they do through files in the folder that `BATON_BENCH_SCALE` names.
"""

import asyncio
import os
import sys
import time
from collections import Counter
from contextlib import contextmanager
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

FOLDER = "BATON_BENCH_SCALE"
_FIELDS = ("sampler_logprobs", "advantage", "reference_logprobs", "values", "returns")
_SINGLE_BYTES = 300  # the vocabulary's first ids, with its special tokens


def note(**counts: float) -> None:
    lines = (f"{os.getpid()} {name} {n}\n" for name, n in counts.items())
    os.write(_counts_file(), "".join(lines).encode())


@cache  # since what a note costs counts as baton's
def _counts_file() -> int:
    return os.open(Path(os.environ[FOLDER], "counts"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def read_counts(folder: Path) -> Counter[tuple[int, str]]:
    """The sums of all notes so far, by process and name."""
    sums = Counter()
    for line in (folder / "counts").read_text().splitlines():
        pid, name, number = line.split()
        sums[int(pid), name] += float(number)
    return sums


@contextmanager
def standing_in():
    """This thread's CPU time in here is the model's, and is taken off its process's."""
    counts, began = {}, time.thread_time()
    yield counts
    note(seconds=time.thread_time() - began, **counts)


class Engine:
    """Ends the responses one after another, as fast as it can draw them."""

    def __init__(self, settings) -> None:
        import numpy as np
        from transformers import AutoConfig

        self._rng, self._turn = np.random.default_rng(0), asyncio.Lock()
        self._vocabulary = AutoConfig.from_pretrained(settings.model.path).vocab_size
        self._lengths, self._version, self._ended = settings.kwargs, None, 0

    async def generate(self, request):
        import numpy as np

        from baton.records import Completion, StopReason

        async with self._turn:
            await (asyncio.sleep(0) if self._ended else self._pause(self._version + 1))
            length = self._lengths["others" if self._ended else "first"]
            self._ended += 1
        with standing_in() as counts:
            # Zipf's law. `tolist` makes an object of each number, as an engine's output has.
            spread = (self._vocabulary / _SINGLE_BYTES) ** self._rng.random(length - 1)
            ids = (*(_SINGLE_BYTES * spread).astype(int).tolist(), min(request.stop_ids))
            logprobs = tuple((-self._rng.standard_exponential(length, np.float32)).tolist())
            versions, counts["sampled"] = (self._version,) * length, length
        return Completion(ids, logprobs, versions, StopReason.STOP)

    async def wake(self, version: int) -> None:
        if self._version is None:
            await self._pause(0)
        if version != self._version:
            self._version, self._ended = version, 0

    async def _nothing(self, *_) -> None:
        pass

    abort = sleep = begin = load = _nothing

    def close(self) -> None:
        pass

    async def _pause(self, step: int) -> None:
        """Before a step's first token, wait until the benchmark has read its meters."""
        folder = Path(os.environ[FOLDER])
        (folder / f"at_{step}").touch()
        async with asyncio.timeout(600):
            while not (folder / f"go_{step}").exists():
                await asyncio.sleep(0.05)


def _as_tensors(examples, fields=()) -> list[int]:
    """Read what a real pass would. Returns each example's count of trained tokens."""
    import numpy as np
    import torch

    lengths = []
    for example in examples:
        for name in ("prompt_ids", "response_ids"):
            torch.from_numpy(np.array(getattr(example, name), np.int64))
        for name in fields:
            torch.from_numpy(np.array(getattr(example, name), np.float32))
        lengths.append(int(np.array(example.response_mask, np.int64).sum()))
    return lengths


def _forward_backward(learner, examples, *_, **__) -> None:
    with standing_in() as counts:
        counts["trained"] = sum(_as_tensors(examples, _FIELDS))
    learner.has_parts = True


def _step(learner, step, batches, *_, **__) -> dict[str, float]:
    if not getattr(learner, "has_parts", False):  # else it only applies their gradient
        _forward_backward(learner, [example for batch in batches for example in batch])
    learner.has_parts = False
    return {}


def _critic_step(critic, step, batches) -> dict[str, float]:
    with standing_in():
        _as_tensors([example for batch in batches for example in batch], ("values", "returns"))
    return {}


def _read(reader, examples, head) -> list:
    import torch

    with standing_in():
        return [-torch.rand(length) for length in _as_tensors(examples)]


def _replace_learner() -> None:
    from baton.learner import Critic, Learner

    Learner.step, Critic.step = _step, _critic_step
    if hasattr(Learner, "forward_backward"):
        from baton.learner.forward import ForwardRunner

        Learner.forward_backward, ForwardRunner.read = _forward_backward, _read
    else:
        from baton.learner.early import EarlyLearner
        from baton.learner.reader import Reader

        EarlyLearner.add_part, Reader.read = _forward_backward, _read


class _OnImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "baton.learner":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), _replace_learner())
        return spec


def install() -> None:
    """For `sitecustomize`: each process that imports the learner gets the stand-in."""
    sys.meta_path.insert(0, _OnImport)
