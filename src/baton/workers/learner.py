"""The worker that trains, and the client that shares examples out among its ranks."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.modules.module import (
    register_module_forward_pre_hook,
    register_module_parameter_registration_hook,
)

from baton.checkpoint.paths import StoragePath
from baton.config import ModelConfig, OptimConfig, TrainConfig
from baton.config.sections.algorithm import CriticConfig
from baton.controller import Dispatch, WorkerGroup, register
from baton.device.hardware import Hardware
from baton.device.memory import CpuOffloader, release_memory, reusing_memory
from baton.errors import CheckpointError, ConfigError, RolloutsLostError, TrainingError
from baton.learner import Critic, Learner, Objective, Optimizer
from baton.learner.forward import ForwardRunner
from baton.learner.heads import Energies, LogProbs, Values
from baton.learner.teachers import Teachers
from baton.model import ModelSource, Policy
from baton.model.configs import attention_span
from baton.model.handover import handed_over
from baton.model.lora import adapter_off
from baton.parallel.fsdp import ShardedPolicy
from baton.parallel.mesh import DP_ONLY, ParallelDims, ParallelSizes
from baton.parallel.plan import local
from baton.plan import Plan
from baton.plan.models import Role, open_aux_model, parallel_of
from baton.records import Example, Metrics, Reading
from baton.sampler import NativeSampler
from baton.sampler.interface import EngineSettings
from baton.sync import WeightSender
from baton.workers.base import explaining_memory
from baton.workers.reward import RewardWorker
from baton.workers.sampler import SamplerSpec, SamplerWorker
from baton.workers.shares import (
    Batch,
    Share,
    balanced,
    examples_of,
    for_rank,
    needs_model,
    share_out,
    trained,
)
from baton.workers.state import CheckpointContents, Exporter, RankState, SaveResult, check_shared


@dataclass(frozen=True, slots=True, kw_only=True)
class LearnerSpec:
    """The part of a plan that a trainer rank needs, without the user's data and rewards."""

    model: ModelConfig
    optim: OptimConfig
    train: TrainConfig
    objective: Objective | None  # None loads the policy alone, for sampling
    shard_size: int
    critic: CriticConfig = field(default_factory=CriticConfig)
    parallel: ParallelSizes = DP_ONLY
    chat_template: Any = None  # the one that the prompts were made with, for the export
    aux: dict[Role, ModelConfig] = field(default_factory=dict)
    commits: dict[str, str] = field(default_factory=dict)  # of models on the Hub, by name
    source: ModelSource | None = None  # the driver's, for a rank in its process
    is_run: bool = True  # and no user's own session
    has_images: bool = False

    @classmethod
    def of(cls, plan: Plan, shard_size: int, commits: dict[str, str] | None = None) -> Self:
        config, commits = plan.config, commits or plan.aux.commits
        is_here = config.cluster.runtime == "local" and commits == plan.aux.commits
        return cls(
            model=config.model,
            optim=config.optim,
            train=config.train.model_copy(update={"offload": plan.offloads, "hooks": []}),
            critic=config.critic,
            objective=plan.algorithm.objective if plan.algorithm else None,
            shard_size=shard_size,
            parallel=parallel_of(config),
            chat_template=plan.source.tokenizer.chat_template,
            aux=plan.aux.models,
            commits=commits,
            source=plan.source if is_here else None,
            is_run=config.uses("checkpoint"),
            has_images=plan.workload.has_images,
        )


class LearnerWorker(SamplerWorker, RewardWorker, WeightSender):
    """A trainer rank. It takes turns on its device with a colocated sampler or reward model."""

    @register(Dispatch.ONE_TO_ALL)
    def load(self, spec: LearnerSpec) -> None:
        self._spec, self._here = spec, (here := Hardware.here(spec.model.dtype))
        source = spec.source or ModelSource.open(spec.model, commits=spec.commits)
        source = replace(source, seed=spec.train.seed)
        source.tokenizer.chat_template = spec.chat_template
        self._ranks = ParallelDims(
            self.world_size, spec.shard_size, here.device.type, spec.parallel
        )
        self._frozen: dict[str, ForwardRunner] = {}
        self.learners: list[Learner | Critic] = []  # the policy's first
        self.models: list[Policy] = []  # the same
        self.policy = self._load(source)
        if spec.objective:
            self._load_for_training(source, spec.objective)
            self._state = RankState(self.learners, source, is_run=spec.is_run)
            self._until_finished.callback(self._state.abandon)
        with explaining_memory():
            self._offloader = CpuOffloader(self.idle_while_sampling() if spec.train.offload else [])
        self._until_finished.enter_context(reusing_memory(here.device))

    @register(Dispatch.ONE_TO_ALL)
    def load_reference(self, settings: ModelConfig) -> None:
        """Add a reference model that the plan did not have."""
        self._offloader.fetch()
        model = self._load(open_aux_model("reference", settings, self._spec.commits))
        self._frozen["reference"] = ForwardRunner(model, self._spec.train, self._ranks)
        self.learner.reader.measure_memory()

    @register(Dispatch.DP_COMPUTE)
    @explaining_memory()
    def forward_backward(
        self, share: Share, objective: Objective, kl_coef: float, any_order: bool
    ) -> ConfigError | RolloutsLostError | None:
        self._offloader.fetch()
        if isinstance(examples := self._fetched([share]), RolloutsLostError):
            return examples
        try:
            taught = self._teachers.taught(examples[0], objective)
            self.learner.forward_backward(taught, objective, kl_coef, any_order=any_order)
        except ConfigError as error:  # the loss's, which all ranks share and can go on after
            return error
        return None

    @register(Dispatch.ONE_TO_ALL)
    @explaining_memory()
    def optim_step(self, step: int, lr: float | None) -> Metrics | TrainingError:
        self._offloader.fetch()
        try:
            return self.learner.optim_step(step, lr)
        except TrainingError as error:  # a self-check's, which all ranks share and can go on after
            return error
        finally:
            self._forget_images()

    @register(Dispatch.ONE_TO_ALL)
    def drop_gradient(self) -> None:
        self.learner.drop_gradient()

    @register(Dispatch.DP_COMPUTE)
    @explaining_memory()
    def update(
        self, shares: Sequence[Share], step: int, probe_samples: Sequence[Example], kl_coef: float
    ) -> Metrics | RolloutsLostError:
        self._offloader.fetch()
        if isinstance(batches := self._fetched(shares), RolloutsLostError):
            return batches
        if self._critic and step <= self._spec.critic.warmup_steps:
            metrics = self.learner.check(step, batches, probe_samples)
        else:
            taught: Sequence[Sequence[Example]] = batches
            if self._spec.objective and not self.learner.has_gradient:
                taught = [self._teachers.taught(batch, self._spec.objective) for batch in batches]
            metrics = self.learner.step(step, taught, probe_samples, kl_coef)
        metrics |= self._critic.step(step, batches) if self._critic else {}
        self._forget_images()
        return metrics

    @register(Dispatch.DP_COMPUTE)
    @explaining_memory()
    def read(
        self, share: Share, reading: Reading, temperature: float
    ) -> Tensor | RolloutsLostError:
        """A number for each token with mask 1, end to end and on the host: [tokens]."""
        self._offloader.fetch()
        if isinstance(fetched := self._fetched([share]), RolloutsLostError):
            return fetched
        [examples] = fetched
        if reading == "values":
            assert self._critic
            rows = self._critic.reader.read(examples, Values())
        elif reading == "teacher":
            rows = [own[0] for own in self._teachers.read(examples, LogProbs(temperature))]
        else:
            head = (Energies if reading == "energies" else LogProbs)(temperature)
            is_base = reading == "reference" and reading not in self._frozen
            with adapter_off(self.policy.model) if is_base else nullcontext():
                rows = self._frozen.get(reading, self.learner.reader).read(examples, head)
        return torch.cat(rows).cpu() if rows else torch.zeros(0, device="cpu")

    @register(Dispatch.ONE_TO_ALL)
    async def start_sampler(self, spec: SamplerSpec) -> list[str]:
        if spec.engine != "native":  # it takes its share of the device at once
            self._offloader.park()
            release_memory(self.policy.device)
        return await super().start_sampler(spec)

    _sync_ranks_agree = True  # every copy of the model takes the same update

    def weights_to_send(self) -> Mapping[str, Tensor]:
        self._offloader.fetch()
        self.policy.settle()
        own = handed_over(self.policy.model).items()
        return {name: self.policy.whole_weight(name, weight) for name, weight in own}

    async def sleep(self) -> None:
        await super().sleep()
        self.policy.scatter()

    async def before_weights(self) -> None:
        await super().before_weights()
        if isinstance(self._engine, NativeSampler):
            with explaining_memory():
                self.policy.make_room()

    async def after_weights(self, version: int) -> None:
        self._offloader.park()
        release_memory(self.policy.device)
        await super().after_weights(version)

    @register(Dispatch.ONE_TO_ALL)
    def check_shared(self, probe: str) -> None:
        check_shared(probe, self.rank)

    @register(Dispatch.ONE_TO_ALL)
    def begin_save(self, run: dict[str, Any], **arguments: Any) -> None:
        self._offloader.fetch()
        self._state.begin_save(run, **arguments)

    def is_saving(self) -> bool:
        return self._state.is_saving

    @register(Dispatch.ONE_TO_ALL)
    def end_save(self) -> SaveResult:
        return self._state.end_save()

    @register(Dispatch.ONE_TO_ALL)
    def restore(self, checkpoint: str) -> dict[str, Any] | CheckpointError:
        self._offloader.fetch()
        return self._state.restore(checkpoint)

    def contents(self) -> CheckpointContents:
        return self._state.contents()

    @register(Dispatch.ONE_TO_ALL)
    @explaining_memory()
    def read_weight(self, name: str, dtype: torch.dtype) -> Tensor | None:
        """One whole weight, which the first rank returns."""
        self._offloader.fetch()
        self.policy.settle()
        values = self._state.model.gathered(name, dtype)
        return None if self.rank else values.to("cpu", copy=True)

    def _fetched(self, shares: Sequence[Share]) -> list[list[Example]] | RolloutsLostError:
        """Each share's examples. If any rank lacks its own, all give up before they begin."""
        batches, lost = [], None
        try:
            batches = examples_of(shares)
        except RolloutsLostError as error:
            lost = error
        self.report_progress()
        return next(filter(None, self._ranks.gather_all(lost)), batches)

    def _load(self, source: ModelSource) -> Policy:
        dtype, device = self._here.dtype, self._here.device
        if self.models and not source.adapter and source.files == self.policy.encoder.source.files:
            # The policy may be an adapter of this model, with a processor of its own.
            source = replace(source, processor=self.policy.encoder.source.processor)
        with explaining_memory(), _reporting_progress():
            if self._spec.shard_size > 1:
                policy: Policy = ShardedPolicy(source, dtype, device, self._ranks)
            else:
                model = source.load(dtype, device)
                kernels = source.settings.kernels
                policy = Policy(model, key=source.key, kernels=kernels, source=source)
            if self.models and self.policy.encoder.serves(source):
                policy.encoder = self.policy.encoder
            elif self._spec.has_images:
                policy.encoder.load()
        policy.model.get_input_embeddings().register_forward_pre_hook(_note_progress)
        self.models.append(policy)
        return policy

    @explaining_memory()
    def _load_for_training(self, source: ModelSource, objective: Objective) -> None:
        spec, frozen, critic = self._spec, {}, None
        optimizer = self._optimizer(self.policy, source, spec.optim)
        for role, settings in spec.aux.items():
            model = self._load(aux := open_aux_model(role, settings, spec.commits))
            if role == "critic":
                critic = model, self._optimizer(model, aux, spec.critic.optimizer(spec.optim))
            else:
                frozen[role] = model
        # Only now, as each of these measures the memory that is left.
        self.learner = Learner(self.policy, optimizer, objective, spec.train)
        weights = objective.term_weights or objective.weights
        self._critic = critic and Critic(*critic, weights, spec.critic.clip, spec.train)
        self.learners = [self.learner, self._critic] if self._critic else [self.learner]
        self._frozen = {
            role: ForwardRunner(m, spec.train, self._ranks) for role, m in frozen.items()
        }
        teachers = {role: each for role, each in self._frozen.items() if role != "reference"}
        self._teachers = Teachers(teachers, self.policy.vocab_size)

    def _forget_images(self) -> None:
        for model in self.models:
            model.forget_images()

    def _optimizer(self, policy: Policy, source: ModelSource, config: OptimConfig) -> Optimizer:
        with _reporting_progress():
            exact = None if policy.is_sharded else source.exact_weights(self._here.dtype)
        steps = self._spec.train.steps
        return Optimizer(policy.model, config, steps, exact, self._ranks, policy.spread)

    def idle_while_sampling(self) -> list[Tensor]:
        """All the memory that the sampler does not read."""
        models = self.models if self.policy.is_sharded else self.models[1:]
        weights = [weight for each in models for weight in each.model.parameters()]
        for weight in weights:
            if not local(weight).untyped_storage().resizable():  # it maps the model's file
                weight.data = weight.data.clone()
        state = [t for each in self.learners for t in each.optimizer.state(with_weights=False)]
        return state + list(map(local, weights))

    def _native(self, settings: EngineSettings) -> tuple[NativeSampler, dict[str, Tensor]]:
        """A sampler on the learner's own weights, or on a sharded learner's whole copy."""
        policy = self.policy
        policy.gather()  # it probes the model
        sampler = NativeSampler(policy.whole, settings.cache_bytes, weights_move=policy.is_sharded)
        policy.scatter()
        return sampler, handed_over(policy.whole.model)


@contextmanager
def _reporting_progress() -> Iterator[None]:
    """Reading and probing a large model can take longer than cluster.timeout_s."""
    with (
        register_module_parameter_registration_hook(_note_progress),
        register_module_forward_pre_hook(_note_progress),
    ):
        yield


def _note_progress(*_: Any) -> None:
    LearnerWorker.report_progress()


class LearnerClient:
    """The trainers as one learner. Each model-parallel group of ranks takes a share of a batch."""

    def __init__(self, group: WorkerGroup, plan: Plan) -> None:
        self.group, self._plan = group, plan
        self._span = attention_span(plan.source.config)
        self._group_size = parallel_of(plan.config).model_parallel
        self._data_size = group.world_size // self._group_size

    async def load(self, spec: LearnerSpec) -> None:
        await self.group.call("load", spec)

    async def load_reference(self, settings: ModelConfig) -> None:
        await self.group.call("load_reference", settings)

    async def forward_backward(
        self, batch: Batch, objective: Objective, kl_coef: float, any_order: bool, version: int
    ) -> None:
        shares = self._shares(batch, objective, version)
        objective = replace(objective, step=version + 1)
        _unless_error(
            await self._call_each("forward_backward", shares, objective, kl_coef, any_order)
        )

    async def optim_step(self, step: int, lr: float | None) -> Metrics:
        return _unless_error(await self.group.call("optim_step", step, lr))

    async def drop_gradient(self) -> None:
        await self.group.call("drop_gradient")

    async def update(
        self, step: int, batches: Sequence[Batch], probe_samples: Sequence[Example], kl_coef: float
    ) -> Metrics:
        """One update of the policy and the critic for each of `batches`, in each epoch."""
        assert self._plan.algorithm
        objective = self._plan.algorithm.objective
        shares = [self._shares(batch, objective, step - 1) for batch in batches]
        by_rank = list(zip(*shares, strict=True))
        return _unless_error(await self._call_each("update", by_rank, step, probe_samples, kl_coef))

    async def read(self, examples: Batch, reading: Reading, temperature: float) -> list[Tensor]:
        """For each example, a number for each of its tokens with mask 1, of which it has some."""
        shares: list[list[int]] = [[] for _ in range(self._data_size)]
        for places in _by_teacher(examples):
            parts = balanced([examples[place] for place in places], self._data_size, self._span)
            for share, part in zip(shares, parts, strict=True):
                share += [places[index] for index in part]
        own = [for_rank([examples[index] for index in share], None) for share in shares]
        results = await self._call_each("read", own, reading, temperature)
        _unless_error(results)
        found: dict[int, Tensor] = {}
        for share, result in zip(shares, results, strict=True):
            lengths = [trained(examples[index]) for index in share]
            found.update(zip(share, result.split(lengths), strict=True))
        return [found[index] for index in range(len(examples))]

    async def check_can_save(self, root: StoragePath, key: str) -> None:
        """Find out whether every rank can write to `root`, which the setting `key` names."""
        probe = root / f".probe-{secrets.token_hex(4)}"
        try:
            try:
                (probe / "driver").put(b"")
            except OSError as error:
                raise ConfigError(
                    f"Cannot write checkpoints to {root}: {error}. Set another {key}."
                ) from error
            await self.group.call("check_shared", str(probe))
        finally:
            with suppress(OSError):
                probe.remove()

    async def begin_save(
        self,
        place: StoragePath,
        step: int,
        run: dict[str, Any],
        *,
        blocking: bool,
        keep: int | None = None,
        interim: bool = False,
    ) -> None:
        """Save the trainers' state with the driver's, `run`. `end_save` tells how it went."""
        where = {"local_path": str(place), "global_step": step, "max_ckpt_to_keep": keep}
        await self.group.call("begin_save", run, blocking=blocking, interim=interim, **where)

    async def is_saving(self) -> bool:
        return await self.group.call_rank(0, "is_saving")

    async def end_save(self) -> SaveResult:
        return (await self.group.call("end_save"))[0]

    async def restore(self, checkpoint: StoragePath) -> dict[str, Any]:
        return _unless_error(await self.group.call("restore", str(checkpoint)))

    async def exporter(self, settings: Mapping[str, Any]) -> Exporter:
        contents = await self.group.call_rank(0, "contents")
        return Exporter(contents, lambda *weight: self.group.read_weight(*weight)[0], settings)

    async def finish(self) -> None:
        """Wait until the first rank has freed what it holds."""
        await self.group.call_rank(0, "finish")

    def _shares(self, batch: Batch, objective: Objective, version: int) -> list[Share]:
        shares: list[list[Any]] = [[] for _ in range(self._data_size)]
        for places in _by_teacher(batch):
            own = [batch[place] for place in places]
            parts = share_out(own, self._data_size, self._span, partial(needs_model, objective))
            for share, part in zip(shares, parts, strict=True):
                share += part
        return [for_rank(share, version) for share in shares]

    async def _call_each(self, method: str, shares: Sequence[Any], *common: Any) -> list[Any]:
        """Give each model-parallel group its share, and return each one's result."""
        by_rank = [share for share in shares for _ in range(self._group_size)]
        results = await self.group.call(
            method, by_rank, *([each] * len(by_rank) for each in common)
        )
        return results[:: self._group_size]


def _by_teacher(batch: Batch) -> list[list[int]]:
    """Its places. Ranks pass through each teacher together, so each one's work is shared evenly."""
    places: dict[str | None, list[int]] = {}
    for place, each in enumerate(batch):
        role = each.teacher if isinstance(each, Example) else each.values.get("teacher")
        places.setdefault(role, []).append(place)
    return list(places.values())


def _unless_error(results: Sequence[Any]) -> Any:
    if isinstance(results[0], Exception):
        raise results[0]
    return results[0]
