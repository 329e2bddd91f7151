"""Faster decoding on a CPU: fused layers, and speculative tokens found by n-gram look-up.

Between two matrix products the processor's caches hold nothing but weights, so each of torch's
small operations starts cold, and together they take as long as the products. The learner keeps
transformers' layers, so each step's self-check compares the two.
"""

import ctypes
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from baton.device.kernels import compiled
from baton.model import Policy
from baton.model.attention import KeyPath, prefix_tree
from baton.model.linear import Linear
from baton.model.lora import merged_weight, unwrapped
from baton.records import TokenIds
from baton.sampler.kv_cache import KVCache, SequenceState, Span, last_token

logger = logging.getLogger(__name__)

_MODEL_TYPES = frozenset({"llama", "mistral", "qwen2", "qwen3"})
_MATCHES = (6, 4, 3, 2)  # lengths of the ending that is looked for, in this order
_CALL_TOKENS = 96  # whose states stay in a core's own cache


def may_fuse(config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `fuse` may succeed, as far as can be told without the model."""
    return device.type == "cpu" and dtype == torch.float32 and config.model_type in _MODEL_TYPES


@torch.no_grad()
def fuse(policy: Policy) -> "FusedForward | None":
    """The fused forward pass, or None unless it gives the logits of the model's own layers."""
    model = policy.model
    if policy.tuning.replays_decoding or not may_fuse(model.config, policy.device, policy.dtype):
        return None
    if not (library := compiled(Path(__file__).with_name("fused.c"))):
        return None
    probe, windows = policy.probe(3, 11, 4), []
    tree = prefix_tree([probe], policy.device)
    hooks = [
        layer.register_forward_pre_hook(
            lambda _, __, given: windows.append(given["attention_mask"]), with_kwargs=True
        )
        for layer in model.base_model.layers
    ]
    try:
        own = policy.head.logits(policy.hidden(tree.tokens, tree.positions, tree.layout()))
        fused = FusedForward(policy, library, windows)
        _, hidden = fused.hidden(KVCache(len(probe) + 1), [(probe, np.arange(len(probe)))], {})
        found = fused.logits(hidden)
    except (TypeError, AttributeError, KeyError) as error:
        logger.info("Sampling goes on without fused layers: %r", error)
        return None
    finally:
        for hook in hooks:
            hook.remove()
    fused.reset()
    return fused if policy.agree(own, found) else None


class FusedForward:
    """All layers of Llama and its kin in one call of `fused.c`.

    It reads the weights in place. An adapter is merged into a copy of those that it changes.
    """

    keeps_cache = False

    def __init__(self, policy: Policy, library: Any, windows: Sequence[int | None]) -> None:
        self._policy, self._library, self._windows = policy, library, windows
        self._lanes: int = library.lanes()
        self._size: int = policy.model.base_model.layers[0].self_attn.head_dim
        self.reset()

    def reset(self) -> None:
        self._layers: np.ndarray | None = None  # an array of C's `Layer`
        self._held: list[Tensor] = []  # all that it points to

    def hidden(
        self, cache: KVCache, runs: Sequence[Span], running: Mapping[SequenceState, KeyPath]
    ) -> tuple[list[SequenceState], Tensor]:
        base = self._policy.model.base_model
        seqs = sorted(running, key=lambda seq: running[seq][seq.stem - 1])
        if self._layers is None:
            pairs = zip(base.layers, self._windows, strict=True)
            self._layers = np.array([self._layer(*pair, cache) for pair in pairs], np.int64)
        runs = [*runs, *(last_token(seq, running[seq]) for seq in seqs)]
        paths = [np.ascontiguousarray(path, np.int64) for _, path in runs]
        tokens = np.array(
            [
                (path.ctypes.data, position)
                for (new, _), path in zip(runs, paths, strict=True)
                for position in range(len(path) - len(new), len(path))
            ],
            np.int64,
        )
        ids = torch.tensor([[token for new, _ in runs for token in new]], device="cpu")
        states = base.embed_tokens(ids)
        turns = base.rotary_emb(states, torch.from_numpy(tokens[None, :, 1]))
        # A token attends to earlier ones only, so a long pass can be cut anywhere.
        for start in range(0, len(tokens), _CALL_TOKENS):
            own = slice(start, start + _CALL_TOKENS)
            states[0, own] = self._run(tokens[own], *(part[0, own] for part in (states, *turns)))
        return seqs, base.norm(states[0])

    def logits(self, hidden: Tensor) -> Tensor:
        head = self._policy.model.get_output_embeddings()
        logits, held = hidden.new_empty(len(hidden), len(head.weight)), len(self._held)
        self._call(
            "run_head", np.array(self._linear(head)), self._panels(hidden), len(hidden), logits
        )
        del self._held[held:]
        return logits

    def _run(self, tokens: np.ndarray, *parts: Tensor) -> Tensor:
        assert self._layers is not None
        hidden, cos, sin = map(self._panels, parts)
        outputs = self._layers[:, 2:28:4]  # of the seven products
        room = hidden.shape[1] + int(max(outputs[:, :3].sum(1).max(), outputs[:, 4].max()))
        spare = hidden.new_empty(len(hidden), room, self._lanes)
        sizes = len(self._layers), tokens, len(tokens), self._size
        self._call("run_layers", self._layers, *sizes, hidden, cos, sin, spare)
        return hidden.mT.flatten(0, 1)[: len(tokens)]

    def _panels(self, rows: Tensor) -> Tensor:
        padded = F.pad(rows, (0, 0, 0, -len(rows) % self._lanes))
        return padded.reshape(-1, self._lanes, rows.shape[1]).mT.contiguous()

    def _call(self, name: str, *arguments: int | np.ndarray | Tensor) -> None:
        words = (
            each if isinstance(each, int) else torch.as_tensor(each, device="cpu").data_ptr()
            for each in (*arguments, torch.get_num_threads())
        )
        getattr(self._library, name)(*map(ctypes.c_int64, words))

    def _layer(self, layer: Any, window: int | None, cache: KVCache) -> list[int]:
        attention, mlp = layer.self_attn, layer.mlp
        if type(mlp.act_fn).__name__ not in ("SiLU", "SiLUActivation"):
            raise TypeError(f"the activation is {mlp.act_fn}")
        linears = [getattr(attention, f"{name}_proj") for name in "qkvo"]
        linears += [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
        words = [word for linear in linears for word in self._linear(linear)]
        of_heads = (getattr(attention, name, None) for name in ("q_norm", "k_norm"))
        for norm in (layer.input_layernorm, layer.post_attention_layernorm, *of_heads):
            words += [self._address(norm.weight), _word(norm.variance_epsilon)] if norm else [0, 0]
        like = layer.input_layernorm.weight.new_empty(
            0, linears[1].out_features // self._size, self._size
        )
        words += map(self._address, cache.states(id(attention), like, like))
        return [*words, window or 2**62, _word(attention.scaling)]

    def _linear(self, layer: Any) -> list[int]:
        if type(unwrapped(layer)) is not Linear:
            raise TypeError(f"a layer is {layer}")
        weight = merged_weight(layer)
        return [self._address(weight), self._address(layer.bias), *weight.shape]

    def _address(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return 0
        if tensor.dtype != torch.float32:
            raise TypeError(f"a weight is in {tensor.dtype}")
        self._held.append(tensor.detach().contiguous())
        return self._held[-1].data_ptr()


def _word(number: float) -> int:
    return int(np.float64(number).view(np.int64))


class Drafter:
    """Guesses next tokens from a response's prompt, itself and its siblings, ended ones too.

    A pass over few rows takes as long as reading the weights does, so further rows are nearly free.
    """

    def __init__(self) -> None:
        self._ended: dict[TokenIds, list[str]] = {}

    def end(self, seq: SequenceState, running: Iterable[SequenceState]) -> None:
        stem = _stem(seq)
        if any(other.stem == seq.stem and _stem(other) == stem for other in running):
            self._ended.setdefault(stem, []).append(_text(seq)[seq.stem :])
        else:
            self._ended.pop(stem, None)

    def propose(self, seqs: Collection[SequenceState], rows: int) -> None:
        """Give sequences drafts, so that the pass has at most so many `rows`."""
        if (spare := rows - len(seqs)) <= 0:
            return
        texts, stems = {seq: _text(seq) for seq in seqs}, {seq: _stem(seq) for seq in seqs}
        found = {}
        for seq, text in texts.items():
            siblings = [texts[other] for other in seqs if other is not seq]
            siblings += self._ended.get(stems[seq], [])
            found[seq] = _continuation(text, [text, *siblings])
        # Each further token of a draft is less likely to count, so the rows go round.
        for ahead in range(spare):
            for seq, guess in found.items():
                room = seq.request.max_tokens - len(seq.tokens) - 1
                if spare and ahead < min(len(guess), room):
                    seq.draft.append(ord(guess[ahead]))
                    spare -= 1


def _continuation(text: str, sources: list[str]) -> str:
    """What follows the ending of `text` in `sources`. A longer match earns a longer draft."""
    for length in _MATCHES:
        ending = text[-length:]
        for source in sources:
            if (at := source.rfind(ending, 0, -1)) >= 0:
                return source[at + len(ending) :][:length]
    return ""


def _stem(seq: SequenceState) -> TokenIds:
    return seq.request.prompt_ids[: seq.stem]


def _text(seq: SequenceState) -> str:
    """A character for each token, since searching a string is fast."""
    return "".join(map(chr, (*seq.request.prompt_ids, *seq.tokens)))
