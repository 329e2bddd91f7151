"""Which of a model's weights tensor and expert parallelism cut, and whether they can."""

import re
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from baton.model.architectures import first_setting, why_not_fast
from baton.model.ranks import Parallel

# A column layer's ranks each give a part of its output, and a row layer's each take a part of its
# input. "whole" ones exchange those parts with each other, where the next operation needs them all.
Style = Literal["columns", "whole columns", "rows", "whole rows", "vocabulary", "experts"]

_STYLES: dict[str, Style | None] = {  # of transformers' plans
    "colwise": "columns",
    "colwise_gather_output": "whole columns",
    "rowwise": "rows",
    "rowwise_split_input": "whole rows",
    "replicated_with_grad_allreduce": None,
}
_OWNER = re.compile(r"(.+?)(?:\.(base_layer|lora_A|lora_B)(?:\.default)?)?\.(\w+)")


class Cut(NamedTuple):
    axis: Literal["tensor", "expert"] = "tensor"  # the shards of FSDP2 lie over all other ranks
    dim: int | None = None  # None where each of the axis's ranks has all of it
    is_partial: bool = False  # whether those then each have only a term of its gradient


class Splits:
    """By the paths of a causal language model, which its critic and its adapter share."""

    def __init__(self, skeleton: PreTrainedModel, parallel: Parallel) -> None:
        self._skeleton, self._parallel = skeleton, parallel
        self.styles: dict[str, Style] = {}
        self._unknown: str | None = None
        self._plan = dict(getattr(skeleton.config, "base_model_tp_plan", None) or {})
        ends = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
        for path, module in skeleton.named_modules():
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

    def cut(self, name: str) -> Cut:
        match = _OWNER.fullmatch(name)
        path, part, kind = match.groups() if match else ("", None, name)
        match self.styles.get(path):
            case "experts":
                return Cut("expert", 0)
            case "vocabulary":
                return Cut(dim=0)
            case "columns" | "whole columns":
                return Cut(is_partial=True) if part == "lora_A" else Cut(dim=0)
            case "rows" | "whole rows":
                return Cut(is_partial=True) if part == "lora_B" or kind == "bias" else Cut(dim=1)
        return Cut(is_partial=name.startswith(self._split_blocks))

    def why_not(self) -> str | None:
        """What rules these sizes out for this model."""
        config, (tensor, sequence, expert) = self._skeleton.config, self._parallel
        if self._parallel.team > 1 and (reason := why_not_fast(config)):
            return reason
        if tensor > 1 and (reason := self._why_not_tensor()):
            return reason
        heads = first_setting(config, "num_attention_heads") or 1
        shares = sequence * (tensor if self._splits_heads else 1)
        if heads % shares:
            return f"its {heads} attention heads do not divide among {shares} ranks"
        if expert > 1 and (count := expert_count(self._skeleton)):
            if reason := why_not_fast(config):
                return reason
            if count % expert:
                return f"its {count} experts do not divide among {expert} ranks"
        return None

    @property
    def _splits_heads(self) -> bool:
        return any(block.endswith(("attn.", "attention.")) for block in self._split_blocks)

    def _why_not_tensor(self) -> str | None:
        config, size = self._skeleton.config, self._parallel.tensor
        if not self._plan:
            return "transformers has no plan of tensor parallelism for it"
        if self._unknown:
            return f"its plan has the style {self._unknown}, which baton does not know"
        heads = first_setting(config, "num_key_value_heads", "num_attention_heads") or 1
        if self._splits_heads and heads % size:
            return f"its {heads} key-value heads do not divide among {size} ranks"
        for name, weight in self._skeleton.named_parameters():
            cut, style = self.cut(name), self.styles.get(name.rpartition(".")[0])
            if style is None and cut.is_partial and weight.ndim > 1:
                return f"its plan leaves {name} whole, which has a row for each head"
            is_layer = style not in ("vocabulary", "experts")
            if is_layer and cut.dim is not None and (width := weight.shape[cut.dim]) % size:
                return f"the {width} features of {name} do not divide among {size} ranks"
        return None

    def _planned(self, path: str, module: nn.Module) -> Style | None:
        within = path.partition(".")[2]
        style = next((s for pattern, s in self._plan.items() if fnmatchcase(within, pattern)), None)
        if style is None or not isinstance(module, nn.Linear):
            return None
        if style not in _STYLES:
            self._unknown = style
        return _STYLES.get(style)


def is_experts(path: str, module: nn.Module) -> bool:
    return path.endswith(".experts") and hasattr(module, "num_experts")


def expert_count(model: nn.Module) -> int:
    """In each layer that has any."""
    found = (vars(m)["num_experts"] for path, m in model.named_modules() if is_experts(path, m))
    return next(found, 0)


def part_of(tensor: Tensor, dim: int, index: int, count: int) -> Tensor:
    """As DTensor and FSDP2 cut: the last parts may be short or empty."""
    length = tensor.shape[dim]
    size = -(-length // count)
    start = min(index * size, length)
    return tensor.narrow(dim, start, min(size, length - start))
