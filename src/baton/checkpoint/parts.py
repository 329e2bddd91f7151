"""What a checkpoint takes from a process: state dicts, random state, and the model's files.

The state dicts of a model and an optimizer are the same in any layout of ranks.
"""

import copy
import random
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as canonical
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from baton.checkpoint.reader import StoredTensor
from baton.device import get_device_name, get_torch_device
from baton.errors import CheckpointError

Pairs = dict[int, tuple[StoredTensor, Tensor]]  # what to copy, by the id of its target
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


class Stateful(Protocol):
    """Anything that a checkpoint can hold."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Part:
    """One named state dict of a checkpoint, and how it is put back."""

    def __init__(self, stateful: Stateful) -> None:
        self.stateful = stateful

    def state(self) -> Any:
        return self.stateful.state_dict()

    def prepare(self, saved: Any, pairs: Pairs) -> Callable[[], object]:
        """Add the tensors to fill to `pairs`, and return what ends the load."""
        state = _matched(saved, self.state(), pairs)
        return lambda: self.stateful.load_state_dict(state)


class ModelPart(Part):
    """A model's weights, under the names of the bare model."""

    def state(self) -> Any:
        if not isinstance(self.stateful, nn.Module):
            return super().state()
        state = dict(canonical.get_model_state_dict(self.stateful))
        first: dict[Tensor, str] = {}
        for name, weight in _named_parameters(self.stateful):
            if name in state:  # tied weights become one object, which is stored once
                state[name] = state[first.setdefault(weight, name)]
        return state

    def prepare(self, saved: Any, pairs: Pairs) -> Callable[[], object]:
        present = self.state()
        _check_same("model", _shapes(saved), _shapes(present))
        state = _matched(saved, present, pairs)
        if isinstance(module := self.stateful, nn.Module):
            return lambda: canonical.set_model_state_dict(module, state)
        return lambda: self.stateful.load_state_dict(state)


class OptimizerPart(Part):
    """An optimizer's state, under the model's names in place of torch's numbers."""

    def __init__(self, optimizer: torch.optim.Optimizer, models: Iterable[Any]) -> None:
        """Its model is the one of `models` that holds its first parameter, if any does."""
        super().__init__(optimizer)
        self._optimizer = optimizer
        first = next((w for group in optimizer.param_groups for w in group["params"]), None)
        owners = (m for m in models if any(w is first for _, w in _named_parameters(m)))
        self._model: Any = next(owners, None)
        modules = () if self._model is None else self._model.modules()
        self._is_flat = any(isinstance(module, FullyShardedDataParallel) for module in modules)

    def state(self) -> Any:
        if not self._is_flat:
            return self._named()
        return self._unflattened() | ({} if self._optimizer.state else {"state": {}})

    def prepare(self, saved: Any, pairs: Pairs) -> Callable[[], object]:
        kind = type(self._optimizer).__name__
        if saved.get("type") != kind:
            raise CheckpointError(
                f"The checkpoint's optimizer is {saved.get('type')}, and this one is {kind}. Use "
                "the same, or leave optimizer out of load_contents."
            )
        if self._is_flat and saved["state"]:
            return self._prepare_flat(saved, pairs)
        parameters, present = self._parameters(), self._named()
        _check_same("optimizer", _groups(saved), _groups(self.state()))
        # An optimizer that has not stepped has no moments yet to show how they are sharded.
        for name, entry in saved["state"].items():
            weight = parameters[name]
            held = present["state"][name] = dict(present["state"].get(name, {}))
            for key in entry.keys() - held.keys() - {"step"}:
                if isinstance(entry[key], StoredTensor) and entry[key].shape == weight.shape:
                    held[key] = torch.empty_like(weight, dtype=entry[key].dtype)
        state = _matched(saved, present, pairs)
        numbers = {name: number for number, name in enumerate(parameters)}
        state["state"] = {numbers[name]: entry for name, entry in state["state"].items()}
        for group, ours in zip(state["param_groups"], present["param_groups"], strict=True):
            group["params"] = [numbers[name] for name in ours["params"]]
        del state["type"]
        return lambda: self._optimizer.load_state_dict(state)

    def _named(self) -> Any:
        names, state = list(self._parameters()), self._optimizer.state_dict()
        return state | {
            "state": {names[number]: entry for number, entry in state["state"].items()},
            "param_groups": [
                group | {"params": [names[number] for number in group["params"]]}
                for group in state["param_groups"]
            ],
            "type": type(self._optimizer).__name__,
        }

    def _parameters(self) -> dict[str, Tensor]:
        known = _named_parameters(self._model)
        names: dict[Tensor, str] = {weight: name for name, weight in reversed(known)}
        weights = [weight for group in self._optimizer.param_groups for weight in group["params"]]
        return {names.get(weight, str(number)): weight for number, weight in enumerate(weights)}

    def _unflattened(self) -> Any:
        """FSDP1's parameters are joined. Without state yet, torch makes some by an empty step."""
        has_stepped = bool(self._optimizer.state)
        state = canonical.get_optimizer_state_dict(self._model, self._optimizer)
        if not has_stepped:
            self._optimizer.state.clear()
        return {**state, "type": type(self._optimizer).__name__}

    def _prepare_flat(self, saved: Any, pairs: Pairs) -> Callable[[], object]:
        present = self._unflattened()
        _check_same("optimizer", _groups(saved), _groups(present))
        state = _matched(saved, present, pairs)
        del state["type"]
        return lambda: canonical.set_optimizer_state_dict(self._model, self._optimizer, state)


def get_rng_state() -> dict[str, Any]:
    """The state of this process's global random generators."""
    state = {
        "cpu": torch.get_rng_state(),
        "numpy": np.random.get_state(),
        "random": random.getstate(),
    }
    if (name := get_device_name()) != "cpu":
        state[name] = get_torch_device().get_rng_state()
    return state


def load_rng_state(rng_state: Mapping[str, Any]) -> None:
    torch.set_rng_state(rng_state["cpu"])
    np.random.set_state(rng_state["numpy"])
    random.setstate(rng_state["random"])
    if (name := get_device_name()) != "cpu" and name in rng_state:
        get_torch_device().set_rng_state(rng_state[name])


def describe(model: Any, processing_class: Any) -> dict[str, bytes]:
    """The config and tokenizer files that `from_pretrained` needs beside the weights, by name."""
    model = _unwrapped(model)
    with tempfile.TemporaryDirectory(prefix="baton-description-") as name:
        folder = Path(name)
        if hasattr(getattr(model, "config", None), "save_pretrained"):
            config = copy.deepcopy(model.config)
            own = next(c for c in type(model).__mro__ if not c.__name__.startswith("FSDP"))
            config.architectures = [own.__name__]
            if getattr(model, "_auto_class", None):
                from transformers.dynamic_module_utils import custom_object_save

                # It names the class of an instance, and the model's own may be FSDP's.
                custom_object_save(object.__new__(own), folder, config=config)
            config.save_pretrained(folder)
        # Its save_pretrained would refuse some settings that load, such as an unused temperature.
        if generation := getattr(model, "generation_config", None):
            generation.to_json_file(folder / "generation_config.json")
        if processing_class is not None:
            processing_class.save_pretrained(folder)
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def _matched(saved: Any, present: Any, pairs: Pairs) -> Any:
    """`saved` with tensors to fill: those of `present` where they fit, or else new ones."""
    if isinstance(saved, StoredTensor):
        # A ShardedTensor's is_meta fails on a rank that holds none of it.
        is_real = isinstance(present, Tensor) and present.device.type != "meta"
        fits = is_real and present.size() == saved.shape
        is_taken = id(present) in pairs and pairs[id(present)][0] != saved  # tied only here
        target = present if fits and not is_taken else saved.empty()
        pairs[id(target)] = saved, target
        return target
    if isinstance(saved, dict):
        known = present if isinstance(present, Mapping) else {}
        return type(saved)({key: _matched(v, known.get(key), pairs) for key, v in saved.items()})
    if isinstance(saved, list | tuple):
        known = dict(enumerate(present)) if isinstance(present, list | tuple) else {}
        return type(saved)(_matched(v, known.get(n), pairs) for n, v in enumerate(saved))
    return saved


def _unwrapped(model: Any) -> Any:
    while True:
        if isinstance(model, DistributedDataParallel | FullyShardedDataParallel):
            model = model.module
        elif hasattr(model, "_orig_mod"):
            model = model._orig_mod
        else:
            return model


def _named_parameters(model: Any) -> list[tuple[str, Tensor]]:
    if not isinstance(model, nn.Module):
        return []
    for module in model.modules():
        if isinstance(module, FSDPModule):  # a forward pass alone leaves other tensors in place
            module.reshard()
    named = _unwrapped(model).named_parameters(remove_duplicate=False)
    return [(_WRAPPERS.sub("", name), weight) for name, weight in named]


def _shapes(state: Mapping[str, Any]) -> dict[str, str]:
    tensors = {name: v for name, v in state.items() if isinstance(v, Tensor | StoredTensor)}
    return {name: f"of shape {list(tensor.shape)}" for name, tensor in tensors.items()}


def _groups(state: Mapping[str, Any]) -> dict[str, str]:
    groups = enumerate(state["param_groups"])
    return {name: f"in group {number}" for number, group in groups for name in group["params"]}


def _check_same(part: str, saved: Mapping[str, str], present: Mapping[str, str]) -> None:
    if names := [name for name in {**saved, **present} if saved.get(name) != present.get(name)]:
        others = f", and {len(names) - 1} more differ" if len(names) > 1 else ""
        raise CheckpointError(
            f"The checkpoint is of another {part}: {names[0]} is {saved.get(names[0], 'absent')} "
            f"there and {present.get(names[0], 'absent')} here{others}. Build the {part} as it "
            f"was saved, or leave {part} out of load_contents."
        )
