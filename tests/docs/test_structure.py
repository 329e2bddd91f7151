"""What docs/architecture.md says of the code, where import-linter cannot hold it."""

import ast
import re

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
