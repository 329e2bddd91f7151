"""The most memory that each kind of pass over one long sequence holds, on each path."""

from contextlib import nullcontext
from unittest.mock import patch

import full_updates
import parts
import shrinking
import tiny

from baton.records import Example

# Dory's head is more than a linear layer, so its own code runs on each chunk.
PATHS = {"fast": "qwen3", "batched": "olmo", "batched, own head": "dory", "plain": "olmo"}
HIDDEN = 32


def measurer(path, vocab, folder):
    """A function from a number of tokens to the bytes of each pass, beside the weights."""
    sizes = shrinking.sizes(HIDDEN, 48, 48, 1, window=2**15)
    sizes |= {"vocab_size": vocab, "max_position_embeddings": 2**15}
    saved = tiny.save(folder, shrinking.build(PATHS[path], sizes))
    refusal = patch("baton.model.policy.why_not_batched", lambda _: "it is asked to")
    with refusal if path == "plain" else nullcontext():
        worker, _ = full_updates.load(1, saved, companions={"reference": saved, "teacher": saved})
    assert {each.path for each in worker.models} == {path.partition(",")[0]}
    policy = worker.learner.policy

    def peaks(tokens):
        ids, zeros = tuple(4 + n * n % 251 for n in range(tokens)), (0.0,) * tokens
        batch = [Example((5,), ids, (1,) * tokens, zeros, 1.0)]
        batch = [batch[0]._replace(is_stale=True, reference_logprobs=zeros)]
        asked = [parts.request(ids, max_tokens=2)]
        passes = {
            "sampler": lambda: parts.sample(policy, asked, tokens + 64),
            "learner": lambda: worker.update([batch], 1, [], 0.1),
            "reference": lambda: worker.read(batch, "reference", 1.0),
            "teacher": lambda: worker.read(batch, "teacher", 1.0),
        }
        return {name: parts.peak_bytes(work) for name, work in passes.items()}

    return peaks
