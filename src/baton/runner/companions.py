"""The models that a run holds beside its policy: a critic, a reference and a teacher."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from transformers import PreTrainedModel

from baton.config import Config, ModelConfig
from baton.errors import ConfigError
from baton.model import ModelSource
from baton.model.architectures import context_tokens
from baton.model.loading import CriticSource
from baton.model.lora import adapter_parameters
from baton.parallel.footprint import Footprint
from baton.runner.layouts import Skeletons, check_layout

Role = Literal["critic", "reference", "teacher"]
_KEYS = {
    "critic": "critic.path",
    "reference": "algorithm.reference",
    "teacher": "algorithm.teacher",
}


@dataclass(frozen=True, slots=True)
class Companions:
    """A new adapter's reference is the policy without it, and is not among these."""

    models: dict[Role, ModelConfig] = field(default_factory=dict)
    parameters: dict[Role, int] = field(default_factory=dict)
    adapter_parameters: int = 0
    skeletons: Skeletons = field(default_factory=dict)  # the policy's too
    footprints: dict[str, Footprint] = field(default_factory=dict)  # by role, and the "policy"
    commits: dict[str, str] = field(default_factory=dict)  # of all that are on the Hub, by name


def open_companion(
    role: Role, settings: ModelConfig, commits: Mapping[str, str] | None = None
) -> ModelSource:
    if role == "critic":
        return CriticSource.open(settings, key=_KEYS[role], commits=commits)
    return ModelSource.open(settings, key=_KEYS[role], is_frozen=True, commits=commits)


def find_companions(
    config: Config, policy: ModelSource, skeleton: PreTrainedModel, has_critic: bool, tokens: int
) -> Companions:
    """Check that they can read the policy's sequences of up to `tokens` ids."""
    algorithm, model = config.algorithm, config.model
    paths: dict[Role, str] = {}
    if has_critic:
        paths["critic"] = config.critic.path or policy.files.path
    if algorithm.kl_coef and (algorithm.reference or not model.lora_rank or policy.adapter):
        paths["reference"] = algorithm.reference or model.path
    if algorithm.teacher:
        paths["teacher"] = algorithm.teacher
    models, parameters, skeletons = {}, {}, {"model.path": skeleton}
    files = [policy.files]
    footprints = {"policy": Footprint.of(policy, skeleton)}
    for role, path in paths.items():
        models[role] = ModelConfig(
            path=path, dtype=model.dtype, trust_remote_code=model.trust_remote_code
        )
        source = open_companion(role, models[role])
        _check_fit(source, policy, tokens)
        files.append(source.files)
        shapes = skeleton if path == model.path else source.skeleton()
        parameters[role] = sum(weight.numel() for weight in shapes.parameters())
        skeletons[source.key] = shapes
        footprints[role] = Footprint.of(source, shapes)
    check_layout(config, skeletons)
    adapter = adapter_parameters(skeleton, policy.adapted_layers(skeleton), policy.lora_rank)
    commits = {each.path: each.commit for each in files if each.commit}
    return Companions(models, parameters, adapter, skeletons, footprints, commits)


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
