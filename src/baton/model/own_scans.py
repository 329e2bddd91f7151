"""Make transformers' PyTorch scans of Mamba layers fit for training. Fused kernels stay in use."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils.import_utils import is_mamba_ssm_available

# Mamba-2's chunks change no result. A token's work grows with them, and kernels want 256.
CHUNK = 32
_SCAN = "mamba_selective_scan"  # Mamba-1's, in the file of each family that has one


def has_scan_kernels(device: torch.device) -> bool:
    return device.type != "cpu" and is_mamba_ssm_available()


def speed_up_scans(model: nn.Module, device: torch.device) -> None:
    """Change how the model's Mamba layers compute. A second call changes nothing."""
    mixers: list[Any] = [module for module in model.modules() if hasattr(module, "ssm_state_size")]
    for mixer in () if has_scan_kernels(device) else mixers:
        if hasattr(mixer, "chunk_size"):
            mixer.chunk_size = min(mixer.chunk_size, CHUNK)
        elif _SCAN in _globals(mixer) and not hasattr(mixer, "has_own_scan"):
            mixer.has_own_scan = True
            mixer.register_forward_pre_hook(_swap_in)
            mixer.register_forward_hook(_swap_out, always_call=True)


def _globals(mixer: nn.Module) -> dict[str, Any]:
    return vars(sys.modules[type(mixer).__module__])


def _swap_in(mixer: nn.Module, _: Any) -> None:
    _globals(mixer)[_SCAN] = partial(_selective_scan, _globals(mixer)[_SCAN])


def _swap_out(mixer: nn.Module, *_: Any) -> None:
    (_globals(mixer)[_SCAN],) = _globals(mixer)[_SCAN].args


def _selective_scan(original: Callable[..., Any], *args: Tensor, **options: Any) -> Any:
    """transformers indexes whole tensors at each token, so its backward takes quadratic time."""
    known = {"D", "z", "delta_bias", "delta_softplus", "return_last_state"}
    if len(args) != 5 or options.keys() - {"use_mambapy", "use_associative_scan"} != known:
        return original(*args, **options)
    inputs, steps, rates, writes, reads = (each.float() for each in args)  # [rows, ..., tokens]
    if options["delta_bias"] is not None:
        steps = steps + options["delta_bias"][:, None]
    steps = F.softplus(steps) if options["delta_softplus"] else steps
    by_token = [t.permute(2, 0, 1).contiguous() for t in (steps, steps * inputs, writes, reads)]
    rates = rates.T.contiguous()
    state, outputs = inputs.new_zeros(len(inputs), *rates.shape), []  # [rows, state, channels]
    for step, value, write, read in zip(*(t[:, :, None].unbind() for t in by_token), strict=True):
        state = torch.baddbmm((step * rates).exp() * state, write.mT, value)
        outputs.append(torch.bmm(read, state))
    output = torch.cat(outputs, 1).mT
    if options["D"] is not None:
        output = output + inputs * options["D"][:, None]
    if options["z"] is not None:
        output = output * F.silu(options["z"])
    return (output, state.mT.contiguous()) if options["return_last_state"] else output
