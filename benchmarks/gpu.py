"""Run the kernels' and the other `gpu` tests, and then baton beside TRL on a random 1.2B model.

It needs no network, stops after 10 minutes at the latest, and writes all it prints to a file.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from importlib.metadata import version
from pathlib import Path
from typing import TextIO

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast
from workloads import GSM8K

from baton.device.hardware import get_device

ROOT = Path(__file__).resolve().parents[1]
SECONDS, KERNELS_SECONDS, TESTS_SECONDS = 570, 120, 180
# Vocabulary, width, inner width, layers, heads. The first are those of Llama 3.2 1B.
SHAPES, TINY = (128256, 2048, 8192, 16, 32), (4096, 32, 64, 1, 4)
# On a GPU, transformers would fetch kernels for TRL's model.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "USE_HUB_KERNELS": "0"}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:"


def save_model(folder: str, shapes: tuple[int, ...], mean_length: int = 1000) -> None:
    words, width, inner, layers, heads = shapes
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=4096,
        special_tokens=["</s>", "<pad>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train([str(GSM8K)], trainer)
    state = json.loads(tokenizer.to_str())
    # Every id needs a text, or responses would share a reward and have no gradient.
    state["model"]["vocab"] |= {f"<{n}>": n for n in range(tokenizer.get_vocab_size(), words)}
    PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(state)),
        eos_token="</s>",
        pad_token="<pad>",
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
        max_position_embeddings=16384,
        pad_token_id=1,
    )
    torch.manual_seed(0)
    with get_device():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # A random model draws about evenly, so with these ids to end on its responses are uneven.
    model.generation_config.eos_token_id = [0, *range(words - words // mean_length, words)]
    if mean_length > words:  # the head is tied, and now never draws the one id that ends
        model.model.embed_tokens.weight.data[:, 0] = 1
        model.model.embed_tokens.weight.data[0, 0] = -9
    model.save_pretrained(folder)


def run(arguments: list[str], seconds: float, log: TextIO) -> bool:
    child = subprocess.Popen(
        [sys.executable, "-u", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=ROOT,
        env=os.environ | OFFLINE,
        start_new_session=True,
    )
    timer = threading.Timer(seconds, os.killpg, [child.pid, signal.SIGKILL])
    timer.start()
    try:
        for line in child.stdout:
            say(line, log)
    except KeyboardInterrupt:
        os.killpg(child.pid, signal.SIGKILL)
        raise
    finally:
        timer.cancel()
    if child.wait() == -signal.SIGKILL:
        say(f"\nKilled, with {seconds:.0f} s allowed.\n", log)
    return not child.returncode


def say(text: str, log: TextIO) -> None:
    for stream in (sys.stdout, log):
        print(text, end="", file=stream, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-figures.txt"))
    parser.add_argument(
        "--parts", nargs="+", choices=["tests", "bench"], default=["tests", "bench"]
    )
    parser.add_argument("--tiny", action="store_true", help="a rehearsal, which a CPU can run")
    args = parser.parse_args()
    device, end, passed = get_device(), time.monotonic() + SECONDS, True
    if device.type == "cpu" and not args.tiny:
        parser.error("torch finds no accelerator here. Add --tiny to rehearse on the CPU.")
    name = "CPU" if device.type == "cpu" else torch.get_device_module(device).get_device_name()
    libraries = [f"{each} {version(each)}" for each in ("torch", "transformers", "trl")]
    with args.output.open("w") as log, tempfile.TemporaryDirectory() as folder:
        say(", ".join([name, *libraries]) + "\n", log)
        if "tests" in args.parts:
            tests = ["-m", "pytest", "-m", "gpu", "-n", str(min(os.cpu_count() or 1, 8)), "-q"]
            tests += ["--tb=short", "--show-capture=no"]
            files = [f for f in ROOT.glob("tests/*/test_*.py") if "mark.gpu" in f.read_text()]
            for of_kernels, seconds in ((True, KERNELS_SECONDS), (False, TESTS_SECONDS)):
                own = [str(f) for f in files if (f.parent.name == "attention") == of_kernels]
                passed &= run([*tests, *own], seconds, log)
        if "bench" in args.parts:
            save_model(folder, TINY if args.tiny else SHAPES)
            bench = ["benchmarks/compare.py", f"--model={folder}", "--workload", "gpu"]
            bench += ["--dtype=float32", "--steps=2"] if args.tiny else ["gpu-long-response"]
            passed &= run(bench, end - time.monotonic(), log)
    print(f"\nThe figures are in {args.output}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
