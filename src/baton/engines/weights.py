"""Weight updates for an engine: which tensors they must bring, and under which names."""

from collections.abc import Collection, Iterable, Iterator
from copy import deepcopy

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from baton.errors import ConfigError, SyncError, suggestion
from baton.model.handover import handed_over


class WeightManifest:
    """The tensors that an update must bring, and their names in the model's files.

    Engines load those names. transformers renames some as it loads, and fuses a layer's experts.
    Where it loads only the text model of a checkpoint, engines still build the class in `config`.
    """

    def __init__(self, skeleton: PreTrainedModel, config: PreTrainedConfig | None = None) -> None:
        self._skeleton = skeleton
        self._expected = handed_over(skeleton)
        self._missing = set(self._expected)
        self._buffers: dict[str, Tensor] = {}  # as last loaded
        self.published = _published(skeleton, config or skeleton.config)
        self._places = _places(skeleton, self.published, self._expected)
        placed = {self._places[name]: tensor for name, tensor in self._expected.items()}
        stored = revert_weight_conversion(self.published, placed)
        names = {id(tensor): name for name, tensor in stored.items()}
        self._renamed = {n: names[id(t)] for n, t in self._expected.items() if id(t) in names}
        self._transposed: set[str] = set()
        try:
            converted = {n: t.shape for n, t in self.as_stored(self._expected.items())}
        except (KeyError, ValueError, RuntimeError):
            converted = {}
        if converted != {name: tensor.shape for name, tensor in stored.items()}:
            raise ConfigError(
                f"The files of {type(skeleton).__name__} join tensors that transformers keeps "
                "apart, so an engine cannot be updated one tensor at a time. Set "
                "rollout.engine=native."
            )
        # Engines expect its experts as published, and transformers saves them transposed.
        if self.published.config.model_type == "qwen3_vl_moe":
            self._transposed = {name for name in self._renamed if ".mlp.experts." in name}

    def begin(self) -> None:
        self._missing = set(self._expected)

    def check(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in weights:
            if name not in self._expected:
                raise SyncError(
                    f"The engine was sent {name}, which is no parameter or buffer of its "
                    f"{type(self._skeleton).__name__}.{suggestion(name, self._expected)} Send the "
                    "names of state_dict(), without a wrapper's prefix."
                )
            if tensor.shape != self._expected[name].shape:
                raise SyncError(
                    f"The engine was sent {name} of shape {list(tensor.shape)}, but needs "
                    f"{list(self._expected[name].shape)}. Send whole tensors of the same model."
                )
            if name not in self._missing:
                raise SyncError(f"The engine was sent {name} twice in one update. Send it once.")

    def note_loaded(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in weights:
            self._missing.discard(name)
            if not isinstance(self._expected[name], nn.Parameter):
                self._buffers[name] = tensor.to("cpu", copy=True)

    def holds(self, weights: Iterable[tuple[str, Tensor]]) -> bool:
        """Whether all of these are buffers that the engine has been given, with the same values."""
        return all(
            name in self._buffers and torch.equal(self._buffers[name], tensor.cpu())
            for name, tensor in weights
        )

    def check_whole(self) -> None:
        refuse_missing(self._missing)

    def stored_layer(self, layer: str) -> str | None:
        """A linear layer's name in the files, or None if its weight is not stored as it is."""
        name = self._renamed.get(f"{layer}.weight")
        return name and name.removesuffix(".weight")

    def as_stored(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if name in self._renamed:
                yield self._renamed[name], tensor.mT if name in self._transposed else tensor
            else:
                placed = {self._places[name]: tensor}
                yield from revert_weight_conversion(self.published, placed).items()


def _published(skeleton: PreTrainedModel, config: PreTrainedConfig) -> PreTrainedModel:
    """The checkpoint's own class, if `skeleton` is only its text model."""
    kind = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    if kind is None or type(skeleton.config) is type(config):
        return skeleton
    with torch.device("meta"):
        return kind._from_config(deepcopy(config))


def _places(text: PreTrainedModel, whole: PreTrainedModel, names: Iterable[str]) -> dict[str, str]:
    """The names in `whole` of the tensors of its text model."""
    if whole is text:
        return {name: name for name in names}
    paths = {type(module): f"{path}." for path, module in whole.named_modules()}
    old, new = "", paths.get(type(text))
    if new is None:  # it holds the layers, and has the head as its own
        old, new = f"{text.base_model_prefix}.", paths.get(type(text.base_model), "")
    places = {n: new + n.removeprefix(old) if n.startswith(old) else n for n in names}
    if lost := set(places.values()) - whole.state_dict().keys():
        raise ConfigError(
            f"An engine would build {type(whole).__name__}, which has no {min(lost)} for the "
            f"{type(text).__name__} that is trained. Set rollout.engine=native."
        )
    return places


class LatentPairs:
    """Holds each `q_a_proj` back for its `kv_a_proj_with_mqa`, which follows it in an update.

    SGLang joins the two of a layer, and silently drops both unless they come in one call.
    """

    def __init__(self) -> None:
        self._held: dict[str, Tensor] = {}

    def whole(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if ".q_a_proj." in name:
                self._held[name] = tensor
                continue
            if (first := name.replace(".kv_a_proj_with_mqa.", ".q_a_proj.")) in self._held:
                yield first, self._held.pop(first)
            yield name, tensor

    def rest(self) -> list[tuple[str, Tensor]]:
        """Those of a model that has no such pairs."""
        held, self._held = self._held, {}
        return list(held.items())


def refuse_missing(names: Collection[str]) -> None:
    if names:
        raise SyncError(
            f"{len(names)} of the engine's parameters and buffers were not loaded, such as "
            f"{', '.join(sorted(names)[:3])}. It serves nothing until an update brings them all."
        )
