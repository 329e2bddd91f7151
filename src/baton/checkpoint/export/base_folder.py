"""Which of the files beside a base's weights belong in its export."""

import re
from collections.abc import Collection

from safetensors import SafetensorError, safe_open

from baton.model.files import ModelFiles

# Weights in another form would stay untrained, and some servers prefer them. With these, a
# subfolder goes as a whole, since the rest of it describes them.
_OF_ANOTHER_MODEL = re.compile(
    r"\.(bin|pt|pth|ckpt|pkl|gguf|ggml|onnx|onnx_data|h5|msgpack|ot|tflite|task|npz|distcp|nemo)$"
    r"|^(model[-.]|pytorch_model|adapter_model|consolidated|optimizer)[^/]*safetensors$"
    r"|/.*\.safetensors$|\.safetensors\.|\.index\.json$|/(run|manifest)\.json$|tfevents|\.wandb$"
)
# These are no part of a model, and may be private.
_USERS_OWN = re.compile(
    r"\.(parquet|arrow|jsonl|csv|log|tar|zip|gz|bak|yours-\d+|pem|key)$"
    r"|(^|[/_])(token|secrets?|credentials)(\.\w+)?$"
)


def left_out(files: ModelFiles, names: Collection[str], tensors: Collection[str]) -> set[str]:
    """Of these files, or the folders at the top that hold them. `tensors` are the model's."""

    def is_another_model(name: str) -> bool:
        if _OF_ANOTHER_MODEL.search(name):
            return True
        if not name.endswith(".safetensors"):
            return False
        try:
            return any(each in tensors for each in safe_open(files.get(name), "pt").keys())  # noqa: SIM118
        except SafetensorError:
            return True

    whole = {name.partition("/")[0] for name in names if is_another_model(name)}
    return whole | {n for n in names if _USERS_OWN.search(n) and n.partition("/")[0] not in whole}
