"""Split any model's own forward pass into its layers and its head, which can then work in chunks.

Nothing is assumed of a family. Each way to split is tried, and must give the model's own logits.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from baton.device.kernels import attention_kernels
from baton.model.activations import replaced_forwards
from baton.model.head import LMHead, OwnHead
from baton.model.linear import Linear
from baton.model.loading import value_head

logger = logging.getLogger(__name__)

# Logits that the model is made to transform: from where no soft cap bends to where all are flat.
_MAGNITUDES = (2.0**-20, 1.0, 2.0**4, 2.0**8, 2.0**40)


class Transform(NamedTuple):
    """What a model does to the output of its last linear layer."""

    scale: float
    softcap: float | None
    width: int  # the tokens that it keeps


@dataclass(frozen=True, slots=True)
class Split:
    """Where the head begins. It names modules, so that it holds for a sharded copy too."""

    module: str  # the last linear layer, or the body, or with "" the whole model
    transform: Transform | None = None  # after that linear layer
    output: type = tuple  # of the body

    def states(self, model: PreTrainedModel, ids: Tensor, **inputs: Any) -> Tensor:
        """What the head reads, [rows, tokens, hidden], from ids that need no mask."""
        with self._intercepted(model, slice(1)) as found, attention_kernels():

            def give_states(_: nn.Module, __: Any, output: Any) -> Tensor:
                return found.pop() if self.module else output.logits

            # As the model's output, since FSDP2 begins its backward pass where that has a gradient.
            with model.register_forward_hook(give_states, prepend=True):
                return model(**_inputs(ids) | inputs)

    def with_last_logits(self, model: PreTrainedModel, **inputs: Any) -> Any:
        """The model's output, in which only the last position need have logits."""
        with self._intercepted(model, slice(None)), attention_kernels():
            return model(**inputs)

    def head(self, model: PreTrainedModel, is_compiled: bool = False) -> LMHead | OwnHead:
        if not self.transform:
            width = model.config.get_text_config(decoder=True).vocab_size
            return OwnHead(partial(self._after_body, model), width)
        layer: Any = model.get_submodule(self.module)
        (scale, softcap, width), weight, bias = self.transform, layer.weight, layer.bias
        if width < len(weight):
            weight, bias = weight[:width], None if bias is None else bias[:width]
        return LMHead(weight, bias, scale, softcap, is_compiled=is_compiled)

    def _after_body(self, model: PreTrainedModel, states: Tensor) -> Tensor:
        """Run the model with a body that only returns `states`, and past FSDP2's hooks."""
        if not self.module:
            return states
        output = (states[None],) if self.output is tuple else self.output(states[None])
        ids = states.new_zeros((1, len(states)), dtype=torch.long)
        with replaced_forwards({model.get_submodule(self.module): lambda *_, **__: output}):
            return model.forward(input_ids=ids, use_cache=False).logits[0]

    @contextmanager
    def _intercepted(self, model: PreTrainedModel, rows: slice) -> Iterator[list[Tensor]]:
        """Collect the head's input, and leave the head only the last position of `rows`."""
        found: list[Tensor] = []

        def before_layer(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            found.append(inputs[0])
            return inputs[0][rows, -1:]

        def after_body(_: nn.Module, __: Any, output: Any) -> Any:
            found.append(output[0])
            if isinstance(output, tuple):
                return output[0][rows, -1:], *output[1:]
            output[next(iter(output))] = output[0][rows, -1:]
            return output

        module = model.get_submodule(self.module)
        if self.transform:
            with module.register_forward_pre_hook(before_layer):
                yield found
        elif self.module:
            with module.register_forward_hook(after_body):
                yield found
        else:
            yield found


def output_layer(model: PreTrainedModel) -> nn.Module | None:
    """A model with its own code may not name it."""
    vocab = model.config.get_text_config(decoder=True).vocab_size
    wide = [m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features >= vocab]
    return model.get_output_embeddings() or (wide[-1] if wide else None)


def find_split(policy: Any) -> Split:
    """The cheapest split that is exact. If none is, the states are the logits themselves."""
    model, tokens = policy.model, policy.probe(3, 11, 4)
    ids = torch.tensor([tokens], device=policy.device)
    names = {module: name for name, module in model.named_modules()}
    if policy.is_critic:
        return Split(names[value_head(model)], Transform(1.0, None, 1))
    with torch.no_grad():
        expected = policy.plain_logits(tokens)
    for attempt in (_at_linear_layer, _at_base_model, _at_decoder):
        try:
            if not (split := attempt(model, names, ids)):
                continue
            with torch.no_grad():
                found = split.head(model).logits(split.states(model, ids)[0])
                last = split.with_last_logits(model, **_inputs(ids)).logits[0, -1]
            if policy.agree(found, expected) and policy.agree(last, expected[-1]):
                return split
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # any failure means the same: try the next way
            logger.debug("The model cannot be split by %s: %r", attempt.__name__, error)
    return Split("")


def _inputs(ids: Tensor) -> dict[str, Any]:
    """Without a mask, some models would guess one from the padding id."""
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}


def _at_linear_layer(model: Any, names: dict[nn.Module, str], ids: Tensor) -> Split | None:
    """Put logits of all sizes in the layer's place, and see what the model makes of them."""
    layer: Any = output_layer(model)
    if type(layer) not in (nn.Linear, Linear):
        return None
    shape = torch.linspace(1, -1, len(layer.weight), device=ids.device)
    given = torch.tensor(_MAGNITUDES, device=ids.device)[:, None] * shape
    with layer.register_forward_hook(lambda *_: given[None].clone()), torch.enable_grad():
        logits = model(**_inputs(ids)).logits[0]
    if logits.requires_grad:  # a weight follows the layer, which may change nothing as yet
        return None
    scale, top = logits[0, 0].item() / _MAGNITUDES[0], logits[-1, 0].item()
    softcap = top if top < scale * _MAGNITUDES[-1] / 2 else None
    expected = scale * given[:, : logits.shape[1]]
    expected = softcap * (expected / softcap).tanh() if softcap else expected
    if not torch.allclose(logits.float(), expected, rtol=1e-5, atol=0):
        return None
    return Split(names[layer], Transform(scale, softcap, logits.shape[1]))


def _at_base_model(model: Any, names: dict[nn.Module, str], ids: Tensor) -> Split | None:
    return _at_body(model, model.base_model, names, ids)


def _at_decoder(model: Any, names: dict[nn.Module, str], ids: Tensor) -> Split | None:
    return _at_body(model, model.get_decoder(), names, ids)


@torch.no_grad()
def _at_body(model: Any, body: nn.Module, names: dict[nn.Module, str], ids: Tensor) -> Split | None:
    kinds: list[type] = []
    with body.register_forward_hook(lambda _, __, output: kinds.append(type(output))):
        model(**_inputs(ids))
    return Split(names[body], output=kinds[0]) if names[body] and len(kinds) == 1 else None
