"""`model.config`: changes to a model's config that leave its weights as they are.

They are made in the JSON, in the form that it has, so that engines and exports get a file which
whatever read the model's own can read.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from baton.errors import ConfigError, suggestion
from baton.model.files import ModelFiles
from baton.model.quantized import without_quantization

Fields = dict[str, Any]

_KEY = "model.config"
_ROPE = ("rope_parameters", "rope_scaling")  # transformers 5's name, and 4's
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")  # in transformers 4's form
_NOT_SCALING = (*_BESIDE_SCALING, "mrope_section", "mrope_interleaved")
_DECIDED = {
    r"(torch_)?dtype": "model.dtype decides that",
    r"_?attn_implementation": "model.kernels decides that",
    r"model_type|architectures|auto_map|quantization_config": "the model's files decide that",
}
_ONLY_OFF = {
    r".*(dropout|pdrop|layerdrop|jitter_noise)(_prob|_rate)?": "baton trains without such noise",
    r"router_(aux|z)_loss_coef|output_router_logits": (
        "train.router_loss_coef and train.router_z_loss_coef decide the routers' losses"
    ),
}


@dataclass(frozen=True, slots=True)
class ConfigChanges:
    """What a user wants changed, and the config.json that results."""

    wanted: Fields = field(default_factory=dict)
    edited: str = ""  # empty without changes

    @classmethod
    def of(cls, wanted: Fields, files: ModelFiles, config: PreTrainedConfig) -> Self:
        """`config` is what the files give as they are."""
        if not wanted:
            return cls()
        try:
            json.dumps(wanted, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{_KEY} must hold what JSON can: {error}.") from None
        stored = json.loads(files.get("config.json").read_bytes())
        _edit(stored, config, wanted, _KEY)
        return cls(wanted, json.dumps(stored))

    def applied(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """It is made anew, as a config checks its fields and derives others from them."""
        if not self.wanted:
            return config
        settings = json.loads(self.edited) | {"model_type": config.model_type}
        without_quantization(settings)
        if not hasattr(config, "auto_map"):
            settings.pop("auto_map", None)
        with TemporaryDirectory(prefix="baton-config-") as folder:
            Path(folder, "config.json").write_text(json.dumps(settings))
            try:
                changed = type(config).from_pretrained(folder)
            except Exception as error:  # each model checks its config in its own way
                cause = " ".join(str(error).split())[:600]
                raise ConfigError(
                    f"{_KEY} gives no valid {type(config).__name__}: {cause}"
                ) from error
        changed.name_or_path = config.name_or_path
        _check_taken(changed, self.wanted, _KEY)
        return changed


def merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> Fields:
    """The second wins, at any depth."""
    both = {**first, **second}
    for name in first.keys() & second.keys():
        if isinstance(first[name], Mapping) and isinstance(second[name], Mapping):
            both[name] = merged(first[name], second[name])
    return both


def check_same_weights(before: PreTrainedModel, after: PreTrainedModel) -> None:
    old, new = (
        {name: list(weight.shape) for name, weight in model.named_parameters()}
        for model in (before, after)
    )
    if name := next((name for name in old | new if old.get(name) != new.get(name)), None):
        raise ConfigError(
            f"{_KEY} changes the model's weights: {name} would be {new.get(name, 'absent')}, and "
            f"in the files it is {old.get(name, 'absent')}. Remove that change, or save such a "
            "model and name it as model.path."
        )


def _fields(config: PreTrainedConfig) -> set[str]:
    names = {*vars(config), *config.attribute_map}
    return names | ({*_ROPE, *_BESIDE_SCALING} if vars(config).get(_ROPE[0]) else set())


def _parts(config: PreTrainedConfig) -> dict[str, PreTrainedConfig]:
    return {n: part for n, part in vars(config).items() if isinstance(part, PreTrainedConfig)}


def _owners(config: PreTrainedConfig, name: str) -> list[tuple[str, PreTrainedConfig]]:
    """A field at the top is also the language model's, where that has a config of its own."""
    text = config.get_text_config(decoder=True)
    inner = [(place, part) for place, part in _parts(config).items() if part is text]
    return [(place, each) for place, each in (("", config), *inner) if name in _fields(each)]


def _section(stored: Fields, place: str) -> Fields:
    """Older files have the language model's fields at the top."""
    is_flat = not place or (place == "text_config" and not stored.get(place))
    return stored if is_flat else stored.setdefault(place, {})


def _edit(stored: Fields, config: PreTrainedConfig, wanted: Mapping[str, Any], key: str) -> None:
    for name, value in wanted.items():
        here = f"{key}.{name}"
        for pattern, reason in (_DECIDED | (_ONLY_OFF if value else {})).items():
            if re.fullmatch(pattern, name):
                raise ConfigError(f"{here} cannot be {value}, as {reason}. Remove it.")
        if name in _parts(config):
            _edit(_section(stored, name), _parts(config)[name], _mapping(value, here), here)
            continue
        if not (owners := _owners(config, name)):
            known = sorted(_fields(config) | _fields(config.get_text_config(decoder=True)))
            raise ConfigError(
                f"{here} is no field of {type(config).__name__}.{suggestion(name, known)} Use "
                "the names in the model's config.json."
            )
        for place, owner in owners:
            section = _section(stored, place)
            if (rope := _as_rope(owner, name, value, here)) is not None:
                _edit_rope(section, owner, rope, here)
                continue
            own = owner.attribute_map.get(name, name)
            aliases = [
                n for n, meant in owner.attribute_map.items() if meant == own and n in section
            ]
            new = merged({own: getattr(owner, own, None)}, {own: value})[own]
            section.update(dict.fromkeys((own, *aliases), new))


def _mapping(value: Any, key: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{key} is {value!r:.80}, but it has fields. Set those, as {key}.NAME.")
    return value


def _as_rope(config: PreTrainedConfig, name: str, value: Any, key: str) -> Fields | None:
    """The change in transformers 5's terms, if it is one of the rotary embedding."""
    if name not in (*_ROPE, *_BESIDE_SCALING) or not vars(config).get(_ROPE[0]):
        return None
    if name in _BESIDE_SCALING:
        return {name: value}
    return _with_rope_type({"type": "default"} if value is None else _mapping(value, key))


def _with_rope_type(rope: Mapping[str, Any]) -> Fields:
    return {
        "rope_type" if name == "type" else name: _with_rope_type(v) if isinstance(v, Mapping) else v
        for name, v in rope.items()
    }


def _edit_rope(stored: Fields, config: PreTrainedConfig, wanted: Fields, key: str) -> None:
    present: Any = config.rope_parameters
    is_old = not stored.get("rope_parameters") or stored.get("rope_scaling")
    if layers := [name for name, each in present.items() if isinstance(each, dict)]:
        if is_old or not wanted.keys() <= {*layers}:
            raise ConfigError(
                f"{key} cannot be set, as each kind of this model's layers has its own. Set "
                f"rope_parameters.KIND.NAME for {' or '.join(layers)}, on a model that "
                "transformers 5 has saved."
            )
        for layer, own in wanted.items():
            here = f"{key}.{layer}"
            stored["rope_parameters"][layer] = _new_rope(present[layer], _mapping(own, here), here)
    elif is_old:
        beside = {name: stored[name] for name in _BESIDE_SCALING if name in stored}
        rope = _new_rope(beside | _with_rope_type(stored.get("rope_scaling") or {}), wanted, key)
        stored.update({name: rope.pop(name) for name in _BESIDE_SCALING if name in rope})
        if wanted.keys() - _BESIDE_SCALING:
            stored["rope_scaling"] = rope | {"type": rope.get("rope_type", "default")}
    else:
        stored["rope_parameters"] = _new_rope(stored["rope_parameters"], wanted, key)


def _new_rope(present: Mapping[str, Any], wanted: Mapping[str, Any], key: str) -> Fields:
    """Another type of scaling keeps nothing of the present one's."""
    rope = _with_rope_type(present)
    known = sorted({*RopeParameters.__annotations__, *_NOT_SCALING, *rope})
    if unknown := next((name for name in wanted if name not in known), None):
        raise ConfigError(f"{key}.{unknown} is no setting of RoPE.{suggestion(unknown, known)}")
    for name in wanted.keys() & {"factor", "rope_theta", "original_max_position_embeddings"}:
        if type(value := wanted[name]) not in (int, float) or value <= 0:
            raise ConfigError(f"In {key}, {name} is {value!r}. Give a number above 0.")
    if (kind := wanted.get("rope_type", rope.get("rope_type"))) != rope.get("rope_type"):
        if kind not in (kinds := ["default", *ROPE_INIT_FUNCTIONS]):
            raise ConfigError(f"In {key}, the type is {kind!r}. Choose from {', '.join(kinds)}.")
        rope = {name: value for name, value in rope.items() if name in _NOT_SCALING}
    rope |= wanted
    idle = wanted.keys() - {"rope_type", *_NOT_SCALING}
    if idle and rope.get("rope_type", "default") in ("default", "mrope"):
        raise ConfigError(f"{key}.{min(idle)} needs a rope_type beside it, such as yarn.")
    return rope


def _check_taken(config: PreTrainedConfig, wanted: Mapping[str, Any], key: str) -> None:
    """A config may work a field out from others, whatever its file says."""
    for name, value in wanted.items():
        here = f"{key}.{name}"
        if name in _parts(config):
            _check_taken(_parts(config)[name], value, here)
            continue
        for _, owner in _owners(config, name)[-1:]:
            if (rope := _as_rope(owner, name, value, here)) is not None:
                name, value = _ROPE[0], rope
            found = getattr(owner, name)
            found = {name: list(found) if isinstance(found, tuple) else found}
            if merged(found, {name: value}) != found:
                raise ConfigError(
                    f"{here} has no effect: {type(owner).__name__} makes it {found[name]!r:.200}, "
                    "from its other fields. Change those, or remove it."
                )
