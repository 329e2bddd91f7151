"""What a command says in Megatron's terms, and only the model can settle."""

from dataclasses import dataclass
from typing import Any, Self

from baton.compat.keys import ACTOR, MODEL, VerlArgs

ENGINES = ("megatron", "mindspeed")
# transformers' layers for each of Megatron's, as most families name them.
LAYERS = {
    "linear_qkv": ("q_proj", "k_proj", "v_proj"),
    **{f"linear_{part}": (f"{part}_proj",) for part in "qkv"},
    "linear_proj": ("o_proj",),
    "linear_fc1": ("gate_proj", "up_proj"),
    "linear_fc1_gate": ("gate_proj",),
    "linear_fc1_up": ("up_proj",),
    "linear_fc2": ("down_proj",),
    "linear_q_proj": ("q_proj",),
    "linear_q_down_proj": ("q_a_proj",),
    "linear_q_up_proj": ("q_b_proj",),
    "linear_kv_down_proj": ("kv_a_proj_with_mqa",),
    "linear_kv_up_proj": ("kv_b_proj",),
}
_PARTS = ("linear_q", "linear_k", "linear_v", "linear_fc1_gate", "linear_fc1_up")  # of fused ones
USUAL = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
_TARGETS = f"{MODEL}.lora.target_modules"


@dataclass(frozen=True, slots=True)
class Megatron:
    """A command without Megatron has nothing here."""

    fields: dict[str, Any]  # of its transformer's config, by the key as it was typed
    adapted: list[str]  # the layers of its LoRA
    bias_bridge: str | None  # which library decides how the experts' biases move, if no key does

    @classmethod
    def of(cls, given: VerlArgs) -> Self:
        sections = [
            f"actor_rollout_ref.{role}.{engine}.override_transformer_config"
            for role in ("actor", "ref")
            for engine in ENGINES
        ]
        keys = [key for section in sections for key in given.inside(section)]
        of_training = ("_loss_coeff", "_balancing_type", "_update_rate")
        fields = {
            given.name(k): given[k] for k in keys if k in given and not k.endswith(of_training)
        }
        is_lora = given.count(f"{MODEL}.lora.rank", least=0) and not given[f"{MODEL}.lora_rank"]
        is_settled = given[f"{MODEL}.lora.adapter_path"] or any(
            key.startswith("baton.model.lora_targets") for key in given.inside("baton")
        )
        adapted = _adapted(given) if is_lora and not is_settled else []
        return cls(fields, adapted, _bias_bridge(given))


def _bias_bridge(given: VerlArgs) -> str | None:
    sections = [f"{ACTOR}.{engine}" for engine in ENGINES]
    rates = [f"{each}.override_transformer_config.moe_router_bias_update_rate" for each in sections]
    if any(key in given for key in (*rates, "baton.train.router_bias_rate")):
        return None
    if given.is_sft:  # whose section `engine` is that of any back end
        is_used = given["optim"] in ENGINES
    else:
        is_used = given["model_engine"] in ENGINES or any(map(given.inside, sections))
    is_vanilla = any(given.flag(f"{each}.vanilla_mbridge") for each in sections)
    return ("mbridge" if is_vanilla else "Megatron-Bridge") if is_used else None


def lora_targets(given: VerlArgs) -> list[str] | None:
    """As far as can be told without the model."""
    adapted = _adapted(given)
    given.notes.append(
        "Each of transformers' layers and each expert gets factors of its own, which start as "
        "peft's do. Megatron's LoRA shares some between them."
    )
    if {*adapted} == {*USUAL}:
        return None
    if given[f"{MODEL}.lora.exclude_modules"]:  # few models have latent attention
        adapted = [name for name in adapted if name in USUAL]
    return list(dict.fromkeys(layer for name in adapted for layer in LAYERS[name]))


def _adapted(given: VerlArgs) -> list[str]:
    exclusions = f"{MODEL}.lora.exclude_modules"
    targets, excluded = given[_TARGETS], given[exclusions]
    key, names = (exclusions, excluded) if excluded else (_TARGETS, targets)
    if not isinstance(names, list) or not names or any(str(n) not in LAYERS for n in names):
        given.refuse(key, f"give a list of {', '.join(LAYERS)}")
        return USUAL
    if not excluded:
        return names
    if targets:
        given.refuse(exclusions, f"Megatron takes it only with {_TARGETS}=[]")
    if any(name in _PARTS for name in names):
        given.refuse(exclusions, f"name the layers to adapt in {_TARGETS} instead")
    return [name for name in LAYERS if name not in (*names, *_PARTS)]
