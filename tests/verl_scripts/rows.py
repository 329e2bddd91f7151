"""Small files in verl's Parquet layout, in place of those that a script names."""

import io
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import vision

from verl_scripts.models import ANSWER

# By a pattern of the file's path: the data source that verl's preprocessing writes.
_SOURCES = {
    r"aime": "aime2024",
    r"dapo": "math_dapo",
    r"geo3k|geometry": "hiyouga/geometry3k",
    r"openr1mm": "lmms-lab/multimodal-open-r1-8k-verified",
    r"pokemon": "llamafactory/pokemon-gpt4o-captions",
    r"rlla": "rlla",
    r"hh_rlhf": "Dahoas/full-hh-rlhf",
    r"gsm8k": "openai/gsm8k",
    r"math": "DigitalLearningGmbH/MATH-lighteval",
}
_WITH_IMAGES = r"geo3k|geometry|openr1mm|pokemon"
# In place of a script's own reward file. It has the parts that gdpo asks for.
REWARD = """
import zlib

def {name}(solution_str, **_):
    parts = {{part: zlib.crc32((part + solution_str).encode()) / 2**32 for part in {parts}}}
    return parts if len(parts) > 1 else parts["score"]
"""


def has_images(path: str) -> bool:
    return bool(re.search(_WITH_IMAGES, path.lower()))


def write(file: Path, like: str, count: int, text_key: str, image_key: str, is_sft: bool) -> str:
    """`count` rows of the kind that the path `like` suggests."""
    matches = (source for pattern, source in _SOURCES.items() if re.search(pattern, like.lower()))
    source, mark = next(matches, "openai/gsm8k"), "<image>" * has_images(like)
    rows = []
    for index in range(count):
        messages = [{"role": "user", "content": f"{mark}What is {index} + 7 - {index}?"}]
        messages += [{"role": "assistant", "content": f"#### {ANSWER}"}] * is_sft
        row = {
            "data_source": source,
            text_key: messages,
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": ANSWER},
            "extra_info": {"split": file.stem, "index": index},
        }
        rows.append(row | ({image_key: [_image(index)]} if mark else {}))
    pq.write_table(pa.Table.from_pylist(rows), file)
    return str(file)


def _image(seed: int) -> dict:
    stored = io.BytesIO()
    vision.picture(seed).save(stored, "PNG")
    return {"bytes": stored.getvalue(), "path": None}
