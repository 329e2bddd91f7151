"""What a generous limit and a stop string cost in time, with the same responses and cache."""

import os
import tempfile
import time

from gpu import TINY, save_model
from workloads import WORKLOADS

import baton


def sample(config: dict, prompts: list, **settings) -> tuple[float, list]:
    config = config | {"rollout": config["rollout"] | settings}
    with baton.Session(config) as session:
        start = time.perf_counter()
        groups = session.sample(prompts)
        seconds = time.perf_counter() - start
    return seconds, [rollout.response_ids for group in groups for rollout in group]


def show(title: str, first: tuple[float, list], second: tuple[float, list]) -> None:
    assert first[1] == second[1], "The responses differ, so the times do not compare."
    print(
        f"{title}: {second[0]:.1f} s over {first[0]:.1f} s, {second[0] / first[0]:.2f} times, for "
        f"{len(first[1])} responses of up to {max(map(len, first[1])):,} tokens",
        flush=True,
    )


def agent_with(stop: tuple[str, ...]):
    async def agent(chat):
        await chat.generate(stop=stop)

    return agent


def main() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    prompts = [{"prompt": each} for each in WORKLOADS["reasoning"].conversations(4)]
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, (8192, 1024, 2816, 8, 16), mean_length=100)
        config = {"model.path": folder, "rollout": {"group_size": 8, "cache_mb": 200}}
        times = [sample(config, prompts, max_response_tokens=limit) for limit in (1000, 8000)]
        show("A limit of 8,000 tokens in place of 1,000", *times)
    with tempfile.TemporaryDirectory() as folder:
        # So small a model leaves nearly all the time to the host.
        save_model(folder, TINY, mean_length=10**9)
        config = {"model.path": folder, "rollout": {"group_size": 8, "max_response_tokens": 8000}}
        times = [sample(config, prompts[:1], agent=agent_with(stop)) for stop in ((), ("<never>",))]
        show("A stop string that never comes", *times)


if __name__ == "__main__":
    main()
