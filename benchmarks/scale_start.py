"""The start-up rows of scale.py: workers beside plain Ray's, and data beside one pass over it."""

import contextlib
import gc
import io
import json
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from workloads import GSM8K

Row = tuple[str, int, float, float]  # what, how many, baton's seconds, and the plain way's
_FEW_ROWS = 16


def timed(work: Callable, *args) -> float:
    gc.collect()
    began = time.perf_counter()
    work(*args)
    return time.perf_counter() - began


def worker_rows(devices: Sequence[int], workers: Sequence[int]) -> Iterator[Row]:
    """Half are one group, as trainers are, and the others a group each, as samplers are."""
    import ray

    from baton.controller import Worker
    from baton.controller.ray import connect
    from baton.controller.runtime import open_runtime
    from baton.support.retry import wait_until

    @ray.remote(num_cpus=0, num_gpus=1)
    class Plain:
        def ready(self) -> None:
            pass

    def reserve(runtime, count: int) -> list:
        return [runtime.pool(count // 2), *runtime.pools(1, count // 2)]

    def reserve_plainly(held: list, count: int) -> None:
        sizes = [count // 2, *[1] * (count // 2)]
        held += [ray.util.placement_group([{"GPU": 1}] * n, "STRICT_PACK") for n in sizes]
        if not all(group.wait(600) for group in held):
            raise TimeoutError("Ray has not granted the placement groups.")

    def start(runtime, count: int) -> None:
        pools = reserve(runtime, count)
        runtime.groups(pools, [Worker] * len(pools))

    def start_plainly(held: list, count: int) -> None:
        held += [Plain.remote() for _ in range(count)]
        ray.get([actor.ready.remote() for actor in held], timeout=600)

    parts = {
        "Reserving devices": (devices, reserve, reserve_plainly, ray.util.remove_placement_group),
        "Starting workers": (workers, start, start_plainly, ray.kill),
    }
    for name, (counts, own, plain, end) in parts.items():
        most = max(counts)
        with connect("local", num_gpus=most):
            for count in counts:
                with open_runtime("ray") as runtime:
                    own_s = timed(own, runtime, count)
                plain_s = timed(plain, held := [], count)
                for each in held:
                    end(each)
                wait_until(lambda n=most: ray.available_resources().get("GPU") == n, 60, "in use")
                yield name, count, own_s, plain_s


def data_rows(model: Path, counts: Sequence[int]) -> Iterator[Row]:
    """A whole run of one short step, less the same on a few rows."""
    from transformers import AutoTokenizer

    import baton

    problems = list(map(json.loads, GSM8K.read_text().splitlines()))
    tokenizer = AutoTokenizer.from_pretrained(model)

    def train(data: Path, steps: int) -> None:
        settings = {"rollout.max_response_tokens": 2, "train.steps": steps}
        files = {"model.path": model, "data.train": data, "output_dir": data.with_suffix("")}
        with contextlib.redirect_stdout(io.StringIO()):
            baton.train(
                settings | {"reward.function": "gsm8k"} | {k: str(v) for k, v in files.items()}
            )

    def one_pass(data: Path) -> None:
        rows, ids = [], []
        with data.open() as lines:
            while batch := list(map(json.loads, islice(lines, 512))):
                chats = [[{"role": "user", "content": row["question"]}] for row in batch]
                ids += tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
                rows += batch

    def seconds(count: int) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            with (data := Path(folder, "train.jsonl")).open("w") as file:
                for n in range(count):
                    row = problems[n % len(problems)]
                    print(json.dumps(row | {"question": f"{n}. {row['question']}"}), file=file)
            return [timed(train, data, 1), timed(train, data, 2), timed(one_pass, data)]

    seconds(_FEW_ROWS)  # for the imports
    few = seconds(_FEW_ROWS)
    for count in counts:
        new, resumed, plain = (s - fixed for s, fixed in zip(seconds(count), few, strict=True))
        yield "Rows of a new run", count, new, plain
        yield "Rows of a resumed run", count, resumed, plain
