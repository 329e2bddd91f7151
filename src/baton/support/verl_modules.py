"""Stand in for the modules of verl that users' files import, where verl is not installed.

One file often holds a tool, a data set class and a reward, so whoever loads it needs them all.
Reward workers import this module, so it uses the standard library only.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import abc, import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_TOOLS, _DATASET = "baton.tools.verl", {"baton.compat.rlhf_dataset": "RLHFDataset"}
_SCORERS, _HELPERS = "baton.compat.scorers", "baton.compat.score_helpers"
_MATH = {_SCORERS: "compute_score=math is_equiv", _HELPERS: "last_boxed_only_string remove_boxed"}
# Each module's names, by their homes in baton. `a=b` is verl's name for baton's b.
_MODULES = {
    "verl.tools.base_tool": {_TOOLS: "BaseTool OpenAIFunctionToolSchema ToolResponse"},
    "verl.tools.schemas": {
        _TOOLS: "OpenAIFunctionPropertySchema OpenAIFunctionParametersSchema OpenAIFunctionSchema "
        "OpenAIFunctionToolSchema ToolResponse"
    },
    "verl.tools.function_tool": {_TOOLS: "function_tool FunctionTool FUNCTION_TOOL_REGISTRY"},
    "verl.utils.rollout_trace": {_TOOLS: "rollout_trace_op"},
    "verl.utils.dataset": _DATASET,
    "verl.utils.dataset.rl_dataset": _DATASET,
    "verl.utils.reward_score": {
        _HELPERS: "default_compute_score _default_compute_score=default_compute_score"
    },
    "verl.utils.reward_score.gsm8k": {_SCORERS: "compute_score=gsm8k extract_solution"},
    "verl.utils.reward_score.math_reward": _MATH,
    "verl.utils.reward_score.math": _MATH,  # its older name
    "verl.utils.reward_score.math_dapo": {
        _SCORERS: "normalize_final_answer",
        _HELPERS: "compute_score=dapo_score verify last_boxed_only_string=last_braced_box "
        "remove_boxed=remove_braced_box",
    },
    "verl.utils.reward_score.geo3k": {
        _SCORERS: "acc_reward format_reward",
        _HELPERS: "compute_score=geo3k_score",
    },
}


@contextmanager
def standing_in_for_verl() -> Iterator[None]:
    sys.meta_path.append(finder := _Finder())  # last, so that a real verl wins
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in [name for name in list(sys.modules) if name.partition(".")[0] == "verl"]:
            if getattr(sys.modules[name], "__loader__", None) is finder:
                del sys.modules[name]


class _Finder(abc.MetaPathFinder, abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_package = any(known.startswith(f"{name}.") for known in _MODULES)
        is_known = is_package or name in _MODULES
        return ModuleSpec(name, self, is_package=is_package) if is_known else None

    def exec_module(self, module: ModuleType) -> None:
        for home, names in _MODULES.get(module.__name__, {}).items():
            for name, _, own in (entry.partition("=") for entry in names.split()):
                setattr(module, name, getattr(import_module(home), own or name))
