"""Translation rules for the model: its files, its adapter and its routers."""

from typing import Any

from baton.compat import megatron
from baton.compat.keys import ACTOR, MODEL, ROLLOUT, Keys, VerlArgs

_DTYPES = {"bfloat16": None, "bf16": None, "float32": "float32", "fp32": "float32"}
_ENGINES = {"hf": "native", "vllm": "vllm", "sglang": "sglang", "trtllm": "trtllm", None: "native"}
_ENGINES |= {"sglang_async": "sglang"}
_TOWER = ".*visual.*"  # as a pattern of peft's


def model(given: VerlArgs) -> Keys:
    path = given[f"{MODEL}.path"]
    own_files(given, MODEL, path)
    own_weights(given, ACTOR)
    owners = (MODEL, "data", "critic.model", "reward.reward_model.model")
    is_trusted = [given.flag(f"{owner}.trust_remote_code") for owner in owners]
    keys = {
        "model.path": path,
        "model.dtype": given.choice(f"{ACTOR}.fsdp_config.dtype", _DTYPES),
        "model.trust_remote_code": any(is_trusted) or None,
        "model.config": _config_changes(given, MODEL) or None,
        "data.chat_template": given[f"{MODEL}.custom_chat_template"],
        "data.template_kwargs": given.below("data.apply_chat_template_kwargs") or None,
    }
    _multi_token_prediction(given)
    return keys | _adapter(given)


def _config_changes(given: VerlArgs, section: str) -> dict[str, Any]:
    """Scripts for Megatron have them one level down, and verl then reads no others."""
    changes = given.below(f"{section}.override_config")
    changes.pop("moe_config", None)
    inner = changes.pop("model_config", None)
    if inner and changes:
        key = next(
            k for k in given.inside(f"{section}.override_config") if ".model_config" not in k
        )
        given.refuse(key, "beside override_config.model_config verl ignores it. Move it there")
    return inner if isinstance(inner, dict) else changes


def check_other_models(given: VerlArgs, keys: Keys) -> None:
    """baton changes the config of each model that is read from the policy's files."""
    policys, reference = _config_changes(given, MODEL), "actor_rollout_ref.ref.model.path"
    is_other = keys.get("algorithm.reference") not in (None, keys.get("model.path"))
    if policys and is_other and reference in given:
        reason = "the policy's override_config would not reach it"
        given.refuse(reference, f"{reason}. Save both models with those changes instead")
    if "critic.lr" not in keys:
        return
    own = _config_changes(given, "critic.model")
    if own != ({} if keys.get("critic.path") else policys):
        key = given.inside(f"{'critic.model' if own else MODEL}.override_config")[0]
        given.refuse(
            key,
            "a critic from the policy's path gets the policy's changes, and any other gets none. "
            "Set critic.model.override_config to match, or save the critic with its changes",
        )


def _multi_token_prediction(given: VerlArgs) -> None:
    """Untrained, its layers are only stored, or draft tokens that the policy then verifies."""
    if not given.flag(f"{MODEL}.mtp.enable"):
        return
    if given.flag(key := f"{MODEL}.mtp.enable_train"):
        reason = (
            "baton does not train the layers for multi-token prediction. With false, the policy"
        )
        given.refuse(
            key, f"{reason} trains without their loss, and the export has them as they were"
        )
    given.notes.append(
        "baton does not load the layers for multi-token prediction, or draft with them, which "
        "changes only the speed. The export has them as they were."
    )


def _adapter(given: VerlArgs) -> Keys:
    is_megatrons = not given.count(f"{MODEL}.lora_rank", least=0)
    prefix = f"{MODEL}.lora." if is_megatrons else f"{MODEL}.lora_"
    if not (rank := given.count(f"{prefix}rank", least=0)):
        if given[key := f"{MODEL}.lora_adapter_path"]:
            given.refuse(key, f"verl loads it only with {MODEL}.lora_rank. Set that too")
        given.turn_off(f"{MODEL}.lora.")
        return {}
    if folder := given[f"{prefix}adapter_path"]:
        given.notes.append("The starting adapter decides the rank, the alpha and the layers.")
        return {"model.adapter": folder}
    keys = {"model.lora_rank": rank, "model.lora_alpha": given.number(f"{prefix}alpha")}
    if is_megatrons:
        return keys | {"model.lora_targets": megatron.lora_targets(given)}
    excluded = given[f"{MODEL}.exclude_modules"] or None
    return keys | {"model.lora_targets": _lora_targets(given), "model.lora_exclude": excluded}


def trains_tower(given: VerlArgs) -> bool:
    """Whether verl would, were there images. Megatron's LoRA leaves it alone unless told."""
    is_frozen = given.flag(f"{ACTOR}.freeze_vision_tower")
    if given.count(f"{MODEL}.lora_rank", least=0):
        is_frozen |= given[f"{MODEL}.exclude_modules"] == _TOWER
    elif given.count(f"{MODEL}.lora.rank", least=0):
        is_frozen |= given.flag(f"{MODEL}.lora.freeze_vision_model")
    return not is_frozen


def _lora_targets(given: VerlArgs) -> list[str] | None:
    layers, weights = (given[f"{MODEL}.target_{kind}"] for kind in ("modules", "parameters"))
    if layers not in ("all-linear", None) and not isinstance(layers, list):
        given.refuse(f"{MODEL}.target_modules", "give all-linear or a list of names")
    layers = layers if isinstance(layers, list) else None
    if weights and not (isinstance(weights, list) and all("experts." in str(w) for w in weights)):
        reason = "give a list of the experts' weights, such as [mlp.experts.down_proj]"
        given.refuse(f"{MODEL}.target_parameters", reason)
    elif weights:
        return [*(["all-linear"] if layers is None else layers), *weights]
    return layers


def own_files(given: VerlArgs, section: str, *paths: Any) -> None:
    for key in (f"{section}.tokenizer_path", f"{section}.hf_config_path"):
        if given[key] not in (None, *paths):
            given.refuse(key, "baton reads it from the model's folder, so save it there")


def own_weights(given: VerlArgs, role: str) -> None:
    """Megatron's checkpoint is often a mere conversion of the model, but nothing here can tell."""
    for section in (f"{role}.megatron", f"{role}.mindspeed"):
        key = f"{section}.dist_checkpointing_path"
        if given.flag(f"{section}.use_dist_checkpointing") and given[key]:
            reason = "baton starts from the weights at the model's path. If they are the same"
            given.refuse(key, f"{reason}, remove this")


def sampler_name(given: VerlArgs) -> str:
    return given.choice(f"{ROLLOUT}.name", _ENGINES)


def routing(given: VerlArgs) -> Keys:
    """Routing replay. R3 replays the sampler's, and R2 the trainer's own first pass."""
    key = f"{ACTOR}.router_replay.mode"
    mode = given.choice(key, {"disabled": None, "R2": "own", "R3": "sampler's", None: None})
    if mode != "sampler's":
        return {"train.replay_own_routing": True} if mode else {}
    given.flag(f"{ROLLOUT}.enable_rollout_routing_replay")  # the sampler's half of R3
    if sampler_name(given) not in ("native", "vllm", "sglang"):
        reason = f"only baton's own sampler, vLLM and SGLang tell their routing. Set {ROLLOUT}.name"
        given.refuse(key, f"{reason} to hf, vllm or sglang, or this to disabled")
    return {"train.replay_routing": True}


def routers(given: VerlArgs) -> Keys:
    engines = [f"{ACTOR}.{engine}" for engine in megatron.ENGINES]
    sections = [f"{MODEL}.override_config", *(f"{e}.override_mcore_model_config" for e in engines)]
    is_frozen = [given.flag(f"{section}.moe_config.freeze_moe_router") for section in sections]
    keys: Keys = {"model.freeze_routers": any(is_frozen) or None}
    for engine in engines:
        prefix = f"{engine}.override_transformer_config.moe_"
        own = {
            "train.router_loss_coef": _balancing(given, prefix),
            "train.router_z_loss_coef": given.number(f"{prefix}z_loss_coeff"),
            "train.router_bias_rate": given.number(f"{prefix}router_bias_update_rate"),
        }
        if own := {key: value for key, value in own.items() if value}:
            keys |= own
            given.notes.append(
                "The routers' losses and load are over the trained tokens, and do not depend on "
                "micro-batches. Megatron's also count the prompts."
            )
    return keys


def _balancing(given: VerlArgs, prefix: str) -> Any:
    """Megatron's kinds of the loss differ in the tokens over which they even out the load."""
    kinds = dict.fromkeys(("aux_loss", "seq_aux_loss", "global_aux_loss"), True)
    kind, key = f"{prefix}router_load_balancing_type", f"{prefix}aux_loss_coeff"
    is_on = given.choice(kind, {None: None, "none": False, **kinds})
    if is_on and key not in given:
        given.refuse(kind, "give its moe_aux_loss_coeff too")
    if is_on is None and given.number(key):
        given.notes.append(
            "moe_aux_loss_coeff has no effect, as verl's moe_router_load_balancing_type is none by "
            "default. Set that to aux_loss for the balancing loss."
        )
    return given.number(key) if is_on else None
