"""Hydra's arguments, config files and interpolations."""

import pytest

from baton import BatonError
from baton.compat.hydra import parse_override, read_command
from baton.compat.keys import VerlArgs


# Each value is what Hydra 1.3 gives.
@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-6", 1e-6),
        ("1_024", 1024),
        ("-1", -1),
        ("007", "007"),
        ("0.5_2.0", "0.5_2.0"),
        ("False", False),
        ("NULL", None),
        ("None", "None"),
        ("", ""),
        ("'12'", "12"),
        ('"a, b"', "a, b"),
        (r"'it\'s \n'", r"it's \n"),
        (r"a\,b", "a,b"),
        ("[]", []),
        ("[console,wandb]", ["console", "wandb"]),
        ("""['/a b/x.parquet', "~/y.parquet"]""", ["/a b/x.parquet", "~/y.parquet"]),
        ("[[1,2],[0.5]]", [[1, 2], [0.5]]),
        ("{a:1, b: [x,null],c:{d:e}}", {"a": 1, "b": ["x", None], "c": {"d": "e"}}),
        ("[${oc.env:A,b},c]", ["${oc.env:A,b}", "c"]),
        ("uv run --frozen", "uv run --frozen"),
        ("s3://bucket/run", "s3://bucket/run"),
    ],
)
def test_value_is_read_as_hydra_reads_it(text, value):
    for mark in ("", "+", "++"):
        found = parse_override(f"{mark}key={text}")
        assert (found.key, repr(found.value)) == ("key", repr(value))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a=1,2"], "sweep"),
        (["a=range(1,3)"], "sweep"),
        (["a=[x,", "y]"], "split it at a space"),
        (["a='x"], "not closed"),
        (["a=[x]y"], "follows its end"),
        (["a={x}"], "has no value"),
        (["a=" + "[" * 5000], "Cannot read"),
        (["config.yaml"], "not key=value"),
        (["--multirun"], "makes one run"),
        (["--config-name"], "needs a value"),
        (["--config-name=absent"], "no config absent.yaml"),
    ],
)
def test_bad_argument_is_explained(arguments, cause):
    with pytest.raises(BatonError, match=cause):
        read_command(arguments)


def given(*arguments):
    return VerlArgs(read_command(arguments))


@pytest.fixture
def configs(tmp_path):
    def write(**files):
        for name, text in files.items():
            path = tmp_path / f"{name.replace('__', '/')}.yaml"
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        return f"--config-path={tmp_path}", "--config-name=main"

    return write


def test_command_wins_over_file_and_file_over_its_defaults(configs):
    flags = configs(
        main="hydra: {searchpath: ['file://verl/trainer/config']}\n"
        "defaults: [ppo_trainer, base, _self_]\n"
        "data: {max_prompt_length: 1, max_response_length: 2, shuffle: False}",
        base="data: {max_prompt_length: 9, train_batch_size: 3}",
    )
    values = given("data.max_response_length=4", *flags, "~data.shuffle")
    names = ("max_prompt_length", "max_response_length", "train_batch_size", "shuffle")
    assert [values[f"data.{name}"] for name in names] == [1, 4, 3, True]


def test_self_may_come_first(configs):
    flags = configs(main="defaults: [_self_, base]\ndata: {seed: 1}", base="data: {seed: 2}")
    assert given(*flags)["data.seed"] == 2


def test_groups_go_to_their_packages_and_can_be_chosen(configs):
    flags = configs(
        main="defaults:\n- data: small\n- sampling@actor_rollout_ref.rollout: hot\n- extra: all\n"
        "- optional absent: x\n- critic: dp_critic",
        data__small="train_batch_size: 4",
        data__large="train_batch_size: 400",
        sampling__hot="temperature: 2",
        extra__all="# @package _global_\ntrainer: {nnodes: 3}",
    )
    values = given(*flags)
    assert values["actor_rollout_ref.rollout.temperature"] == 2
    assert (values["data.train_batch_size"], values["trainer.nnodes"]) == (4, 3)
    assert given(*flags, "data=large")["data.train_batch_size"] == 400


@pytest.mark.parametrize("name", ["ppo_megatron_trainer", "ppo_megatron_trainer.yaml"])
def test_verls_own_config_need_not_be_found(name):
    assert given("--config-path=config", "-cn", name)["model_engine"] == "megatron"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("defaults: [main]", "its own defaults"),
        ("defaults: [ppo_traner]", "no config ppo_traner"),
        ("- a", "a mapping"),
        ("", "is empty"),
        ("a: [", "not valid YAML"),
        ("a: &x {b: *x}", "holds itself"),
    ],
)
def test_bad_file_is_explained(configs, text, cause):
    with pytest.raises(BatonError, match=cause):
        given(*configs(main=text))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("${data.train_batch_size}", 1024),
        ("${.project_name}-${..data.seed}", "verl_examples-7"),
        ("${oc.env:SET}/x", "here/x"),
        ("${oc.env:UNSET,3}", "3"),
        ("${oc.select:no.key,${oc.select:nor.this,3}}", 3),
        ("${oc.decode:${oc.env:UNSET,3}}", 3),
        ("${now:run}", "run"),
        (r"'\${kept}'", "${kept}"),
    ],
)
def test_interpolation(monkeypatch, text, value):
    monkeypatch.setenv("SET", "here")
    assert (
        given("data.seed=7", f"trainer.experiment_name={text}")["trainer.experiment_name"] == value
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("${HOME}", "not set"),
        ("${oc.env:UNSET}", "Export it"),
        ("${eval:1}", "only resolvers"),
        ("${trainer.default_local_dir}", "circle"),
        ("'${a'", "not closed"),
    ],
)
def test_bad_interpolation_is_explained(text, cause):
    with pytest.raises(BatonError, match=cause):
        given(f"trainer.experiment_name={text}")["trainer.experiment_name"]


def test_file_may_keep_values_for_interpolation(configs):
    flags = configs(
        main="mine: {size: 8, options: {strict: true}}\nstray: 1\ntrainer:\n"
        "data: {train_batch_size: '${mine.size}'}\n"
        "custom_reward_function: {reward_kwargs: '${mine.options}'}"
    )
    values = given(*flags)
    assert values["data.train_batch_size"] == 8
    assert values.below("reward.custom_reward_function.reward_kwargs") == {"strict": True}
    with pytest.raises(BatonError, match="stray: unknown") as error:
        values.conclude()
    assert str(error.value).count("unknown") == 1
