"""A tiny mixture of experts of each family, with what is awkward about its experts."""

import functools

import pytest
import tiny

_SIZES = {"num_experts", "num_local_experts", "n_routed_experts"}
# Each has two routers or more.
SETTINGS = {kind: settings for kind, settings in reversed(tiny.FAST) if _SIZES & settings.keys()}
SETTINGS["qwen3_moe"] = tiny.ROUTED | {"num_experts": 4, "mlp_only_layers": [1]}
for kind in ("qwen3_moe", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "hy_v3"):
    SETTINGS[kind] = SETTINGS[kind] | {"num_hidden_layers": 3}
SETTINGS["nemotron_h"] = SETTINGS["nemotron_h"] | {"hybrid_override_pattern": "ME*E"}
SETTINGS["gemma4_text"] = SETTINGS["gemma4_text"] | {"num_global_key_value_heads": 2}


def kinds(*quick):
    """All families, of which `make test` takes these."""
    return [pytest.param(k, marks=[] if k in quick else [pytest.mark.slow]) for k in SETTINGS]


@functools.cache
def model(kind):
    return tiny.model(kind, **SETTINGS[kind])
