"""Faster recurrent layers for models on the batched path.

Without fused kernels, transformers runs them through reference functions, which it copies into each
family's file. Inside a chosen model's layers, those of `functions.py` take their place.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import Any

from torch import nn

from baton.attention import Kernels
from baton.model.own_scans.functions import CALLER, REPLACEMENTS, Caller, backend


def speed_up_scans(model: nn.Module, kernels: Kernels) -> ExitStack:
    """Closing the result undoes it. Other models of the same family stay as they are."""
    undo = ExitStack()
    for mixer in model.modules():
        file = type(mixer).__module__
        is_mixer = any(isinstance(part, nn.Conv1d) for part in mixer.children())
        if not (is_mixer and file.startswith("transformers.")) or hasattr(mixer, "_has_own_scans"):
            continue
        chosen = backend(kernels.setting, kernels.device)
        _offer_replacements(vars(sys.modules[file]))
        vars(mixer)["_has_own_scans"] = True
        undo.callback(vars(mixer).pop, "_has_own_scans")
        undo.enter_context(mixer.register_forward_pre_hook(partial(_enter, chosen)))
        undo.enter_context(mixer.register_forward_hook(_leave, always_call=True))
    return undo


def _enter(chosen: Any, mixer: nn.Module, _: Any) -> None:
    CALLER.set(Caller(mixer, *chosen))


def _leave(*_: Any) -> None:
    CALLER.set(None)


def _offer_replacements(names: dict[str, Any]) -> None:
    for name, (ours, package) in REPLACEMENTS.items():
        if name in names and not hasattr(names[name], "is_switch"):
            names[name] = _switch(names[name], ours, bool(find_spec(package)))


def _switch(theirs: Callable[..., Any], ours: Callable[..., Any], is_fused: bool) -> Any:
    def switch(*args: Any, **options: Any) -> Any:
        caller = CALLER.get()
        is_ours = caller and (caller.is_cpu or not is_fused)
        result = ours(*args, **options) if is_ours else NotImplemented
        return theirs(*args, **options) if result is NotImplemented else result

    vars(switch)["is_switch"] = True
    return switch
