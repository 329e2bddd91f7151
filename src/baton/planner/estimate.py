"""The tensors that a rank holds in each phase of a step, estimated before any weight is read."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Self

import torch
from transformers import PreTrainedModel

from baton.attention import Kernels
from baton.config import Config
from baton.device.hardware import Hardware, tuning
from baton.learner.packing import TokenBudget
from baton.model.architectures import why_not_fast
from baton.model.batched_cost import BatchedCost
from baton.model.configs import first_setting
from baton.model.cost import TokenCost
from baton.model.partial_loading import tower_parameters
from baton.model.towers import towers
from baton.parallel.footprint import Footprint
from baton.parallel.mesh import DP_ONLY, ParallelSizes
from baton.plan import Plan
from baton.plan.models import parallel_of
from baton.rewards.classifier import ClassifierSource
from baton.sampler.cpu import may_fuse
from baton.sync.config import SyncBackend

_TOP_K_BYTES = 48  # for each of a teacher's likeliest tokens: two ids, and eight numbers

# A search asks for each model and layout many times.
_batched_cost = lru_cache(maxsize=4)(BatchedCost)


@lru_cache(maxsize=256)
def _fast_cost(skeleton: PreTrainedModel, dtype: torch.dtype, parallel: ParallelSizes) -> TokenCost:
    return TokenCost.of(skeleton.config, dtype, True, parallel)


class UpdateMemory(NamedTuple):
    """A trainer's bytes at the fullest moment of an update."""

    state: int = 0  # weights, gradients and moments
    gathered: int = 0
    activations: int = 0
    tokens: int = 0
    recomputes: bool = False

    @property
    def total(self) -> int:
        return self.state + self.gathered + self.activations


class SamplingMemory(NamedTuple):
    """The bytes on one of a sampler's devices."""

    resting: int = 0  # what a trainer leaves there
    weights: int = 0  # the sampler's own
    cache: int = 0
    working: int = 0
    sequences: float = 0  # that the cache has room for

    @property
    def total(self) -> int:
        return self.resting + self.weights + self.cache + self.working


class MemoryEstimate(NamedTuple):
    """A rank's bytes in each phase of a step."""

    update: UpdateMemory
    hand_over: int
    sampling: SamplingMemory

    @property
    def peak(self) -> int:
        return max(self.update.total, self.hand_over, self.sampling.total)


@dataclass(frozen=True, slots=True)
class MemoryEstimator:
    """Estimates a plan's memory under any config's layout, for its longest sequences."""

    plan: Plan
    hardware: Hardware
    prompt: int
    rewarder: int  # bytes of a reward model beside each trainer
    bucket: int  # bytes that a hand-over moves at once
    tower: int = 0  # bytes of a frozen one that images pass

    @classmethod
    def of(cls, plan: Plan, hardware: Hardware) -> Self:
        is_beside = plan.config.reward_model.path and not plan.config.reward_model.workers
        rewarder = (
            reward_model_parameters(plan.config) * hardware.dtype.itemsize if is_beside else 0
        )
        bucket = 0
        if plan.generation:
            bucket = (
                SyncBackend(plan.generation.sync).transport([hardware.device.type], 0).bucket_bytes
            )
        tower = 0
        if plan.workload.has_images and not plan.config.model.train_tower:
            tower = tower_parameters(plan.source) * hardware.dtype.itemsize
        return cls(plan, hardware, plan.workload.longest_prompt, rewarder, bucket, tower)

    def estimate(self, config: Config, shard_size: int, cache_bytes: int) -> MemoryEstimate:
        """`cache_bytes` is what one sampler asks for, over all its devices."""
        resting, update = self.resting(config, shard_size), UpdateMemory()
        if self.plan.algorithm:
            updates = (
                self._update(config, shard_size, role, resting) for role in self.plan.aux.footprints
            )
            update = max(updates, key=lambda each: each.total)
        if not self.plan.generation:
            return MemoryEstimate(update, 0, SamplingMemory())
        sampling = self._sampling(config, shard_size, resting, cache_bytes)
        return MemoryEstimate(update, self._hand_over(config, shard_size, resting), sampling)

    def resting(self, config: Config, shard_size: int) -> int:
        """What a trainer holds between updates, when it has no gradients."""
        size, total = self.hardware.dtype.itemsize, self.rewarder + self._tower_copy(shard_size)
        each = 4 * (3 if config.optim.name == "adamw" else 1)
        each += size if size < 4 and shard_size == 1 else 0  # FSDP2 rounds as it gathers
        if not self.plan.algorithm:
            each = size if shard_size == 1 else 4
        for model in self.plan.aux.footprints.values():
            kept = model.kept(parallel_of(config), shard_size)
            total += kept["trained"] * each + (kept["frozen"] + kept["adapted"]) * size
        return total

    def _tower_copy(self, shard_size: int) -> int:
        """The image encoder's own, where the model has no tower or has it in shards."""
        return (
            self.tower if self.tower and (shard_size > 1 or not towers(self.plan.skeleton)) else 0
        )

    @property
    def sequence(self) -> int:
        """The most tokens in one."""
        return self.prompt + (self.plan.max_response_tokens if self.plan.generation else 0)

    def cost(self, role: str, length: int, parallel: ParallelSizes = DP_ONLY) -> TokenCost:
        """Of one of the models, on its path, in sequences of this length."""
        skeleton, dtype = self._skeleton(role), self.hardware.dtype
        if not why_not_fast(self.plan.aux.footprints[role].config):
            return _fast_cost(skeleton, dtype, parallel)
        kernels = Kernels(self.plan.config.model.kernels, self.hardware.device, ())
        return _batched_cost(skeleton, dtype, kernels)(length)

    def _skeleton(self, role: str) -> PreTrainedModel:
        aux = self.plan.aux
        return dict(zip(aux.footprints, aux.skeletons.values(), strict=True))[role]

    def sampling_cost(self, config: Config) -> TokenCost:
        """An engine takes what the fast path does, but for what the model's own cache holds."""
        parallel = DP_ONLY._replace(tensor=config.rollout.tensor_parallel)
        own = self.cost("policy", self.prompt, parallel)
        if config.rollout.engine == "native":
            return own
        usual = _fast_cost(self._skeleton("policy"), self.hardware.dtype, parallel)
        return replace(usual, cache=own.cache, state=own.state)

    def is_paged(self, config: Config) -> bool:
        """Whether the sampler's sequences share their prompts, and need no padding."""
        return config.rollout.engine != "native" or not why_not_fast(self._policy.config)

    def _update(self, config: Config, shard_size: int, role: str, resting: int) -> UpdateMemory:
        """The passes through one of the models."""
        model = self.plan.aux.footprints[role]
        device, dtype, parallel = self.hardware.device, self.hardware.dtype, parallel_of(config)
        sizes, is_fast = tuning(device), why_not_fast(model.config) is None
        cost = self.cost(role, self.sequence, parallel)
        if role == "policy" and config.model.train_tower and self.plan.workload.has_images:
            cost = cost.with_tower(model.config, dtype, self.prompt / self.sequence)
        passing = model.passing(dtype, parallel, shard_size, device)
        gradients = 4 * model.kept(parallel, shard_size)["trained"]
        state = resting + gradients
        if device.type == "cpu":  # the host's copy of what is offloaded lies in the same memory
            state += self._offloaded(config, shard_size, resting)
            # So do the teacher's likeliest tokens for a whole step, each an id and a number.
            responses = self.plan.prompts_per_step * config.rollout.group_size
            own = math.ceil(responses * parallel.model_parallel / config.cluster.trainers)
            state += own * self.plan.max_response_tokens * self._top_k * 8
        free = self.hardware.free - state - (passing.most if shard_size > 1 else 0)
        budget = TokenBudget.choose(config.train, cost, sizes, free, self.prompt)
        tokens, held, trained = self._micro_batch(config, budget, is_fast)
        share = budget.recomputed(tokens) if gradients else 0
        most = int(share * cost.recomputed + (1 - share) * cost.activations)
        at_head = int(share * cost.inputs + (1 - share) * (cost.activations - cost.reading))
        if not gradients:
            most, at_head = cost.reading, 0
        logits = trained * text_setting(model, "vocab_size") / parallel.model_parallel
        head = sizes.head_bytes(logits) if model.has_head else 0
        head += trained * self._top_k * _TOP_K_BYTES
        # Off the fast path, a weight's gradient is made whole before it is added.
        fresh = 0 if is_fast or shard_size > 1 else min(model.largest * dtype.itemsize, gradients)
        moments = (
            (passing.at_head, tokens * at_head + held * cost.shared + head),
            (passing.in_layers, tokens * most + held * cost.shared),
            (passing.at_end, held * (at_head + cost.shared) + fresh),
        )
        return UpdateMemory(state, *max(moments, key=sum), tokens, share > 0)

    def _micro_batch(
        self, config: Config, sized: TokenBudget, is_fast: bool
    ) -> tuple[int, int, int]:
        """Its tokens, those of prompts that stay for the next one, and those that are trained."""
        response, group = self.plan.max_response_tokens, config.rollout.group_size
        budget, states = sized.tokens, sized.cost.state_tokens if is_fast else 0
        teams = config.cluster.trainers // parallel_of(config).model_parallel
        prompts = self.plan.prompts_per_step // config.train.updates_per_step
        if not self.plan.generation:  # whole rows, of which any token may be trained
            row = (self.prompt + states) * self.plan.workload.sequences_per_row
            tokens = max(min(math.ceil(prompts / teams), budget // row), 1) * row
            return tokens, 0, tokens
        responses = math.ceil(prompts * group / teams)
        if not is_fast:  # at worst, each has its own copy of its prompt
            tokens = min(responses * self.sequence, max(budget, self.sequence))
            return tokens, 0, min(responses * response, tokens)
        response += states
        prompt = self.prompt + sized.held_state_tokens
        stems = math.ceil(responses / group) * prompt
        if (tokens := stems + responses * response) <= budget or responses == 1:
            return tokens, 0, tokens - stems
        held = max(min(stems, budget // 3), prompt)
        trained = max(min(budget - held, math.ceil(held / prompt) * group * response), response)
        return held + trained, held, trained

    def _hand_over(self, config: Config, shard_size: int, resting: int) -> int:
        """A trainer's, whose state is on its device whether it is offloaded or not."""
        size, is_native = self.hardware.dtype.itemsize, config.rollout.engine == "native"
        if self.hardware.device.type == "cpu":
            resting += self._offloaded(config, shard_size, resting)
        if is_native and config.cluster.colocate and shard_size == 1:
            return resting
        copy = self._whole // config.rollout.tensor_parallel if config.cluster.colocate else 0
        # A weight that is put together from its parts exists twice for a moment.
        return resting + copy + 2 * self._policy.largest * size + self._in_transit(config)

    def _in_transit(self, config: Config) -> int:
        """Two buckets, and for an engine the two blocks through which it takes them."""
        block = max(self._policy.largest * self.hardware.dtype.itemsize, self.bucket)
        return 2 * self.bucket + (0 if config.rollout.engine == "native" else 2 * block)

    def _sampling(
        self, config: Config, shard_size: int, resting: int, asked: int
    ) -> SamplingMemory:
        device, dtype, free = self.hardware.device, self.hardware.dtype, self.hardware.free
        model, rollout, sizes = self._policy.config, config.rollout, tuning(device)
        ranks, is_native = rollout.tensor_parallel, rollout.engine == "native"
        is_in_place = is_native and config.cluster.colocate and shard_size == 1
        weights = 0 if is_in_place else self._whole // ranks
        if not config.cluster.colocate:
            resting = self._in_transit(config) + self._tower_copy(1)
        elif device.type != "cpu":
            resting -= self._offloaded(config, shard_size, resting)
        if is_in_place and config.model.lora_rank and may_fuse(model, device, dtype):
            weights += self._whole  # at most: the adapted ones are merged into a copy
        cost, sequence = self.sampling_cost(config), self.sequence
        heads = text_setting(self._policy, "num_key_value_heads", "num_attention_heads")
        # Further ranks repeat a head, and all heads share a latent.
        parts = 1 if text_setting(self._policy, "kv_lora_rank") > 1 else min(ranks, heads)
        one = sequence * cost.cache // parts + cost.state // ranks
        cache = asked // ranks
        if is_native or rollout.cache_mb is None:
            cache = min(cache, int((free - resting - weights) * sizes.memory_share))
        is_paged = self.is_paged(config)
        cache = max(cache, cost.least_cache(sequence - 1) if is_native and is_paged else one)
        # One pass fills in prompts, or gives each response a row of logits to draw from.
        # More run at once than would fit at their full length.
        rows = min(math.ceil(asked / ranks / one), sizes.decode_rows)
        filled = min(rows * self.prompt, cache // one * sequence, sizes.micro_batch_tokens)
        working = 3 * 4 * rows * text_setting(self._policy, "vocab_size")
        if not is_paged:
            filled = max(filled // rollout.group_size, self.prompt)  # a prompt is filled in whole
            # To grow, a layer's cache is copied. Attention may repeat its keys for every head.
            queries = text_setting(self._policy, "num_attention_heads")
            layers = text_setting(self._policy, "num_hidden_layers", "decoder_layers")
            working += cache * (1 + queries // heads) // layers
        working = max(filled * cost.reading, working)
        return SamplingMemory(resting, weights, cache, working, cache / one)

    def _offloaded(self, config: Config, shard_size: int, resting: int) -> int:
        if not (config.train.offload and config.cluster.colocate):
            return 0
        stays = self.rewarder + self._tower_copy(shard_size)
        return resting - stays - (self._whole if shard_size == 1 else 0)

    @property
    def _top_k(self) -> int:
        distillation = self.plan.algorithm and self.plan.algorithm.objective.distillation
        return distillation.top_k if distillation else 0

    @property
    def _policy(self) -> Footprint:
        return self.plan.aux.footprints["policy"]

    @property
    def _whole(self) -> int:
        return self._policy.kept(DP_ONLY, 1).total() * self.hardware.dtype.itemsize


def text_setting(model: Footprint, *names: str) -> int:
    """Of the language model, which may be one part of a model that also sees images."""
    return first_setting(model.config.get_text_config(decoder=True), *names) or 1


def reward_model_parameters(config: Config) -> int:
    assert config.reward_model.path
    return ClassifierSource(config.reward_model.path, config.model.trust_remote_code).parameters()
