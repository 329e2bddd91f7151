"""Weight updates for an engine: which tensors they must bring, and under which names."""

from collections.abc import Collection, Iterable, Iterator

from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from baton.errors import ConfigError, SyncError, suggestion


class WeightManifest:
    """The tensors that an update must bring, and their names in the model's files.

    Engines load those names. transformers renames some as it loads, and fuses a layer's experts.
    """

    def __init__(self, skeleton: PreTrainedModel) -> None:
        self._skeleton = skeleton
        self._expected = dict(skeleton.named_parameters())
        self._missing = set(self._expected)
        stored = revert_weight_conversion(skeleton, dict(self._expected))
        names = {id(tensor): name for name, tensor in stored.items()}
        self._renamed = {n: names[id(t)] for n, t in self._expected.items() if id(t) in names}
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

    def begin(self) -> None:
        self._missing = set(self._expected)

    def check(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in weights:
            if name not in self._expected:
                raise SyncError(
                    f"The engine was sent {name}, which is no parameter of its "
                    f"{type(self._skeleton).__name__}.{suggestion(name, self._expected)} Send the "
                    "names of named_parameters(), without a wrapper's prefix."
                )
            if tensor.shape != self._expected[name].shape:
                raise SyncError(
                    f"The engine was sent {name} of shape {list(tensor.shape)}, but needs "
                    f"{list(self._expected[name].shape)}. Send whole tensors of the same model."
                )
            if name not in self._missing:
                raise SyncError(f"The engine was sent {name} twice in one update. Send it once.")

    def note_loaded(self, names: Iterable[str]) -> None:
        self._missing.difference_update(names)

    def check_whole(self) -> None:
        refuse_missing(self._missing)

    def stored_layer(self, layer: str) -> str | None:
        """A linear layer's name in the files, or None if its weight is not stored as it is."""
        name = self._renamed.get(f"{layer}.weight")
        return name and name.removesuffix(".weight")

    def as_stored(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if name in self._renamed:
                yield self._renamed[name], tensor
            else:
                yield from revert_weight_conversion(self._skeleton, {name: tensor}).items()


def refuse_missing(names: Collection[str]) -> None:
    if names:
        raise SyncError(
            f"{len(names)} of the engine's parameters were not loaded, such as "
            f"{', '.join(sorted(names)[:3])}. It serves nothing until an update brings them all."
        )
