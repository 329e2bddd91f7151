"""verl's keys for a run's folder, rows and rewards."""

import shlex

import pytest

from baton.compat.translate import translate
from baton.errors import ConfigError

ROLLOUT = "actor_rollout_ref.rollout"
CLASS = "data.custom_cls.path=own.py data.custom_cls.name=Own "
REWARD = "custom_reward_function.path=own.py "
VARIABLE = "+ray_kwargs.ray_init.runtime_env.env_vars."


def translated(command):
    return translate(shlex.split(command))


@pytest.mark.parametrize("empty", ["", "''", "null"])
def test_an_empty_folder_is_the_default_one_with_a_note(empty):
    made = translate([f"trainer.default_local_dir={empty}", "trainer.experiment_name=mine"])
    assert made.settings["output_dir"] == "checkpoints/verl_examples/mine"
    assert made.config().checkpoint.dir == made.config().output_dir
    assert any("default_local_dir is empty" in note for note in made.notes)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("data.train_max_samples=-1", (None, None, None, None)),
        ("data.train_max_samples=5 data.seed=3", (5, None, "random", 3)),
        ("data.val_max_samples=2", (None, 2, "random", None)),
        ("data.train_max_samples=5 data.shuffle=false", (5, None, "first", None)),
        ("data.train_max_samples=5 model.path=m", (5, None, "first", None)),
        ("data.train_max_samples=5 model.path=m +data.shuffle=true", (5, None, "random", None)),
        (CLASS + "data.train_max_samples=5", (5, None, None, None)),
    ],
)
def test_max_samples_are_drawn_where_verl_draws_them(command, expected):
    data = translated(command).config().data
    assert (data.max_train_rows, data.max_val_rows, data.subset, data.subset_seed) == expected


def test_a_class_gets_the_keys_that_baton_has_none_for():
    made = translated(
        CLASS + "+data.hint.text='${trainer.project_name}' data.truncation=left data.seed=1 "
        f"{ROLLOUT}.multi_turn.tool_config_path=t.yaml"
    )
    assert made.config().verl.dataset_config == {
        "hint": {"text": "verl_examples"},
        "truncation": "left",
        "tool_config_path": "t.yaml",
    }
    assert "verl has no data.hint.text, which only the class Own gets." in made.notes


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("+data.hint=1", "data.hint: unknown key"),
        (CLASS + "data.train_bach_size=1", "Did you mean data.train_batch_size"),
        (CLASS + "model.path=m", "custom_cls.path=own.py: for SFT"),
        ("data.custom_cls.path=own.py", "needs data.custom_cls.name"),
        ("actor_rollout_ref.actor.load_weight=false", "never from random ones"),
        ("critic.load_weight=false", "never from random ones"),
        ("+trainer.v1.sync.parameter_sync_step=2", "parameter_sync_step=2: unsupported"),
        (f"{ROLLOUT}.name=vllm +{ROLLOUT}.engine_kwargs.vllm.max_model_len=600", "cut responses"),
        (f"{REWARD}{VARIABLE}JUDGE_KEY=secret", r"JUDGE_KEY=\.\.\.: your code may read it"),
    ],
)
def test_what_would_change_the_result_is_refused(command, message):
    with pytest.raises(ConfigError, match=message):
        translated(command)


@pytest.mark.parametrize(
    "extra", [f"{VARIABLE}STRICT=1", f"{REWARD}{VARIABLE}NCCL_DEBUG=1", f"{REWARD}{VARIABLE}SET=1"]
)
def test_a_variable_that_no_code_would_miss_is_accepted(extra, monkeypatch):
    monkeypatch.setenv("SET", "1")
    assert translated(extra).settings["cluster"] == translated("").settings["cluster"]


def test_the_engines_own_length_is_batons_to_set():
    command = f"{ROLLOUT}.name=vllm +{ROLLOUT}.engine_kwargs.vllm.max_model_len=9000"
    assert translated(command).config().rollout.engine_kwargs == {}
