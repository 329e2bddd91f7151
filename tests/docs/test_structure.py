"""What the docs say of the code's structure, where import-linter cannot hold it."""

import ast
import re
import runpy

from baton.model.architectures import FAST_MODEL_TYPES

from .pages import ROOT

SOURCE = ROOT / "src/baton"
BY_NAME = re.compile(r"call|call_rank|execute_(all|rank_zero)(_a?sync)?")


def test_only_a_workers_client_names_its_methods():
    """Doctor has a worker of its own, and an engine a process."""
    naming = {
        path.relative_to(SOURCE).parts[0] if path.name != "doctor.py" else "workers"
        for path in SOURCE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and BY_NAME.fullmatch(getattr(node.func, "attr", ""))
        if any(isinstance(getattr(each, "value", None), str) for each in node.args[:2])
    }
    assert {"workers", "sync"} <= naming <= {"workers", "sync", "controller", "engines"}


def test_table_of_families_is_current_and_whole():
    script = runpy.run_path(str(ROOT / "scripts/model_table.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert page == script["page"](), "docs/models.md is stale. Run `make docs`."
    assert [kind for kind in FAST_MODEL_TYPES if f"`{kind.removesuffix('_text')}" not in page] == []
