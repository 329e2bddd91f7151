"""Hash a user's function with all of the user's code that it reaches, to notice an edit.

Code in files is read and not run, so what it does at import changes nothing. Comments, docstrings,
layout and statements that the function cannot reach do not count.
"""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_EVERYTHING = "*"
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Sources:
    """Collects the text of the statements that are reached."""

    def __init__(self) -> None:
        self._wanted: dict[Path, set[str]] = {}
        self._reached: dict[Path, dict[int, str]] = {}

    @property
    def texts(self) -> list[list[str]]:
        """For each file. They do not depend on where it lies."""
        return sorted([text for _, text in sorted(f.items())] for f in self._reached.values())

    def add_module(self, module: str, names: Iterable[str] | None) -> None:
        """One that a setting names, also if it is installed. baton's own have their version."""
        if module.partition(".")[0] != "baton" and (path := _find(module, [*sys.path, "."])):
            self.add_file(path, names)

    def add_file(self, path: Path, names: Iterable[str] | None) -> None:
        """The statements that give `names` their values. None stands for all."""
        path = path.expanduser().resolve()
        wanted = self._wanted.setdefault(path, set())
        if not (new := set(names or [_EVERYTHING]) - wanted):
            return
        wanted |= new
        reached, statements = self._reached.setdefault(path, {}), _statements(path)
        while found := [
            (number, statement)
            for number, (statement, changed) in enumerate(statements)
            if number not in reached and (wanted & changed or _EVERYTHING in (*wanted, *changed))
        ]:
            for number, statement in found:
                reached[number] = ast.unparse(statement)
                wanted |= _names(statement)
            for _, statement in found:
                self._add_imports(path, statement, wanted)

    def _add_imports(self, path: Path, statement: ast.stmt, wanted: set[str]) -> None:
        """Libraries are not followed, but for the package that the file itself is of."""
        top = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
        own = [path.parent, *(f for f in map(Path, (*sys.path, ".")) if not is_library(f))]
        imports: Sequence[tuple[str, str | None]]
        for node in ast.walk(statement):
            if isinstance(node, ast.Import):
                imports = [(alias.name, None) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                imports = [(node.module or "", alias.name) for alias in node.names]
            else:
                continue
            level = getattr(node, "level", 0)
            for module, name in imports:
                is_sibling = module.partition(".")[0] == path.relative_to(top).parts[0]
                folders = path.parents[level - 1 : level] if level else [top] if is_sibling else own
                if module.partition(".")[0] == "baton":
                    continue
                if name and (file := _find(f"{module}.{name}", folders)):
                    self.add_file(file, None)
                elif file := _find(module, folders):
                    self.add_file(file, [name] if name else None)


def is_library(path: Path) -> bool:
    homes = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(path.resolve().is_relative_to(Path(home).resolve()) for home in homes)


def _find(module: str, folders: Iterable[str | Path]) -> Path | None:
    for stem in (Path(folder, *module.split(".")) for folder in folders):
        for path in (stem / "__init__.py", Path(f"{stem}.py")):
            if path.is_file():
                return path
    return None


def _statements(path: Path) -> list[tuple[ast.stmt, set[str]]]:
    """Those that run at import, each with the names whose values it may set or change."""
    tree = ast.Module([], [])
    with suppress(OSError, SyntaxError, ValueError):  # loading it says what is wrong
        tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *_DEFINITIONS)) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    statements = [each for statement in tree.body for each in _at_import(statement)]
    functions = {each.name: each for each in statements if isinstance(each, _DEFINITIONS)}
    return [(statement, set(_changed(statement, functions))) for statement in statements]


def _at_import(statement: ast.stmt) -> Iterator[ast.stmt]:
    match statement:
        case ast.If(test=ast.Compare(left=ast.Name(id="__name__"), ops=[ast.Eq()])):
            yield from statement.orelse
        case ast.Import(names=names):
            yield from (ast.Import([alias]) for alias in names)
        case ast.ImportFrom(module=module, names=names, level=level):
            yield from (ast.ImportFrom(module, [alias], level) for alias in names)
        case _:
            yield statement


def _changed(statement: ast.AST, functions: Mapping[str, ast.AST]) -> Iterator[str]:
    """`functions` are the file's own, which a statement may call to fill a table."""
    if isinstance(statement, _DEFINITIONS):
        yield statement.name
        # A decorator may enter it into a table, and a base class may look for its subclasses.
        for node in statement.decorator_list:
            yield from _names(node) & functions.keys()
            yield from _root(node.func if isinstance(node, ast.Call) else node, is_member=True)
            for name in _names(node) & functions.keys():
                yield from _changed_by_call(functions[name])
        return
    match statement:
        case ast.alias(name=name, asname=asname):
            yield asname or name.partition(".")[0]
        case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
            yield from _root(statement)
        case ast.Subscript(ctx=ast.Store() | ast.Del()):
            yield from _root(statement)
        case ast.Expr(value=ast.Call(func=ast.Name(id=name))) if name in functions:
            yield from _changed_by_call(functions[name])
        case ast.Expr(value=ast.Call(func=function)):
            yield from (name for name in _root(function, is_member=True) if name != "baton")
    for child in ast.iter_child_nodes(statement):
        yield from _changed(child, functions)


def _changed_by_call(function: ast.AST) -> Iterator[str]:
    nodes = list(ast.walk(function))
    local = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    yield from (name for node in nodes if isinstance(node, ast.Global) for name in node.names)
    for node in nodes:
        if isinstance(node, ast.stmt) and not isinstance(node, _DEFINITIONS):
            yield from set(_changed(node, {})) - local


def _root(node: ast.AST, *, is_member: bool = False) -> Iterator[str]:
    """The `a` of `a.b[c]`. With `is_member`, a bare name does not count."""
    if isinstance(node, ast.Attribute | ast.Subscript):
        yield from _root(node.value)
    elif isinstance(node, ast.Name) and not is_member:
        yield node.id


def _names(node: ast.AST) -> set[str]:
    """Code that looks a name up by its text may reach any."""
    names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    return names | {_EVERYTHING} if "globals" in names else names
