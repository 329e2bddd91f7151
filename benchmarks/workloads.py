"""The fixed workloads behind every speed figure, the same for this project and for a peer.

Unless it says otherwise, each uses SmolLM2-135M-Instruct in float32, temperature 1, no top-p or
top-k, AdamW at 1e-6, no KL term, one optimizer step per batch. The reward is a hash of the
response, so every group has a gradient and no work can be skipped. The figure is response tokens
per second of whole steps (generate, score, update, hand over weights), first step left out.
"""

import json
import random
import zlib
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from PIL import Image, ImageDraw

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GSM8K = Path(__file__).resolve().parent / "gsm8k/train.jsonl"  # its first 200 rows


@dataclass(frozen=True)
class Workload:
    shots: int  # worked examples in the system prompt
    prompts_per_step: int
    group_size: int
    max_response_tokens: int
    model: str = MODEL
    dtype: str = "float32"
    trl_micro_batch: int = 8  # TRL's fastest, on the machines of docs/performance.md
    steps: int = 3  # of which the first is not timed
    asks: tuple[str, ...] = ()  # which follow the questions in turn, in place of a system prompt
    image_side: int = 0  # the pixels that the processor scales each prompt's picture to, if any

    def rows(self, count: int) -> list[dict]:
        if self.image_side:
            prompt = [{"role": "user", "content": "Describe the picture."}]
            return [{"prompt": prompt, "image": picture(seed)} for seed in range(count)]
        return [{"prompt": prompt} for prompt in self.conversations(count)]

    @property
    def processor_kwargs(self) -> dict:
        return {"size": {"longest_edge": self.image_side}} if self.image_side else {}

    def conversations(self, count: int) -> list[list[dict[str, str]]]:
        rows = [json.loads(line) for line in GSM8K.read_text().splitlines()]
        if self.asks:
            return [
                [{"role": "user", "content": f"{row['question']}\n\n{ask}"}]
                for row, ask in zip(rows[100 : 100 + count], cycle(self.asks))
            ]
        examples = [f"Q: {row['question']}\nA: {row['answer']}" for row in rows[: self.shots]]
        system = "\n\n".join(["Solve the problem. End with #### and the number.", *examples])
        return [
            [{"role": "system", "content": system}, {"role": "user", "content": row["question"]}]
            for row in rows[100 : 100 + count]
        ]


def picture(seed: int) -> Image.Image:
    image, rng = Image.new("RGB", (1024, 768), "white"), random.Random(seed)
    for _ in range(12):
        centre, colour = (rng.randrange(1024), rng.randrange(768)), tuple(rng.randbytes(3))
        ImageDraw.Draw(image).regular_polygon((*centre, 90), rng.randint(3, 8), fill=colour)
    return image


WORD, STORY = "Is this about money? Say yes or no.", "Make a long story of this."
CHAPTERS = (
    "Write a very long story about this, in ten chapters with titles. Each chapter has at least "
    "300 words."
)
WORKLOADS = {
    "reasoning": Workload(shots=0, prompts_per_step=2, group_size=8, max_response_tokens=128),
    "long-prompt": Workload(shots=2, prompts_per_step=2, group_size=8, max_response_tokens=24),
    "larger": Workload(0, 2, 8, 48, model="HuggingFaceTB/SmolLM2-360M-Instruct"),
    "wide": Workload(0, 8, 8, 48),
    "uneven": Workload(0, 2, 8, 320, asks=(WORD, STORY), trl_micro_batch=4),
    "long-response": Workload(0, 2, 8, 1024, asks=(CHAPTERS,), trl_micro_batch=1, steps=2),
    # 13 tiles a picture, which is the model's default, and 5. Neither side trains the tower.
    "images": Workload(0, 2, 8, 48, model=SMOLVLM, trl_micro_batch=1, steps=2, image_side=2048),
    "small-images": Workload(0, 2, 8, 48, SMOLVLM, trl_micro_batch=1, steps=2, image_side=1024),
    # For gpu.py, which gives them a model.
    "gpu": Workload(0, 16, 8, 256, dtype="bfloat16", trl_micro_batch=32),
    "gpu-long-response": Workload(0, 8, 8, 2048, dtype="bfloat16", trl_micro_batch=4, steps=2),
}


def compute_score(data_source, solution_str, ground_truth, extra_info=None) -> float:
    return zlib.crc32(solution_str.encode()) / 2**32
