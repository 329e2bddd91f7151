"""A resumed script is the unbroken one, bit for bit."""

from functools import partial
from types import SimpleNamespace

import pytest
import tiny
import torch
from checkpoint.training import Net, Script, adamw, assert_same, decay, file_of
from safetensors.torch import load_file
from torch import nn, optim
from torch.optim import lr_scheduler as schedules

from baton.checkpoint import CheckpointError, CheckpointManager
from baton.checkpoint.format import DTYPES


def over_all(kind, **settings):
    return lambda model: kind(model.parameters(), **settings)


def in_groups(model):
    matrices = [weight for weight in model.parameters() if weight.ndim == 2]
    others = [weight for weight in model.parameters() if weight.ndim != 2]
    return optim.AdamW([{"params": []}, {"params": matrices}, {"params": others, "lr": 0.1}], 0.01)


def warm_up_then_cosine(optimizer):
    phases = [schedules.LinearLR(optimizer, 0.1), schedules.CosineAnnealingLR(optimizer, 5)]
    return schedules.SequentialLR(optimizer, phases, [4])


RECIPES = {
    "adamw": (adamw, warm_up_then_cosine),
    "amsgrad": (over_all(optim.Adam, amsgrad=True), partial(schedules.MultiStepLR, milestones=[4])),
    "fused": (over_all(optim.AdamW, fused=True), decay),
    "tensor rate": (lambda model: optim.AdamW(model.parameters(), torch.tensor(0.01)), decay),
    "sgd": (over_all(optim.SGD, lr=0.1), partial(schedules.LambdaLR, lr_lambda=lambda n: 0.8**n)),
    "momentum": (
        over_all(optim.SGD, lr=0.1, momentum=0.9),
        partial(schedules.OneCycleLR, max_lr=0.2, total_steps=10),
    ),
    "adafactor": (over_all(optim.Adafactor), decay),
    "adagrad": (over_all(optim.Adagrad), decay),
    "nadam": (over_all(optim.NAdam), decay),
    "lbfgs": (over_all(optim.LBFGS, lr=0.1, max_iter=2, history_size=3), decay),
    "muon": (lambda model: optim.Muon([model.up.weight, model.down.weight]), decay),
    "groups": (in_groups, decay),
    "named": (lambda model: optim.AdamW(model.named_parameters()), decay),
}


def assert_resumes(root, steps, build=Script):
    unbroken = build(0).train(6).state()
    saver = build(0).train(steps)
    saver.save(root, steps)
    assert_same(saver.train(6 - steps).state(), unbroken)
    for resumed in (build(1), build(1).train(2)):
        assert resumed.resume(root) == steps
        assert_same(resumed.train(6 - steps).state(), unbroken)


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_resumed_script_matches_an_unbroken_one(tmp_path, recipe, steps):
    optimizer, scheduler = RECIPES[recipe]
    assert_resumes(tmp_path, steps, partial(Script, optimizer=optimizer, scheduler=scheduler))


def test_parameters_without_gradients_resume(tmp_path):
    def net():
        model = Net()
        model.up.weight.requires_grad_(False)
        model.unused, model.empty = nn.Linear(2, 2), nn.Parameter(torch.zeros(0, 3))
        return model

    assert_resumes(tmp_path, 3, partial(Script, net=net))


def test_tensors_larger_than_a_piece_resume(tmp_path, monkeypatch):
    for module in ("format", "reader"):
        monkeypatch.setattr(f"baton.checkpoint.{module}.PIECE_BYTES", 64)
    assert_resumes(tmp_path, 3)


def test_tied_weights_are_stored_once_and_stay_tied(tmp_path):
    saved, loaded = (tiny.model(seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    CheckpointManager(saved, processing_class=tiny.tokenizer()).save_checkpoint(tmp_path)
    CheckpointManager(loaded).load_checkpoint(tmp_path)
    assert_same(loaded.state_dict(), saved.state_dict())
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert len(load_file(file_of(tmp_path, "shard_0.safetensors"))) == len([*saved.parameters()])
    assert file_of(tmp_path, "description/tokenizer.json").exists()


def holder(state):
    return SimpleNamespace(state_dict=lambda: state, load_state_dict=state.update)


def test_registered_parts_resume_in_any_order(tmp_path):
    def build(seed, order):
        critic, state = Script(seed), {"beta": seed / 10, "seen": torch.arange(seed + 2)}
        parts = {"critic": critic.model, "moments": critic.optimizer, "kl": holder(state)}
        manager = CheckpointManager(None)
        for name in order:
            manager.register(name, parts[name])
        return critic, state, manager

    critic, state, manager = build(1, ["critic", "moments", "kl"])
    critic.train(2)
    manager.save_checkpoint(tmp_path)
    resumed, resumed_state, manager = build(2, ["kl", "moments", "critic"])
    manager.load_checkpoint(tmp_path)
    assert_same((resumed.state(), resumed_state), (critic.state(), state))


def test_a_part_needs_a_free_name_and_both_methods():
    manager = CheckpointManager(None)
    with pytest.raises(ValueError, match="is taken"):
        manager.register("model", holder({}))
    with pytest.raises(TypeError, match="needs the methods"):
        manager.register("kl", 0.1)


def test_a_plain_model_and_optimizer_are_filled_in_place(tmp_path):
    def build(value):
        tensors = [torch.full((3,), value), torch.full((2, 2), value)]
        parts = [
            SimpleNamespace(state_dict=lambda t=t: {"x": t}, load_state_dict=lambda _: None)
            for t in tensors
        ]
        return tensors, CheckpointManager(*parts)

    (saved, saver), (loaded, loader) = build(1.0), build(2.0)
    saver.save_checkpoint(tmp_path)
    loader.load_checkpoint(tmp_path)
    assert_same(loaded, saved)


def test_two_values_that_start_as_one_tensor_load_apart(tmp_path):
    saved = {"best": torch.ones(2), "last": torch.zeros(2)}
    loaded = dict.fromkeys(saved, torch.empty(2))
    CheckpointManager(None, holder(saved)).save_checkpoint(tmp_path)
    CheckpointManager(None, holder(loaded)).load_checkpoint(tmp_path)
    assert_same(loaded, saved)


@pytest.mark.parametrize("async_save", [False, True])
def test_every_dtype_and_stride_comes_back(tmp_path, async_save):
    base = torch.arange(24).view(4, 6)
    saved = {str(dtype): base.to(dtype).T for dtype in DTYPES}
    saved |= {"scalar": base[1, 1], "column": base[:1, 2], "wide": base[0, :1].expand(5)}
    loaded, config = {}, {"async_save": async_save}
    saver = CheckpointManager(None, holder(saved), checkpoint_config=config)
    saver.save_checkpoint(tmp_path)
    saver.wait()
    CheckpointManager(None, holder(loaded)).load_checkpoint(tmp_path)
    assert_same(loaded, saved)
    assert len(load_file(file_of(tmp_path, "shard_0.safetensors"))) == len(saved)


@pytest.mark.parametrize(
    "value", [object(), torch.eye(2).to_sparse(), torch.ones(2, device="meta"), print]
)
def test_what_cannot_be_saved_is_named_and_nothing_is_written(tmp_path, value):
    with pytest.raises(CheckpointError, match="Cannot save optimizer/odd"):
        CheckpointManager(None, holder({"odd": value})).save_checkpoint(tmp_path / "out")
    assert not (tmp_path / "out").exists()
