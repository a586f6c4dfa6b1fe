"""Keep traces and their judgements on disk, under a digest of everything that affects them.

A miss costs time and a stale hit costs the truth, so whatever cannot be identified is not cached.
Only the digest is stored: no setting, variable or path is written down beside a trace.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import re
import shutil
import site
import sys
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

import workbench
from workbench.base.errors import UsageError
from workbench.base.files import PathLike, cache_home, cache_is_off, replacing, stamp
from workbench.base.privacy import Scrubber, is_secret
from workbench.base.text import count
from workbench.checkpoint.adapter import adapter_at_hand
from workbench.config.paste import is_offline
from workbench.engines.spec import spec_of, specs
from workbench.engines.task import Task
from workbench.recorder.environment import describe_environment
from workbench.runner.capabilities import capabilities
from workbench.runner.process import base_interpreter
from workbench.runner.sides import Side
from workbench.runner.variables import IRRELEVANT
from workbench.trace.reader import Trace

DEFAULT_GIB = 10.0
_PACKAGE = Path(workbench.__file__).parent
_ENTRY = re.compile(r"[0-9a-f]{64}\.(zip|judged)")
_CODE = (".py", ".so", ".c", ".cu", ".json")
_FOR_PEOPLE = re.compile(  # no loader reads these, and a hub folder gains them at any time
    r"(readme|licen[sc]e|notice|use_policy)(\.(txt|rst))?|.*\.(md|html|pdf|png|jpe?g|gif|svg|ipynb)",
    re.IGNORECASE,
)
_MOST_OF_DISK = 0.25  # of the free space, for one entry
_MOST_FILES = 50_000  # in one source tree

Facts = dict[str, Any]
_opened: list[Trace] = []  # the latest two hits, with the indexes that were built on them


class _UnknownError(Exception):
    """Something that affects the trace cannot be identified."""


def folder() -> Path | None:
    """None when the cache is switched off."""
    return None if cache_is_off() else cache_home() / "traces"


def describe() -> str:
    """The total, then a line for each trace, the most recently used first."""
    where = folder()
    if where is None:
        return "The trace cache is off (WORKBENCH_CACHE=off)."
    total, entries = sum(status.st_size for _, status in _entries()), _entries("zip")
    lines = [
        f"{where}: {count(len(entries), 'trace')}, {total / 2**20:,.1f} MiB "
        f"of at most {_limit() / 2**30:g} GiB."
    ]
    for path, status in reversed(entries):
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(status.st_mtime))
        lines.append(f"{used} {status.st_size / 2**20:>9,.1f} MiB  {_caption(path)}")
    return Scrubber().text("\n".join(lines))


def _caption(path: Path) -> str:
    try:
        manifest = Trace(path).manifest
    except UsageError:
        return "unreadable"
    settings = ",".join(f"{name}={value}" for name, value in manifest.requested.items())
    tokens = sum(len(sequence.prompt_ids) for sequence in manifest.sequences)
    return f"{settings}; {manifest.detail.level}; {count(tokens, 'prompt token')}"


def clear() -> int:
    """Remove every entry, and say how many traces there were. Open traces stay readable."""
    traces = len(_entries("zip"))
    _opened.clear()
    for path, _ in _entries():
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot remove {path}: {error.strerror}. Check its owner.") from None
    return traces


def key(side: Side, task: Task) -> str | None:
    """What identifies this side's trace; None if it has to be run every time."""
    facts = _facts(side, task)
    return None if facts is None else _digest(facts)


def cached(side: Side, task: Task, out: PathLike | None, run: Callable[[], Trace]) -> Trace:
    """The stored trace of this side and task, or else the one that `run` makes."""
    where = folder()
    if where is None or not side.is_config or side.is_server:
        return run()
    limit, before = _limit(), _facts(side, task)
    found = None if before is None else _open(where / f"{_digest(before)}.zip")
    if found is not None:
        return found if out is None else Trace(found.save(out))
    trace = run()
    short_of_room = task.level == "auto" and trace.manifest.detail.level != "full"
    # The run may have downloaded files. It must not have seen one change.
    after = None if trace.failed or short_of_room else _facts(side, task)
    if after is not None and all(after.get(name) == fact for name, fact in (before or {}).items()):
        with contextlib.suppress(OSError, UsageError):  # a full or read-only disk: go without
            _store(trace, where / f"{_digest(after)}.zip", limit)
    return trace


def judgement_path(facts: Facts, checkpoints: list[Path]) -> Path | None:
    """Where the judgement that rests on these, and on this process's software, is kept."""
    where = folder()
    try:
        stamps = {k: v for checkpoint in checkpoints for k, v in _data_stamps(checkpoint).items()}
        software = _own_software()
    except (_UnknownError, OSError, ValueError):
        return None
    rests_on = [facts, stamps, software, _own_source(), _hardware(), _variables(os.environ)]
    return where / f"{_digest({'judged': rests_on})}.judged" if where else None


def read_judgement(path: Path) -> bytes | None:
    with contextlib.suppress(OSError, zlib.error):  # the stream has a checksum
        os.utime(path)
        return zlib.decompress(path.read_bytes())
    return None


def keep_judgement(path: Path, data: bytes) -> None:
    limit, packed = _limit(), zlib.compress(data, 0)
    with contextlib.suppress(OSError, UsageError):  # a full or read-only disk: go without
        if len(packed) <= limit:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(packed)
            _evict(path, limit)


def _limit() -> float:
    text = os.environ.get("WORKBENCH_CACHE_GIB") or str(DEFAULT_GIB)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * 2**30
    raise UsageError(f"WORKBENCH_CACHE_GIB is {text!r}. Give a number of GiB, such as 20.")


def _entries(kind: str = "*") -> list[tuple[Path, os.stat_result]]:
    """The least recently used first."""
    where, found = folder(), []
    for path in where.glob(f"*.{kind}") if where else ():
        with contextlib.suppress(OSError):  # another process evicted it
            found += [(path, path.stat())] if _ENTRY.fullmatch(path.name) else []
    return sorted(found, key=lambda entry: entry[1].st_mtime_ns)


def _open(path: Path) -> Trace | None:
    try:
        trace = Trace(path, verify=False)  # all of it is tested now, while a run can replace it
        alike = (own for own in _opened if own.digest == trace.digest)
        trace = next((x for x in alike if os.path.sameopenfile(x.fileno(), trace.fileno())), trace)
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None or trace.failed:
                return None
    except (UsageError, OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    # As with a fresh run, no command may name this file. Set late, the flag deletes nothing.
    trace.temporary = True
    _opened[:] = [*(other for other in _opened if other is not trace), trace][-2:]
    return trace


def _store(trace: Trace, path: Path, limit: float) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The other side has yet to be recorded, perhaps on this disk.
    if trace.path.stat().st_size > min(limit, shutil.disk_usage(path.parent).free * _MOST_OF_DISK):
        return
    path.parent.chmod(0o700)  # a trace reveals its prompt
    trace.save(path).chmod(0o600)
    _evict(path, limit)


def _evict(newest: Path, limit: float) -> None:
    entries = _entries()
    total = sum(status.st_size for _, status in entries)
    for oldest, status in entries:
        if total > limit and oldest != newest:
            oldest.unlink(missing_ok=True)
            _opened[:] = [trace for trace in _opened if trace.path != oldest]
            total -= status.st_size


def _digest(facts: Facts) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()


def _facts(side: Side, task: Task) -> Facts | None:
    if not side.is_config or side.is_server or task.repeats > 1:
        return None
    config = side.config
    variables = {**os.environ, **config.env}
    if side.checkpoint is None or not side.checkpoint.has_weights:
        return None
    named = [os.path.expanduser(v) for v in (*config.args.values(), *config.env.values())]
    try:
        return {
            "config": [str(config), bool(config.pasted), is_offline(config), config.ignored],
            "task": dataclasses.asdict(task),
            "workbench": _own_source(),
            "hardware": _hardware(),
            "variables": _variables(variables),
            **_data_stamps(side.checkpoint.folder),
            **_adapter(config.lora),
            **_tokenizer(side.tokenizer or config.args.get("tokenizer")),
            **{path: stamp(path) for path in named if os.path.isfile(path)},
            **{str(path): stamp(path) for path in spec_of(config).programs(config)},
            **_software(base_interpreter(config), variables),
        }
    except (_UnknownError, OSError, ValueError):
        return None


def _variables(variables: Mapping[str, str]) -> Facts:
    return {
        n: value for n, value in variables.items() if not (IRRELEVANT.fullmatch(n) or is_secret(n))
    }


def _data_stamps(root: Path) -> Facts:
    paths = [*root.glob("[!.]*"), *root.glob("[!.]*/[!.]*")]
    read = (path for path in paths if path.is_file() and not _FOR_PEOPLE.fullmatch(path.name))
    return {str(path.absolute()): stamp(path) for path in read}


def _adapter(name: str | None) -> Facts:
    adapter = adapter_at_hand(name)
    if name and adapter is None:
        raise _UnknownError
    # An engine may read more of its settings than the digest holds.
    return {"adapter": adapter.digest(), **_data_stamps(adapter.folder)} if adapter else {}


def _tokenizer(tokenizer: Any) -> Facts:
    if tokenizer is None:
        return {}
    if isinstance(tokenizer, str):
        from huggingface_hub import try_to_load_from_cache

        root = Path(tokenizer).expanduser()
        if not root.is_dir():
            found = try_to_load_from_cache(tokenizer, "tokenizer_config.json")
            if not isinstance(found, str):
                raise _UnknownError
            root = Path(found).parent
        return {"tokenizer": str(root.absolute()), **_data_stamps(root)}
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise _UnknownError
    settings = [tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.init_kwargs]
    return {"tokenizer": [tokenizer.backend_tokenizer.to_str(), repr(settings)]}


def _software(python: str, variables: Mapping[str, str]) -> Facts:
    facts: Facts = {"python": [python, stamp(python)]}
    trees = [Path(entry) for entry in variables.get("PYTHONPATH", "").split(os.pathsep) if entry]
    for packages in _site_packages(python):
        listed = [path for path in packages.iterdir() if path.name != "__pycache__"]
        facts[str(packages)] = {p.name: stamp(p) if _is_marker(p) else () for p in listed}
        trees += [packages / name for name in specs()]  # people edit these while they debug
        trees += _editable_sources(packages)
    for tree in trees:
        facts[f"source {tree.absolute()}"] = _code_stamps(tree)
    return facts


def _is_marker(path: Path) -> bool:
    """A package's own folder is not one: it changes when Python first compiles the package."""
    return path.suffix in (".dist-info", ".egg-info", ".pth", ".py", ".so")


def _site_packages(python: str) -> list[Path]:
    if python == sys.executable:
        found = [Path(path) for path in (*site.getsitepackages(), site.getusersitepackages())]
    else:
        prefixes = {Path(python).parents[1], Path(python).resolve().parents[1]}
        found = [p for prefix in sorted(prefixes) for p in prefix.glob("lib*/python*/*-packages")]
    if not any((path / "torch").is_dir() for path in found):  # a wrapper script, say
        raise _UnknownError
    return [path for path in found if path.is_dir()]


def _editable_sources(packages: Path) -> Iterator[Path]:
    for record in packages.glob("*.dist-info/direct_url.json"):
        origin = json.loads(record.read_bytes())
        source = Path(unquote(urlparse(origin.get("url", "")).path))
        if origin.get("dir_info", {}).get("editable") and source != _PACKAGE.parent:
            yield source


def _code_stamps(tree: Path) -> Facts:
    if tree.is_file():
        return {"": stamp(tree)}
    stamps, seen = {}, 0
    for parent, folders, names in os.walk(tree):
        folders[:] = [name for name in folders if name[0] != "." and name != "__pycache__"]
        seen += len(names)
        if seen > _MOST_FILES:
            raise _UnknownError
        for name in names:
            if name.endswith(_CODE):
                stamps[f"{parent}/{name}"] = stamp(f"{parent}/{name}")
    return stamps


@cache
def _own_software() -> str:
    """Asked once, as this process goes on with the code that it has imported."""
    return _digest(_software(sys.executable, os.environ))


@cache
def _own_source() -> str:
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _hardware() -> list[object]:
    driver = Path("/proc/driver/nvidia/version")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    facts = describe_environment(gpus=False)
    gpus = [capabilities().gpus, driver.read_text() if driver.exists() else None]
    return [facts["platform"], facts["cpu"], cores, *gpus]
