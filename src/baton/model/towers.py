"""The parts of a multimodal model beside its language model: encoders and their projectors."""

import re
from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel

_NAMED_AS_TOWER = re.compile(r"(model\.)?\w*(vision|visual|audio|multi_modal)\w*")
_HEADS = ("lm_head", "score", "classifier")


def towers(model: PreTrainedModel) -> list[str]:
    """The paths of the towers: modules, and the odd weight beside them. A text model has none.

    They are all that lies beside the language model and the head. Where the language model is no
    module of its own, as in some models with their own code, they are known by their names.
    """
    text = model.config.get_text_config(decoder=True)
    paths = {module: path for path, module in model.named_modules()}
    inner = [path for one, path in paths.items() if getattr(one, "config", None) is text]
    language = next((p for p in inner if isinstance(model.get_submodule(p), PreTrainedModel)), "")
    if not language:
        return [path for path in paths.values() if _NAMED_AS_TOWER.fullmatch(path)]
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return list(_beside(model, "", {language, *_HEADS, *(paths[e] for e in ends if e in paths)}))


def _beside(module: nn.Module, prefix: str, kept: set[str]) -> Iterator[str]:
    yield from (prefix + name for name, _ in module.named_parameters(recurse=False))
    for name, child in module.named_children():
        if (path := prefix + name) in kept:
            continue
        if any(each.startswith(f"{path}.") for each in kept):
            yield from _beside(child, f"{path}.", kept)
        elif next(child.parameters(), None) is not None:
            yield path


def is_within(name: str, paths: list[str]) -> bool:
    """Whether the module or weight `name` is one of `paths`, or lies in one."""
    return any(f"{name}.".startswith(f"{path}.") for path in paths)


def trained_towers(model: PreTrainedModel) -> list[str]:
    """Those that images pass, where `model.train_tower` is set."""
    return vars(model).get("trained_towers", [])


def frozen_towers(model: PreTrainedModel) -> list[str]:
    """They have no gradient or adapter, and no hand-over carries them."""
    return [path for path in towers(model) if path not in trained_towers(model)]


def freeze_towers(model: PreTrainedModel, *, trains_vision: bool = False) -> None:
    """A weight that a tower shares with the language model is still trained."""
    if trains_vision:
        vars(model)["trained_towers"] = [path for path in towers(model) if "audio" not in path]
    paths, named = frozen_towers(model), list(model.named_parameters(remove_duplicate=False))
    reached = {weight for name, weight in named if not is_within(name, paths)}
    for _, weight in named:
        if weight not in reached:
            weight.requires_grad_(False)
