"""The faults that tests of whole runs inject, and their views of baton's internals.

Those tests otherwise use public names alone, so a change of internals ends here. `patch` is
pytest's `monkeypatch`. Each function imports what it needs, so that this module loads at once.
"""

import asyncio
import errno
import functools
import itertools
import os
import re
import signal
import threading
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace


def _before(patch, owner, name, act):
    """Call `act` with the arguments of each call of a method, before that method."""
    plain = getattr(owner, name)

    def watched(*arguments, **options):
        act(*arguments, **options)
        return plain(*arguments, **options)

    patch.setattr(owner, name, watched)


def _after(patch, owner, name, act):
    """Call `act` with the result and the positional arguments of each call of a plain method."""
    plain = getattr(owner, name)

    def watched(*arguments, **options):
        result = plain(*arguments, **options)
        act(result, *arguments)
        return result

    patch.setattr(owner, name, watched)


# The command and the config


def command_app():
    from baton.cli.commands import app

    return app


def command(*arguments):
    """Run the `baton` command in this process."""
    from typer.testing import CliRunner

    return CliRunner().invoke(command_app(), list(map(str, arguments)))


def end_runs_with(patch, happening):
    """In place of a run, receive that signal, raise that class of error, or do nothing."""
    from baton.run.supervision import Signals

    def launch(*_, **__):
        if isinstance(happening, signal.Signals):
            with Signals().handled():
                signal.raise_signal(happening)
        elif happening:
            raise happening("It went wrong.")

    patch.setattr("baton.cli.launch.launch", launch)
    patch.setattr("baton.cli.preflight.preflight", lambda _: None)


def handled_signals(patch):
    """A semaphore that is released when a run's handler has had each signal."""
    from baton.run.supervision import Signals

    handled = threading.Semaphore(0)

    def handle(*arguments, plain=Signals._handle):
        try:
            plain(*arguments)
        finally:
            handled.release()

    patch.setattr(Signals, "_handle", handle)
    return handled


def record_launches(patch):
    """The command checks its config and files, and starts no run."""
    launches = []
    patch.setattr("baton.cli.launch.launch", lambda config, *_, **__: launches.append(config))
    return launches


def environment_with_tests():
    """For a program that imports this module."""
    paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def import_what_a_run_needs():
    import baton.cli.launch  # noqa: F401


def marks_a_runs_start(path):
    """Whether this is the file that a run writes last before it trains."""
    return ".config.yaml." in str(path) and str(path).endswith(".partial")


def loaded_config(settings, overrides=(), command="train"):
    from baton.config import load_config

    return load_config(settings, list(overrides), command)


def config_fields():
    """Each key's pydantic field."""
    from baton.config import Config
    from baton.config.loading import KEYS, SECTIONS

    parts = {key: key.rpartition(".") for key in KEYS}
    return {
        key: SECTIONS.get(section, Config).model_fields[name]
        for key, (section, _, name) in parts.items()
    }


def choices_of_config():
    """The names that the config's checks accept, which know nothing of torch."""
    from baton.config.loading import RECIPES
    from baton.config.sections.algorithm import ADVANTAGES, LOSSES

    return {"recipe": RECIPES, "algorithm.advantage": ADVANTAGES, "algorithm.loss": LOSSES}


def isolate_users_folders(patch):
    from baton.support import callables

    patch.setattr(callables, "_sibling_folders", list(callables._sibling_folders))


# What users may name, and what their code is given


def built_in_names():
    from baton.agents.registry import _BUILT_IN
    from baton.algorithms.advantages import ADVANTAGES
    from baton.algorithms.losses import LOSSES
    from baton.compat.scorers import BUILT_IN
    from baton.config.loading import RECIPES
    from baton.engines import _PACKAGES
    from baton.rewards.builtin import BUILTIN_REWARDS as REWARDS
    from baton.sync.config import _COMMON_OPTIONS, _ENGINES
    from baton.tools.formats import FORMATS
    from baton.tracking.trackers import BUILTINS as TRACKERS

    return {
        "recipe": RECIPES,
        "reward.function": [*REWARDS, BUILT_IN],
        "algorithm.advantage": ADVANTAGES,
        "algorithm.loss": LOSSES,
        "rollout.agent": _BUILT_IN,
        "rollout.engine": ["native", *_PACKAGES],
        "tools.format": FORMATS,
        "sync.backend": _ENGINES,
        "sync.engine_kwargs.BACKEND": _COMMON_OPTIONS,
        "tracking.backends": TRACKERS,
    }


def built_in_formulas():
    """The kind, the name and each function of the built-in advantages and losses."""
    from baton.algorithms.advantages import ADVANTAGES
    from baton.algorithms.losses import LOSSES, PICKERS

    for kind, functions in (("advantage", ADVANTAGES), ("loss", LOSSES)):
        for name, own in functions.items():
            yield from ((kind, name, part) for part in (own, PICKERS.get(own)) if part)


def warning_names():
    from baton.tracking.health import _CHECKS

    return list(_CHECKS)


def handed_classes():
    """Users' code is given these, or implements them, and neither imports nor constructs them."""
    from baton.controller.proto import DataProtoItem
    from baton.records import Reply, Request
    from baton.sampler.interface import EngineSettings, InferenceEngine
    from baton.tools.endpoint.server import Endpoint

    return DataProtoItem, Endpoint, EngineSettings, InferenceEngine, Reply, Request


def endpoint_routes():
    import inspect

    from baton.tools.endpoint.server import Endpoint

    source = inspect.getsource(inspect.getmodule(Endpoint))
    return re.findall(r'\("(GET|POST|PUT|DELETE)", "(/[^"]*)"\)', source)


def offered_arguments():
    """Where there is no table of them, the error for an unknown one lists them."""
    from baton.agents.registry import Agent
    from baton.learner.objective import LOSS_ARGUMENTS
    from baton.plan.algorithm import ADVANTAGE_ARGUMENTS
    from baton.records import Prompt
    from baton.rewards.calls import LoadedReward
    from baton.rewards.inputs import row_arguments
    from baton.rewards.judge import Rubric
    from baton.tools.parser import _GIVEN
    from baton.tracking.backends import OFFERED

    row = Prompt(0, "a row", "Say 1.", (1,), answer="1")

    def of_reward(reward):
        return _on_offer(lambda: row_arguments(LoadedReward(reward, {}).signature, row, ()))

    return {
        "a reward": of_reward(lambda unknown: 0),
        "verl's reward": of_reward(lambda solution_str, unknown: 0),
        "TRL's reward": of_reward(lambda completions, unknown: 0),
        "an agent": _on_offer(lambda: Agent(lambda endpoint, unknown: 0, "own").check(row)),
        "judge.prompt": _on_offer(lambda: Rubric("{{ unknown }}").question(row, [])),
        "an advantage": ADVANTAGE_ARGUMENTS,
        "a loss": LOSS_ARGUMENTS,
        "a tool format": _GIVEN,
        "a tracker": OFFERED,
    }


def _on_offer(call):
    from baton import BatonError

    try:
        call()
    except BatonError as error:
        return re.search(r"(?:offer are:|offers) ([\w, ]+)\.", str(error))[1].split(", ")
    raise AssertionError("An unknown argument was accepted.")


# Devices and models


def use_cpu(patch):
    patch.setattr("baton.device.hardware.get_device_name", lambda: "cpu")


def set_free_bytes(patch, count):
    patch.setattr("baton.device.hardware.free_bytes", lambda _: count)


def set_cpu_tile_sizes(patch, **changes):
    from baton.device import hardware as sizes

    patch.setattr(sizes, "_CPU", replace(sizes._CPU, **changes))


def train_with_meta_as_default_device(patch):
    """In the driver and on the workers' thread, each of which has a default of its own."""
    import torch
    import torch.utils._device

    from baton.controller.group import ThreadWorkerGroup
    from baton.loops.rl import RlLoop

    default = [None]

    async def on_meta(*args, plain=RlLoop.run, **kwargs):
        default.append("meta")
        try:
            with torch.device("meta"):
                await plain(*args, **kwargs)
        finally:
            default.pop()

    patch.setattr(RlLoop, "run", on_meta)
    patch.setattr(torch.utils._device, "CURRENT_DEVICE", None)  # which both threads write
    _before(patch, ThreadWorkerGroup, "_start", lambda *_: torch.set_default_device(default[-1]))


def record_model_loads(patch):
    from baton.model import ModelSource

    loads = []
    _before(patch, ModelSource, "load", lambda *arguments: loads.append(arguments))
    return loads


def record_progress_of_loading(patch):
    """How often a worker reports progress while it loads the weights, and while it probes them."""
    from baton.controller import Worker
    from baton.model import ModelSource, Policy

    reports, counts = [], {}
    patch.setattr(Worker, "report_progress", staticmethod(lambda: reports.append(1)))

    def watch(phase, owner, name):
        _before(patch, owner, name, lambda *_: counts.update({phase: len(reports)}))
        _after(patch, owner, name, lambda *_: counts.update({phase: len(reports) - counts[phase]}))

    watch("weights", ModelSource, "load")
    watch("probe", Policy, "_check_causal")
    return counts


def commit_of_base(adapter):
    from baton.config import ModelConfig
    from baton.model import ModelSource

    return ModelSource.open(ModelConfig(path=str(adapter))).files.commit


def model_and_native_sampler(settings):
    """For an engine's settings, a model on the CPU and a sampler that runs it."""
    import torch

    from baton.model import ModelSource, Policy
    from baton.sampler import NativeSampler

    source = ModelSource.open(settings.model)
    model = source.load(settings.dtype, torch.device("cpu"))
    return model, NativeSampler(Policy(model, source=source), settings.cache_bytes)


# What a run must do without


def forbid_optimizers(patch):
    from baton.learner import Optimizer

    patch.setattr(Optimizer, "__init__", None)


def forbid_samplers_and_scorers(patch):
    from baton.rewards.scorer import Scorer

    patch.delattr("baton.workers.worker_set.WorkerSet.start_samplers")
    patch.delattr(Scorer, "__enter__")


def forbid_loading_reward_models(patch):
    from baton.rewards.classifier import ClassifierSource

    patch.delattr(ClassifierSource, "load")


# Sampling


def sample_in_step_with_the_driver(patch):
    """Before each pass the driver has its say, so a hand-over always finds the same tokens."""
    from baton.controller.group import wait_for_driver
    from baton.sampler import NativeSampler

    async def collect(sampler, plain=NativeSampler._collect):
        await plain(sampler)
        await wait_for_driver()
        await plain(sampler)

    patch.setattr(NativeSampler, "_collect", collect)


def hold_sampling_until_weight_sync(patch, passes):
    """The sampler idles after so many passes with its first weights. The event is then set."""
    from baton.sampler import NativeSampler

    made, is_held = itertools.count(), threading.Event()

    def step(sampler, plain=NativeSampler._step):
        if sampler._version == 0 and next(made) >= passes:
            return is_held.set()
        return plain(sampler)

    patch.setattr(NativeSampler, "_step", step)
    return is_held


def before_sampling_pass(patch, number, act):
    """Call `act()` once, before that pass from now, counted from 0."""
    from baton.sampler import NativeSampler

    made = itertools.count()
    _before(patch, NativeSampler, "_step", lambda _: next(made) == number and act())


def record_pauses(patch):
    """Pages become so small that a short turn takes several."""
    from baton.sampler.runners import PagedRunner

    patch.setattr("baton.sampler.kv_cache.PAGE", 1)
    paused = []
    _after(patch, PagedRunner, "pause", lambda seq, _: paused.append(seq))
    return paused


def record_kernels(patch):
    """The names of the attention plans that are made from the first step on."""
    from baton.attention import Kernels
    from baton.sampler.forward import PagedForward

    names = set()
    _after(patch, Kernels, "tree", lambda plan, *_: names.add(type(plan).__name__))
    _before(patch, PagedForward, "_forward", lambda *a: a[5] and names.add(type(a[5]).__name__))
    before_first_step(patch, names.clear)
    return names


def keep_stale_cache(patch):
    from baton.sampler.runners import PagedRunner

    patch.setattr(PagedRunner, "reset", lambda _: None)


def keep_stale_fused_weights(patch):
    first_weights = functools.cache(lambda layer: layer.weight.clone())
    patch.setattr("baton.sampler.cpu.merged_weight", first_weights)


def miss_weight_syncs_after(patch, last):
    from baton.sampler import NativeSampler

    wake = NativeSampler.wake
    patch.setattr(NativeSampler, "wake", lambda self, version: wake(self, min(version, last)))


def fail_in_sampling(patch, error, version):
    from baton.sampler import NativeSampler

    def fail(sampler):
        if sampler._version == version:
            raise error

    _before(patch, NativeSampler, "_step", fail)


def record_weights_at_each_sync(patch):
    """The learner's own weights by name, after it has given those for an engine."""
    from baton.workers.learner import LearnerWorker

    seen = []

    def record(_, worker):
        seen.append({name: w.clone() for name, w in worker.policy.model.named_parameters()})

    _after(patch, LearnerWorker, "weights_to_send", record)
    return seen


def record_bytes_of_each_sync(patch, *, check):
    """With `check`, each separate native sampler must then have the bits of a full copy."""
    import torch
    from sync.workers import Side, assert_same

    from baton.controller import LocalWorkerGroup
    from baton.sync import CheckpointEngineConfig, CheckpointEngineManager

    moved, plain = [], CheckpointEngineManager._update

    async def update(manager, version):
        result = await plain(manager, version)
        moved.append(result["bytes"])
        for replica in manager.replicas if check else ():
            found = await replica.call_rank(0, "weights_to_fill")
            copy = {name: torch.zeros_like(tensor) for name, tensor in found.items()}
            config, new = (
                CheckpointEngineConfig(delta_megabytes=0),
                LocalWorkerGroup(Side, {}, copy),
            )
            with CheckpointEngineManager(config, manager.trainer, [new]) as full:
                assert (await plain(full, 0))["bytes"] == sum(t.nbytes for t in copy.values())
            assert_same(found, copy)
        return result

    patch.setattr(CheckpointEngineManager, "_update", update)
    return moved


def set_validation_batch(patch, responses):
    patch.setattr("baton.loops.evaluation.BATCH_RESPONSES", (responses, responses))


def set_sft_validation_batch(patch, rows):
    patch.setattr("baton.loops.supervised.VALIDATION_ROWS", rows)


def drawn_rows(rows, count):
    """The group's name and the row's index of the first draws of a run with the default seed."""
    from baton.data import draws
    from baton.records import Prompt

    prompts = [Prompt(index, "", "", ()) for index in range(rows)]
    return [(d.group, d.prompt.index) for d in draws(prompts, 0, count, seed=0, shuffle=True)]


# Updates


def before_first_step(patch, act):
    from baton.loops.rl import RlLoop

    _before(patch, RlLoop, "run", lambda *_: act())


def record_trained_examples(patch):
    """The examples of each step's first update."""
    from baton.learner import Learner

    seen = []
    _before(patch, Learner, "step", lambda *call: seen.append(call[2][0]))
    return seen


def run_out_of_memory_in_updates(patch):
    import torch

    from baton.learner import Learner

    patch.setattr(Learner, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))


def before_optimizer_step(patch, act):
    """Call `act(step)` between the backward passes and the change of the weights."""
    from baton.learner import Optimizer

    _before(patch, Optimizer, "apply", lambda _, step: act(step))


def after_optimizer_step(patch, act):
    """Call `act(step)` when the weights have changed and the update has not returned."""
    from baton.learner import Optimizer

    _after(patch, Optimizer, "apply", lambda _, __, step: act(step))


def record_optimizer_bytes_while_sampling(patch):
    """The bytes of each tensor of optimizer state, at each request after the first update."""
    from baton.learner import Optimizer
    from baton.sampler import NativeSampler

    optimizers, held = [], []

    def record(*_):
        states = [t for each in optimizers for t in each.state(with_weights=False)]
        held.extend(tensor.untyped_storage().nbytes() for tensor in states)

    _before(patch, Optimizer, "begin", optimizers.append)
    _before(patch, NativeSampler, "generate", record)
    return held


def around_update(patch, before=lambda: None, after=lambda: None):
    """Call these in the driver, around each step's update."""
    from baton.workers.learner import LearnerClient

    async def watched(*arguments, step=LearnerClient.update):
        before()
        metrics = await step(*arguments)
        after()
        return metrics

    patch.setattr(LearnerClient, "update", watched)


# Overlap of an update with sampling


def overlap_in_process(patch):
    """Overlap with a colocated sampler, which saves starting a cluster."""
    for module in ("planner.placement", "cli.summary"):
        patch.setattr(f"baton.{module}.could_overlap", lambda _: True)
    patch.setattr("baton.workers.worker_set.WorkerSet.shares_devices", False)


def leave_no_room_for_overlap(patch):
    patch.setattr("baton.planner.placement.sum_bytes", lambda *_: 2**50)


def after_overlapped_part(patch, act):
    """Call `act(step, each example's prompt ids)` when the trainers have been through a part."""
    from baton.session import RunSession

    async def adding(self, examples, kl_coef, add_chunk=RunSession.add_chunk):
        await add_chunk(self, examples, kl_coef)
        act(self.step + 1, [example.rollout.prompt.token_ids for example in examples])

    patch.setattr(RunSession, "add_chunk", adding)


def run_out_of_memory_in_parts(patch):
    from baton.learner.optimizer import ExactSum

    def fail(_):
        raise MemoryError

    patch.setattr(ExactSum, "add", fail)


def order_free_sum(terms, scale):
    """The sum of gradients as overlap takes it, times `scale`."""
    import torch

    from baton.learner.optimizer import ExactSum

    weight = torch.zeros_like(terms[0])
    total = ExactSum({"weight": weight}, 2**12)
    for term in terms:
        weight.grad = term.clone()
        total.add()
    total.move_to_gradients(scale)
    return weight.grad


def cut_into_parts(prompts, lengths, order, min_groups, min_tokens):
    """Each part's groups by index, if groups of one response of `lengths` end in `order`."""
    from baton.loops.overlap import ChunkScheduler
    from baton.planner.placement import ChunkSize
    from baton.records import Prompt, Rollout, StopReason
    from baton.summaries import RolloutSummary

    cutter, parts = ChunkScheduler(prompts, ChunkSize(min_groups, min_tokens)), []
    for index in order:
        ids = (7,) * lengths[index]
        prompt = Prompt(index, "", "", prompts[index])
        whole = Rollout("", "", prompt, "", ids, ids, ids, ids, StopReason.STOP)
        group = [RolloutSummary.of(whole, None)] if ids else []
        parts += [[group[0].prompt.index for group in part] for part in cutter.add(index, group)]
    return sorted(parts)


# The run folder and checkpoints


def run_folder(path):
    """A context in which a folder is held as another run would hold it."""
    from baton.tracking import RunFolder

    return RunFolder(path)


def after_step_is_recorded(patch, act):
    from baton.tracking import RunFolder

    _after(patch, RunFolder, "record", lambda _, __, report: act(report.step))


def skip_save_at_stop(patch):
    """As a kill would."""
    patch.setattr("baton.run.saver.SavePolicy.at_stop", lambda self, _: self.settle())


def before_shard_is_written(patch, act):
    from baton.checkpoint.writer import CheckpointWriter

    _before(patch, CheckpointWriter, "_write_shard", lambda *_: act())


def before_best_is_named(patch, act):
    """Call `act(the best step)` after a save, and before best.txt has it."""
    from baton.checkpoint.series import Retention

    _before(patch, Retention, "apply", lambda retention, *_: act(retention.best))


def before_part_of_the_end(patch, part, act):
    """Call `act()` before each validation, save or export of a run."""
    from baton.loops.rl import RlLoop
    from baton.workers.learner import LearnerClient
    from baton.workers.state import Exporter

    owner, name = {
        "validation": (RlLoop, "validate"),
        "save": (LearnerClient, "begin_save"),
        "export": (Exporter, "write"),
    }[part]
    _before(patch, owner, name, act)


def names_in_storage(url):
    from baton.checkpoint.storage import storage_path

    return storage_path(url).names()


def fail_to_write_shards(patch, but_for_step):
    from baton.checkpoint.storage import LocalPath

    def fail(place, _):
        if "shard" in place.name and f"global_step_{but_for_step}" not in place.path:
            raise OSError(errno.ENOSPC, "No space left on device")

    _before(patch, LocalPath, "write", fail)


def store_runs_as_an_earlier_version(patch):
    from baton.run.settings import CRITIC, MODEL, PROMPTS, fingerprints

    def as_then(plan):
        found = fingerprints(plan)
        return {key: found[key] for key in (MODEL, CRITIC, PROMPTS)}

    patch.setattr("baton.run.settings._READING_VERSION", 1)
    patch.setattr("baton.run.settings.fingerprints", as_then)


def estimators():
    """The functions behind pass@k and majority@k, which have tests of their own."""
    from baton.tracking.estimates import majority_at, pass_at

    return pass_at, majority_at


# Workers on Ray

TRAINER_AND_SAMPLER_TITLES = ("ray::Learner", "ray::Sampler")  # how their processes' titles start


def environment_of_a_silent_ray(home):
    from baton.controller.ray.cluster import silent_environment

    return silent_environment(home)


def ray_runtime(timeout_s):
    from baton.controller.runtime import open_runtime

    return open_runtime("ray", address="local", timeout_s=timeout_s)


def run_ray_layouts_in_process(patch):
    from baton.controller.runtime import open_runtime

    for module in ("workers.worker_set", "run.supervision"):
        patch.setattr(f"baton.{module}.open_runtime", lambda *_, **__: open_runtime("local"))
    patch.setattr("baton.workers.worker_set.WorkerSet._share_hosts", lambda *_: None)


def _after_group_starts(patch, act):
    from baton.controller.runtime import RayRuntime

    _after(patch, RayRuntime, "group", lambda group, _, __, cls: act(group, cls))
    _after(patch, RayRuntime, "groups", lambda groups, _, __, of, *___: [*map(act, groups, of)])


def record_latest_pids(patch):
    """A list that always holds the process ids of the latest worker group's ranks."""
    found = []

    def record(group, _):
        found[:] = group.pids

    _after_group_starts(patch, record)
    return found


def record_samplers(patch):
    """The process id of each sampler, by its group, in the order of their starts."""
    from baton.workers.sampler import SamplerWorker

    found = {}

    def record(group, cls):
        if cls is SamplerWorker:
            found[group] = group.pids[0]

    _after_group_starts(patch, record)
    return found


def kill_sampler_in_generation(patch, samplers, when):
    """Kill the sampler that gets the n-th share of requests, for each n of `when`."""
    from baton.workers.router import Router

    shares = itertools.count()

    def kill(_, server, __):
        if next(shares) in when:
            os.kill(samplers[server.group], signal.SIGKILL)

    _before(patch, Router, "_serve", kill)


def kill_sampler_in_weight_sync(patch, samplers, number):
    """Kill the first sampler of that transfer, counted from 0, just after it has begun."""
    from baton.sync.channel import Channel

    transfers = itertools.count()

    def kill(_, __, roll):
        if next(transfers) == number:
            pid = samplers[roll.replicas[0]]
            asyncio.get_running_loop().call_later(0.05, os.kill, pid, signal.SIGKILL)

    _before(patch, Channel, "carry", kill)


def before_samplers_resume(patch, act):
    """Call `act(the number of samplers that serve)` after each weight sync."""
    from baton.workers.router import Router

    _before(patch, Router, "resume", lambda _, servers: act(len(servers)))


def when_a_sampler_answers(patch, act):
    from baton.workers.router import Router

    _before(patch, Router, "_take_back", lambda *_: act())


def samplers_of_workers(workers, replicas):
    from baton.workers.rollout_pool import samplers_for

    return samplers_for(workers, replicas)


def record_bytes_through_the_driver(patch):
    """Adds to the last of a list the pickled size of groups' summaries and of updates' shares."""
    import pickle

    from baton.controller.dispatch import LocalRef
    from baton.workers.learner import LearnerClient
    from baton.workers.rollout_pool import RolloutPool

    sizes = []

    def add(values):
        sizes[-1] += sum(len(pickle.dumps(value)) for value in values)

    patch.setattr(LocalRef, "__reduce__", lambda _: (tuple, ()))  # as a reference of Ray's
    _before(patch, RolloutPool, "_hear", lambda _, __, news, ___: add(news.ended.values()))
    _before(patch, LearnerClient, "_call_each", lambda _, __, shares, *___: add(shares))
    return sizes


def lose_workers_one_by_one(patch, count):
    """The first rollout workers die with their first groups, and the driver hears of each later."""
    from baton.controller.worker import worker_error
    from baton.workers.rollout_pool import RolloutPool

    doomed, start_jobs = {}, RolloutPool._start_jobs

    async def starting(pool, worker, jobs, cancelled):
        if worker in doomed:
            await asyncio.Future()
        if len(doomed) == count:
            await asyncio.sleep(0.05 * count)  # still busy, so groups go to the dead ones first
            return await start_jobs(pool, worker, jobs, cancelled)
        worker.begun |= worker.jobs
        doomed[worker] = asyncio.get_running_loop().call_later(
            0.05 * (len(doomed) + 1), pool._lose_worker, worker, worker_error("It died.", 0)
        )

    patch.setattr(RolloutPool, "_start_jobs", starting)


def lose_tokens_at_fetches(patch, when):
    """The trainers' n-th fetch, from 0, finds that a node has gone, for each n of `when`."""
    from baton.controller.dispatch import LocalRef
    from baton.summaries import Stored, fetch

    fetches, lost = itertools.count(), LocalRef(Future())
    lost.future().set_exception(RuntimeError("All copies of the object have been lost."))

    def failing(places):
        return fetch([Stored(lost, 0)] if next(fetches) in when else places)

    patch.setattr("baton.workers.shares.fetch", failing)


def before_reward_model_scores(patch, act):
    """Call `act(the process ids of the reward model's workers)` before each batch."""
    from baton.workers.reward import RewardClient

    _before(patch, RewardClient, "classify", lambda self, _: act(self._group.pids))


# The doctor


def doctors_differences(driver, nodes, counted):
    """The problems found among machines, each given as its versions and its kind of device."""
    from baton.cli.doctor import Installation, _differences

    facts = [Installation(versions, kind, "") for versions, kind in (driver, *nodes.values())]
    return list(_differences(facts[0], facts[1:], list(nodes), counted))


def doctors_verdict_on_sums(sums):
    """The problems found if the rank on each node got these values from a collective."""
    from baton.cli.doctor import _try_collective

    results = [("gloo", values) for values in sums.values()]
    group = SimpleNamespace(world_size=len(sums), init_process_group=tuple, add_up=lambda: results)
    return list(_try_collective(group, list(sums), say=None))


# The planner


def plan_of(settings, command="train"):
    """A command's loop with its data, whose `plan` is what the planner reads."""
    from contextlib import ExitStack

    from baton.cli.launch import prepare
    from baton.run.training import in_folder

    with ExitStack() as stack:
        loop = prepare(loaded_config(settings, command=command), stack)
        return in_folder(loop, Path("runs")) if command != "eval" else loop


def preview(loop):
    """The placement that a dry run shows, with its `estimate` of memory."""
    from baton.planner.placement import preview

    return preview(loop.plan)


def cpu_hardware(dtype, free):
    import torch

    from baton.device.hardware import Hardware

    return Hardware(torch.device("cpu"), dtype, free)


def gpu_hardware(gib):
    from baton.device.hardware import Hardware

    return Hardware.given("auto", gib)


def place(loop, hardware, nodes):
    """The placement on ranks with this hardware, on these nodes."""
    from baton.planner.placement import place

    return place(loop.plan, hardware, nodes)


def advice(loop, placement):
    """The changed settings with which the plan would fit."""
    from baton.planner.fit_search import find_fit

    return find_fit(loop.plan, placement)


def memory_summary(loop):
    from baton.cli.summary import summarise

    return summarise(loop, preview(loop))["memory"]


def update_on_rank(loop, responses):
    """A function for each rank, which loads the models and gives their tensors and an update.

    The update trains on `responses`, which are pairs of ids and an advantage, after each prompt.
    """
    from on_ranks import loaded_worker

    from baton.parallel.plan import local
    from baton.plan.models import parallel_of
    from baton.records import Example
    from baton.workers.learner import LearnerSpec
    from baton.workers.shares import share_out

    plan = loop.plan
    spec, parallel = (
        replace(LearnerSpec.of(plan, preview(loop).shard_size), source=None),
        parallel_of(plan.config),
    )
    batch = [
        Example(prompt.token_ids, ids, (1,) * len(ids), (0.0,) * len(ids), advantage)
        for prompt in loop.train
        for ids, advantage in responses
    ]
    shares = share_out(
        batch, plan.config.cluster.trainers // parallel.model_parallel, 600, lambda _: True
    )

    def load(size):
        worker = loaded_worker(size, spec)
        held = [local(weight) for each in worker.models for weight in each.model.parameters()]
        held += worker.learner.optimizer.state(with_weights=False)
        share = shares[worker.rank // parallel.model_parallel]
        return held, lambda: worker.update([share], 1, [], 0.0)

    return load
