"""How near the tests come to each threshold. A plugin for pytest: `make thresholds`.

As the package is imported, its products and comparisons are rewritten. A product remembers which
thresholds it is a multiple of, and a comparison notes the value of each at which it would turn.
Workers and commands run in other processes, and are left out.
"""

from __future__ import annotations

import ast
import math
import operator
import sys
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType
from typing import Any

import pytest
import torch

Powers = dict[str, float]  # of each threshold that a value is a multiple of
_OPERATORS = {ast.Mult: "mul", ast.Div: "truediv", ast.Pow: "pow"}
_ORDERS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
nearest: dict[str, list[float]] = {}  # times the threshold: the most under 1, and the least over it
_numbers: dict[int, tuple[object, Powers]] = {}  # by id; each is held, so that its id stays its own
_seeds: dict[int, tuple[object, Powers]] = {}


class _Count(int):
    """Unlike a small int, it has an id of its own."""


def seeded(name: str, value: Any) -> Any:
    """An equal value that is known as this threshold."""
    if isinstance(value, tuple):
        return tuple(seeded(f"{name}[{n}]", one) for n, one in enumerate(value))
    own = _Count(value) if isinstance(value, int) else float(repr(value))
    _seeds[id(own)] = (own, {name: 1})
    return own


def _powers(value: object) -> Powers:
    if isinstance(value, torch.Tensor):
        return vars(value).get("powers", {})
    return (_seeds.get(id(value)) or _numbers.get(id(value)) or (None, {}))[1]


def _combined(left: object, right: object, sign: int) -> Powers:
    ours, theirs = _powers(left), _powers(right)
    both = {name: ours.get(name, 0) + sign * theirs.get(name, 0) for name in {*ours, *theirs}}
    return {name: power for name, power in both.items() if power}


def product(name: str, left: Any, right: Any) -> Any:
    value = getattr(operator, name)(left, right)
    if name == "pow":
        powers = {own: power * right for own, power in _powers(left).items()}
    else:
        powers = _combined(left, right, 1 if name == "mul" else -1)
    if powers and isinstance(value, torch.Tensor):
        vars(value)["powers"] = powers
    elif powers and isinstance(value, float):
        _numbers[id(value)] = (value, powers)
    return value


def comparison(name: str, left: Any, right: Any) -> Any:
    for threshold, power in _combined(right, left, -1).items():
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            sides = (torch.as_tensor(x, dtype=torch.float64, device="cpu") for x in (left, right))
            turns = torch.div(*sides).pow(1 / power).flatten().nan_to_num(1.0, 1.0, 1.0)
            below, above = turns[turns < 1], turns[turns > 1]
            most = float(below.max()) if len(below) else -math.inf
            _keep(threshold, most, float(above.min()) if len(above) else math.inf)
    return getattr(operator, name)(left, right)


def _keep(name: str, below: float, above: float) -> None:
    known = nearest.get(name, [-math.inf, math.inf])
    nearest[name] = [max(known[0], below), min(known[1], above)]


HELPERS = {"_noted_product": product, "_noted_comparison": comparison}


def _call(helper: str, name: str, left: ast.expr, right: ast.expr, place: ast.expr) -> ast.expr:
    call = ast.Call(ast.Name(helper, ast.Load()), [ast.Constant(name), left, right], [])
    return ast.fix_missing_locations(ast.copy_location(call, place))


class Rewriter(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        name = _OPERATORS.get(type(node.op))
        return _call("_noted_product", name, node.left, node.right, node) if name else node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        name = _ORDERS.get(type(node.ops[0]))
        if name is None or len(node.ops) > 1:
            return node
        return _call("_noted_comparison", name, node.left, node.comparators[0], node)


@cache
def _thresholds() -> dict[str, Any]:
    """By name, with the parts of a pair apart."""
    from workbench.metrics import tolerances

    own = vars(tolerances)
    own.update({name: seeded(name, value) for name, value in own.items() if name.isupper()})
    return {name: value for value, powers in _seeds.values() for name in powers}


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        tree = ast.parse(self.get_data(self.path))
        if "metrics.tolerances" in (text := ast.unparse(tree)) or "import tolerances" in text:
            _thresholds()
            tree = Rewriter().visit(tree)
            vars(sys.modules[fullname]).update(HELPERS)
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


def pytest_runtest_teardown() -> None:
    _numbers.clear()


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
