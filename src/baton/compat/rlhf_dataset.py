"""The base class of users' data set classes, where verl is not installed.

It has the attributes and the methods that subclasses of verl's use. A reward worker may import it
with the user's file, so libraries are imported late.
"""

import io
import os
import re
from collections.abc import Mapping
from typing import Any

from baton.errors import DataError
from baton.support.plugins import extra_command

# The settings that are attributes too, with the value of each where the config has none.
_ATTRIBUTES: dict[str, Any] = {
    "prompt_key": "prompt",
    "image_key": "images",
    "video_key": "videos",
    "audio_key": "audios",
    "image_patch_size": 14,
    "max_prompt_length": 1024,
    "return_raw_chat": False,
    "return_full_prompt": False,
    "return_multi_modal_inputs": True,
    "truncation": "error",
    "filter_overlong_prompts": True,
    "filter_prompts": True,
    "apply_chat_template_kwargs": {},
    "mm_processor_kwargs": {},
    "need_tools_kwargs": False,
    "use_shm": False,
    "shuffle": False,
    **dict.fromkeys(("seed", "chat_template_func", "tool_config_path", "function_tool_path")),
}


class RLHFDataset:
    """Reads Parquet and JSON files into `dataframe`, and gives rows with a `raw_prompt`."""

    prompt_key: str
    image_key: str
    video_key: str
    audio_key: str
    shuffle: bool
    seed: int | None

    def __init__(
        self,
        data_files: Any,
        tokenizer: Any,
        config: Any,
        processor: Any = None,
        max_samples: int = -1,
    ) -> None:
        self.data_files = [data_files] if isinstance(data_files, str) else list(data_files)
        self.original_data_files = list(self.data_files)
        self.tokenizer, self.processor = tokenizer, processor
        self.config, self.max_samples = config, max_samples
        vars(self).update({name: config.get(name, usual) for name, usual in _ATTRIBUTES.items()})
        self.cache_dir = os.path.expanduser(config.get("cache_dir", "~/.cache/verl/rlhf"))  # noqa: PTH111
        self.num_workers = config.get("filter_overlong_prompts_workers", 1)
        self.tool_schemas, self.serialize_dataset = None, False
        self._download()
        self._read_files_and_tokenize()

    def _download(self, use_origin_parquet: bool = False) -> None:
        """Files are read where they lie."""

    def _read_files_and_tokenize(self) -> None:
        from baton.data.order import drawn_rows

        try:
            import datasets
        except ImportError:
            fix = extra_command("datasets")
            raise DataError(f"RLHFDataset needs the library datasets. Run: {fix}") from None
        tables = []
        for name in self.data_files:
            if not (lower := name.lower()).endswith((".parquet", ".json", ".jsonl")):
                raise DataError(f"RLHFDataset reads Parquet and JSON. Convert {name} to one.")
            # Unlike load_dataset, these do not report to the Hub's download counter.
            read = "from_parquet" if lower.endswith(".parquet") else "from_json"
            try:
                tables.append(getattr(datasets.Dataset, read)(name))
            except Exception as error:  # the library's failures share no base class
                cause = str(error.__cause__ or error) or "it has no rows"
                raise DataError(f"RLHFDataset cannot read {name}: {cause}. Check it.") from error
        table = datasets.concatenate_datasets(tables)
        if 0 < (most := self.max_samples) < len(table):
            kept = drawn_rows(len(table), most, self.seed or 0) if self.shuffle else range(most)
            table = table.select(kept)
        self.dataframe = table
        self.dataframe = self.maybe_filter_out_long_prompts(table)

    def maybe_filter_out_long_prompts(self, dataframe: Any = None) -> Any:
        """baton drops and counts them later, by the prompts that the class gives in the end."""
        return dataframe

    def __len__(self) -> int:
        return len(self.dataframe)

    def __getitem__(self, item: int) -> dict[str, Any]:
        import torch

        row = self.dataframe[item]
        row["raw_prompt"] = self._build_messages(row, key=self.prompt_key)
        for key in (self.image_key, self.video_key, self.audio_key):
            row.pop(key, None)
        info = row["extra_info"] = row.get("extra_info") or {}
        return row | {
            "dummy_tensor": torch.zeros(1, dtype=torch.uint8),
            "index": info.get("index", 0),
            "tools_kwargs": info.get("tools_kwargs", {}),
            "interaction_kwargs": info.get("interaction_kwargs", {}),
        }

    def _build_messages(self, example: dict[str, Any], key: str | None = None) -> Any:
        """The row's messages, with its images in place of their marks."""
        if clips := [name for name in (self.video_key, self.audio_key) if example.get(name)]:
            raise DataError(f"it has {clips[0]}, but baton takes text and images only. Remove it.")
        messages = example[key or self.prompt_key]
        if not (images := example.get(self.image_key)):
            return messages
        texts = [message for message in messages if isinstance(message["content"], str)]
        if (marks := sum(each["content"].count("<image>") for each in texts)) != len(images):
            raise DataError(f"it has {marks} <image> mark(s) for {len(images)} image(s). Mend it.")
        parts = map(_image_part, images)
        for message in texts:
            message["content"] = [
                next(parts) if piece == "<image>" else {"type": "text", "text": piece}
                for piece in filter(None, re.split("(<image>)", message["content"]))
            ]
        return messages


def _image_part(image: Any) -> dict[str, Any]:
    from PIL import Image

    if not isinstance(image, Mapping):
        return {"type": "image", "image": image}
    opened = {"image": Image.open(io.BytesIO(image["bytes"]))} if image.get("bytes") else {}
    return {"type": "image", **image, **opened}
