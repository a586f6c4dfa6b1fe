import ast

import workbench as wb
from tests.conftest import ROOT

ORDER = [
    *("base", "config", "trace", "formats", "checkpoint", "recorder", "engines", "runner"),
    *("metrics", "reference", "replay", "crosschecks", "ports", "verdict", "explain"),
    *("float32", "pipeline", "placement", "search", "check", "follow_ups", "views"),
    *("tensors", "patches", "result", "options", "api", "gate", "risks", "widgets"),
    *("arguments", "cli", "__main__"),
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


def test_the_tests_mirror_the_package():
    homes = {
        path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")
    }
    assert all((ROOT / "workbench" / home).is_dir() or (ROOT / home).is_dir() for home in homes)


def test_every_public_name_is_a_class_or_a_function():
    assert all(callable(getattr(wb, name)) for name in [*wb.__all__, *wb.__all__])


def constants(*folders):
    for path in (p for folder in folders for p in (ROOT / "workbench").glob(f"{folder}.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant):
                yield path.relative_to(ROOT / "workbench").as_posix(), node.value


def test_every_threshold_of_the_analysis_is_in_one_file():
    """What is left is zero, one, the median's quantile, or a guard against dividing by zero or by
    infinity.
    """
    found = constants(
        "metrics/*",
        "reference/*",
        "replay/*",
        "crosschecks/*",
        "verdict/*",
        "explain/*",
        "search/cure",
    )
    numbers = [
        (name, x)
        for name, x in found
        if isinstance(x, float) and 1e-6 < x < 1e9 and x not in (0.5, 1)
    ]
    assert {name for name, _ in numbers} == {"metrics/tolerances.py"}, numbers


def test_engines_and_formats_are_known_by_name_only_at_home():
    names = {}
    for name, value in constants("**/*"):
        if value in ("vllm", "gptqmodel", "qweight"):
            names.setdefault(value, set()).add(name.rpartition("/")[0])
    assert names["vllm"] == {"config", "config/paste", "engines/vllm"}
    # A format names the package that loads it.
    assert names["gptqmodel"] == {"engines/gptqmodel", "formats"}
    assert names["qweight"] == {"formats", "engines/common"}
