"""The contents of a redacted file, copied from a list of what may go in.

A field that is not listed here takes its default, and a class that is not listed is refused. The
views of a redacted file are given only this copy, which holds no trace and no figure for a token:
with the public checkpoint, a token's error at the first layer names the token.
"""

from __future__ import annotations

import copy
import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np

from workbench.base.privacy import REMOVED
from workbench.config.paste.reading import read_paste
from workbench.metrics.findings import SIDES, Check, Failure, Finding
from workbench.metrics.harm import Harm
from workbench.metrics.question import Setting
from workbench.search.keep_lists import as_python
from workbench.search.triage import Start, Triage
from workbench.search.trials import CureSearch, Drop, Fused, KeptDense, Trial
from workbench.trace.reader import Trace
from workbench.trace.schema import Operation, Outcome
from workbench.verdict.rules import Gap
from workbench.verdict.summary import Verdict
from workbench.verdict.tested import Tested
from workbench.views.command import Repeat, Variable
from workbench.views.comparison import Comparison
from workbench.views.contents import Contents, Served, contents
from workbench.views.layers import Curves, Layer, Profile
from workbench.views.quotations import (
    Quotations,
    error_kind,
    is_word,
    names_only_modules,
    strings_in,
    without_errors,
)

T = TypeVar("T")

NOTICE = (
    "Redacted: prompts, token ids, generated text, figures for each token, pasted text and the "
    "messages of run-time errors are left out. A full trace or a reproducer still reveals the "
    "prompt, so attach neither."
)
_LISTED: dict[type, str] = {
    Contents: """verdict headline account called is_audit
        tested model sides harm findings others unrepeatable gaps checks notes
        overflows fp16_overflows cost logprobs only_logprobs estimated profile rows names settings
        unapplied configs quantisation outcomes repeat triage cure failures mismatch""",
    Verdict: """status summary side module layer prompt position phase rank kind labels trigger
        own_module""",
    Tested: """prompts context_length generated_length conditions audited_length vocabulary experts
        cut_off""",
    Harm: """tokens kl kl_decode top1 perplexity_a perplexity_b nonfinite_a nonfinite_b looping_a
        looping_b same_text kl_worst worst_prompt worst_phase estimated error error_worst""",
    Finding: """side module kind what why layer prompt position phase rank birth error doubted
        causes""",
    Failure: "prompt position module kind side",
    Gap: "subject why next_step matters",
    Check: "name ran detail",
    Operation: "module name dtype max_abs nonfinite source code born true_max_abs",
    Served: "conditions passed worst median allowed",
    Profile: "layers curves calm estimated uses_float16 sides mark mark_text",
    Layer: "label title names error largest nonfinite spoiled costs",
    Curves: "worst median band added largest overflow",
    Setting: "group name a b",
    Outcome: "status stage error traceback module rank",
    Repeat: "verb sides model prompts options note",
    Variable: "name",
    Triage: "starts failing conditions working stopped new_tokens",
    Start: "command outcome",
    CureSearch: "before trials loads untried obstacle",
    Trial: "change cured harm recipe error side settings kept",
    KeptDense: """modules extra_bytes quantised_bytes dynamic ignore fused own unseen built_in
        why_emulated larger""",
    Fused: "engine modules extra_bytes",
    Drop: "before after prompts emulated",
}
_OF_EACH_SIDE = "max_abs nonfinite flushed added allowed dtype kernel state"
_COLUMNS = (
    *("module", "layer", "error", "median_error", "quantization_cost"),
    *(f"{name}_{side}" for side in SIDES for name in _OF_EACH_SIDE.split()),
)
_NAME_COLUMNS = ("module", "own_module", "matched_by")
_OPTIONS = """new_tokens level only_layers only_tokens only_modules repeats tokenizer replay
    replay_device inputs names"""
# A module's worst error and largest value are one token's. In full, they would name that token.
_MODULE_DIGITS, _DIGITS = 2, 3
_FRAME = re.compile(r'^ *File "[^"\n]+", line \d+,? in \S+$', re.MULTILINE)


def redacted(comparison: Comparison, pastes: Iterable[str] = ()) -> Contents:
    """`pastes` are the texts from which the sides were read."""
    traces = comparison.seen.traces.values()
    sides: list[Mapping[str, str]] = [trace.manifest.requested for trace in traces]
    sides += [side for side in comparison.repeat.sides if isinstance(side, Mapping)]
    quotations = Quotations(sides, _private_texts(traces, pastes))
    modules = {name for trace in traces for name in trace.modules}

    def copied(value: T, digits: int | None = None) -> T:
        return _copy(value, quotations, modules, digits)

    whole = contents(_without_messages(comparison, quotations))
    repeat = _repeat(whole.repeat, quotations)
    triage = whole.triage and _triage(whole.triage, quotations)
    shown = copied(replace(whole, rows=(), names=(), profile=None, repeat=repeat, triage=triage))
    return replace(
        shown,
        rows=copied([{c: row[c] for c in _COLUMNS} for row in whole.rows], _MODULE_DIGITS),
        names=copied([{c: row[c] for c in _NAME_COLUMNS} for row in whole.names]),
        profile=copied(whole.profile, _MODULE_DIGITS),
        configs=_without_prose(shown.configs),
        quantisation=_without_prose(shown.quantisation),
        cure=shown.cure and _cure(shown.cure, shown.repeat, modules),
        redacted=True,
    )


def as_data(value: object) -> object:
    """A part of redacted contents, ready for JSON: only the listed fields, to the digits shown."""
    if dataclasses.is_dataclass(value):
        return {name: as_data(getattr(value, name)) for name in _LISTED[type(value)].split()}
    if isinstance(value, Mapping):
        return {key: as_data(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [as_data(item) for item in value]
    return _rounded(value, _DIGITS) if isinstance(value, float) else value


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def _copy(value: T, quotations: Quotations, modules: set[str], digits: int | None) -> T:
    def of(item: Any) -> Any:
        if isinstance(item, str):
            return item if item in modules else quotations.removed(item)
        if isinstance(item, float):
            return _rounded(item, digits) if digits else item
        if item is None or isinstance(item, (int, np.integer, np.bool_)):
            return item
        if isinstance(item, Mapping):
            return {key: of(inner) for key, inner in item.items()}
        if isinstance(item, (list, tuple)):
            return type(item)(map(of, item))
        if isinstance(item, np.ndarray):
            return np.array(of(item.tolist()))
        if type(item) not in _LISTED:
            raise TypeError(f"{type(item).__name__} is not listed for a redacted file.")
        fields = dataclasses.fields(item)
        listed = {name: of(getattr(item, name)) for name in _LISTED[type(item)].split()}
        required = (f.name for f in fields if f.default is f.default_factory)  # both are MISSING
        return type(item)(**{**dict.fromkeys(required), **listed})

    return cast(T, of(value))


def _private_texts(traces: Collection[Trace], pastes: Iterable[str]) -> set[str]:
    sequences = [sequence for trace in traces for sequence in trace.manifest.sequences]
    texts = set(strings_in([(sequence.prompt, sequence.text) for sequence in sequences]))
    configs = [trace.manifest.model.config for trace in traces]
    texts.update(text for text in strings_in(configs) if not is_word(text))
    for reading in filter(None, map(read_paste, pastes)):
        texts.update(reading.scan.unread)
    return {text for text in texts if not text.startswith("data:image/")}  # megabytes, never quoted


def _may_name_tokens(finding: Finding) -> bool:
    """A row of an embedding or of a head is a token, and a fault shows where a prompt has it."""
    is_outside = finding.kind == "weights" and finding.module and finding.layer is None
    return finding.kind == "inputs" or bool(is_outside)


def _without_messages(comparison: Comparison, quotations: Quotations) -> Comparison:
    """The verdict's sentences are made from this, so they quote no error and no token either."""
    seen, evidence = comparison.seen, comparison.evidence
    findings = [f.replace(why=None) if _may_name_tokens(f) else f for f in evidence.findings]
    gaps = [replace(gap, why=without_errors(gap.why, True)) for gap in evidence.gaps]
    evidence = replace(
        evidence,
        findings=findings,
        gaps=[replace(gap, next_step=quotations.removed(gap.next_step)) for gap in gaps],
        checks=[replace(c, detail=without_errors(c.detail, True)) for c in evidence.checks],
        notes=[without_errors(note) for note in evidence.notes],
    )
    traces = {side: _trace(trace, quotations) for side, trace in seen.traces.items()}
    cure = comparison.cure
    if cure:  # the cure's sentence quotes the best trial's settings
        trials = (replace(one, settings=quotations.pairs(one.settings)) for one in cure.trials)
        cure = replace(cure, trials=tuple(trials))
    settings = [_setting(setting, quotations) for setting in seen.settings]
    seen = replace(seen, traces=traces, settings=settings)
    return replace(comparison, seen=seen, evidence=evidence, cure=cure)


def _trace(trace: Trace, quotations: Quotations) -> Trace:
    manifest = trace.manifest
    outcome = manifest.outcome
    if trace.failed:
        # Once the prompts were tokenised, a model that fails to load has not seen them.
        unseen = outcome.stage == "load" and manifest.sequences
        error = str(outcome.error) if unseen else error_kind(outcome.error or "")
        frames = _FRAME.findall(outcome.traceback or "")
        outcome = replace(outcome, error=error, traceback="\n".join([*frames, error]))
    view = copy.copy(trace)
    view.manifest = replace(
        manifest,
        outcome=outcome,
        labels=tuple(map(without_errors, manifest.labels)),
        requested={key: quotations.value(key, value) for key, value in manifest.requested.items()},
    )
    return view


def _setting(setting: Setting, quotations: Quotations) -> Setting:
    """Two values that are withheld still say whether they differ."""
    a, b = (v and quotations.value(setting.name, v) for v in (setting.a, setting.b))
    if setting.differs and a == b:
        a, b = f"{REMOVED} (A's)", f"{REMOVED} (B's)"
    return Setting(setting.group, quotations.key(setting.name), a, b)


def _without_prose(value: Any) -> Any:
    """Of a config.json, which may hold a system prompt or the texts that calibrated it."""
    if isinstance(value, Mapping):
        return {key: _without_prose(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_without_prose(item) for item in value]
    return REMOVED if isinstance(value, str) and not is_word(value) else value


def _repeat(repeat: Repeat, quotations: Quotations) -> Repeat:
    sides = tuple(quotations.pairs(s) if isinstance(s, Mapping) else s for s in repeat.sides)
    options = {name: value for name, value in repeat.options.items() if name in _OPTIONS.split()}
    return replace(repeat.without_prompts(), sides=sides, options=options)


def _triage(triage: Triage, quotations: Quotations) -> Triage:
    return replace(
        triage,
        starts=tuple(replace(s, command=quotations.command(s.command)) for s in triage.starts),
        failing=triage.failing and quotations.command(triage.failing),
        working=triage.working and quotations.command(triage.working),
    )


def _cure(search: CureSearch, repeat: Repeat, modules: set[str]) -> CureSearch:
    """A trial's own recipe may be the user's whole paste, so each is written anew."""

    def recipe(trial: Trial) -> str | None:
        if trial.kept:
            return as_python(trial.kept.dynamic, trial.kept.ignore)
        if trial.settings:
            changed = repeat.with_settings(trial.side, trial.settings)
            return str(changed) if changed else None
        return trial.recipe if names_only_modules(trial.recipe or "", modules) else None

    trials = [
        replace(
            trial,
            recipe=trial.recipe and recipe(trial),
            error=trial.error and error_kind(trial.error),
        )
        for trial in search.trials
    ]
    return replace(search, trials=tuple(trials))
