"""One rank's models, with the learners of those that train."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from baton.config import ModelConfig, OptimConfig, TrainConfig
from baton.config.schema import CriticConfig
from baton.device.hardware import Hardware
from baton.learner import Critic, Learner, Objective, Optimizer
from baton.learner.forward import Energies, ForwardRunner, LogProbs, OutputHead, Values
from baton.model import ModelSource, Policy
from baton.model.lora import adapter_off
from baton.parallel.fsdp import ShardedPolicy
from baton.parallel.mesh import DP_ONLY, ParallelDims, ParallelSizes
from baton.parallel.plan import local
from baton.records import Example, Metrics, Reading
from baton.runner.companions import Role, open_companion


@dataclass(frozen=True, slots=True)
class Job:
    model: ModelConfig
    optim: OptimConfig
    train: TrainConfig
    steps: int
    objective: Objective | None  # None loads the policy alone, for sampling
    shard_size: int
    chat_template: Any = None  # the one that the prompts were made with, for the export
    companions: dict[Role, ModelConfig] = field(default_factory=dict)
    critic: CriticConfig = field(default_factory=CriticConfig)
    sends_merged: bool = False  # the samplers know nothing of an adapter
    parallel: ParallelSizes = DP_ONLY
    commits: dict[str, str] = field(default_factory=dict)  # of models on the Hub, by name
    source: ModelSource | None = None  # the driver's, for a rank in its process


class Models:
    def __init__(self, job: Job, source: ModelSource, here: Hardware, ranks: ParallelDims) -> None:
        self._job, self._here, self._ranks = job, here, ranks
        self.policy = self._load(source)
        self.learners: list[Learner | Critic] = []  # the policy's first
        self._frozen: dict[Role, Policy] = {}
        self._readers: dict[Reading, tuple[ForwardRunner, OutputHead]] = {}
        if job.objective:
            self._load_for_training(source, job.objective)

    @property
    def all(self) -> list[Any]:
        """transformers' models, of every role."""
        trained = [learner.policy for learner in self.learners[1:]]
        return [each.model for each in (self.policy, *trained, *self._frozen.values())]

    def update(
        self,
        step: int,
        batches: Sequence[Sequence[Example]],
        witnesses: Sequence[Example],
        kl_coef: float,
    ) -> Metrics:
        if self._critic and step <= self._job.critic.warmup_steps:
            metrics = self.learner.check(step, batches, witnesses)
        else:
            metrics = self.learner.step(step, batches, witnesses, kl_coef)
        return metrics | (self._critic.step(step, batches) if self._critic else {})

    def read(self, examples: Sequence[Example], reading: Reading) -> Tensor:
        """The examples' numbers end to end, on the host."""
        reader, readout = self._readers[reading]
        is_base = reading == "reference" and reading not in self._frozen
        with adapter_off(self.policy.model) if is_base else nullcontext():
            rows = reader.read(examples, readout)
        return torch.cat(rows).cpu() if rows else torch.zeros(0, device="cpu")

    def idle_while_sampling(self) -> list[Tensor]:
        """All the memory that the sampler does not read."""
        models = self.all if self.policy.is_sharded else self.all[1:]
        weights = [weight for model in models for weight in model.parameters()]
        for weight in weights:
            if not local(weight).untyped_storage().resizable():  # it maps the model's file
                weight.data = weight.data.clone()
        state = [t for each in self.learners for t in each.optimizer.state(with_weights=False)]
        return state + list(map(local, weights))

    def _load_for_training(self, source: ModelSource, objective: Objective) -> None:
        job, temperature = self._job, objective.temperature
        optimizer, critic = self._optimizer(self.policy, source, job.optim), None
        for role, settings in job.companions.items():
            companion = open_companion(role, settings, job.commits)
            model = self._load(companion)
            if role == "critic":
                optim = job.optim.model_copy(update={"lr": job.critic.lr})
                critic = model, self._optimizer(model, companion, optim)
            else:
                self._frozen[role] = model
        # Only now, as each of these measures the memory that is left.
        self.learner = Learner(self.policy, optimizer, objective, job.train)
        self._critic = critic and Critic(*critic, objective.weights, job.critic.clip, job.train)
        self.learners.append(self.learner)
        own, logprobs = self.learner.reader, LogProbs(temperature)
        self._readers = {
            "logprobs": (own, logprobs),
            "reference": (own, logprobs),
            "energies": (own, Energies(temperature)),
        }
        for role, model in self._frozen.items():
            assert role != "critic"
            self._readers[role] = ForwardRunner(model, job.train, self._ranks), logprobs
        if self._critic:
            self.learners.append(self._critic)
            self._readers["values"] = self._critic.reader, Values()

    def _load(self, source: ModelSource) -> Policy:
        dtype, device = self._here.dtype, self._here.device
        if self._job.shard_size > 1:
            return ShardedPolicy(source, dtype, device, self._ranks)
        return Policy(source.load(dtype, device), key=source.key)

    def _optimizer(self, policy: Policy, source: ModelSource, config: OptimConfig) -> Optimizer:
        exact = None if policy.is_sharded else source.exact_weights(self._here.dtype)
        return Optimizer(policy.model, config, self._job.steps, exact, self._ranks, policy.spread)
