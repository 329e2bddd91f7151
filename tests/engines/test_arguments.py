"""Which of a user's arguments reach an engine."""

from types import SimpleNamespace

import pytest

from baton.engines.backend import EngineLaunch
from baton.errors import ConfigError


def arguments(**given):
    launch = SimpleNamespace(name="vllm", settings=SimpleNamespace(kwargs=given))
    return EngineLaunch.arguments(launch, {"mm_processor_cache_gb": 0}, {"enforce_eager": True})


def test_fixed_argument_may_be_repeated_but_not_changed():
    given = {"mm_processor_cache_gb": 0, "enforce_eager": False}
    assert arguments(**given) == given
    with pytest.raises(ConfigError, match="has mm_processor_cache_gb"):
        arguments(mm_processor_cache_gb=4)
