"""Collect the definitions that a function of ours needs, and no others, from our own source."""

from __future__ import annotations

import ast
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

PACKAGE = "workbench"
_ROOT = Path(__file__).parents[2]
_ALWAYS_THERE = {*sys.stdlib_module_names, "torch"}


def private_name(module: str) -> str:
    """A module's name inside the bundle, where it cannot meet an installed workbench."""
    return "_bundled_" + module.replace(".", "_")


@dataclass
class _Module:
    lines: list[str]
    body: list[ast.stmt]
    needed: set[str] = field(default_factory=set)
    imports: list[str] = field(default_factory=list)


def _bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return {statement.name}
    if isinstance(statement, (ast.Import, ast.ImportFrom)):
        return {_local(alias) for alias in statement.names}
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _local(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == PACKAGE


class _Shaker:
    def __init__(self) -> None:
        self.modules: dict[str, _Module] = {}

    def _module(self, name: str) -> _Module:
        if name not in self.modules:
            path = _ROOT.joinpath(*name.split("."))
            file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
            source = file.read_text(encoding="utf-8")
            self.modules[name] = _Module(source.split("\n"), ast.parse(source).body)
        return self.modules[name]

    def need(self, where: str, name: str) -> None:
        module = self._module(where)
        if name in module.needed:
            return
        module.needed.add(name)
        for statement in module.body:
            if name not in _bound(statement):
                continue
            if not isinstance(statement, (ast.Import, ast.ImportFrom)):
                for node in ast.walk(statement):
                    if isinstance(node, ast.Name):
                        self.need(where, node.id)
                continue
            alias = next(alias for alias in statement.names if _local(alias) == name)
            origin = str(statement.module) if isinstance(statement, ast.ImportFrom) else alias.name
            if _is_ours(origin):
                module.imports.append(origin)
                self.need(origin, alias.name)
            elif origin.partition(".")[0] not in _ALWAYS_THERE:
                raise ImportError(f"The bundle would need {origin}, through {where}.")

    def sources(self, name: str, done: dict[str, str]) -> dict[str, str]:
        for other in self.modules[name].imports:
            if other not in done:
                self.sources(other, done)
        done[name] = _source(self.modules[name])
        return done


def _source(module: _Module) -> str:
    parts = ["from __future__ import annotations"]
    for statement in module.body:
        if not _bound(statement) & module.needed:
            continue
        if isinstance(statement, ast.ImportFrom):
            origin = str(statement.module)
            names = [alias for alias in statement.names if _local(alias) in module.needed]
            origin = private_name(origin) if _is_ours(origin) else origin
            parts.append(ast.unparse(ast.ImportFrom(origin, names, 0)))
        else:
            first = min(n.lineno for n in [statement, *getattr(statement, "decorator_list", ())])
            text = "\n".join(module.lines[first - 1 : statement.end_lineno])
            parts.append(f"\n\n{text}" if re.match("def |class |@", text) else text)
    return "\n".join(parts) + "\n"


def shake(module: str, name: str) -> dict[str, str]:
    """The source of each module that `name` depends on, every one after those that it imports."""
    shaker = _Shaker()
    shaker.need(module, name)
    return shaker.sources(module, {})
