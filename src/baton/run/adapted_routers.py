"""Earlier releases adapted the routers that are linear layers. A run that began so goes on so."""

from dataclasses import replace

from baton.checkpoint.reader import Checkpoint
from baton.model import lora
from baton.model.experts import router_paths
from baton.model.towers import is_within
from baton.plan import Plan
from baton.run.resume import Start


def as_stored(plan: Plan, start: Start) -> Plan:
    """The plan for the workers, whose adapter has the routers that the checkpoint's has."""
    settings, paths = plan.config.model, router_paths(plan.skeleton)
    routers = [name for name in lora.linear_layers(plan.skeleton) if is_within(name, paths)]
    is_default = settings.lora_rank and not (settings.lora_targets or plan.source.adapter)
    if not (is_default and routers and start.checkpoint):
        return plan
    stored = Checkpoint(start.checkpoint).part("model")
    if not (adapted := [name for name in routers if lora.factor_name(name, "A") in stored]):
        return plan
    settings = settings.model_copy(update={"lora_targets": [lora.ALL_LINEAR, *adapted]})
    config = plan.config.model_copy(update={"model": settings})
    return replace(plan, config=config, source=replace(plan.source, settings=settings))
