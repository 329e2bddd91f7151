"""A run's first update, made again from its folder with transformers alone."""

import zlib
from itertools import pairwise

import reference
import torch
from transformers import AutoModelForCausalLM

SGD = {"optim.name": "sgd", "optim.lr": 1.0, "optim.max_grad_norm": None, "train.steps": 1}
UNEVEN = {"data.train": [{"prompt": "Say it. " * n} for n in (1, 3, 20)]}
UNEVEN |= {"train.prompts_per_step": 3, "rollout.max_response_tokens": 60}
RANKS = {"cluster.runtime": "ray", "cluster.trainers": 2}


async def three_turns(chat):
    for turn in range(3):
        reply = await chat.generate(max_tokens=3 + turn)
        chat.add({"role": "user", "content": "no" * (1 + zlib.crc32(reply.text.encode()) % 3)})


def sequences(line):
    """Each as its tokens and their mask, from the run folder alone."""
    ids, mask = line["response_ids"], line["response_mask"]
    for start, end in pairwise([0, *line["restarts"], len(ids)]):
        lead = [] if start else line["prompt_ids"]
        yield lead + ids[start:end], [0] * len(lead) + mask[start:end]


def assert_update_is_plain(result, model_path, aggregation="token-mean", kind=AutoModelForCausalLM):
    model, lines = kind.from_pretrained(model_path), result.rollouts()
    total, loss = sum(sum(line["response_mask"]) for line in lines), 0
    for line in lines:
        rewards = torch.tensor([each["reward"] for each in lines if each["group"] == line["group"]])
        advantage = (line["reward"] - rewards.mean()) / (rewards.std() + 1e-6)
        own = torch.cat(
            [
                reference.logprobs(model, ids[:1], ids[1:])[torch.tensor(mask[1:]).bool()]
                for ids, mask in sequences(line)
            ]
        )
        sampled = torch.tensor(line["logprobs"])[torch.tensor(line["response_mask"]).bool()]
        torch.testing.assert_close(own, sampled, atol=1e-4, rtol=0)
        share = total if aggregation == "token-mean" else len(own) * len(lines)
        loss = loss - advantage * own.sum() / share
    loss.backward()
    start = dict(model.named_parameters())
    found = {name: start[name].detach() - weight for name, weight in result.weights.items()}
    reference.assert_same(found, {name: start[name].grad for name in found})
