"""The rows of `verl.dataset_class`: a class that is written for verl's `data.custom_cls`.

It is made and read once, in the driver. From there on its rows are like any file's.
"""

import logging
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from copy import deepcopy
from importlib import import_module
from importlib.util import find_spec
from io import BytesIO
from typing import TYPE_CHECKING, Any

from baton.chat.renderer import load_jinja
from baton.config import Config
from baton.config.data_values import FromPython, entries_of, plain_value
from baton.data.columns import Columns, Row, fold, make_row
from baton.data.content import IMAGE_KEYS
from baton.data.images import RowImages
from baton.data.streams import naming_failure
from baton.errors import ConfigError, DataError
from baton.support.callables import load_callable
from baton.support.plugins import Parameters
from baton.support.progress import counting
from baton.support.randomness import keeping_random_state, seed_all
from baton.support.verl_modules import standing_in_for_verl

if TYPE_CHECKING:  # reading text needs no torch
    from baton.model import ModelSource

log = logging.getLogger(__name__)

KEY = "verl.dataset_class"
_READ_TWICE = 256  # rows, to notice those that change from one epoch to the next
# The defaults of verl's `data` section that no key of baton's stands for.
_VERL_DEFAULTS = {
    "reward_fn_key": "data_source",
    "video_key": "videos",
    "audio_key": "audios",
    "image_patch_size": 14,
    "truncation": "error",
    "filter_overlong_prompts_workers": 1,
    "dataloader_num_workers": 8,
    **dict.fromkeys(("return_raw_chat", "return_multi_modal_inputs"), True),
    **dict.fromkeys(("return_raw_input_ids", "return_full_prompt", "use_shm"), False),
    **dict.fromkeys(("filter_overlong_prompts", "validation_shuffle"), False),
    **dict.fromkeys(("tool_config_path", "function_tool_path", "tokenizer")),
    **dict.fromkeys(("gen_batch_size", "val_batch_size")),
}
_AS_SOURCE = "Write it as a prompt source, and name that in data.train"
# Methods that verl calls and baton does not, with what to do instead.
_NOT_CALLED = {
    **dict.fromkeys(("on_batch_end", "state_dict", "load_state_dict"), _AS_SOURCE),
    "__getitems__": "Leave the work to __getitem__",
}
_IMAGE_METHODS = ("process_vision_info", "process_multi_modal_info", "_process_multi_modal_info")
_VERLS_BASE = "verl.utils.dataset.rl_dataset"
_ENCODED = ("input_ids", "raw_prompt_ids", "attention_mask", "position_ids", "full_prompts")
_FOR_VERL = ("raw_prompt", "dummy_tensor", "tools_kwargs", "interaction_kwargs", *_ENCODED)
_DECIDING = ("data_source", "reward_model", "extra_info", "agent_name")  # beside the prompt


def with_class_rows(config: Config, source: "ModelSource") -> Config:
    """For reading the prompts: `config` with the rows that its class makes of the files."""
    if not (name := config.verl.dataset_class):
        return config
    if config.data.weights:
        raise ConfigError(f"{KEY} makes one set of all the files. Remove data.weights.")
    # The class has chosen the rows, and has put the images into the messages.
    changes: dict[str, Any] = dict.fromkeys(("data.max_train_rows", "data.max_val_rows"))
    changes |= {"data.image_key": None, "data.prompt_key": config.data.prompt_key or "prompt"}
    data = config.changed(changes).data
    with standing_in_for_verl(), keeping_random_state():
        reader = _Reader(name, config, source)
        for key in (key for key in ("data.train", "data.val") if _files(config, key)):
            seed_all(f"{key}/{config.train.seed}")
            rows = RowImages(data, Columns(data), key).checked(reader.rows(key))
            with counting(f"Reading {key} through {KEY}", rows) as each:
                read = [row.columns for row in each]
            changes[key] = [FromPython(read, read_from=f"{key} through {reader.label}")]
    return config.changed(changes)


class _Section(dict[str, Any]):
    """Reads like OmegaConf's `DictConfig`: by key, by attribute or through `get`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The config has no {name}. Set it in verl.dataset_config.")
        return self[name]

    __setattr__ = dict.__setitem__


def _as_section(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _Section({key: _as_section(each) for key, each in value.items()})
    return list(map(_as_section, value)) if isinstance(value, list) else value


class _Reader:
    def __init__(self, name: str, config: Config, source: "ModelSource") -> None:
        self._config, self._kind = config, load_callable(name, KEY)
        self.label = name.rpartition(":")[2]
        self._prompt_key = config.data.prompt_key or "prompt"
        self._image_keys = {*IMAGE_KEYS, fold(config.data.image_key or "images")}
        # Copies, since what a class does to verl's does not reach the samplers either.
        self._tokenizer = deepcopy(source.tokenizer)
        self._processor = None if source.processor.refusal else deepcopy(source.processor.own)
        if template := config.data.chat_template:
            for each in filter(None, (self._tokenizer, self._processor)):
                each.chat_template = load_jinja(template, "data.chat_template")

    def rows(self, key: str) -> Iterator[Row]:
        label = f"{key} through {self.label}"
        most = getattr(self._config.data, f"max_{key.removeprefix('data.')}_rows")
        with naming_failure(label):
            dataset = self._made(_files(self._config, key), most)
            count = len(dataset)
        if most and count > most:
            log.warning(f"{label} has {count} rows, although its max_samples is {most}.")
        firsts = {}
        for place in range(count):
            row = self._row(dataset, place, label)
            if place % -(-count // _READ_TWICE) == 0:
                firsts[place] = self._deciding(row)
            yield row
        for place, first in firsts.items():
            again = self._deciding(row := self._row(dataset, place, label))
            if changed := [name for name in first if first[name] != again[name]]:
                raise DataError(
                    f"{row.origin}: {changed[0]} differs each time that the row is read, but baton "
                    f"reads it once for all epochs. Make it depend on the index alone. Or: "
                    f"{_AS_SOURCE}."
                )

    def _made(self, files: Any, most: int | None) -> Any:
        offered = {"data_files": files, "tokenizer": self._tokenizer, "processor": self._processor}
        offered |= {"config": _data_section(self._config), "max_samples": most or -1}
        parameters = Parameters.of(self._kind)
        if missing := parameters.missing(offered):
            raise ConfigError(
                f"{KEY}: {self.label} requires {missing}, but only {', '.join(offered)} are on "
                "offer. Give it a default, or read it from config."
            )
        if most and not parameters.takes("max_samples"):
            raise ConfigError(
                f"{KEY}: {self.label} takes no max_samples. Add that, or lift the limit."
            )
        dataset = self._kind(**parameters.bind(offered))
        if not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
            raise ConfigError(
                f"{KEY}: {self.label} needs __len__ and __getitem__. Or: {_AS_SOURCE}."
            )
        of_images = "Change the images in __getitem__, or set model.processor_kwargs"
        refused = _NOT_CALLED | dict.fromkeys(_IMAGE_METHODS if self._processor else (), of_images)
        own = [kind for kind in type(dataset).__mro__ if kind.__module__ != _VERLS_BASE]
        for method, fix in refused.items():
            if any(method in vars(kind) for kind in own):
                raise ConfigError(f"{KEY}: baton never calls {self.label}.{method}. {fix}.")
        return dataset

    def _row(self, dataset: Any, place: int, label: str) -> Row:
        origin = f"{label}, row {place + 1}"
        with _naming(origin):
            item = dataset[place]
        if not isinstance(item, Mapping):
            raise DataError(f"{origin} is a {type(item).__name__}. Return a dict with raw_prompt.")
        item = {str(name): plain_value(value) for name, value in item.items()}
        with _naming(origin):
            self._check_encoded(item)
        columns = {name: value for name, value in item.items() if name not in _FOR_VERL}
        if "raw_prompt" in item:  # verl shows no image that is not in there
            columns = {k: v for k, v in columns.items() if fold(k) not in self._image_keys}
            columns[self._prompt_key] = _with_one_image(item["raw_prompt"])
        elif (key := self._config.data.image_key) in columns:
            columns["images"] = columns.pop(key)
        if for_tools := item.get("tools_kwargs"):
            columns["extra_info"] = {**(columns.get("extra_info") or {}), "tools_kwargs": for_tools}
        return make_row(origin, columns)

    def _check_encoded(self, item: Mapping[str, Any]) -> None:
        """Older classes encode a prompt themselves, which is harmless if it gives the same ids."""
        fix = "baton encodes prompts itself. Return only the messages, as raw_prompt"
        for name in ("multi_modal_inputs", "multi_modal_data"):
            if item.get(name):
                raise DataError(f"it has {name}, but {fix}, with the images as their parts.")
        for name in (name for name in ("input_ids", "raw_prompt_ids") if name in item):
            ids = item[name]
            if name == "input_ids" and "attention_mask" in item:
                ids = [n for n, is_seen in zip(ids, item["attention_mask"], strict=True) if is_seen]
            if "raw_prompt" not in item or ids != self._usual_ids(item["raw_prompt"]):
                raise DataError(
                    f"its {name} are not those of the chat template over raw_prompt, and {fix}. "
                    "For another form, set data.chat_template or data.raw_text."
                )

    def _usual_ids(self, messages: Any) -> Any:
        options = {"add_generation_prompt": True, **self._config.data.template_kwargs}
        return self._tokenizer.apply_chat_template(messages, return_dict=False, **options)

    def _deciding(self, row: Row) -> dict[str, Any]:
        return {name: _comparable(row.columns.get(name)) for name in (self._prompt_key, *_DECIDING)}


def _with_one_image(value: Any) -> Any:
    """A part may hold a file's bytes beside the image, which is what verl shows.

    While PIL has only opened those bytes, they are the same image, and need no encoding.
    """
    if isinstance(value, list):
        return list(map(_with_one_image, value))
    if not isinstance(value, dict):
        return value
    if "image" in value and "bytes" in value:
        opened = getattr(value["image"], "fp", None)
        is_same = isinstance(opened, BytesIO) and opened.getvalue() == value["bytes"]
        return {key: value[key] for key in value if key != ("image" if is_same else "bytes")}
    return {key: _with_one_image(each) for key, each in value.items()}


def _comparable(value: Any) -> Any:
    """An image by its pixels' hash, and another object, which may not compare, by its type."""
    if isinstance(value, dict):
        return {key: _comparable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    if hasattr(value, "getexif"):
        return hash(value.tobytes())
    return hash(repr(value)) if isinstance(value, str | bytes | int | float) else type(value)


@contextmanager
def _naming(origin: str) -> Iterator[None]:
    with naming_failure(origin):
        try:
            yield
        except DataError as error:
            raise DataError(f"{origin}: {error}") from None


def _files(config: Config, key: str) -> Any:
    files = getattr(config.data, key.removeprefix("data."))
    if not all(isinstance(entry, str) for entry in entries_of(files)):
        raise ConfigError(f"{KEY} takes the names of files. Give those in {key}, or remove it.")
    return deepcopy(files)


def _data_section(config: Config) -> Any:
    """verl's `data` section, from the keys of baton's that stand for its own."""
    data = config.data
    values = _VERL_DEFAULTS | {
        "train_files": data.train,
        "val_files": data.val,
        "train_max_samples": data.max_train_rows or -1,
        "val_max_samples": data.max_val_rows or -1,
        "prompt_key": data.prompt_key or "prompt",
        "image_key": data.image_key or "images",
        "max_prompt_length": data.max_prompt_tokens or 512,
        "max_response_length": config.rollout.max_response_tokens,
        "train_batch_size": config.train.prompts_per_step,
        "shuffle": data.shuffle,
        "seed": config.train.seed,
        "trust_remote_code": config.model.trust_remote_code,
        "apply_chat_template_kwargs": data.template_kwargs,
        "mm_processor_kwargs": config.model.processor_kwargs,
    }
    values |= config.verl.dataset_config
    if find_spec("omegaconf"):  # which the class may then call on it
        return import_module("omegaconf").OmegaConf.create(values)
    return _as_section(values)
