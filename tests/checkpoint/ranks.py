"""What the ranks of the distributed tests run."""

import errno
import os
import signal
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from checkpoint.training import Script, assert_same
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from baton.checkpoint import CheckpointError, CheckpointManager
from baton.checkpoint.format import ShardFile
from baton.checkpoint.storage import LocalPath

IDS = torch.tensor([3, 1, 4, 1, 5, 9, 2, 6, 0, 7, 8, 10])  # on all ranks, so that means are equal


def _mesh(*shape, names=None):
    return init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)


def fsdp2(net, mesh=None):
    mesh = mesh or _mesh()
    for layer in (net.up, net.down, net.gate):
        fully_shard(layer, mesh=mesh)
    return fully_shard(net, mesh=mesh)


def hybrid(net):
    size = dist.get_world_size()
    shape = (2, size // 2) if size % 2 == 0 else (1, size)
    return fsdp2(net, _mesh(*shape, names=("replicate", "shard")))


def tensor_parallel(net, mesh=None):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    return parallelize_module(net, mesh or _mesh(), plan)


def fsdp2_over_tensor_parallel(net):
    mesh = _mesh(2, 2, names=("data", "tensor"))
    return fsdp2(tensor_parallel(net, mesh["tensor"]), mesh["data"])


def ddp(net):
    return nn.parallel.DistributedDataParallel(net)


def compiled(net):
    """The wrappers alone: a back end that compiles would take seconds."""
    torch._dynamo.config.disable = True
    net.up, net.down = torch.compile(net.up, backend="eager"), checkpoint_wrapper(net.down)
    return torch.compile(ddp(net), backend="eager")


def fsdp1(net, **options):
    def policy(**arguments):
        return lambda_auto_wrap_policy(**arguments, lambda_fn=lambda m: m in (net.up, net.down))

    cpu = torch.device("cpu")
    return FullyShardedDataParallel(net, auto_wrap_policy=policy, device_id=cpu, **options)


def fsdp1_with_original_parameters(net):
    return fsdp1(net, use_orig_params=True)


def _adamw(model):
    # One kernel cannot take both DTensors and plain tensors.
    return torch.optim.AdamW(model.parameters(), 0.01, foreach=False)


def _weights(script):
    """Whole, by way of torch alone."""
    if isinstance(script.model, FullyShardedDataParallel):
        state = script.model.state_dict()
    else:
        state = get_model_state_dict(script.model)
    return {n: (t.full_tensor() if isinstance(t, DTensor) else t).clone() for n, t in state.items()}


def save_and_go_on(root, wrap):
    """Returns the weights after step 3, which is saved, and after step 6."""
    script = Script(wrap=wrap, optimizer=_adamw, async_save=True)
    script.save(root, 0)
    at_save = _weights(script.train(3, IDS))
    script.save(root, 3)
    at_end = _weights(script.train(3, IDS))
    script.manager.wait()
    for step in (0, 3):
        resumed = Script(seed=1, wrap=wrap, optimizer=_adamw)
        resumed.manager.load_checkpoint(f"{root}/global_step_{step}")
        assert_same(_weights(resumed.train(6 - step, IDS)), at_end)
    return at_save, at_end


def load_and_go_on(path, wrap):
    script = Script(seed=1, wrap=wrap, optimizer=_adamw)
    step = script.manager.load_checkpoint(path)
    return _weights(script), _weights(script.train(6 - step, IDS))


def save_after_evaluating(root):
    script = Script(wrap=lambda net: fully_shard(net, mesh=_mesh())).train(3, IDS)
    script.model(IDS)
    script.save(root, 3)
    script.model(IDS)
    script.resume(root)


def save_untrained(root, wrap):
    Script(wrap=wrap).save(root, 0)


def own_random_states(root):
    script = Script(seed=dist.get_rank())
    script.save(root, 1)
    expected = torch.rand(3)
    script.resume(root)
    assert_same(torch.rand(3), expected)
    return expected


def unlike_states(root):
    """Returns the warnings, and what is loaded."""
    state = {"position": dist.get_rank()} | {n: torch.tensor([dist.get_rank()]) for n in "abcd"}
    saver = CheckpointManager(None)
    saver.register("data", SimpleNamespace(state_dict=lambda: state, load_state_dict=state.update))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        saver.save_checkpoint(root)
    saver.load_checkpoint(root)
    return [str(each.message) for each in caught], [int(value) for value in state.values()]


def _error_of(call):
    try:
        call()
    except CheckpointError as error:
        return str(error)


def _raise(error):
    raise error


def _see_elsewhere(root):
    real = Path.open

    def opening(path, *arguments):
        moved = Path(str(path).replace(root, f"{root}-elsewhere"))
        moved.parent.mkdir(parents=True, exist_ok=True)
        return real(moved, *arguments)

    Path.open = opening


def with_fault_on_rank_1(root, fault, async_save):
    """Returns the error, and the step that loads once the fault has gone."""
    script = Script(wrap=fsdp2, async_save=async_save)
    first = script.save(root, 1, keep=1)
    script.manager.wait()
    real = LocalPath.write, Path.open
    if dist.get_rank() == 1:
        if fault == "full":
            LocalPath.write = lambda *_: _raise(OSError(errno.ENOSPC, "No space left on device"))
        elif fault == "raises":
            script.scheduler.state_dict = lambda: _raise(KeyError("lost"))
        elif fault == "disagrees":
            script.scheduler.state_dict = lambda: {"more": torch.ones(2)}
        elif fault == "no memory":
            ShardFile.snapshot = lambda _: _raise(OSError(errno.ENOMEM, "No memory"))
        else:
            _see_elsewhere(root)
    if fault == "blind load":
        error = _error_of(lambda: script.manager.load_checkpoint(first))
    else:
        error = _error_of(lambda: (script.save(root, 2, keep=1), script.manager.wait()))
    LocalPath.write, Path.open = real
    vars(script.scheduler).pop("state_dict", None)
    return error, script.resume(root)


def with_rank_killed(root, victim):
    script = Script(wrap=fsdp2)
    script.save(root, 1, keep=1)
    if dist.get_rank() == victim:
        LocalPath.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    return _error_of(lambda: script.save(root, 2, keep=1))


def load_error(path):
    script = Script(seed=1, wrap=fsdp2)
    before = _weights(script)
    error = _error_of(lambda: script.manager.load_checkpoint(path))
    assert_same(_weights(script), before)
    return error


def end_without_waiting(root):
    script, real = Script(wrap=fsdp2, async_save=True), LocalPath.write

    def late(*arguments):
        while dist.is_initialized():
            time.sleep(0.01)
        real(*arguments)

    LocalPath.write = late
    script.save(root, 1)
    dist.destroy_process_group()
