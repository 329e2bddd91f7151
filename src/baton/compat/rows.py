"""Translation rules for which rows a run has: a subset of the files', or those of a class."""

from baton.compat.keys import ROLLOUT, Keys, VerlArgs

_CLASS = "data.custom_cls"
# The class gets these from the keys of baton's that they become.
_TRANSLATED = (
    *("train_files", "val_files", "train_max_samples", "val_max_samples", "prompt_key"),
    *("image_key", "max_prompt_length", "max_response_length", "train_batch_size", "seed"),
    *("trust_remote_code", "apply_chat_template_kwargs", "mm_processor_kwargs", "custom_cls"),
)


def rows(given: VerlArgs) -> Keys:
    limits = {
        f"data.max_{part}_rows": given.count(f"data.{part}_max_samples", least=-1)
        for part in ("train", "val")
    }
    if given[f"{_CLASS}.path"]:
        return limits | _own_class(given)
    if not any(limits.values()):
        return {}
    # The SFT trainer shuffles in its sampler, and its data set does not know of that.
    if not given.flag("data.shuffle") or (given.is_sft and "data.shuffle" not in given):
        return limits | {"data.subset": "first"}
    if "data.seed" not in given:
        given.notes.append(
            "The max_samples rows are drawn with the seed 0, and not anew each time."
        )
    seed = given.count("data.seed", least=0) if "data.seed" in given else None
    return limits | {"data.subset": "random", "data.subset_seed": seed}


def _own_class(given: VerlArgs) -> Keys:
    path, name = given[f"{_CLASS}.path"], given[f"{_CLASS}.name"]
    if given.is_sft:
        reason = "for SFT it gives tokens and a loss mask, which baton makes itself. Write messages"
        given.refuse(f"{_CLASS}.path", reason)
    elif not name:
        given.refuse(f"{_CLASS}.path", f"it needs {_CLASS}.name")
    settings = given.hand_over("data", f"the class {name}")
    for key in ("tool_config_path", "function_tool_path"):
        if tools := given[f"{ROLLOUT}.multi_turn.{key}"]:
            settings[key] = tools
    kept = {key: value for key, value in settings.items() if key not in _TRANSLATED}
    return {"verl.dataset_class": code_name(str(path), name), "verl.dataset_config": kept or None}


def code_name(path: str, name: object) -> str:
    """verl's path and name of a function or class, as baton names one."""
    if path.startswith("pkg://"):
        path = path.removeprefix("pkg://").replace("/", ".")
    return f"{path.removeprefix('file://')}:{name}"
