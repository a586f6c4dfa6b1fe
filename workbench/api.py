"""The calls that record sides and judge them. docs/compare-two-runs.md has their options."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.base.errors import UsageError
from workbench.base.files import PathLike, writable
from workbench.base.heap import young_collections_only
from workbench.base.text import count, dtype_name
from workbench.checkpoint.architecture import require_same_architecture
from workbench.checkpoint.locate import find
from workbench.config.prompts import Prompts
from workbench.config.rollouts import is_rollouts
from workbench.config.selection import Filters, Spans, check_level, read_filters
from workbench.config.settings import Config
from workbench.engines.task import Task
from workbench.explain.investigation import Investigation
from workbench.float32 import require_auditable, require_own_model
from workbench.follow_ups import answered, checkpoint_errors, of_rollouts, unused_model, with_note
from workbench.metrics.findings import SIDES, SideName, other_side
from workbench.pipeline import Question
from workbench.placement import answer, named_device
from workbench.ports.dump_files import Dump, read_dump
from workbench.ports.dumps import imported
from workbench.ports.names import Names, checked_names
from workbench.ports.port import needs_translating, own_code, translated
from workbench.result import Result
from workbench.runner.examples import Inputs, on_example
from workbench.runner.pair import first_task, following, record, record_pair, whole_number
from workbench.runner.rollouts import following_rollouts
from workbench.runner.session import while_waiting
from workbench.runner.sides import Side, SideLike, TokenizerLike, read_sides
from workbench.search.bisection import Bisection, separate
from workbench.search.changes import removable
from workbench.search.compiled import COMPILE, followed_up
from workbench.search.engine_runs import ahead_for
from workbench.search.inputs.search import InputSearch
from workbench.search.probes import for_a_server, probe_prompts
from workbench.search.starts import fault_of
from workbench.search.sweeps import label_of, run_cells
from workbench.search.triage import Search, Triage
from workbench.trace.reader import Trace
from workbench.verdict.evidence import with_checkpoint_errors
from workbench.views.command import Variable
from workbench.views.sweep import Sweep

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from workbench.options import CompareOptions, Judging


@young_collections_only()
def compare(
    a: SideLike | Callable[..., object],
    b: SideLike | Callable[..., object],
    *,
    model: PathLike | None = None,
    prompts: Prompts | None = None,
    new_tokens: int | None = None,
    tokenizer: TokenizerLike = None,
    repeats: int = 1,
    level: str = "auto",
    only_layers: Spans = None,
    only_modules: str | Sequence[str] | None = None,
    only_tokens: Spans = None,
    replay: bool = True,
    replay_device: str | None = None,
    names: Names | None = None,
    inputs: Inputs | None = None,
) -> Result:
    """Run A, then B on A's tokens, and say where and why they part. A is the reference.

    A side is a `Config`, pairs such as "dtype=fp16", a `Trace` or its path, or a live module.
    With `repeats` above 1, each side runs that many times and is also compared with itself.

    A port's modules are matched to the model's, and `names` overrides that. With `inputs`, the
    sides are any two modules or functions, and are called on those tensors.
    """
    given = _given(model, tokenizer, replay, replay_device)
    if inputs is not None:
        if not (prompts is None and names is None and model is None):
            raise UsageError("inputs= is all that the two get. Leave prompts, model and names out.")
        a, b, prompts = on_example(a, b, inputs)
        given |= {"prompts": None, "inputs": Variable("inputs")}
    if names is not None:
        given["names"] = checked_names(names)
    task = _task(
        prompts, new_tokens, repeats, level, read_filters(only_layers, only_modules, only_tokens)
    )
    side_a, side_b = read_sides([a, b], model, tokenizer)
    sides: dict[SideName, Side] = {"a": side_a, "b": side_b}
    if any(side.trace and side.trace.is_rollouts for side in sides.values()):
        raise UsageError("Rollouts are judged against their checkpoint. Use audit.")
    _require_new_tokens([side_a, side_b], new_tokens)
    device, port = named_device(replay_device), own_code(sides, names) if inputs is None else None
    outlines = [side_a.outline(), side_b.outline()]
    if port is None or outlines[0]["type"] == outlines[1]["type"]:
        require_same_architecture(*outlines)
    task = for_a_server(task, [side_a, side_b], prompts, new_tokens)
    with while_waiting(_import_model_code if replay else None):
        traces = dict(zip(SIDES, record_pair(side_a, side_b, task, prompts is not None)))
    if port and needs_translating(traces[port], traces[other_side(port)], names):
        traces[port] = translated(port, sides, traces, names or {})
        sides[port] = Side(Config(), trace=traces[port])
    case = answered(Question(sides, traces, replay), device)
    case = with_note(case, unused_model(model, [side_a, side_b]))
    return Result(case, "compare", given | _built_in(prompts, [side_a, side_b]))


@young_collections_only()
def audit(
    side: SideLike,
    *,
    model: PathLike | None = None,
    prompts: Prompts | None = None,
    new_tokens: int | None = None,
    tokenizer: TokenizerLike = None,
    repeats: int = 1,
    level: str = "auto",
    only_layers: Spans = None,
    only_modules: str | Sequence[str] | None = None,
    only_tokens: Spans = None,
    replay: bool = True,
    replay_device: str | None = None,
    earlier: PathLike | None = None,
) -> Result:
    """Compare one side, as B, with its own checkpoint in float32.

    The side may be a file of rollouts. If those are wrong, they are also held against the
    checkpoint `earlier`, to see whether the engine had stale weights.
    """
    if is_rollouts(side):
        if not (prompts is None and new_tokens is None and replay):
            raise UsageError("Rollouts bring their own tokens. Leave the run's options out.")
        case = of_rollouts(Path(str(side)), model, earlier, named_device(replay_device))
        return Result(case, "audit", _given(model, None, True, replay_device, earlier))
    if earlier is not None:
        raise UsageError("earlier= is for a file of rollouts. Use compare for two checkpoints.")
    task = _task(
        prompts, new_tokens, repeats, level, read_filters(only_layers, only_modules, only_tokens)
    )
    (side_b,) = read_sides([side], model, tokenizer)
    _require_new_tokens([side_b], new_tokens)
    device = named_device(replay_device)
    side_b.outline()
    require_auditable(side_b)
    unused = require_own_model(side_b, model)
    task = for_a_server(task, [side_b], prompts, new_tokens)
    with while_waiting(_import_model_code):
        b = record(side_b, "B", task)
    given = prompts is not None and side_b.trace is not None
    task = task if b.is_rollouts else following(b, dataclasses.replace(task, repeats=1), given)
    case = answered(Question({"b": side_b}, {"b": b}, replay, task), device)
    case = with_note(case, unused and f"{unused}.")
    options = _given(model, tokenizer, replay, replay_device) | _built_in(prompts, [side_b])
    return Result(case, "audit", options)


@young_collections_only()
def triage(
    side: SideLike,
    *,
    model: PathLike | None = None,
    prompts: Prompts | None = None,
    new_tokens: int | None = None,
    tokenizer: TokenizerLike = None,
    budget: int | None = None,
    minutes: float = 10,
    replay_device: str | None = None,
) -> Result:
    """Run one side as a server would, and find the fewest settings and conditions under which it
    fails: `verdict.trigger`. If it is right, search for a failing input for `minutes`.

    `budget` limits the engine starts. Ctrl-C keeps what was learned.
    """
    began = time.monotonic()
    task = first_task(prompts, whole_number("new_tokens", _or_usual(new_tokens), 1), 1)
    budget = None if budget is None else whole_number("budget", budget, 1)
    if isinstance(minutes, bool) or not (isinstance(minutes, Real) and float(minutes) >= 0):
        raise UsageError(f"minutes is {minutes!r}. Give a number from 0 up.")
    (own,) = read_sides([side], model, tokenizer)
    if own.trace is not None:
        raise UsageError("triage runs the side again, and a trace cannot run. Use audit for it.")
    device = named_device(replay_device)
    errors = checkpoint_errors(own)
    own.outline()
    require_auditable(own)

    def judge(side: Side, trace: Trace) -> Investigation:
        asked = following(trace, dataclasses.replace(task, level="auto"))
        return answer(Question({"b": side}, {"b": trace}, True, asked), device)

    def pursue(asked: Task, starts: int | None) -> tuple[Investigation, Triage]:
        if own.is_server or not (own.is_config or removable(own.config)):  # no setting can change
            case = judge(own, record(own, "B", asked))
            return followed_up(case, lambda _, __, side, trace: judge(side, trace)), Triage(())
        case, found = Search(own, asked, judge, starts, ahead_for(device)).run()
        if COMPILE in case.evidence.trigger and case.evidence.findings and own.can_be_watched:
            case = followed_up(case, lambda _, __, side, trace: judge(side, trace))
        return case, found

    usual = for_a_server(task, [own], prompts, new_tokens)
    if not own.is_server:
        asked = probe_prompts(own, [] if prompts is None else task.prompts, task.new_tokens)
        usual = dataclasses.replace(task, prompts=asked, level="auto")
    with while_waiting(_import_model_code):
        case, found = pursue(usual, budget)
    if minutes and not (fault_of(case) or found.stopped):
        search = InputSearch(own, judge, pursue, device, budget and budget - len(found.starts))
        case, found = search.run(case, found, began, 60 * minutes)
    case = dataclasses.replace(case, evidence=with_checkpoint_errors(case.evidence, errors))
    return Result(case, "audit", _given(model, tokenizer, True, replay_device), found)


@young_collections_only()
def capture(
    side: SideLike,
    *,
    model: PathLike | None = None,
    prompts: Prompts | None = None,
    new_tokens: int | None = None,
    tokenizer: TokenizerLike = None,
    repeats: int = 1,
    level: str = "auto",
    only_layers: Spans = None,
    only_modules: str | Sequence[str] | None = None,
    only_tokens: Spans = None,
    follow: Trace | PathLike | None = None,
    out: PathLike | None = None,
) -> Trace:
    """Record one side. With `follow`, it takes that trace's prompts and is fed its tokens.

    Without `out`, the trace lives in a temporary file for as long as the object does. A run that
    fails still gives a trace: see `Trace.failed`.
    """
    task = _task(
        prompts, new_tokens, repeats, level, read_filters(only_layers, only_modules, only_tokens)
    )
    if out is not None:
        writable(out)
    if follow is not None and is_rollouts(follow):
        if not (prompts is None and new_tokens is None):
            raise UsageError("Rollouts bring their own tokens. Leave prompts and new_tokens out.")
        task, follow = following_rollouts(Path(str(follow)), task), None
    leaders = [] if follow is None else [follow if isinstance(follow, Trace) else Path(follow)]
    ours, *leader = read_sides([side, *leaders], model, tokenizer)
    outline = ours.outline()
    _require_new_tokens([ours, *leader], new_tokens)
    if ours.trace is not None:
        if prompts is not None:
            following(ours.trace, task, prompts_given=True, runs=False)
        return ours.trace if out is None else Trace(ours.trace.save(out))
    task = for_a_server(task, [ours], prompts, new_tokens)
    if (leader or task.follow) and ours.is_server:
        raise UsageError(
            "A server cannot be fed tokens, so it cannot follow a trace. Capture it first, and "
            "let the other side follow."
        )
    if leader and leader[0].trace is not None:
        require_same_architecture(leader[0].outline(), outline)
        if leader[0].trace.failed:
            raise UsageError("The trace to follow is of a run that failed. Follow a complete one.")
        task = following(leader[0].trace, task, prompts is not None)
    return record(ours, "capture", task, out)


def import_trace(
    dump: Dump,
    *,
    model: PathLike,
    prompts: Prompts,
    names: Names | None = None,
    dtype: str | None = None,
    tokenizer: TokenizerLike = None,
    out: PathLike | None = None,
) -> Trace:
    """A trace of the activations that another tool saved, for `audit` or `compare`.

    `dump` has modules' outputs by name: a dict, a safetensors or npz file, or a folder of npy.
    `dtype` is what that run computed in; by default, the narrowest that holds its values.
    """
    if out is not None:
        writable(out)
    task, rules = first_task(prompts, 0, 1), checked_names({} if names is None else names)
    ran_in = Config.from_pairs([("dtype", dtype_name(dtype or "auto"))]).dtype
    entries, checkpoint = read_dump(dump), find(Config(model=os.fspath(model)))
    return imported(entries, checkpoint, task, tokenizer, rules, ran_in, out)


def _given(
    model: PathLike | None,
    tokenizer: TokenizerLike,
    replay: bool,
    device: str | None,
    earlier: PathLike | None = None,
) -> dict[str, object]:
    """The options that a trace does not record, for the command that repeats the run."""
    given: dict[str, object] = {"model": model, "tokenizer": tokenizer, "earlier": earlier}
    given["replay_device"] = device and str(device)
    named: dict[str, object] = {
        name: os.fspath(value) if isinstance(value, (str, os.PathLike)) else Variable(name)
        for name, value in given.items()
        if value is not None
    }
    return named if replay else {**named, "replay": False}


def _built_in(prompts: Prompts | None, sides: list[Side]) -> dict[str, None]:
    """The command that repeats the run need not spell out the prompts that a server gets anyway."""
    return {"prompts": None} if prompts is None and any(s.is_server for s in sides) else {}


def _require_new_tokens(sides: list[Side], asked: int | None) -> None:
    """Beside a trace, only its tokens are compared. To pass on fewer than asked would mislead."""
    for trace in (side.trace for side in sides if side.trace and side.trace.generates):
        if not trace.failed and (own := trace.manifest.detail.new_tokens) < (asked or 0):
            raise UsageError(
                f"The trace {trace.path.name} has {count(own, 'new token')}, and new_tokens is "
                f"{asked}. Leave that out, or capture the trace again."
            )


def _import_model_code() -> None:
    """The replay needs it, and it takes seconds."""
    import_module("transformers.modeling_utils")


def _or_usual(new_tokens: int | None) -> int:
    return 8 if new_tokens is None else new_tokens


def _task(
    prompts: Prompts | None, new_tokens: int | None, repeats: int, level: str, filters: Filters
) -> Task:
    task = first_task(prompts, _or_usual(new_tokens), repeats)
    return dataclasses.replace(task, level=check_level(level), filters=filters)


def sweep(
    reference: SideLike | None,
    configs: Sequence[SideLike] | Mapping[str, SideLike],
    *,
    model: PathLike | None = None,
    prompts: Prompts | None = None,
    lengths: Sequence[int] | None = None,
    new_tokens: int | None = None,
    tokenizer: TokenizerLike = None,
    **options: Unpack[Judging],
) -> Sweep[Result]:
    """Compare each of `configs`, as B, with `reference`; with None, audit each.

    `configs` is a list of sides, or a dict from labels to sides. With `lengths`, each prompt is cut
    or repeated to each of those numbers of tokens. Other options go to `compare`.
    """
    leaders = [] if reference is None else [reference]

    def read(side: SideLike) -> list[Side]:
        return read_sides([*leaders, side], model, tokenizer)

    def judge(side: SideLike, asked: Prompts | None) -> Result:
        run = audit if reference is None else partial(compare, reference)
        return run(
            side, model=model, prompts=asked, new_tokens=new_tokens, tokenizer=tokenizer, **options
        )

    task = first_task(prompts, _or_usual(new_tokens), options.get("repeats", 1))
    cells = run_cells(configs, prompts, task, lengths, read, judge)
    return Sweep("its checkpoint in float32" if reference is None else label_of(reference), cells)


def bisect(a: SideLike, b: SideLike, **options: Unpack[CompareOptions]) -> Bisection:
    """Take the broken side back towards the good one, a setting at a time, and keep each change
    under which it stays broken in the same way. What cannot be taken back is the cause.
    """
    sides = read_sides([a, b], options.pop("model", None), options.pop("tokenizer", None))
    if not all(side.is_config for side in sides):
        raise UsageError("bisect runs both sides again. Give two configurations, not traces.")
    if any(side.is_server for side in sides):
        raise UsageError("bisect changes settings, and a server's cannot be changed. Use compare.")
    first = compare(*sides, **options)
    options.update({"prompts": None, "new_tokens": None})  # the traces have them
    traces = (first.trace_a, first.trace_b)
    return separate(sides, traces, first.verdict, lambda x, y: compare(x, y, **options).verdict)
