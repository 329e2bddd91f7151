"""verl's keys of the model, as translated and as held against a model."""

import shlex

import mixtures
import pytest
import tiny
from peft import LoraConfig, get_peft_model

from baton import BatonError
from baton.compat.fitting import fitted
from baton.compat.translate import translate
from baton.model import ModelSource

SHORT = {"T.": "A.megatron.override_transformer_config.", "O.": "M.override_config."}
SHORT |= {"A.": "actor_rollout_ref.actor.", "M.": "actor_rollout_ref.model."}
GRPO = "algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=4 "
YARN = {"rope_scaling": {"type": "yarn", "factor": 4.0}}


def translated(command):
    for short, name in SHORT.items():
        command = command.replace(short, name)
    return translate(shlex.split(command))


def on_model(folder, kind, command):
    path = tiny.save(
        folder, mixtures.model(kind) if kind in mixtures.SETTINGS else tiny.model(kind)
    )
    return fitted(translated(f"{GRPO} M.path={path} {command}"))


@pytest.mark.parametrize(
    ("command", "key", "value"),
    [
        ("+O.rope_scaling.type=yarn +O.rope_scaling.factor=4.0", "model.config", YARN),
        ("+O.model_config.rope_scaling={type:yarn,factor:4.0}", "model.config", YARN),
        ("+O.rope_scaling=null", "model.config", {"rope_scaling": None}),
        ("+O.attn_implementation=eager +O.embd_pdrop=0", "model.config", {}),
        ("+O.moe_config.freeze_moe_router=true", "model.freeze_routers", True),
        (
            "+A.megatron.override_mcore_model_config.moe_config.freeze_moe_router=true",
            "model.freeze_routers",
            True,
        ),
        ("+T.moe_z_loss_coeff=0.001", "train.router_z_loss_coef", 0.001),
        ("+T.moe_router_bias_update_rate=0.002", "train.router_bias_rate", 0.002),
        ("A.veomni.router_replay.mode=R2", "train.replay_own_routing", True),
        ("M.lora_rank=8 M.exclude_modules=[o_proj]", "model.lora_exclude", ["o_proj"]),
        ("M.lora_rank=8 M.exclude_modules=.*mlp.*", "model.lora_exclude", ".*mlp.*"),
        ("M.lora.rank=8 M.lora.target_modules=[linear_fc2]", "model.lora_targets", ["down_proj"]),
        ("M.mtp.enable=true M.mtp.enable_rollout=true", "model.config", {}),
        ("M.mtp.enable_train=true", "model.config", {}),
    ],
)
def test_translated(command, key, value):
    assert translated(GRPO + command).config().get(key) == value


def test_critic_takes_the_same_changes():
    both = "+O.rope_theta=9.0 +critic.model.override_config.rope_theta=9.0"
    assert translated(both).config().model.config == {"rope_theta": 9.0}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("+O.rope_theta=9.0", "a critic from the policy's path"),
        ("+critic.model.override_config.rope_theta=9.0", "a critic from the policy's path"),
        (
            GRPO + "+O.rope_theta=9.0 A.use_kl_loss=true +actor_rollout_ref.ref.model.path=other",
            "would not reach it",
        ),
        (GRPO + "+O.attention_dropout=0.1", "without dropout"),
        (GRPO + "+T.hidden_dropout=0.1", "without dropout"),
        (GRPO + "+O.model_config.rope_theta=1 +O.rms_norm_eps=1", "verl ignores it"),
        (GRPO + "M.mtp.enable=true M.mtp.enable_train=true", "enable_train=true: baton does not"),
        (GRPO + "M.lora_adapter_path=folder", "only with"),
        (GRPO + "M.lora.rank=8 M.lora.target_modules=[router]", "give a list of linear_qkv"),
        (GRPO + "M.lora.rank=8 M.lora.exclude_modules=[linear_fc1]", "only with"),
        (GRPO + "M.lora.rank=8 M.lora.type=dora", "a plain one"),
    ],
)
def test_refused(command, message):
    with pytest.raises(BatonError, match=message):
        translated(command)


def test_megatrons_fields_are_held_against_the_model(tmp_path):
    true = "+T.normalization=RMSNorm +T.swiglu=true +T.position_embedding_type=rope +T.num_layers=3"
    true += " +T.moe_router_enable_expert_bias=true +T.moe_router_topk=2 +T.num_query_groups=2"
    assert on_model(tmp_path / "glm", "glm4_moe", true).model.config == {}
    with pytest.raises(BatonError) as error:
        on_model(tmp_path / "neox", "gpt_neox", true)
    named = [line.split("=")[0].rpartition(".")[2] for line in str(error.value).splitlines()[1:]]
    assert named[:4] == ["normalization", "swiglu", "num_layers", "moe_router_enable_expert_bias"]


@pytest.mark.parametrize(
    ("kind", "command", "rate"),
    [
        ("deepseek_v3", "", 0),
        ("deepseek_v3", "model_engine=megatron", 0.001),
        ("deepseek_v3", "model_engine=megatron +T.moe_router_bias_update_rate=0", 0),
        ("deepseek_v3", "model_engine=megatron baton.train.router_bias_rate=0", 0),
        ("deepseek_v3", "model_engine=megatron M.lora.rank=2", 0),
        ("nemotron_h", "A.megatron.tensor_model_parallel_size=1", 0.001),
        ("glm4_moe", "model_engine=megatron", 0),
        ("glm4_moe", "A.megatron.vanilla_mbridge=true", 0.001),
        ("qwen3_moe", "model_engine=megatron", 0),
    ],
)
def test_biases_move_where_megatron_moves_them(tmp_path, caplog, kind, command, rate):
    assert on_model(tmp_path, kind, command).train.router_bias_rate == rate
    assert ("stay as they are" in caplog.text) == ("lora" in command)


@pytest.mark.parametrize(("engine", "bridge"), [("fsdp", None), ("megatron", "Megatron-Bridge")])
def test_sft_has_megatrons_default_only_with_megatron(engine, bridge):
    size = "ulysses_sequence" if engine == "fsdp" else "tensor_model"
    command = f"--config-name=sft_trainer_engine engine={engine} optim={engine} "
    assert translated(f"{command} engine.{size}_parallel_size=1").megatron.bias_bridge == bridge


MLP = {"gate_proj", "up_proj", "down_proj"}


@pytest.mark.parametrize(
    ("kind", "command", "ends"),
    [
        ("llama", "", {"q_proj", "k_proj", "v_proj", "o_proj", *MLP}),
        ("phi3", "M.lora.target_modules=[linear_qkv,linear_fc2]", {"qkv_proj", "down_proj"}),
        ("deepseek_v3", "", {"o_proj", *MLP, "experts.gate_up_proj", "experts.down_proj"}),
        (
            "deepseek_v3",
            "M.lora.target_modules=[] M.lora.exclude_modules=[linear_fc1,linear_fc2,linear_proj]",
            {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"},
        ),
        ("mixtral", "baton.model.lora_targets=[q_proj]", {"q_proj"}),
    ],
)
def test_megatrons_lora_has_the_same_layers(tmp_path, kind, command, ends):
    source = ModelSource.open(on_model(tmp_path, kind, f"M.lora.rank=2 {command}").model)
    layers = source.adapted_layers(source.skeleton())
    assert {".".join(n.split(".")[-1 - (".experts." in n) :]) for n in layers} == ends


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_starting_adapter_decides_its_own_rank(tmp_path, dropout):
    settings = LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj"], lora_dropout=dropout)
    get_peft_model(tiny.model(), settings).save_pretrained(tmp_path / "adapter")
    command = f"M.lora_rank=64 M.lora_adapter_path={tmp_path / 'adapter'}"
    if dropout:
        with pytest.raises(BatonError, match=r"lora_dropout of 0\.1"):
            on_model(tmp_path / "base", "llama", command)
    else:
        model = on_model(tmp_path / "base", "llama", command).model
        assert (model.lora_rank, model.lora_alpha, model.path) == (2, 6, str(tmp_path / "base"))
