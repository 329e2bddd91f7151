"""Translation rules for the model: its files, its adapter and its routers."""

from typing import Any

from baton.compat.keys import ACTOR, MODEL, ROLLOUT, Keys, VerlArgs

_DTYPES = {"bfloat16": None, "bf16": None, "float32": "float32", "fp32": "float32"}
_ENGINES = {"hf": "native", "vllm": "vllm", "sglang": "sglang", "trtllm": "trtllm", None: "native"}
_ENGINES |= {"sglang_async": "sglang"}
_TOWER_NAMES = r"\.\*(visual|vision(_tower|_model)?)\.\*"  # as a pattern of peft's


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
        "data.chat_template": given[f"{MODEL}.custom_chat_template"],
        "data.template_kwargs": given.below("data.apply_chat_template_kwargs") or None,
    }
    for prefix in (f"{MODEL}.lora_", f"{MODEL}.lora."):  # FSDP's and Megatron's
        if rank := given.count(f"{prefix}rank", least=0):
            return keys | {
                "model.lora_rank": rank,
                "model.lora_alpha": given.number(f"{prefix}alpha"),
                "model.lora_targets": _lora_targets(given),
            }
    given.turn_off(f"{MODEL}.lora.", f"{MODEL}.exclude_modules")
    return keys


def trains_tower(given: VerlArgs) -> bool:
    """Whether verl would, were there images. Megatron's LoRA leaves it alone unless told."""
    is_frozen = given.flag(f"{ACTOR}.freeze_vision_tower")
    if given.count(f"{MODEL}.lora_rank", least=0):
        excluded = f"{MODEL}.exclude_modules"
        is_frozen |= excluded in given and given.matches(excluded, _TOWER_NAMES)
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
    if not given.choice(key, {"disabled": False, "R3": True, None: False}):
        return {}
    given.flag(f"{ROLLOUT}.enable_rollout_routing_replay")  # the sampler's half of R3
    if sampler_name(given) not in ("native", "vllm", "sglang"):
        reason = f"only baton's own sampler, vLLM and SGLang tell their routing. Set {ROLLOUT}.name"
        given.refuse(key, f"{reason} to hf, vllm or sglang, or this to disabled")
    return {"train.replay_routing": True}


def router_loss(given: VerlArgs) -> Keys:
    """Megatron's kinds of the loss differ in the tokens over which they even out the load."""
    kinds = dict.fromkeys(("aux_loss", "seq_aux_loss", "global_aux_loss"), True)
    for engine in ("megatron", "mindspeed"):
        prefix = f"{ACTOR}.{engine}.override_transformer_config.moe_"
        kind, key = f"{prefix}router_load_balancing_type", f"{prefix}aux_loss_coeff"
        is_on = given.choice(kind, {None: None, "none": False, **kinds})
        if is_on and key not in given:
            given.refuse(kind, "give its moe_aux_loss_coeff too")
        if is_on is not False and (coef := given.number(key)):
            given.notes.append(
                "The routers' loss evens out the load over each response's trained tokens, so it "
                "does not depend on micro-batches. Megatron's also counts the prompts."
            )
            return {"train.router_loss_coef": coef}
    return {}
