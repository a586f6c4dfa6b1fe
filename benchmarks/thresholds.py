"""How near the tests come to each threshold. A plugin for pytest: `make thresholds`.

As the package is imported, each comparison that names a threshold is rewritten to note its two
sides. The table has the nearest value on each side of the threshold, in its own unit. Workers and
commands run in other processes, and are left out.
"""

from __future__ import annotations

import ast
import math
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType
from typing import Any, TypeVar

import pytest
import torch

Value = TypeVar("Value")
_ORDERS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_NOTE = "_note_comparison"
nearest: dict[str, list[float]] = {}  # value over bound: the most under 1, and the least over it


def _keep(name: str, below: float, above: float) -> None:
    known = nearest.get(name, [-math.inf, math.inf])
    nearest[name] = [max(known[0], below), min(known[1], above)]


def note(name: str, value: object, bound: object) -> None:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        sides = (torch.as_tensor(x, dtype=torch.float64, device="cpu") for x in (value, bound))
        ratios = torch.div(*sides).flatten().nan_to_num(1.0, 1.0, 1.0)
        below, above = ratios[ratios < 1], ratios[ratios > 1]
        most = float(below.max()) if len(below) else -math.inf
        _keep(name, most, float(above.min()) if len(above) else math.inf)


def _noted(name: str, left: Value, right: Value, is_bound_left: bool) -> tuple[Value, Value]:
    note(name, *((right, left) if is_bound_left else (left, right)))
    return left, right


def _factors(node: ast.expr, names: set[str]) -> Iterator[str]:
    """The thresholds that this expression is a multiple of."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Mult, ast.Div)):
        yield from _factors(node.left, names)
        yield from _factors(node.right, names) if isinstance(node.op, ast.Mult) else ()
    elif (name := getattr(node, "attr", None) or getattr(node, "id", None)) in names:
        yield name


class Rewriter(ast.NodeTransformer):
    def __init__(self, names: set[str]) -> None:
        self._names = names

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if len(node.ops) > 1 or not isinstance(node.ops[0], _ORDERS):
            return node
        sides = (node.left, node.comparators[0])
        left, right = ([*_factors(side, self._names)] for side in sides)
        if len(left + right) != 1:
            return node
        shell = ast.unparse(ast.Compare(ast.Name("x"), node.ops, [ast.Name("y")]))
        given = f"{(left + right)[0]!r}, {', '.join(map(ast.unparse, sides))}, {bool(left)}"
        new = ast.parse(f"(lambda x, y: {shell})(*{_NOTE}({given}))", mode="eval").body
        for part in ast.walk(new):
            ast.copy_location(part, node)
        return new


def _thresholds() -> dict[str, Any]:
    from workbench.metrics import tolerances

    return {name: value for name, value in vars(tolerances).items() if name.isupper()}


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        tree = ast.parse(self.get_data(self.path))
        if "metrics.tolerances" in (text := ast.unparse(tree)) or "import tolerances" in text:
            tree = Rewriter({*_thresholds()}).visit(tree)
            vars(sys.modules[fullname])[_NOTE] = _noted
        return compile(tree, self.path, "exec")


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("workbench.") else None
        if spec is not None and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


def pytest_load_initial_conftests() -> None:
    sys.meta_path.insert(0, _Finder)  # type: ignore[arg-type]


def pytest_sessionfinish(session: pytest.Session) -> None:
    getattr(session.config, "workeroutput", {})["nearest"] = nearest


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    for name, both in node.workeroutput["nearest"].items():
        _keep(name, *both)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    terminalreporter.write_line("| Threshold | Value | Nearest below | Nearest above |")
    for name, value in _thresholds().items():
        cells = [f"{x * value:.3g}" if math.isfinite(x) else "none" for x in nearest.get(name, ())]
        terminalreporter.write_line(f"| {name} | {value} | {' | '.join(cells or ['', ''])} |")
