import ast

import workbench as wb
from tests.conftest import ROOT

ORDER = [
    *("base", "config", "trace", "formats", "checkpoint", "recorder", "engines", "runner"),
    *("metrics", "replay", "verdict", "explain", "search", "check", "views"),
    *("result", "api", "widgets", "cli", "__main__"),
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_a_folder_imports_only_from_those_above_it():
    package, upward = ROOT / "workbench", []
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        own = ORDER.index(path.relative_to(package).parts[0].removesuffix(".py"))
        for name in imports(path):
            top, _, rest = name.partition(".")
            folder = rest.partition(".")[0]
            if top in ("benchmarks", "tests") or (
                top == "workbench" and folder in ORDER[own + 1 :]
            ):
                upward.append(f"{path.name} imports {name}")
    assert upward == []


def test_every_public_name_is_a_class_or_a_function():
    assert all(callable(getattr(wb, name)) for name in [*wb.__all__, *wb.__all__])
