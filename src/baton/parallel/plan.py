"""How a model's weights are split over ranks, and where each part lies.

Tensor and expert parallelism split a weight first. FSDP2 takes each part for a weight of its own
and shards it further, so layers compute on plain tensors. Only what leaves the trainers, a
checkpoint or a hand-over, needs the whole weight, as a DTensor over both.
"""

import re
from collections.abc import Mapping
from copy import deepcopy
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers import PreTrainedConfig, PreTrainedModel

from baton.model.architectures import architecture_of, why_not_fast
from baton.model.configs import first_setting
from baton.model.experts import is_experts
from baton.model.pretrained import auto_class
from baton.model.routing import expert_count
from baton.model.towers import is_within, towers
from baton.parallel.mesh import ParallelDims, ParallelSizes

# A column layer's ranks each give a part of its output, and a row layer's each take a part of its
# input. "whole" ones exchange those parts with each other, where the next operation needs them all.
ParallelStyle = Literal["columns", "whole columns", "rows", "whole rows", "vocabulary", "experts"]

_STYLES: dict[str, ParallelStyle | None] = {  # of transformers' plans
    "colwise": "columns",
    "colwise_gather_output": "whole columns",
    "rowwise": "rows",
    "rowwise_split_input": "whole rows",
    "replicated_with_grad_allreduce": None,
}
# What transformers' plans leave out.
_ADDED = {
    "gpt_oss": {
        f"layers.*.self_attn.{name}_proj": "rowwise" if name == "o" else "colwise"
        for name in "qkvo"
    }
}
_OWNER = re.compile(r"(.+?)(?:\.(base_layer|lora_A|lora_B)(?:\.default)?)?\.(\w+)")


class WeightSplit(NamedTuple):
    """How tensor or expert parallelism splits one weight."""

    axis: Literal["tensor", "expert"] = "tensor"  # the shards of FSDP2 lie over all other ranks
    dim: int | None = None  # None where each of the axis's ranks has all of it
    is_partial: bool = False  # whether those then each have only a term of its gradient


class ShardingPlan:
    """Which of a model's weights tensor and expert parallelism split, and whether they can.

    It goes by the paths of a causal language model, which its critic and its adapter share.
    """

    def __init__(self, skeleton: PreTrainedModel, parallel: ParallelSizes) -> None:
        self._skeleton, self._parallel = skeleton, parallel
        self.styles: dict[str, ParallelStyle] = {}
        self._unknown: str | None = None
        self._config = config = skeleton.config.get_text_config(decoder=True)
        self._plan = dict(getattr(config, "base_model_tp_plan", None) or {})
        self._plan |= _ADDED.get(config.model_type, {})
        # Latent attention stays whole, as all of its heads come from one latent.
        latent = architecture_of(skeleton.config).latent_attention
        whole = [path for path, each in skeleton.named_modules() if type(each).__name__ == latent]
        whole += towers(skeleton)
        ends = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
        for path, module in skeleton.named_modules():
            if is_within(path, whole):
                continue
            if is_experts(path, module):
                if parallel.tensor * parallel.expert > 1:
                    self.styles[path] = "experts"
            elif parallel.tensor > 1 and module in ends:
                self.styles[path] = "vocabulary"
            elif parallel.tensor > 1 and (style := self._planned(path, module)):
                self.styles[path] = style
        # Between a column layer and a row layer, each rank sees only its own heads.
        self._split_blocks = tuple(
            {f"{p.rpartition('.')[0]}." for p, style in self.styles.items() if style == "columns"}
        )

    def split(self, name: str) -> WeightSplit:
        match = _OWNER.fullmatch(name)
        path, part, kind = match.groups() if match else ("", None, name)
        match self.styles.get(path):
            case "experts":
                return WeightSplit("expert", 0)
            case "vocabulary":
                return WeightSplit(dim=0)
            case "columns" | "whole columns":
                return WeightSplit(is_partial=True) if part == "lora_A" else WeightSplit(dim=0)
            case "rows" | "whole rows":
                return (
                    WeightSplit(is_partial=True)
                    if part == "lora_B" or kind == "bias"
                    else WeightSplit(dim=1)
                )
        is_in_split_block = name.startswith(self._split_blocks)
        if is_in_split_block and kind == "sinks":  # one for each head
            return WeightSplit(dim=0)
        return WeightSplit(is_partial=is_in_split_block)

    def why_not(self) -> str | None:
        """What rules these sizes out for this model."""
        config, (tensor, sequence, expert) = self._skeleton.config, self._parallel
        if self._parallel.model_parallel > 1 and (reason := why_not_fast(config)):
            return reason
        if tensor > 1 and (reason := self._why_not_tensor()):
            return reason
        heads = first_setting(self._config, "num_attention_heads") or 1
        shares = sequence * (tensor if self._splits_heads else 1)
        if heads % shares:
            return f"its {heads} attention heads do not divide among {shares} ranks"
        if sequence > 1 and (shape_of := architecture_of(config).recurrent):
            shape = shape_of(self._config)
            for size, what in ((shape.heads, "heads"), (shape.channels, "channels")):
                if size % sequence:
                    return f"its {size} recurrent {what} do not divide among {sequence} ranks"
        if expert > 1 and (count := expert_count(self._skeleton)):
            if reason := why_not_fast(config):
                return reason
            if count % expert:
                return f"its {count} experts do not divide among {expert} ranks"
        return None

    @property
    def _splits_heads(self) -> bool:
        ends = "attn.", "attention.", "mixer."
        return any(block.endswith(ends) for block in self._split_blocks)

    def _why_not_tensor(self) -> str | None:
        size = self._parallel.tensor
        if not self._plan:
            return "transformers has no plan of tensor parallelism for it"
        if self._unknown:
            return f"its plan has the style {self._unknown}, which baton does not know"
        for config in getattr(self._config, "per_layer_config", None) or [self._config]:
            heads = first_setting(config, "num_key_value_heads", "num_attention_heads") or 1
            if self._splits_heads and heads % size:
                return f"its {heads} key-value heads do not divide among {size} ranks"
        for name, weight in self._skeleton.named_parameters():
            split, style = self.split(name), self.styles.get(name.rpartition(".")[0])
            if style is None and split.is_partial and weight.ndim > 1:
                return f"its plan leaves {name} whole, which has a row for each head"
            is_layer = style not in ("vocabulary", "experts")
            if is_layer and split.dim is not None and (width := weight.shape[split.dim]) % size:
                return f"the {width} features of {name} do not divide among {size} ranks"
        return None

    def _planned(self, path: str, module: nn.Module) -> ParallelStyle | None:
        within = path.partition(".")[2].removeprefix("language_model.")
        style = next((s for pattern, s in self._plan.items() if fnmatchcase(within, pattern)), None)
        if style is None or not isinstance(module, nn.Linear):
            return None
        if style not in _STYLES:
            self._unknown = style
        return _STYLES.get(style)


def why_not_split(config: PreTrainedConfig, ranks: int = 2) -> dict[str, str | None]:
    """For tensor, sequence and expert parallelism, what rules out so many ranks, if anything."""
    with torch.device("meta"):
        skeleton = auto_class(config).from_config(deepcopy(config))
    reasons = {
        axis: ShardingPlan(skeleton, ParallelSizes(**{axis: ranks})).why_not()
        for axis in ParallelSizes._fields
    }
    return reasons if expert_count(skeleton) else reasons | {"expert": "it has no experts"}


def part_of(tensor: Tensor, dim: int, index: int, count: int) -> Tensor:
    """One of `count` parts, as DTensor and FSDP2 make them: the last may be short or empty."""
    length = tensor.shape[dim]
    size = -(-length // count)
    start = min(index * size, length)
    return tensor.narrow(dim, start, min(size, length - start))


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, which shares its memory."""
    detached = tensor.detach()
    return detached.to_local() if isinstance(detached, DTensor) else tensor


def shard_dim(shape: torch.Size, shards: int) -> int:
    """The dimension that FSDP2 shards: the first, or each expert's rows if they divide.

    FSDP2 pads all shards to one length, so 8 experts on 64 ranks would take the room of 64. The
    rows are chosen where padding adds over an eighth.
    """
    return int(len(shape) == 3 and -shape[0] % shards > shape[0] / 8 and shape[1] % shards == 0)


class ShardedParams:
    """Maps a sharded model's weights, by name, between their whole shape and this rank's part."""

    def __init__(self, plan: ShardingPlan, ranks: ParallelDims) -> None:
        self.plan, self.ranks = plan, ranks
        self._meshes = {"tensor": ranks.mesh("tensor")}
        if "experts" in plan.styles.values():
            self._meshes["expert"] = ranks.mesh("expert")
        self._shapes: dict[str, torch.Size] = {}  # of the whole weights

    def mesh(self, name: str) -> DeviceMesh:
        return self._meshes[self.plan.split(name).axis]

    def gathered_part(self, name: str, whole: Tensor) -> Tensor:
        """What FSDP2 gathers on this rank."""
        self._shapes[name.replace(".base_layer.", ".")] = whole.shape
        mesh, dim = self.mesh(name), self.plan.split(name).dim
        return whole if dim is None else part_of(whole, dim, mesh.get_local_rank(1), mesh.size(1))

    def shard(self, name: str, whole: Tensor) -> Tensor:
        """What this rank keeps."""
        mesh, part = self.mesh(name), self.gathered_part(name, whole)
        dim = shard_dim(part.shape, mesh.size(2))
        return part_of(part, dim, mesh.get_local_rank(2), mesh.size(2))

    def whole(self, name: str, own: Tensor) -> Tensor:
        """The weight `name`, or a tensor laid out like it, on the memory of `own`."""
        mesh, dim = self.mesh(name), self.plan.split(name).dim
        if mesh.size(1) == 1 or not isinstance(own, DTensor):
            return own
        like = torch.empty(self._shapes[name.replace(".base_layer.", ".")], device="meta")
        placements = Replicate(), Replicate() if dim is None else Shard(dim), *own.placements
        return DTensor.from_local(
            local(own), mesh, placements, shape=like.shape, stride=like.stride()
        )

    def reduce_replicated(self, gradients: Mapping[str, Tensor]) -> list[Tensor]:
        """All-reduce the gradients that tensor ranks repeat. Returns this rank's for the norm.

        Even the ones that should be equal are averaged, or rounding would let the weights drift.
        """
        size, splits = self.ranks.parallel.tensor, {n: self.plan.split(n) for n in gradients}
        repeated = {n: g for n, g in gradients.items() if splits[n].dim is None and size > 1}
        self.ranks.sum_over("tensor", list(repeated.values()))
        for name, gradient in repeated.items():
            gradient /= 1 if splits[name].is_partial else size
        is_first = self.ranks.rank % size == 0
        return [gradient for n, gradient in gradients.items() if is_first or n not in repeated]
