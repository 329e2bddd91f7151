"""Whole runs of `baton verl` on a tiny model."""

import json
import shlex
from pathlib import Path
from statistics import fmean

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from typer.testing import CliRunner

from baton.cli.commands import app
from baton.compat.fitting import fitted
from baton.compat.translate import translate
from baton.plan.models import parallel_of

# The arguments of verl's quick start, and of its GRPO example for GSM8K.
PPO = """
data.train_files=train.parquet data.val_files=test.parquet data.train_batch_size=256
data.max_prompt_length=512 data.max_response_length=512
actor_rollout_ref.model.path=Qwen/Qwen2.5-0.5B-Instruct actor_rollout_ref.actor.optim.lr=1e-6
actor_rollout_ref.actor.ppo_mini_batch_size=64
actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4
actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=8
actor_rollout_ref.rollout.tensor_model_parallel_size=1
actor_rollout_ref.rollout.gpu_memory_utilization=0.4
actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=4 critic.optim.lr=1e-5
critic.model.path=Qwen/Qwen2.5-0.5B-Instruct critic.ppo_micro_batch_size_per_gpu=4
algorithm.kl_ctrl.kl_coef=0.001 trainer.logger=console trainer.val_before_train=False
trainer.n_gpus_per_node=1 trainer.nnodes=1 trainer.save_freq=10 trainer.test_freq=10
trainer.total_epochs=15
"""
GRPO = """
algorithm.adv_estimator=grpo data.train_files=train.parquet data.val_files=test.parquet
data.train_batch_size=1024 data.max_prompt_length=512 data.max_response_length=1024
data.filter_overlong_prompts=True data.truncation='error' actor_rollout_ref.model.path=Qwen/Qwen3-8B
actor_rollout_ref.actor.optim.lr=1e-6 actor_rollout_ref.model.use_remove_padding=True
actor_rollout_ref.actor.ppo_mini_batch_size=256
actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=32 actor_rollout_ref.actor.use_kl_loss=True
actor_rollout_ref.actor.kl_loss_coef=0.001 actor_rollout_ref.actor.kl_loss_type=low_var_kl
actor_rollout_ref.actor.entropy_coeff=0 actor_rollout_ref.model.enable_gradient_checkpointing=True
actor_rollout_ref.actor.fsdp_config.param_offload=False
actor_rollout_ref.actor.fsdp_config.optimizer_offload=False
actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=32
actor_rollout_ref.rollout.tensor_model_parallel_size=2 actor_rollout_ref.rollout.name=vllm
actor_rollout_ref.rollout.gpu_memory_utilization=0.6 actor_rollout_ref.rollout.n=5
actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=32
actor_rollout_ref.ref.fsdp_config.param_offload=True algorithm.use_kl_in_reward=False
trainer.critic_warmup=0 trainer.logger=['console','wandb']
trainer.project_name='verl_grpo_example_gsm8k' trainer.experiment_name='qwen3_8b_function_rm'
trainer.n_gpus_per_node=8 trainer.nnodes=1 trainer.save_freq=20 trainer.test_freq=5
trainer.total_epochs=15
"""
SMALL = """
actor_rollout_ref.model.path={0} critic.model.path={0} actor_rollout_ref.rollout.name=hf
data.train_batch_size=2 actor_rollout_ref.actor.ppo_mini_batch_size=1 data.max_response_length=16
trainer.n_gpus_per_node=1 trainer.total_epochs=1 trainer.logger=console
"""
OWN = "custom_reward_function.path=reward.py trainer.default_local_dir=run baton.reward.workers=0 "
REWARD = """
import zlib

def compute_score(data_source, solution_str, ground_truth, extra_info, scale=1):
    assert extra_info["split"] and extra_info["rollout_reward_scores"] == {}
    return scale * zlib.crc32(f"{data_source}{solution_str}{ground_truth}".encode()) / 2**32

def batch(data_sources, solution_strs, ground_truths, extra_infos, scale):
    rows = zip(data_sources, solution_strs, ground_truths, extra_infos)
    return [compute_score(*row, scale) for row in rows]

def prime(task, completion, reference, info, scale):
    return compute_score(task, completion, reference, info, scale), "details"

def parity(solution_str, **_):
    odd = zlib.crc32(solution_str.encode()) % 2
    return {"score": 2 * odd - 1, "acc": odd, "pred": str(odd)}
"""
TOOL = """
from verl.tools.function_tool import function_tool

@function_tool
def look() -> str:
    "Look it up."
    return "START, then a long way to the END"
"""
EPISODE = """
async def asks(chat):
    await chat.generate(max_tokens=2)
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": {}}}
    chat.add({"role": "assistant", "content": "", "tool_calls": [call]})
    await chat.call_tools()
    await chat.generate(max_tokens=2)

def compute_score(data_source, solution_str, ground_truth, extra_info):
    seen = {"sees_start": "START" in solution_str, "sees_end": "END" in solution_str}
    return {"score": extra_info["num_turns"], **seen}
"""
SPECIAL = range(len(tiny.SPECIAL))


def write_rows(path, rows, source="openai/gsm8k"):
    """As verl's preprocessing of GSM8K does."""
    ask = ' Let\'s think step by step and output the final answer after "####".'
    rows = [
        {
            "data_source": source,
            "prompt": [{"role": "user", "content": row["question"] + ask}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": row["answer"].split("#### ")[1]},
            "extra_info": {"split": Path(path).stem, "index": index, **row},
        }
        for index, row in enumerate(rows)
    ]
    pq.write_table(pa.Table.from_pylist(rows), path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def verl(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("baton.device.hardware.get_device_name", lambda: "cpu")
    rows = [{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(8)]
    write_rows("train.parquet", rows[:5])
    write_rows("test.parquet", rows[5:])
    Path("reward.py").write_text(REWARD)

    def run(command, changes="", status=0):
        arguments = shlex.split(f"verl {command} {SMALL.format(model)} {changes}")
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_ppo_quick_start_runs_and_resumes(verl):
    assert "has no effect, because" not in verl(PPO).stderr
    folder = Path("checkpoints/verl_examples/gsm8k")
    assert (folder / "latest_checkpointed_iteration.txt").read_text() == "2"
    assert "Resuming after step 2" in verl(PPO, "trainer.total_epochs=2").stdout
    assert sorted(path.name[-1] for path in folder.glob("global_step_*")) == ["2", "4"]
    metrics = lines(folder / "metrics.jsonl")
    assert [(line["step"], line["training/epoch"]) for line in metrics] == [
        (1, 0),
        (2, 0),
        (3, 1),
        (4, 1),
    ]
    names = {"critic/vf_loss", "critic/values/mean", "critic/rewards/mean", "actor/entropy"}
    assert names | {"val-core/openai/gsm8k/acc/mean@1", "timing_s/step"} <= metrics[-1].keys()


def test_grpo_quick_start_runs(verl):
    verl(GRPO)
    start, _, last = lines("checkpoints/verl_grpo_example_gsm8k/qwen3_8b_function_rm/metrics.jsonl")
    assert start["val-core/openai/gsm8k/acc/mean@1"] == 0
    assert (last["response/count"], last["optim/updates"], last["actor/kl_coef"]) == (10, 2, 0.001)


@pytest.mark.cluster
def test_gpus_are_workers_on_a_cpu(verl, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    sizes = "actor_rollout_ref.actor.megatron.tensor_model_parallel_size=2"
    output = verl(GRPO, f"{OWN} trainer.n_gpus_per_node=2 {sizes}").stdout
    assert "2 trainers" in output and len(lines("run/metrics.jsonl")) == 3
    assert "tensor_parallel: 2" in Path("run/config.yaml").read_text()


@pytest.mark.parametrize(
    ("sizes", "layout"),
    [
        ("{tp:2,cp:2}", (2, 2, 1)),
        ("{tp:4}", (2, 2, 1)),  # it has 2 key-value heads
        ("{cp:8}", (1, 4, 1)),  # and 4 attention heads
        ("{tp:2,ep:4}", (2, 1, 1)),
    ],
)
def test_layout_is_fitted_to_the_model(model, caplog, sizes, layout):
    command = [f"actor_rollout_ref.model.path={model}", f"actor_rollout_ref.actor.engine={sizes}"]
    assert parallel_of(fitted(translate(command))) == layout
    assert ("cannot be split" in caplog.text) == (sizes != "{tp:2,cp:2}")


def test_only_verls_sizes_are_fitted(verl):
    command, changes = f"--dry-run {GRPO}", "trainer.n_gpus_per_node=4 "
    verl(command, changes + "actor_rollout_ref.actor.megatron.tensor_model_parallel_size=4")
    assert "cannot work" in verl(command, changes + "baton.cluster.tensor_parallel=4", 2).stderr


def test_val_only_measures_and_never_overlooks_a_checkpoint(verl):
    changes = OWN + "trainer.val_only=True custom_reward_function.name=parity "
    assert "baton eval trains nothing" not in verl(GRPO, changes).stderr
    [measured] = lines(*Path("run/eval").glob("*/metrics.jsonl"))
    assert [path.name for path in Path("run").iterdir()] == ["eval"]
    verl(GRPO, changes + "trainer.val_only=False trainer.total_training_steps=1")
    assert measured["val/reward/mean"] == lines("run/metrics.jsonl")[0]["val/reward/mean"]
    assert "baton export" in verl(GRPO, changes, status=2).stderr
    verl(GRPO, changes + "trainer.resume_mode=disable")


def test_printed_config_makes_the_same_run(verl):
    changes = OWN + "actor_rollout_ref.actor.optim={lr:0.01,lr_warmup_steps_ratio:0.5} "
    changes += "trainer.total_epochs=9 trainer.total_training_steps=4"
    Path("run.yaml").write_text(verl(f"--print {GRPO}", changes).stdout)
    assert CliRunner().invoke(app, ["train", "run.yaml"]).exit_code == 0
    Path("run").rename("printed")
    verl(GRPO, changes)
    for name in ("model/model.safetensors", "rollouts/step_4.jsonl"):
        assert Path("run", name).read_bytes() == Path("printed", name).read_bytes()
    assert [line["actor/lr"] for line in lines("printed/metrics.jsonl")[1:]] == [0.005, *[0.01] * 3]


@pytest.mark.parametrize(
    ("manager", "name"),
    [("naive", "compute_score"), ("dapo", "compute_score"), ("batch", "batch"), ("prime", "prime")],
)
def test_manager_gives_verls_scores(verl, manager, name):
    section = "reward_model" if manager == "batch" else "custom_reward_function"
    changes = f"{OWN} custom_reward_function.name={name} +{section}.reward_kwargs.scale=3 "
    changes += f"reward_model.reward_manager={manager} trainer.total_training_steps=1 "
    if manager == "batch":
        changes += "baton.reward.workers=1 "
    else:
        changes += "+reward.reward_kwargs={max_resp_len:60,overlong_buffer_cfg:{enable:true}} "
        changes += "+reward.reward_kwargs.overlong_buffer_cfg={len:32,penalty_factor:0.5} "
    verl(GRPO, changes + "data.max_response_length=64")
    own, tokenizer = {}, tiny.tokenizer()
    exec(REWARD, own)
    rollouts = lines("run/rollouts/step_1.jsonl")
    assert any(token in SPECIAL for line in rollouts for token in line["response_ids"][:-1])
    for line in (*rollouts, *lines("run/validation/step_0.jsonl")):
        ids, answer = line["response_ids"], int(line["prompt"][0]["content"][0]) + 1
        text = tokenizer.decode([token for token in ids if token not in SPECIAL])
        info = {"split": "any", "rollout_reward_scores": {}}
        score = own["compute_score"]("openai/gsm8k", text, answer, info, 3)
        penalty = min(0, -0.5 * (len(ids) - 28) / 32) if manager == "dapo" else 0
        assert line["reward"] == pytest.approx(score + penalty)
        assert line["reward_extras"]["acc"] == pytest.approx(score)


def test_metrics_have_verls_meaning(verl, monkeypatch):
    monkeypatch.setattr("baton.loops.evaluation.BATCH_RESPONSES", (4, 4))  # a batch a prompt
    changes = "custom_reward_function.name=parity "
    verl(GRPO, OWN + changes + "actor_rollout_ref.rollout.val_kwargs={n:4,temperature:1}")
    metrics, rollouts = lines("run/metrics.jsonl")[2], lines("run/rollouts/step_2.jsonl")
    lengths = [len(line["response_ids"]) for line in rollouts]
    prompts = [len(line["prompt_ids"]) for line in rollouts]
    expected = {
        "critic/score/mean": fmean(line["reward"] for line in rollouts),
        "critic/advantages/mean": fmean([line["advantage"] for line in rollouts], lengths),
        "critic/advantages/max": max(line["advantage"] for line in rollouts),
        "response_length/min": min(lengths),
        "prompt_length/mean": fmean(prompts),
        "perf/throughput": (sum(prompts) + sum(lengths)) / metrics["time/step"],
        "training/num_turns/mean": 2,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    right = [line["reward_extras"]["acc"] for line in lines("run/validation/step_2.jsonl")]
    shares = [fmean(right[first : first + 4]) for first in (0, 4, 8)]
    assert len(set(shares)) > 1
    core, aux = (f"val-{part}/openai/gsm8k" for part in ("core", "aux"))
    expected = {
        f"{core}/acc/mean@4": fmean(shares),
        f"{core}/acc/best@4/mean": fmean(1 - (1 - p) ** 4 for p in shares),
        f"{core}/acc/maj@4/mean": fmean(
            p**4 + 4 * p**3 * (1 - p) + 3 * (p - p * p) ** 2 for p in shares
        ),
        f"{aux}/acc/worst@2/mean": fmean(p**2 for p in shares),
        f"{aux}/reward/mean@4": 2 * fmean(shares) - 1,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=0.03)
    assert sum(name.startswith("val-core") for name in metrics) == 5


def test_tools_and_what_a_reward_sees_of_an_episode(verl):
    Path("tool.py").write_text(TOOL)
    Path("episode.py").write_text(EPISODE)
    changes = "custom_reward_function.path=episode.py data.max_response_length=200 "
    changes += "actor_rollout_ref.rollout.multi_turn={function_tool_path:tool.py,enable:true} "
    changes += "actor_rollout_ref.rollout.multi_turn.max_tool_response_length=12 "
    changes += "actor_rollout_ref.rollout.multi_turn.tool_response_truncate_side=right "
    changes += "baton.rollout.agent=episode.py:asks actor_rollout_ref.rollout.n=2 "
    verl(GRPO, OWN + changes + "trainer.total_training_steps=1")
    metrics = lines("run/metrics.jsonl")[1]
    assert (metrics["reward/sees_start/mean"], metrics["reward/sees_end/mean"]) == (1, 0)
    assert metrics["critic/score/mean"] == metrics["training/num_turns/mean"] == 4


def test_unknown_data_source_stops_the_run_before_it_starts(verl):
    write_rows("test.parquet", [{"question": "?", "answer": "#### 1"}], source="mine")
    message = verl(GRPO, status=2).stderr
    assert "test.parquet" in message and "'mine'" in message and "custom_reward_function" in message
    assert not Path("checkpoints").exists()


def test_broken_batch_function_stops_the_run_before_it_starts(verl):
    changes = OWN + "custom_reward_function.name=bach reward_model.reward_manager=batch"
    changes += " baton.reward.workers=1"
    assert "Did you mean batch?" in verl(GRPO, changes, status=2).stderr
    assert not Path("run").exists()


def test_checkpoints_of_verls_are_left_alone(verl):
    shard = Path("run/global_step_20/actor/model_world_size_8_rank_0.pt")
    shard.parent.mkdir(parents=True)
    shard.write_text("weights")
    assert "baton export" in verl(GRPO, OWN, status=2).stderr
    assert [path for path in Path("run").rglob("*") if path.is_file()] == [shard]


def test_sft_command(verl, model):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    pq.write_table(pa.Table.from_pylist([{"messages": chat}] * 4), "chats.parquet")
    command = f"verl model.path={model} data.train_files=chats.parquet data.train_batch_size=2"
    command += " engine=fsdp trainer.logger=console"
    assert CliRunner().invoke(app, command.split()).exit_code == 0
    metrics = lines("checkpoints/gsm8k-sft/test/metrics.jsonl")
    assert len(metrics) == 8 and metrics[-1]["train/loss"] < metrics[0]["train/loss"]
