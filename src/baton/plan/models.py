"""The models beside the policy (critic, reference, teacher), and the layouts that fit all."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product

from transformers import PreTrainedModel

from baton.config import Config, ModelConfig
from baton.errors import ConfigError
from baton.model import ModelSource
from baton.model.architectures import why_not_fast
from baton.model.configs import context_tokens
from baton.model.loading import CriticSource
from baton.model.lora import adapter_parameters
from baton.model.routing import expert_biases, expert_count, routes_in_batches
from baton.parallel.footprint import Footprint
from baton.parallel.mesh import DP_ONLY, ParallelSizes
from baton.parallel.plan import ShardingPlan
from baton.plan.teachers import teacher_of, teacher_paths
from baton.records import Prompt

Role = str  # critic, reference, or a teacher's
Skeletons = Mapping[str, PreTrainedModel]  # by the key that names each; the policy's comes first

_MOST_LISTED = 12
_OF_ROUTERS = (
    *("train.replay_routing", "train.replay_own_routing", "train.router_bias_rate"),
    *("train.router_loss_coef", "train.router_z_loss_coef"),
)


@dataclass(frozen=True, slots=True)
class AuxModels:
    """The models that the trainers hold beside the policy, without their weights."""

    models: dict[Role, ModelConfig]
    parameters: dict[Role, int]
    adapter_parameters: int  # the policy's
    skeletons: Skeletons  # the policy's too
    footprints: dict[str, Footprint]  # by role, and the "policy"
    commits: dict[str, str]  # of all that are on the Hub, by name


def open_aux_model(
    role: Role, settings: ModelConfig, commits: Mapping[str, str] | None = None
) -> ModelSource:
    if role == "critic":
        return CriticSource.open(settings, key="critic.path", commits=commits)
    return ModelSource.open(settings, key=f"algorithm.{role}", is_frozen=True, commits=commits)


def reference_path(config: Config, policy: ModelSource) -> str | None:
    """None where the reference is the policy without its adapter, and needs no copy."""
    is_base = config.model.lora_rank and (config.model.adapter or not policy.adapter)
    return config.algorithm.reference or (None if is_base else config.model.path)


def find_aux_models(
    config: Config,
    policy: ModelSource,
    skeleton: PreTrainedModel,
    tokens: int,
    *,
    has_critic: bool = False,
    has_reference: bool = False,
) -> AuxModels:
    """Those that the config needs, checked to read the policy's sequences of `tokens` ids."""
    algorithm, model = config.algorithm, config.model
    paths: dict[Role, str] = {}
    if has_critic:
        paths["critic"] = config.critic.path or policy.files.path
    if (algorithm.kl_coef or has_reference) and (path := reference_path(config, policy)):
        paths["reference"] = path
    paths |= teacher_paths(algorithm)
    vocab_size = policy.config.get_text_config(decoder=True).vocab_size
    if algorithm.teacher_estimator == "top_k" and algorithm.teacher_top_k > vocab_size:
        raise ConfigError(
            f"algorithm.teacher_top_k is {algorithm.teacher_top_k}, but the policy has only "
            f"{vocab_size} tokens. Lower it."
        )
    models, parameters, skeletons = {}, {}, {"model.path": skeleton}
    files = [policy.files]
    footprints = {"policy": Footprint.of(policy, skeleton)}
    for role, path in paths.items():
        is_same = path in (model.path, policy.files.path)
        models[role] = ModelConfig(
            path=path,
            config=policy.changes.wanted if is_same else {},
            dtype=model.dtype,
            kernels=model.kernels,
            trust_remote_code=model.trust_remote_code,
            processor_kwargs=model.processor_kwargs,
        )
        source = open_aux_model(role, models[role])
        _check_fit(source, policy, tokens)
        files.append(source.files)
        shapes = skeleton if path == model.path and not model.train_tower else source.skeleton()
        parameters[role] = sum(weight.numel() for weight in shapes.parameters())
        skeletons[source.key] = shapes
        footprints[role] = Footprint.of(source, shapes)
    check_layout(config, skeletons)
    adapter = adapter_parameters(skeleton, policy.adapted_layers(skeleton), policy.lora_rank)
    commits = {each.path: each.commit for each in files if each.commit}
    return AuxModels(models, parameters, adapter, skeletons, footprints, commits)


def check_teachers(config: Config, prompts: Iterable[Prompt], seeing: set[Role]) -> None:
    """Each training row needs a teacher, and one with an image a teacher that can see it.

    `seeing` has those that are known to, and gets those that are found to.
    """
    algorithm = config.algorithm
    for prompt in prompts if algorithm.teacher else ():
        role = teacher_of(algorithm, prompt)
        if prompt.images and role not in seeing:
            trust = config.model.trust_remote_code
            settings = ModelConfig(path=teacher_paths(algorithm)[role], trust_remote_code=trust)
            if refusal := open_aux_model(role, settings).processor.refusal:
                raise ConfigError(f"The row at {prompt.origin} has an image, but {refusal}.")
            seeing.add(role)


def _check_fit(source: ModelSource, policy: ModelSource, tokens: int) -> None:
    setting = f"{source.key} is {source.settings.path}"
    if isinstance(source, CriticSource) and not source.is_supported:
        raise ConfigError(
            f"The critic would start from {source.settings.path}, which is not one of "
            "transformers' own language models. Set critic.path to one that is."
        )
    if isinstance(source, CriticSource) and source.adapter:
        raise ConfigError(f"{setting}, which is an adapter. Name the model that it is merged into.")
    theirs = {index: token for token, index in source.tokenizer.get_vocab().items()}
    for token, index in sorted(policy.tokenizer.get_vocab().items(), key=lambda pair: pair[1]):
        if theirs.get(index) != token:
            raise ConfigError(
                f"{setting}, whose tokenizer is not the policy's: id {index} is {token!r} here and "
                f"{theirs.get(index)!r} there. It reads the sampled ids as they are, so name a "
                "model of the same family."
            )
    rows, needed = (s.config.get_text_config(decoder=True).vocab_size for s in (source, policy))
    if rows < needed:
        raise ConfigError(
            f"{setting}, which has {rows} embeddings, but the policy can sample any of {needed}. "
            "Name a model with as many, or resize one's embeddings."
        )
    if (context := context_tokens(source.config)) and context < tokens:
        raise ConfigError(
            f"{setting}, whose context is {context} tokens, but a prompt and its response take up "
            f"to {tokens}. Lower data.max_prompt_tokens or rollout.max_response_tokens."
        )


def parallel_of(config: Config) -> ParallelSizes:
    cluster = config.cluster
    return ParallelSizes(
        cluster.tensor_parallel, cluster.sequence_parallel, cluster.expert_parallel
    )


def layouts(skeletons: Skeletons, ranks: int) -> Iterator[ParallelSizes]:
    """The parallel layouts that work on so many ranks, the smallest first."""
    sizes = [size for size in range(1, ranks + 1) if ranks % size == 0]
    possible = [
        [n for n in sizes if not _why_not(skeletons, DP_ONLY._replace(**{axis: n}))]
        for axis in ParallelSizes._fields
    ]
    for parallel in sorted(
        map(ParallelSizes._make, product(*possible)), key=lambda each: each.size
    ):
        if ranks % parallel.size == 0 and not _why_not(skeletons, parallel):
            yield parallel


def spelt(parallel: ParallelSizes) -> str:
    """A layout as a user would type it."""
    keys = [f"cluster.{axis}_parallel={n}" for axis, n in parallel._asdict().items() if n > 1]
    return " ".join(keys) or "none of the three"


def _check_routers(config: Config, policy: PreTrainedModel) -> None:
    train = config.train
    for key in filter(config.get, _OF_ROUTERS):
        if not expert_count(policy) or (
            why_not_fast(policy.config) and not routes_in_batches(policy)
        ):
            raise ConfigError(
                f"{key} is {str(config.get(key)).lower()}, but the model is not a mixture of "
                "experts whose routers baton knows, as docs/models.md lists them. Remove it."
            )
    if train.replay_routing and config.rollout.engine not in ("native", "vllm", "sglang"):
        raise ConfigError(
            "train.replay_routing is true, but only the native sampler, vLLM and SGLang tell "
            "their routing. Remove it, or set rollout.engine to native, vllm or sglang."
        )
    if train.replay_own_routing and train.replay_routing:
        raise ConfigError(
            "train.replay_routing takes the sampler's choice of experts, and "
            "train.replay_own_routing the learner's. Remove one."
        )
    if train.replay_own_routing and config.algorithm.bypass:
        raise ConfigError(
            "train.replay_own_routing keeps the experts of the pass that gives the old "
            "log-probabilities, which algorithm.bypass skips. Remove one, or use "
            "train.replay_routing."
        )
    if train.router_bias_rate and (config.model.lora_rank or not expert_biases(policy)):
        cause = "an adapter cannot hold" if config.model.lora_rank else "this model has no"
        raise ConfigError(
            f"train.router_bias_rate is {train.router_bias_rate}, but {cause} biases by which "
            "routers choose experts. Remove it."
        )


def check_layout(config: Config, skeletons: Skeletons) -> None:
    policy, cluster, parallel = next(iter(skeletons.values())), config.cluster, parallel_of(config)
    _check_routers(config, policy)
    key = "cluster.shard_size" if cluster.shard_size else "cluster.trainers"
    ranks = cluster.shard_size or cluster.trainers
    reason = _why_not(skeletons, parallel)
    if ranks % parallel.size:
        reason = f"their product, {parallel.size}, does not divide {key} ({ranks})"
    if reason:
        working = [f"\n  {spelt(each)}" for each in layouts(skeletons, ranks)]
        more = f"\n  and {len(working) - _MOST_LISTED} larger ones" * (len(working) > _MOST_LISTED)
        raise ConfigError(
            f"{spelt(parallel)} cannot work: {reason}. With {key}={ranks}, these would:"
            f"{''.join(working[:_MOST_LISTED])}{more}"
        )


def _why_not(skeletons: Skeletons, parallel: ParallelSizes) -> str | None:
    if parallel == DP_ONLY:
        return None
    if parallel.expert > 1 and not any(map(expert_count, skeletons.values())):
        return "the model is no mixture of experts"
    for key, skeleton in skeletons.items():
        if reason := ShardingPlan(skeleton, parallel).why_not():
            return f"for the model at {key}, {reason}"
    return None
