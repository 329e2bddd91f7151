"""The keys of `model`."""

from typing import Annotated, Any, Literal

from pydantic import (
    Field,
)

from baton.config.sections.values import Count, Positive, Section, Text


class ModelConfig(Section):
    """The model that is trained or evaluated."""

    path: Text
    """A folder or Hub name of a causal language model, a folder with [an
    adapter](training.md#from-an-adapter), or for `baton eval` a checkpoint."""
    config: dict[str, Any] = {}
    """[Changes to its `config.json`](models.md#changing-the-config), such as
    `{max_position_embeddings: 65536}`."""
    adapter: Text | None = None
    """A folder with [an adapter to start from](training.md#from-an-adapter), for which `model.path`
    is the base and the reference."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`bfloat16` computes over float32 master weights. `auto` is that on a GPU that has it."""
    kernels: Literal["auto", "torch", "triton"] = "auto"
    """Whose [attention kernels](training.md#attention-kernels) run. `auto` takes the fastest that
    pass their check."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    lora_rank: Count | None = None
    """Train a [LoRA](training.md#lora) adapter of this rank. Default: off."""
    lora_alpha: Positive | None = None
    """The adapter is scaled by alpha / rank. Default: twice the rank."""
    lora_targets: Annotated[list[Text], Field(min_length=1)] | None = None
    """Ends of the adapted layers' names, as in `[q_proj,v_proj]`. `[all-linear,experts]` adds [a
    mixture's experts](training.md#lora) to the default. Default: all linear layers."""
    lora_exclude: Text | list[Text] | None = None
    """Linear layers to leave out of those: a list of ends of names, or a regular expression for the
    whole name."""
    freeze_routers: bool = False
    """Do not train a mixture's routers, nor the gates of its shared experts."""
    train_tower: bool = False
    """Also train [the vision tower](images.md#the-tower) and its projector, or adapt them."""
    processor_kwargs: dict[str, Any] = {}
    """Settings of [the processor](images.md#size-and-tokens), such as `{max_pixels: 262144}`."""
