"""FP8 and MXFP4 checkpoints, seen as the plain tensors that they stand for.

The arithmetic is transformers'. Its `dequantize` option is not used: it takes a block's size from
the number of scales, and so fails on a last block that is short, as DeepSeek-V3 and Kimi K2 have.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import safe_open
from torch import Tensor

Header = dict[str, tuple[str, list[int]]]  # for each tensor, safetensors' dtype and the shape
SUPPORTED = "FP8 (quant_method fp8, or compressed-tensors with FP8 weights) and MXFP4"
NARROW = ("F4", "F6", "F8", "I8", "U8")  # how the dtypes of packed weights begin
_SCALE_ENDS = ("_scale_inv", "_scale")
_OF_ACTIVATIONS = re.compile(r"[._](activation|input|output|q|k|v|kv|prob)_scale$")


class UnknownPacking(ValueError):
    """The tensor that it names belongs to a weight that is neither FP8 nor MXFP4."""


class Packed(NamedTuple):
    """The stored tensors that make up one of the model's."""

    values: str
    scales: str | None  # None, if it is stored as it is
    shape: list[int]

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest that holds a quantized one's values unrounded."""
        return torch.bfloat16 if self.values.endswith("_blocks") else torch.float32


@dataclass(frozen=True, slots=True)
class Quantization:
    """How a checkpoint's weights are packed."""

    method: str  # the config's quant_method
    block: list[int] | None = None  # the rows and columns that share a scale, if it says

    def __post_init__(self) -> None:
        match self.block:
            case None:
                return
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return
        raise ValueError(f"Its quantization_config has blocks of {self.block}, not two integers.")

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self | None:
        """From a `quantization_config`. None, if baton cannot unpack such weights."""
        if (method := settings.get("quant_method")) in ("fp8", "mxfp4"):
            usual = [128, 128] if method == "fp8" else None  # as in transformers
            return cls(method, settings.get("weight_block_size", usual))
        weights = [g.get("weights") or {} for g in (settings.get("config_groups") or {}).values()]
        kinds = {(w.get("type"), w.get("num_bits"), w.get("symmetric", True)) for w in weights}
        blocks = {tuple(w.get("block_structure") or ()) for w in weights} - {()}
        is_dense = (settings.get("sparsity_config") or {}).get("format", "dense") == "dense"
        is_plain = is_dense and not settings.get("transform_config") and len(blocks) < 2
        if method == "compressed-tensors" and kinds == {("float", 8, True)} and is_plain:
            return cls(method, list(*blocks) or None)
        return None

    @property
    def label(self) -> str:
        return "MXFP4" if self.method == "mxfp4" else "FP8"

    def tensors(self, header: Header) -> dict[str, Packed]:
        """The plain tensors by name, from all files: scales need not lie beside their weight."""
        found = {}
        for name, (code, shape) in header.items():
            if code == "U8" and name.endswith("_blocks"):
                stem, (experts, rows, groups, pairs) = name.removesuffix("_blocks"), shape
                scales = _scales_of(name, [f"{stem}_scales"], header)
                found[stem] = Packed(name, scales, [experts, 2 * groups * pairs, rows])
            elif code.startswith(("F8_E4", "F8_E5")):
                names = [name + end for end in _SCALE_ENDS]
                names += [re.sub("weight$", "scale", name)] if name.endswith(".weight") else []
                found[name] = Packed(name, _scales_of(name, names, header), shape)
        used = {part for each in found.values() for part in (each.values, each.scales)}
        for name, (code, shape) in header.items():
            if name in used or _OF_ACTIVATIONS.search(name):
                continue
            if is_scale(name) or (code.startswith(NARROW) and len(shape) > 1):
                raise UnknownPacking(name)
            found[name] = Packed(name, None, shape)
        return found

    def unpack(self, packed: Packed, read: Callable[[str], Tensor]) -> Tensor:
        """Its values, where `read` gives a stored tensor by name."""
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        values = read(packed.values)
        if not packed.scales:
            return values
        scales = read(packed.scales)
        if values.dtype == torch.uint8:
            return convert_moe_packed_tensors(values, scales, dtype=packed.dtype)
        scales = scales.reshape(*scales.shape, *[1] * (values.ndim - scales.ndim))
        (rows, columns), grid = values.shape[-2:], scales.shape[-2:]
        sizes = self.block or (0, 0)
        if self.block and grid == (-(-rows // sizes[0]), -(-columns // sizes[1])):
            short = (0, -columns % sizes[1], 0, -rows % sizes[0])
            values = torch.nn.functional.pad(values.float(), short)
        elif grid[0] != rows and grid not in ((1, 1), (1, columns)):
            raise ValueError(
                f"The {list(grid)} scales of {packed.values}, which is {[rows, columns]}, do not "
                f"fit the block size in its quantization_config, {self.block}."
            )
        whole = Fp8Dequantize(None)._dequantize_one(values, scales, packed.dtype)
        return whole[..., :rows, :columns].contiguous()

    def state_dict(self, files: Iterable[Path]) -> dict[str, Any]:
        """For `from_pretrained`, which reads each tensor only as it sets it on the model."""
        opened: list[Any] = [safe_open(file, "pt") for file in files]
        places = {name: file for file in opened for name in file.keys()}  # noqa: SIM118
        header = {name: entry for file in opened for name, entry in header_of(file).items()}
        return {
            name: _Slice(self, packed, lambda name: places[name].get_tensor(name))
            for name, packed in self.tensors(header).items()
        }


@dataclass(frozen=True, slots=True)
class _Slice:
    """Stands in for a slice of safetensors', which is read by indexing."""

    quantization: Quantization
    packed: Packed
    read: Callable[[str], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        return self.quantization.unpack(self.packed, self.read)[index]


def header_of(file: Any) -> Header:
    """Of an open safetensors file."""
    slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    return {name: (each.get_dtype(), each.get_shape()) for name, each in slices.items()}


def is_scale(name: str) -> bool:
    """Whether the tensor is a quantized weight's scale."""
    return name.endswith(("_scale_inv", ".weight_scale", ".qscale_weight"))


def _scales_of(name: str, names: list[str], header: Header) -> str:
    if not (found := next((each for each in names if each in header), None)):
        raise ValueError(f"{name} is quantized, but the files lack its scales, {names[0]}.")
    return found


def without_quantization(settings: dict[str, Any]) -> Any:
    """Take the `quantization_config` out of a config's settings, at any depth, and return it."""
    found = [settings.pop("quantization_config", None)]
    for name, part in settings.items():
        if name.endswith("config") and (isinstance(part, dict) or hasattr(part, "model_type")):
            found.append(without_quantization(part if isinstance(part, dict) else vars(part)))
    return next(filter(None, found), None)
