"""Compare the folders of two runs."""

import json

import torch
from safetensors.torch import load_file


def responses(out):
    lines = [
        json.loads(line)
        for step in (1, 2)
        for line in (out / f"rollouts/step_{step}.jsonl").read_text().splitlines()
    ]
    return [(line["id"], line["response_ids"], line["reward"]) for line in lines]


def weights(model):
    return {
        name: tensor
        for file in model.glob("*.safetensors")
        for name, tensor in load_file(file).items()
    }


def assert_same_run(out, local, model):
    """`model` is the one that both began with."""
    before, after = weights(model), weights(local / "model")
    assert max((after[name] - before[name]).abs().max() for name in before) > 1e-3
    assert responses(out) == responses(local)
    torch.testing.assert_close(weights(out / "model"), after, rtol=0, atol=1e-4)
