"""Time TRL's GRPOTrainer on a workload; print one JSON line. Needs `pip install trl`.

    python trl_peer.py reasoning --steps 3

The defaults (float32, no recomputation, micro-batch 4) are a starting point, not TRL's best. Try
other values of --micro-batch, and --continuous-batching, and compare against the fastest.
"""

import argparse
import json
import resource
import tempfile
import time

import psutil
import torch
import trl
from datasets import Dataset
from floor import peak_device_gib
from transformers import AutoImageProcessor, AutoProcessor, TrainerCallback
from workloads import WORKLOADS, compute_score

parser = argparse.ArgumentParser()
parser.add_argument("workload", choices=WORKLOADS)
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--micro-batch", type=int, default=4)
parser.add_argument("--continuous-batching", action="store_true")
parser.add_argument("--gradient-checkpointing", action="store_true")
parser.add_argument("--model", help="in place of the workload's")
parser.add_argument("--dtype", help="likewise; bfloat16 is over float32 weights")
args = parser.parse_args()
work = WORKLOADS[args.workload]
step_tokens: list[int] = []
step_starts: list[float] = []
step_ends: list[float] = []
generate_ends: list[float] = []


def reward(completions, completion_ids, **_):
    step_tokens.append(sum(map(len, completion_ids)))
    generate_ends.append(time.perf_counter())
    return [compute_score("", turns[-1]["content"], "") for turns in completions]


class Clock(TrainerCallback):
    def on_step_begin(self, *_, **__):
        # The first step only warms up, so long responses and tiles need not be waited for there.
        limit = work.max_response_tokens
        trainer.generation_config.max_new_tokens = limit if step_starts else min(limit, 128)
        if processor:
            processor.image_processor.do_image_splitting = bool(step_starts)
        step_starts.append(time.time())

    def on_step_end(self, *_, **__):
        step_ends.append(time.perf_counter())


with tempfile.TemporaryDirectory() as out:
    config = trl.GRPOConfig(
        output_dir=out,
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=not torch.cuda.is_available(),
        bf16=(args.dtype or work.dtype) == "bfloat16",
        gradient_checkpointing=args.gradient_checkpointing,
        use_transformers_continuous_batching=args.continuous_batching,
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=work.prompts_per_step * work.group_size // args.micro_batch,
        num_generations=work.group_size,
        max_completion_length=work.max_response_tokens,
        max_steps=args.steps,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    processor = None
    if work.image_side:
        processor = AutoProcessor.from_pretrained(args.model or work.model, padding_side="left")
        processor.image_processor = AutoImageProcessor.from_pretrained(
            args.model or work.model, **work.processor_kwargs
        )
    trainer = trl.GRPOTrainer(
        model=args.model or work.model,
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list(work.rows(work.prompts_per_step * args.steps)),
        processing_class=processor,
        callbacks=[Clock()],
    )
    if work.image_side:
        for tower in (trainer.model.model.vision_model, trainer.model.model.connector):
            tower.requires_grad_(False)
    trainer.train()

seconds, tokens = step_ends[-1] - step_ends[0], sum(step_tokens[1:])
print(
    json.dumps(
        {
            "peer": f"trl {trl.__version__}",
            "workload": args.workload,
            "response_tokens": tokens,
            "seconds": round(seconds, 2),
            "generate_seconds": round(
                sum(g - s for g, s in zip(generate_ends[1:], step_ends, strict=False)), 2
            ),
            "tokens_per_second": round(tokens / seconds, 2),
            "start_seconds": round(step_starts[0] - psutil.Process().create_time(), 1),
            "peak_rss_gib": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2),
            "peak_device_gib": peak_device_gib(),
        }
    )
)
